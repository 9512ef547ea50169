"""Whether a number fits the type that it is converted to, by eager's rules."""

import math
from collections.abc import Sequence

import torch

from concretize.errors import ArgumentError, FuserError
from concretize.graph.ir import DTYPES, HALVES, dtype_name
from concretize.graph.leniency import FILLS_TRUNCATE_FIRST
from concretize.symbolic.conditions import Clause, either, eq, ge, le
from concretize.symbolic.poly import ONE, ZERO, Poly
from concretize.symbolic.symbols import Definition
from concretize.walk.decisions import Decisions


def _limits(dtype: torch.dtype) -> tuple[float, float]:
    info = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return info.min, info.max


def _misfit(walk: Decisions, value: Poly, dtype: torch.dtype) -> FuserError:
    return walk.error(f"{walk.value(value)} does not fit {dtype_name(dtype)}", ArgumentError)


def check_int(walk: Decisions, value: Poly, dtype: torch.dtype, unless: Clause = ()) -> None:
    low, high = map(int, _limits(dtype))
    low = low or -high  # a negative int wraps into an unsigned type
    if not walk.requires(either(ge(value, low), unless), either(le(value, high), unless)):
        raise _misfit(walk, value, dtype)


def _checked_float(walk: Decisions, value: Poly, dtype: torch.dtype, surplus: Poly) -> Poly:
    """`value`, as a symbol that the host fails to compute unless it fits or `surplus` is 0.

    The test is kept out of the guard, whose conditions warm-up must be able to solve.
    """
    symbols, apply = walk.symbols, walk.symbols.apply
    least, most = _limits(dtype)
    if (literal := symbols.literal(value)) is not None and least <= literal <= most:
        return value
    low, high = symbols.number(least), symbols.number(most)
    if dtype.is_floating_point:
        size, infinity = apply("abs", value), symbols.number(math.inf)
        overflows = apply("logical_and", apply("lt", high, size), apply("lt", size, infinity))
        fits = apply("logical_not", overflows)
    else:
        below = apply("lt", value, high + 1) if FILLS_TRUNCATE_FIRST else apply("le", value, high)
        fits = apply("logical_and", apply("le", low, value), below)
    if fits == ONE or surplus == ZERO:
        return value
    if surplus.constant is None:
        fits = apply("logical_or", fits, apply("eq", surplus, ZERO))
    if not walk.value(fits):
        walk.unusable = [value, surplus]
        raise _misfit(walk, value, dtype)
    divided = Definition("div", (value, fits))  # by True, or else by zero
    return symbols.define(divided, walk.value(value), symbols.text(value))


def checked_fill(
    walk: Decisions, value: Poly, is_float: bool, dtype: torch.dtype, shape: Sequence[Poly]
) -> Poly:
    """The number to fill a tensor with, in place of `value`."""
    if dtype not in DTYPES:  # the empty result of a call
        return value
    # Eager lets a number overflow a half type where it fills a single element.
    surplus = sum(shape, ZERO) - len(shape) if dtype in HALVES and ZERO not in shape else ONE
    if is_float:
        unlimited = dtype in (torch.bool, torch.float64)
        return value if unlimited else _checked_float(walk, value, dtype, surplus)
    if dtype is not torch.bool and _limits(dtype)[1] < 2**63:
        check_int(walk, value, dtype, eq(surplus, 0))
    return value
