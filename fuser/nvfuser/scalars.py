"""Pointwise ops on scalars alone, with C's meanings, where the host can compute them."""

import math
from collections.abc import Callable
from typing import Any

import torch

from concretize.graph.pointwise import ROUNDINGS
from concretize.symbolic.operations import COMPARISONS
from fuser.builder.ops import Ops
from fuser.builder.values import Scalar

Rule = Callable[..., Any]
"""Takes `ops` and operands of the op's type."""


def _same(*names: str) -> dict[str, Rule]:
    return {name: lambda ops, *x, name=name: ops.recorder.pointwise(name, *x) for name in names}


def _quotient(ops: Ops, a: Scalar, b: Scalar) -> Scalar:
    """Rounded towards zero."""
    size = abs(a) // abs(b)
    return ops.where((a < 0) != (b < 0), -size, size)


def _ratio(ops: Ops, a: Scalar, b: Scalar) -> Scalar:
    """Python's raises for a divisor of 0."""
    return ops.where(b == 0, a * math.inf, a / ops.where(b == 0, 1.0, b))


def _root(ops: Ops, x: Scalar) -> Scalar:
    return ops.where(x < 0, math.nan, ops.sqrt(abs(x)))


def _rounding(name: str) -> Rule:
    """Python's gives an int, which an infinity or NaN is not."""

    def rule(ops: Ops, x: Scalar) -> Scalar:
        is_whole = ops.logical_not(abs(x) < 2.0**52)
        rounded = ops.recorder.pointwise(name, ops.where(is_whole, 0.0, x))
        result: Scalar = ops.where(is_whole, x, ops.cast(rounded, torch.float64))
        return result

    return rule


_ANY = _same(*COMPARISONS, "where")
_ARITHMETIC = _ANY | _same("add", "sub", "mul", "neg", "abs")
_BITS = ("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_left_shift", "bitwise_right_shift")

ON_BOOLS = _ANY | _same("logical_and", "logical_or", "logical_not")
ON_INTEGERS: dict[str, Rule] = {
    **_ARITHMETIC,
    **_same("minimum", "maximum", "remainder", *_BITS),
    **dict.fromkeys(ROUNDINGS, lambda ops, x: x),
    **dict.fromkeys(("mod", "fmod"), lambda ops, a, b: a - b * _quotient(ops, a, b)),
    "div": _quotient,
    "signbit": lambda ops, x: x < 0,
}
ON_FLOATS: dict[str, Rule] = {
    **_ARITHMETIC,
    **{name: _rounding(name) for name in ROUNDINGS},
    "div": _ratio,
    "truediv": _ratio,
    "reciprocal": lambda ops, x: _ratio(ops, ops.recorder.value(1.0), x),
    "sqrt": _root,
    "rsqrt": lambda ops, x: _ratio(ops, ops.recorder.value(1.0), _root(ops, x)),
}
ON_HOST: tuple[dict[str, Rule], ...] = (ON_BOOLS, ON_INTEGERS, ON_FLOATS, {})
"""By the `kind` of the operands."""
