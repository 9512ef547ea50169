"""The pointwise rows of the op table.

A row is either a primitive, which each back end implements, or has an expansion into other rows.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any, Protocol

import torch

from concretize.graph.threefry import threefry


class Promotion(Enum):
    """How an op's operand type and result type follow from the promoted type."""

    SAME = auto()
    TO_FLOAT = auto()
    """Integers and bools become the default float type."""
    TO_BOOL = auto()
    """The result is bool."""
    LOGICAL = auto()
    """The operands and the result are bool."""


Element = Any
"""A value inside a kernel, with Python's arithmetic, comparison and bitwise operators."""


class Emitter(Protocol):
    """Writes a kernel's instructions. Its other methods are the table's ops."""

    @property
    def dtype(self) -> torch.dtype:
        """Of the operands."""

    def check_divisor(self, divisor: Element) -> None:
        """Makes the launch fail where it is 0."""

    def __getattr__(self, op: str) -> Callable[..., Element]: ...


Expansion = Callable[..., Element]
"""Takes an `Emitter`, then the operands."""


@dataclass(frozen=True)
class Pointwise:
    name: str
    arity: int
    promotion: Promotion = Promotion.SAME
    accepts: str = "bif"
    """The promoted kinds that it takes: b for bool, i for integer, f for float."""
    expansion: Expansion | None = None
    """What it computes, where the back ends lack it for a type. None means `name` itself."""
    exact_scalars: bool = False
    """Whether a Python number meets half operands without being rounded to their type."""
    cost: int = 1
    """Roughly, in additions."""


def _on_bools(boolean: Expansion, name: str) -> Expansion:
    def expand(m: Emitter, *args: Element) -> Element:
        return boolean(*args) if m.dtype is torch.bool else m.primitive(name, *args)

    return expand


def _on_floats(name: str) -> Expansion:
    """An op that leaves integers as they are."""
    return lambda m, x: m.primitive(name, x) if m.dtype.is_floating_point else x


def _quotient_and_rest(m: Emitter, a: Element, b: Element) -> tuple[Element, Element]:
    """Truncating integer division that cannot trap."""
    m.check_divisor(b)
    if not m.dtype.is_signed:
        safe = m.where(b == 0, 1, b)
        return m.primitive("trunc_div", a, safe), m.primitive("fmod", a, safe)
    safe = m.where((b == 0) | (b == -1), 1, b)
    return m.where(b == -1, -a, m.primitive("trunc_div", a, safe)), m.primitive("fmod", a, safe)


def _trunc_div(m: Emitter, a: Element, b: Element) -> Element:
    if m.dtype.is_floating_point:
        return m.trunc(m.rounded(a / b))
    return _quotient_and_rest(m, a, b)[0]


def _fmod(m: Emitter, a: Element, b: Element) -> Element:
    if m.dtype.is_floating_point:
        return m.primitive("fmod", a, b)
    return _quotient_and_rest(m, a, b)[1]


def _remainder(m: Emitter, a: Element, b: Element) -> Element:
    rest = m.fmod(a, b)
    return m.where((rest != 0) & ((rest < 0) ^ (b < 0)), rest + b, rest)


def _floor_divide(m: Emitter, a: Element, b: Element) -> Element:
    rest = m.fmod(a, b)
    overshot = (rest != 0) & ((rest < 0) ^ (b < 0))
    if not m.dtype.is_floating_point:
        quotient = m.trunc_div(a, b)
        return m.where(overshot, quotient - 1, quotient)
    # Python's rule: `a - rest` is nearly a multiple of `b`, so round rather than floor.
    ratio = (a - rest) / b
    ratio = m.where(overshot, ratio - 1, ratio)
    whole = m.floor(ratio)
    whole = m.where(ratio - whole > 0.5, whole + 1, whole)
    return m.where(b == 0, a / b, m.where(ratio == 0, m.copysign(0, a / b), whole))


def _pow(m: Emitter, base: Element, exponent: Element) -> Element:
    if m.dtype.is_floating_point or not m.dtype.is_signed:
        return m.primitive("pow", base, exponent)
    inverse = m.where(m.abs(base) == 1, m.where((exponent & 1) == 1, base, 1), 0)
    return m.where(exponent < 0, inverse, m.primitive("pow", base, m.maximum(exponent, 0)))


def _shift(name: str) -> Expansion:
    def expand(m: Emitter, x: Element, count: Element) -> Element:
        last = 8 * m.dtype.itemsize - 1
        fits = (count >= 0) & (count <= last)
        shifted = m.primitive(name, x, m.where(fits, count, last))
        keeps_sign = name == "bitwise_right_shift" and m.dtype.is_signed
        return shifted if keeps_sign else m.where(fits, shifted, 0)

    return expand


def _abs(m: Emitter, x: Element) -> Element:
    return m.primitive("abs", x) if m.dtype.is_floating_point else m.where(x < 0, -x, x)


def _sign(m: Emitter, x: Element) -> Element:
    return x if m.dtype is torch.bool else m.where(x > 0, 1, m.where(x < 0, -1, 0))


def _signbit(m: Emitter, x: Element) -> Element:
    return (m.copysign(1, x) if m.dtype.is_floating_point else x) < 0


def _isinf(m: Emitter, x: Element) -> Element:
    return m.abs(x) == math.inf if m.dtype.is_floating_point else x != x


def _gelu_tanh(m: Emitter, x: Element) -> Element:
    # (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and loses nothing in the left tail.
    scale = -2 * math.sqrt(2 / math.pi)
    return x / (1 + m.exp(x * (x * x * (scale * 0.044715) + scale)))


def _threefry(m: Emitter, *words: Element) -> Element:
    left, right = (partial(m.primitive, f"bitwise_{side}_shift") for side in ("left", "right"))
    return threefry(left, right, *words)


def _float(
    name: str, expansion: Expansion | None = None, arity: int = 1, cost: int = 8
) -> Pointwise:
    return Pointwise(name, arity, Promotion.TO_FLOAT, expansion=expansion, cost=cost)


def _test(name: str, arity: int, expansion: Expansion | None = None) -> Pointwise:
    return Pointwise(name, arity, Promotion.TO_BOOL, expansion=expansion)


_FUNCTIONS = (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "erf", "erfc", "lgamma"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh"),
    *("asinh", "acosh", "atanh"),
)
DIVISIONS = ("floor_divide", "trunc_div", "remainder", "fmod")
"""On integers, they fail for a divisor of 0."""
ROUNDINGS = ("floor", "ceil", "trunc", "round")

_ROWS = (
    Pointwise("add", 2, expansion=_on_bools(lambda a, b: a | b, "add"), exact_scalars=True),
    Pointwise("sub", 2, accepts="if", exact_scalars=True),
    Pointwise("mul", 2, expansion=_on_bools(lambda a, b: a & b, "mul"), exact_scalars=True),
    Pointwise("div", 2, Promotion.TO_FLOAT, exact_scalars=True, cost=3),
    Pointwise("trunc_div", 2, accepts="if", expansion=_trunc_div, exact_scalars=True, cost=8),
    Pointwise(
        "floor_divide", 2, accepts="if", expansion=_floor_divide, exact_scalars=True, cost=16
    ),
    Pointwise("fmod", 2, accepts="if", expansion=_fmod, cost=8),
    Pointwise("remainder", 2, accepts="if", expansion=_remainder, cost=12),
    Pointwise("pow", 2, accepts="if", expansion=_pow, cost=12),
    Pointwise("neg", 1, accepts="if"),
    Pointwise("abs", 1, accepts="if", expansion=_abs),
    Pointwise("sign", 1, expansion=_sign, cost=2),
    Pointwise("square", 1, accepts="if", expansion=lambda m, x: x * x),
    Pointwise("frac", 1, accepts="f", expansion=lambda m, x: x - m.trunc(x)),
    Pointwise("maximum", 2, expansion=_on_bools(lambda a, b: a | b, "maximum")),
    Pointwise("minimum", 2, expansion=_on_bools(lambda a, b: a & b, "minimum")),
    Pointwise("fmax", 2, expansion=lambda m, a, b: m.where((a != a) | (b > a), b, a)),
    Pointwise("fmin", 2, expansion=lambda m, a, b: m.where((a != a) | (b < a), b, a)),
    Pointwise("where", 3),
    *(Pointwise(name, 1, accepts="if", expansion=_on_floats(name)) for name in ROUNDINGS),
    *(_float(name) for name in _FUNCTIONS),
    _float("sqrt", cost=3),
    _float("rsqrt", cost=5),
    _float("reciprocal", lambda m, x: 1 / x, cost=3),
    _float("atan2", arity=2),
    _float("copysign", arity=2, cost=1),
    Pointwise("hypot", 2, accepts="f", cost=8),
    _float("sigmoid", lambda m, x: 1 / (1 + m.exp(-x)), cost=11),
    Pointwise("relu", 1, accepts="if", expansion=lambda m, x: m.where(x < 0, 0, x)),
    Pointwise("silu", 1, accepts="f", expansion=lambda m, x: x / (1 + m.exp(-x)), cost=11),
    Pointwise(
        "gelu",
        1,
        accepts="f",
        expansion=lambda m, x: x * 0.5 * (1 + m.erf(x * math.sqrt(0.5))),
        cost=12,
    ),
    Pointwise("gelu_tanh", 1, accepts="f", expansion=_gelu_tanh, cost=14),
    _test("eq", 2),
    _test("ne", 2),
    _test("lt", 2, _on_bools(lambda a, b: ~a & b, "lt")),
    _test("le", 2, _on_bools(lambda a, b: ~a | b, "le")),
    _test("gt", 2, lambda m, a, b: b < a),
    _test("ge", 2, lambda m, a, b: b <= a),
    _test("isnan", 1, lambda m, x: x != x),
    _test("isinf", 1, _isinf),
    _test("isfinite", 1, lambda m, x: (x == x) & ~m.isinf(x)),
    _test("signbit", 1, _signbit),
    Pointwise("logical_and", 2, Promotion.LOGICAL, expansion=lambda m, a, b: a & b),
    Pointwise("logical_or", 2, Promotion.LOGICAL, expansion=lambda m, a, b: a | b),
    Pointwise("logical_xor", 2, Promotion.LOGICAL, expansion=lambda m, a, b: a ^ b),
    Pointwise("logical_not", 1, Promotion.LOGICAL, expansion=lambda m, x: ~x),
    Pointwise("bitwise_and", 2, accepts="bi"),
    Pointwise("bitwise_or", 2, accepts="bi"),
    Pointwise("bitwise_xor", 2, accepts="bi"),
    Pointwise("bitwise_not", 1, accepts="bi"),
    Pointwise("bitwise_left_shift", 2, accepts="i", expansion=_shift("bitwise_left_shift")),
    Pointwise("bitwise_right_shift", 2, accepts="i", expansion=_shift("bitwise_right_shift")),
)

OF_TORCH = {row.name: row for row in _ROWS}
"""The rows that torch has too."""
POINTWISE = OF_TORCH | {
    "threefry": Pointwise("threefry", 4, accepts="i", expansion=_threefry, cost=60)
}

MATH_FUNCTIONS = frozenset({*_FUNCTIONS, "atan2", "hypot", "pow", "fmod"})
"""The primitives that are library functions on floats. `pow` and `fmod` also take integers."""

PRIMITIVES = MATH_FUNCTIONS | {
    *("add", "sub", "mul", "neg", "maximum", "minimum", "where", "eq", "ne", "lt", "le"),
    *("div", "abs", "sqrt", "rsqrt", "copysign", *ROUNDINGS),  # floats; `round` ties to even
    *("trunc_div", "bitwise_left_shift", "bitwise_right_shift"),  # integers
    *("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not"),  # integers and bools
}
"""What each back end implements. `maximum` and `minimum` propagate NaN."""
