"""Fits the polynomials of the CPU math functions and rewrites `codegen/cpu/math/coefficients.py`.

python scripts/fit_math.py
"""

from collections.abc import Callable, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from mpmath import mp

mp.prec = 240
Real = Any
Curve = Callable[[Real], Real]
OUTPUT = Path(__file__).parent.parent / "codegen/cpu/math/coefficients.py"
PRECISION = {"float": 24, "double": 53}
GRID = 300


class Fit(NamedTuple):
    """A polynomial P for which `base(x) + factor(x) * P(variable(x))` is nearly `target(x)`."""

    about: str
    terms: dict[str, int]
    interval: tuple[float, float]
    target: Curve
    base: Curve
    factor: Curve
    variable: Curve = lambda x: x
    scale: Curve | None = None
    """What the error is relative to, if not to the target."""


def odd(name: str, limit: float, single: int, double: int) -> Fit:
    about = f"{name}(x) = x + x^3 P(x^2)"
    terms = {"float": single, "double": double}
    return Fit(about, terms, (0, limit), getattr(mp, name), lambda x: x, lambda x: x**3, square)


def square(x: Real) -> Real:
    return x * x


def erfc_scaled(t: Real) -> Real:
    x = 2 / t - 2
    return mp.erfc(x) * mp.exp(x * x)


def exp2(terms: dict[str, int]) -> Fit:
    return Fit("2^x = 1 + x P(x)", terms, (-0.5, 0.5), lambda x: 2**x, lambda x: 1, lambda x: x)


def expm1(terms: dict[str, int], scale: Curve) -> Fit:
    about = "exp(x) - 1 = x + x^2 P(x)"
    return Fit(about, terms, (-0.3467, 0.3467), mp.expm1, lambda x: x, square, scale=scale)


def erf(terms: dict[str, int], limit: float) -> Fit:
    return Fit(
        "-log(erfc(x)) = x + x P(x)",
        terms,
        (0, limit),
        lambda x: -mp.log(mp.erfc(x)),
        lambda x: x,
        lambda x: x,
        scale=lambda x: mp.erf(x) / mp.erfc(x),
    )


FITS = {
    "EXP": expm1({"float": 5, "double": 10}, mp.exp),
    "EXPM1": expm1({"float": 5, "double": 11}, mp.expm1),
    "EXP2": exp2({"float": 6, "double": 11}),
    "EXP2_SHORT": exp2({"double": 6}),
    "LOG": Fit(
        "log(1 + x) = x + x^2 P(x)", {"float": 9}, (-0.293, 0.4143), mp.log1p, lambda x: x, square
    ),
    "LOG_RATIO": Fit(
        "log((1 + x) / (1 - x)) = 2x + x^3 P(x^2)",
        {"double": 7},
        (0, 0.1716),
        lambda x: 2 * mp.atanh(x),
        lambda x: 2 * x,
        lambda x: x**3,
        square,
    ),
    "LOG2_RATIO_SHORT": Fit(
        "log2((1 + x) / (1 - x)) = x P(x^2)",
        {"double": 5},
        (0, 0.1716),
        lambda x: 2 * mp.atanh(x) / mp.ln2,
        lambda x: 0,
        lambda x: x,
        square,
    ),
    "SINH": odd("sinh", 1, 4, 7),
    "TANH": odd("tanh", 0.625, 5, 12),
    "SIN": odd("sin", 0.8, 3, 6),
    "COS": Fit(
        "cos(x) = 1 + x^2 P(x^2)",
        {"float": 4, "double": 7},
        (0, 0.8),
        mp.cos,
        lambda x: 1,
        square,
        square,
    ),
    "TAN": odd("tan", 0.8, 7, 15),
    "ASIN": odd("asin", 0.5, 5, 12),
    "ATAN": odd("atan", 1, 9, 20),
    "ERF_FLOAT": erf({"float": 9}, 4),
    "ERF_DOUBLE": erf({"double": 25}, 6),
    "ERFC": Fit(
        "erfc(x) exp(x^2) = t P(t), where t = 2 / (2 + x)",
        {"double": 11},
        (0.16, 1),
        erfc_scaled,
        lambda t: 0,
        lambda t: t,
    ),
}

# The value, the number of parts, and how many low bits of the first part are zero.
SPLITS = {
    "LN_2": (mp.ln2, 2, 11),
    "LOG10_2": (mp.log10(2), 2, 11),
    "LOG2_E": (1 / mp.ln2, 2, 0),
    "LOG10_E": (1 / mp.ln10, 2, 0),
    "HALF_PI": (mp.pi / 2, 3, 0),
}


def rounded(value: Real, bits: int) -> Real:
    with mp.workprec(bits):
        return +value


def remez(
    xs: Sequence[Real], ys: Sequence[Real], weights: Sequence[Real], terms: int
) -> list[Real]:
    """The polynomial with the least worst weighted error on a grid, lowest power first."""
    nodes = [round((len(xs) - 1) * (i + 0.5) / (terms + 1)) for i in range(terms + 1)]
    for _ in range(40):
        rows = [
            [xs[node] ** k for k in range(terms)] + [(-1) ** i / weights[node]]
            for i, node in enumerate(nodes)
        ]
        *polynomial, level = mp.lu_solve(rows, [ys[node] for node in nodes])
        errors = [w * (mp.polyval(polynomial[::-1], x) - y) for x, y, w in zip(xs, ys, weights)]
        sizes = [abs(error) for error in errors]
        if max(sizes) < 1.01 * abs(level):
            break
        high = (i for i, size in enumerate(sizes) if size > 0.999 * abs(level))
        signs = [error > 0 for error in errors]
        runs = groupby(high, signs.__getitem__)
        nodes = [max(run, key=sizes.__getitem__) for _, run in runs]
        while len(nodes) > terms + 1:
            nodes.pop(0 if sizes[nodes[0]] < sizes[nodes[-1]] else -1)
    return list(polynomial)


def solve(fit: Fit, element: str) -> tuple[list[Real], Real]:
    """Rounds one coefficient at a time, so that the later ones make up for it."""
    low, high = fit.interval
    grid = [low + (high - low) * mp.sin(mp.pi * (i + 0.5) / (2 * GRID)) ** 2 for i in range(GRID)]
    xs = [fit.variable(x) for x in grid]
    ys = [(fit.target(x) - fit.base(x)) / fit.factor(x) for x in grid]
    weights = [abs(fit.factor(x) / (fit.scale or fit.target)(x)) for x in grid]
    coefficients = []
    for terms in range(fit.terms[element], 0, -1):
        coefficients.append(rounded(remez(xs, ys, weights, terms)[0], PRECISION[element]))
        ys = [(y - coefficients[-1]) / x for x, y in zip(xs, ys)]
        weights = [w * abs(x) for x, w in zip(xs, weights)]
    return coefficients, max(abs(w * y) for w, y in zip(weights, ys))


def split(value: Real, count: int, zeros: int, element: str) -> list[Real]:
    parts = [rounded(value, PRECISION[element] - zeros)]
    while len(parts) < count:
        parts.append(rounded(value - sum(parts), PRECISION[element]))
    return parts


def entry(element: str, numbers: Sequence[Real]) -> list[str]:
    kind = np.float32 if element == "float" else np.float64
    return [f'    "{element}": (', *(f"        {kind(float(n))!s}," for n in numbers), "    ),"]


def main() -> None:
    lines = [
        '"""Written by `scripts/fit_math.py`.',
        "",
        "First come constants, as sums of parts. Then polynomials, lowest power first.",
        '"""',
    ]
    for name, parts in SPLITS.items():
        lines += ["", f"{name} = {{"]
        for element in PRECISION:
            lines += entry(element, split(*parts, element))
        lines.append("}")
    for name, fit in FITS.items():
        lines += ["", f"# {fit.about}, on {list(fit.interval)}", f"{name} = {{"]
        for element in fit.terms:
            coefficients, error = solve(fit, element)
            print(f"{name:17}{element:7} relative error 2^{float(mp.log(error, 2)):.1f}")
            lines += entry(element, coefficients)
        lines.append("}")
    OUTPUT.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
