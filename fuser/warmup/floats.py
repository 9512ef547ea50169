"""Formulas over a range of floats, whose variable is a float's rank.

Rounding keeps order, so `x * 3 - 1` never falls as `x` grows. A test of it therefore changes its
answer at one rank, and bisection finds that rank exactly.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import z3

from concretize.graph.pointwise import ROUNDINGS
from concretize.symbolic.operations import COMPARISONS, SCALAR_OPS
from fuser.warmup.ranges import Range

_KEEP_ORDER = ("add", "sub", "mul", "neg", "float", "minimum", "maximum", "sqrt", "exp", "log")
_MOST_STEPS = 256


class Monotone(NamedTuple):
    """A function of one range that only rises, or only falls."""

    source: Range
    variable: z3.ArithRef
    at: Callable[[int], Any]
    """Its value at a rank."""
    is_bare: bool = False

    @staticmethod
    def of(source: Range, variable: z3.ArithRef) -> "Monotone":
        return Monotone(source, variable, source.value_at, True)

    def _where(self, holds: Callable[[Any], object]) -> z3.BoolRef:
        """Of a test that changes its answer at most once."""
        low, high = self.source.ranks
        first = bool(holds(self.at(low)))
        if first == bool(holds(self.at(high))):
            return z3.BoolVal(first)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if bool(holds(self.at(middle))) == first else (low, middle)
        return self.variable <= low if first else self.variable >= high

    def compared(self, op: str, number: Any) -> z3.BoolRef:
        if op in ("eq", "ne"):
            equal = z3.And(self.compared("le", number), self.compared("ge", number))
            return equal if op == "eq" else z3.Not(equal)
        return self._where(lambda value: SCALAR_OPS[op].evaluate(value, number))

    def _whole(self) -> z3.ArithRef | None:
        low, high = sorted(int(self.at(rank)) for rank in self.source.ranks)
        if high - low > _MOST_STEPS:
            return None
        steps = (z3.If(self.compared("gt", step), 1, 0) for step in range(low, high))
        return sum(steps, z3.IntVal(low))

    def apply(self, op: str, operands: Sequence[Any]) -> Any:
        """It is one of the operands, and the others are constants. None if there is no formula."""
        if not all(x is self or isinstance(x, int | float) for x in operands):
            return None

        def value(own: Any) -> Any:
            return SCALAR_OPS[op].evaluate(*(own if x is self else x for x in operands))

        if op in ("eq", "ne"):
            return self.compared(op, next(x for x in operands if x is not self))
        if op in COMPARISONS:
            return self._where(value)
        if op == "float":
            return self
        ends = [self.at(rank) for rank in self.source.ranks]
        has_one_sign = min(ends) > 0 or max(ends) < 0
        is_quotient = op == "div" and (operands[0] is self or has_one_sign)
        if not (
            op in _KEEP_ORDER or op in ROUNDINGS or is_quotient or (op == "abs" and has_one_sign)
        ):
            return None
        try:
            if not all(math.isfinite(value(end)) for end in ends):
                return None
        except (ArithmeticError, ValueError):
            return None
        result = Monotone(self.source, self.variable, lambda rank: value(self.at(rank)))
        return result._whole() if op in ROUNDINGS else result
