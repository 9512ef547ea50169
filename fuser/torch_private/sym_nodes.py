"""What C++ asks of a symbolic number."""

import math
from collections.abc import Callable
from typing import Any, Self


def wants_plain_numbers(error: RuntimeError) -> bool:
    """Whether a kernel or a binding that was not written for symbolic ints has met one."""
    return any(text in str(error) for text in ("only concrete integers", "found type 'Int'"))


def _operation(op: str) -> Callable[..., Any]:
    return lambda self, *others: self.table(op, self, *others)


def _divide(self: Any, divisor: Any) -> object:
    """In C++ a division by zero gives an infinity or NaN, where Python's raises."""
    table = self.table
    is_zero = table("eq", divisor, 0)
    quotient = table("div", self, table("where", is_zero, 1.0, divisor))
    return table("where", is_zero, table("mul", self, math.inf), quotient)


class SymbolicNode:
    """What C++ asks of the `node` of a `torch.SymInt`, in terms of a `Term` and its table."""

    table: Any
    value: Any
    fixed: bool
    shape_env = expr = None

    add, sub, mul, mod = map(_operation, ("add", "sub", "mul", "remainder"))
    truediv = float_truediv = int_truediv = _divide
    floordiv = int_floordiv = _operation("floor_divide")
    pow = float_pow = _operation("pow")
    eq, ne, gt, lt, le, ge = map(_operation, ("eq", "ne", "gt", "lt", "le", "ge"))
    sym_min, sym_max, sym_ite = map(_operation, ("minimum", "maximum", "where"))
    sym_and, sym_or, sym_not = map(_operation, ("logical_and", "logical_or", "logical_not"))
    and_, or_ = sym_and, sym_or
    ceil, floor, neg, sym_float = map(_operation, ("ceil", "floor", "neg", "float"))

    def clone(self) -> Self:
        return self

    def wrap_int(self, number: object) -> object:
        return self.table.constant(number)

    wrap_float = wrap_bool = wrap_int

    def is_int(self) -> bool:
        return type(self.value) is int

    def is_float(self) -> bool:
        return type(self.value) is float

    def is_bool(self) -> bool:
        return type(self.value) is bool

    def is_nested_int(self) -> bool:
        return False

    def is_constant(self) -> bool:
        return self.fixed

    def is_symbolic(self) -> bool:
        return not self.is_constant()

    def has_hint(self) -> bool:
        return not self.table.is_from_data(self)

    def maybe_as_int(self) -> object:
        return self.value if self.is_constant() else None

    def guard_int(self, *place: object) -> object:
        return self.table.decide(self)

    guard_float = int_ = bool_ = guard_int

    def guard_bool(self, *place: object) -> object:
        return self.table.branch(self)

    guard_size_oblivious = guard_bool

    def expect_true(self, *place: object) -> object:
        return self.table.expect(self)

    def statically_known_true(self, *place: object) -> bool:
        return self.is_constant() and bool(self.value)

    # With these two, C++ asks whether it may leave a path that suits all sizes. Staying on that
    # path needs no guard.
    def guard_or_false(self, *place: object) -> bool:
        return self.has_hint() and bool(self.value and self.table.decide(self))

    def guard_or_true(self, *place: object) -> bool:
        return not self.has_hint() or bool(self.value or self.table.decide(self))

    def _graph_repr(self) -> object:
        return repr(self.value)

    str = _graph_repr
