"""Numbers at one point of the ranges, each with the formula that gives it at other points.

Where the solver cannot follow an op, such as a square root, the result is a constant that holds
only while the ranges behind it are *held* at this point. That is slower, and still complete.
"""

from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any, NamedTuple

import z3

from concretize.graph.scalars import SCALAR_OPS
from fuser.warmup.ranges import Range

Formula = Any
_NONE: frozenset[Range] = frozenset()
_EXACT_FLOATS = 2**53


class Quantity(NamedTuple):
    value: Any
    formula: Formula = None
    """A z3 integer or bool, or None if the value does not vary while `held` are held."""
    ranges: frozenset[Range] = _NONE
    held: frozenset[Range] = _NONE
    divisor: Formula = None
    """If given, it is a float: the nearest to `formula / divisor`."""

    @property
    def number(self) -> Formula:
        if self.formula is None:
            return z3.IntVal(int(self.value))
        return z3.If(self.formula, 1, 0) if z3.is_bool(self.formula) else self.formula

    @property
    def truth(self) -> Formula:
        if self.formula is None:
            return z3.BoolVal(bool(self.value))
        return self.formula if z3.is_bool(self.formula) else self.formula != 0


def _floor_divide(a: Formula, b: Formula) -> Formula:
    """z3's own division leaves a remainder that is never negative."""
    if z3.is_int_value(b):
        return a / b if b.as_long() > 0 else -a / z3.IntVal(-b.as_long())
    return z3.If(b > 0, a / b, -a / -b)


def _remainder(a: Formula, b: Formula) -> Formula:
    return a % b if z3.is_int_value(b) and b.as_long() > 0 else a - b * _floor_divide(a, b)


def _minimum(a: Formula, b: Formula) -> Formula:
    return z3.If(a < b, a, b)


def _maximum(a: Formula, b: Formula) -> Formula:
    return z3.If(a > b, a, b)


def _slice_length(start: Quantity, stop: Quantity, step: Quantity, extent: Quantity) -> Formula:
    n, pace = extent.number, z3.IntVal(1) if step.value is None else step.number

    def length(low: Formula, high: Formula, sign: int) -> Formula:
        first, last = (
            default
            if i.value is None
            else z3.If(i.number < 0, _maximum(i.number + n, low), _minimum(i.number, high))
            for i, default in zip((start, stop), (low, high)[::sign])
        )
        span = sign * (last - first)
        return z3.If(span > 0, (span - 1) / (sign * pace) + 1, 0)

    return z3.simplify(
        z3.If(pace > 0, length(z3.IntVal(0), n, 1), length(z3.IntVal(-1), n - 1, -1))
    )


_ROUNDINGS: dict[str, Callable[[Formula, Formula], Formula]] = {
    "floor": _floor_divide,
    "ceil": lambda a, b: -_floor_divide(-a, b),
    "trunc": lambda a, b: z3.If((a < 0) == (b < 0), _floor_divide(a, b), -_floor_divide(-a, b)),
}
_ON_NUMBERS: dict[str, Callable[..., Formula]] = {
    **{op: SCALAR_OPS[op].evaluate for op in ("add", "sub", "mul", "neg")},
    **{op: SCALAR_OPS[op].evaluate for op in ("eq", "ne", "lt", "le", "gt", "ge")},
    **dict.fromkeys((*_ROUNDINGS, "round", "float"), lambda a: a),
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "abs": lambda a: z3.If(a < 0, -a, a),
    "minimum": _minimum,
    "maximum": _maximum,
}
_ON_QUANTITIES: dict[str, Callable[..., Formula]] = {
    "logical_and": lambda a, b: z3.And(a.truth, b.truth),
    "logical_or": lambda a, b: z3.Or(a.truth, b.truth),
    "logical_not": lambda a: z3.Not(a.truth),
    "where": lambda test, a, b: z3.If(test.truth, a.number, b.number),
    "slice_length": _slice_length,
}


def _is_whole(x: Quantity) -> bool:
    if isinstance(x.value, float):
        return x.divisor is None and x.value.is_integer() and abs(x.value) < _EXACT_FLOATS
    return x.value is None or isinstance(x.value, int)


def _translate(op: str, operands: tuple[Quantity, ...]) -> tuple[Formula, Formula] | None:
    """The formula and its divisor, if they are exact."""
    first, last = operands[0], operands[-1]
    if first.divisor is not None and op in _ROUNDINGS:
        return _ROUNDINGS[op](first.formula, first.divisor), None
    if op == "mul":
        for whole, scale in (operands, operands[::-1]):
            if _is_whole(whole) and scale.formula is None and scale.value in (0.5, 0.25, 0.125):
                return whole.number, z3.IntVal(int(1 / scale.value))
    if not all(map(_is_whole, operands)):
        return None
    if op == "div":
        return first.number, last.number
    if op in _ON_NUMBERS:
        return _ON_NUMBERS[op](*(x.number for x in operands)), None
    return (_ON_QUANTITIES[op](*operands), None) if op in _ON_QUANTITIES else None


def opaque(value: Any, operands: Iterable[Quantity]) -> Quantity:
    """The result of a function that the solver cannot see into."""
    ranges = _NONE.union(*(x.ranges for x in operands))
    return Quantity(value, None, ranges, ranges)


def apply(op: str, *given: Quantity | int) -> Quantity:
    """A row of the table of scalar ops."""
    operands = tuple(x if isinstance(x, Quantity) else Quantity(x) for x in given)
    value = SCALAR_OPS[op].evaluate(*(x.value for x in operands))
    varies = any(x.formula is not None for x in operands)
    found = _translate(op, operands) if varies else None
    if found is None:
        return opaque(value, operands)
    ranges = _NONE.union(*(x.ranges for x in operands))
    return Quantity(value, found[0], ranges, _NONE.union(*(x.held for x in operands)), found[1])


def fold(op: str, operands: Iterable[Quantity], identity: int) -> Quantity:
    listed = list(operands)
    return reduce(lambda a, b: apply(op, a, b), listed) if listed else Quantity(identity)


def all_of(conditions: Iterable[Quantity]) -> Quantity:
    listed = list(conditions)
    varying = [x.truth for x in listed if x.formula is not None or not x.value]
    return Quantity(
        all(x.value for x in listed),
        z3.And(varying) if varying else None,
        _NONE.union(*(x.ranges for x in listed)),
        _NONE.union(*(x.held for x in listed)),
    )
