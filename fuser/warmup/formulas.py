"""Reads an `Expr` over the ranges as a formula for z3."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import z3

from concretize.symbolic.expr import Expr, evaluate, fold
from concretize.symbolic.operations import COMPARISONS, SCALAR_OPS
from fuser.warmup.floats import Monotone
from fuser.warmup.ranges import Point, Range, ranges_of

Formula: TypeAlias = z3.ExprRef

_EXACT_FLOATS = 2**53
_EXACT_SCALES = (0.5, 0.25, 0.125)


class _Fixed(NamedTuple):
    """A constant, or the value at one point of what z3 cannot follow."""

    value: object


class _Quotient(NamedTuple):
    """The float that is nearest to it."""

    dividend: Formula
    divisor: Formula


_Reading: TypeAlias = Formula | _Fixed | _Quotient | Monotone


def _number(reading: _Reading) -> Formula:
    if isinstance(reading, _Fixed):
        assert isinstance(reading.value, int | float)
        return z3.IntVal(int(reading.value))
    return z3.If(reading, 1, 0) if z3.is_bool(reading) else reading


def _truth(reading: _Reading) -> Formula:
    if isinstance(reading, _Fixed):
        return z3.BoolVal(bool(reading.value))
    if isinstance(reading, _Quotient):
        return reading.dividend != 0
    if isinstance(reading, Monotone):
        return reading.compared("ne", 0)
    return reading if z3.is_bool(reading) else reading != 0


def _is_none(reading: _Reading) -> bool:
    return isinstance(reading, _Fixed) and reading.value is None


def _is_whole(reading: _Reading) -> bool:
    if not isinstance(reading, _Fixed):
        return not isinstance(reading, _Quotient | Monotone)
    if isinstance(reading.value, float):
        return reading.value.is_integer() and abs(reading.value) < _EXACT_FLOATS
    return isinstance(reading.value, int)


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


def _slice_length(start: _Reading, stop: _Reading, step: _Reading, extent: _Reading) -> Formula:
    n, pace = _number(extent), z3.IntVal(1) if _is_none(step) else _number(step)

    def length(low: Formula, high: Formula, sign: int) -> Formula:
        def clamped(index: Formula) -> Formula:
            return z3.If(index < 0, _maximum(index + n, low), _minimum(index, high))

        first, last = (
            default if _is_none(bound) else clamped(_number(bound))
            for bound, default in zip((start, stop), (low, high)[::sign])
        )
        span = sign * (last - first)
        return z3.If(span > 0, (span - 1) / (sign * pace) + 1, 0)

    return z3.simplify(
        z3.If(pace > 0, length(z3.IntVal(0), n, 1), length(z3.IntVal(-1), n - 1, -1))
    )


def _on_numbers(function: Callable[..., _Reading]) -> Callable[..., _Reading]:
    return lambda *operands: function(*map(_number, operands))


_ROUNDINGS: dict[str, Callable[[Formula, Formula], Formula]] = {
    "floor": _floor_divide,
    "ceil": lambda a, b: -_floor_divide(-a, b),
    "trunc": lambda a, b: z3.If((a < 0) == (b < 0), _floor_divide(a, b), -_floor_divide(-a, b)),
}
_ON_WHOLE_NUMBERS: dict[str, Callable[..., _Reading]] = {
    **{op: _on_numbers(SCALAR_OPS[op].evaluate) for op in ("add", "sub", "mul", "neg")},
    **{op: _on_numbers(SCALAR_OPS[op].evaluate) for op in COMPARISONS},
    **dict.fromkeys((*_ROUNDINGS, "round", "float"), _number),
    "div": _on_numbers(_Quotient),
    "floor_divide": _on_numbers(_floor_divide),
    "remainder": _on_numbers(_remainder),
    "abs": _on_numbers(lambda a: z3.If(a < 0, -a, a)),
    "minimum": _on_numbers(_minimum),
    "maximum": _on_numbers(_maximum),
    "logical_and": lambda a, b: z3.And(_truth(a), _truth(b)),
    "logical_or": lambda a, b: z3.Or(_truth(a), _truth(b)),
    "logical_not": lambda a: z3.Not(_truth(a)),
    "where": lambda test, a, b: z3.If(_truth(test), _number(a), _number(b)),
    "slice_length": _slice_length,
}


def _of_floats(op: str, operands: Sequence[_Reading]) -> _Reading | None:
    first, *others = (x for x in operands if not isinstance(x, _Fixed))
    if isinstance(first, Monotone) and not others:
        fixed = [x.value if isinstance(x, _Fixed) else x for x in operands]
        return first.apply(op, fixed) if op in SCALAR_OPS else None
    bare = [x.variable for x in operands if isinstance(x, Monotone) and x.is_bare]
    if op in COMPARISONS and len(bare) == 2:
        return SCALAR_OPS[op].evaluate(*bare)
    return None


def _exactly(op: str, operands: Sequence[_Reading]) -> _Reading | None:
    if any(isinstance(x, Monotone) for x in operands):
        return _of_floats(op, operands)
    if op in _ROUNDINGS and isinstance(operands[0], _Quotient):
        return _ROUNDINGS[op](*operands[0])
    if op == "mul":
        for whole, scale in (operands, operands[::-1]):
            if _is_whole(whole) and isinstance(scale, _Fixed) and scale.value in _EXACT_SCALES:
                return _Quotient(_number(whole), z3.IntVal(2 << _EXACT_SCALES.index(scale.value)))
    are_whole = all(_is_whole(x) or (op == "slice_length" and _is_none(x)) for x in operands)
    return _ON_WHOLE_NUMBERS[op](*operands) if are_whole and op in _ON_WHOLE_NUMBERS else None


class Formulas:
    def __init__(self, ranges: Iterable[Range]) -> None:
        self.variables: Mapping[Range, Formula] = {
            varying: z3.Int(f"r{number}") for number, varying in enumerate(ranges)
        }
        self._known: dict[Expr, _Reading] = {
            r.expr: Monotone.of(r, v) if r.has_floats else v for r, v in self.variables.items()
        }

    def _read(self, roots: Sequence[Expr], point: Point) -> tuple[list[_Reading], list[Range]]:
        """Also gives the ranges whose values at `point` it had to use."""
        values: dict[Expr, object] = {}
        unfollowed: list[Expr] = []
        only_here: set[Expr] = set()

        def reading(part: Expr, operands: list[_Reading]) -> _Reading:
            if part.op == "constant":
                return _Fixed(part.attr)
            varies = not all(isinstance(operand, _Fixed) for operand in operands)
            found = _exactly(part.op, operands) if varies else None
            if found is None or not only_here.isdisjoint(part.args):
                only_here.add(part)
            if found is None:
                unfollowed.append(part)
                return _Fixed(*evaluate([part], point, values))
            return found

        try:
            return fold(roots, reading, self._known), ranges_of(unfollowed)
        finally:
            for part in only_here:
                self._known.pop(part, None)

    def unfollowed(self, roots: Sequence[Expr], point: Point) -> list[Range]:
        """The ranges that pass through an op which has no formula, such as a square root."""
        return self._read(roots, point)[1]

    def truth(self, condition: Expr) -> Formula:
        """Of a condition that has no `unfollowed` range."""
        return _truth(self._read([condition], {})[0][0])
