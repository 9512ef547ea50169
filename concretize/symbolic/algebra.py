"""Simplification that the normal form cannot do alone, by SymPy. It is imported on first need,
and its answers are memoised."""

from collections import Counter
from collections.abc import Callable
from functools import lru_cache
from math import prod
from typing import Any

from concretize.symbolic.poly import ONE, ZERO, Monomial, Poly


def exact_quotient(dividend: Poly, divisor: Poly) -> Poly | None:
    """The polynomial that `divisor` must be multiplied by to give `dividend`, if there is one."""
    if divisor == ONE or dividend == ZERO:
        return dividend
    if dividend == divisor:
        return ONE
    if len(divisor.terms) == 1:
        return _divide_by_term(dividend, *divisor.terms[0])
    if len(dividend.terms) == 1 or not set(divisor.symbols()) <= set(dividend.symbols()):
        return None
    # Most that do not divide fail at one point, which spares the half second of importing SymPy.
    top, bottom = _at_one_point(dividend), _at_one_point(divisor)
    return None if bottom and top % bottom else _cancel(dividend, divisor)


def _at_one_point(poly: Poly) -> int:
    return sum(k * prod((s + 101) ** 3 for s in monomial) for monomial, k in poly.terms)


def _divide_by_term(dividend: Poly, divisor: Monomial, scale: int) -> Poly | None:
    terms = {}
    for monomial, factor in dividend.terms:
        left = list(monomial)
        for symbol in divisor:
            if symbol not in left:
                return None
            left.remove(symbol)
        if factor % scale:
            return None
        terms[tuple(left)] = factor // scale
    return Poly.collect(terms)


def _in_ring(*polys: Poly) -> tuple[list[int], list[Any]]:
    from sympy import ZZ, ring

    symbols = sorted({symbol for poly in polys for symbol in poly.symbols()})
    polynomials = ring([f"s{position}" for position in range(len(symbols))], ZZ)[0]

    def powers(monomial: Monomial) -> tuple[int, ...]:
        counts = Counter(monomial)
        return tuple(counts[symbol] for symbol in symbols)

    return symbols, [polynomials({powers(m): k for m, k in poly.terms}) for poly in polys]


def _from_ring(symbols: list[int], element: Any) -> Poly:
    return Poly.collect(
        {
            tuple(s for s, power in zip(symbols, powers) for _ in range(power)): int(factor)
            for powers, factor in element.terms()
        }
    )


@lru_cache(maxsize=4096)
def _cancel(dividend: Poly, divisor: Poly) -> Poly | None:
    symbols, (top, bottom) = _in_ring(dividend, divisor)
    quotient, rest = divmod(top, bottom)
    return None if rest else _from_ring(symbols, quotient)


@lru_cache(maxsize=4096)
def _factors(poly: Poly) -> tuple[int, tuple[Poly, ...]]:
    symbols, (element,) = _in_ring(poly)
    scale, factors = element.factor_list()
    return int(scale), tuple(_from_ring(symbols, f) for f, power in factors for _ in range(power))


def _renumbered(poly: Poly, number: Callable[[int], int]) -> Poly:
    """`number` must keep the symbols in order."""
    return Poly(tuple((tuple(map(number, monomial)), k) for monomial, k in poly.terms))


def factored(poly: Poly, name: Callable[[int], str]) -> str:
    """Text for people: `rows*(b - a)` rather than `rows*b - rows*a`."""
    if len(poly.terms) < 2 or all(len(monomial) < 2 for monomial, _ in poly.terms):
        return poly.format(name)
    # Renumbered from 0, the extents of a long chain are a few polynomials, each factored once.
    symbols = sorted(set(poly.symbols()))
    scale, factors = _factors(_renumbered(poly, symbols.index))
    factors = tuple(_renumbered(factor, symbols.__getitem__) for factor in factors)
    if len(factors) == 1:
        return poly.format(name)
    *rest, last = sorted(factors, key=lambda factor: len(factor.terms))
    parts = [*rest, last * scale]
    return "*".join(f"({p.format(name)})" if len(p.terms) > 1 else p.format(name) for p in parts)
