"""The rows of the op table that compute on Python numbers, on the host."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

NAMESPACE: dict[str, Any] = {"math": math}
"""The globals that the templates need."""


@dataclass(frozen=True)
class ScalarOp:
    template: str
    """Python, with `{0}`, `{1}` and so on for operands that need no brackets."""
    kind: str | None = None
    """The result's kind (b, i or f). By default a float if any operand is, and else an int."""

    @cached_property
    def arity(self) -> int:
        return sum(f"{{{position}}}" in self.template for position in range(4))

    @cached_property
    def evaluate(self) -> Callable[..., Any]:
        names = "abcd"[: self.arity]
        function: Callable[..., Any] = eval(
            f"lambda {', '.join(names)}: {self.template.format(*names)}", NAMESPACE
        )
        return function


_MATH = ("sqrt", "exp", "log", "log2", "sin", "cos", "tan", "tanh")

SCALAR_OPS = {
    "add": ScalarOp("{0} + {1}"),
    "sub": ScalarOp("{0} - {1}"),
    "mul": ScalarOp("{0} * {1}"),
    "div": ScalarOp("{0} / {1}", "f"),
    "floor_divide": ScalarOp("{0} // {1}"),
    "remainder": ScalarOp("{0} % {1}"),
    "pow": ScalarOp("math.pow({0}, {1})", "f"),
    "neg": ScalarOp("-{0}"),
    "abs": ScalarOp("abs({0})"),
    "minimum": ScalarOp("min({0}, {1})"),
    "maximum": ScalarOp("max({0}, {1})"),
    "where": ScalarOp("{1} if {0} else {2}"),
    "floor": ScalarOp("math.floor({0})", "i"),
    "ceil": ScalarOp("math.ceil({0})", "i"),
    "trunc": ScalarOp("int({0})", "i"),
    "round": ScalarOp("round({0})", "i"),
    "float": ScalarOp("float({0})", "f"),
    "rsqrt": ScalarOp("1 / math.sqrt({0})", "f"),
    "reciprocal": ScalarOp("1 / {0}", "f"),
    **{name: ScalarOp(f"math.{name}({{0}})", "f") for name in _MATH},
    "eq": ScalarOp("{0} == {1}", "b"),
    "ne": ScalarOp("{0} != {1}", "b"),
    "lt": ScalarOp("{0} < {1}", "b"),
    "le": ScalarOp("{0} <= {1}", "b"),
    "gt": ScalarOp("{0} > {1}", "b"),
    "ge": ScalarOp("{0} >= {1}", "b"),
    "logical_and": ScalarOp("bool({0} and {1})", "b"),
    "logical_or": ScalarOp("bool({0} or {1})", "b"),
    "logical_not": ScalarOp("not {0}", "b"),
    "bitwise_and": ScalarOp("{0} & {1}", "i"),
    "bitwise_or": ScalarOp("{0} | {1}", "i"),
    "bitwise_xor": ScalarOp("{0} ^ {1}", "i"),
    "bitwise_left_shift": ScalarOp("{0} << {1}", "i"),
    "bitwise_right_shift": ScalarOp("{0} >> {1}", "i"),
    "slice_length": ScalarOp("len(range({3})[{0}:{1}:{2}])", "i"),
}
