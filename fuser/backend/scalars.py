"""Arithmetic on symbolic numbers, as FX nodes and as SymPy expressions, in a fusion's ops."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch

from concretize.symbolic.expr import Expr, fold, given
from concretize.symbolic.operations import SCALAR_OPS
from fuser.aten import Unsupported
from fuser.backend.expressions import UnknownSymbol, read_sympy
from fuser.builder.ops import Ops
from fuser.torch_private.compiler.symbols import math_function

_OPERATORS: dict[object, str] = {
    **{getattr(operator, name): name for name in ("add", "sub", "mul", "neg", "abs")},
    **{getattr(operator, name): name for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    operator.truediv: "div",
    operator.floordiv: "floor_divide",
    operator.mod: "remainder",
    operator.lshift: "bitwise_left_shift",
    operator.rshift: "bitwise_right_shift",
    operator.xor: "bitwise_xor",
    math.floor: "floor",
    math.ceil: "ceil",
    math.trunc: "trunc",
    torch.sym_int: "trunc",
    torch.sym_float: "float",
    torch.sym_min: "minimum",
    torch.sym_max: "maximum",
    torch.sym_not: "logical_not",
    torch.sym_ite: "where",
    **{function: name for name in SCALAR_OPS if (function := math_function(name)) is not None},
}
_FORMULAS: dict[object, Callable[..., Any]] = {
    operator.and_: operator.and_,
    operator.or_: operator.or_,
    operator.pow: operator.pow,
    torch.sym_sum: lambda *terms: sum(terms[0] if isinstance(terms[0], Sequence) else terms),
}


def is_arithmetic(target: object) -> bool:
    return target in _OPERATORS or target in _FORMULAS


def lower_arithmetic(ops: Ops, target: object, args: Sequence[Any]) -> object:
    if target in _FORMULAS:
        return _FORMULAS[target](*args)
    return ops.recorder.pointwise(_OPERATORS[target], *args)


def lower_expression(ops: Ops, expression: sympy.Expr, known: Callable[[sympy.Expr], Any]) -> Any:
    """`known` gives the value of any part that the fusion has already, or else None."""
    found: dict[Expr, object] = {}

    def as_input(part: sympy.Basic) -> Expr | None:
        if (value := known(part)) is None:
            return None
        number = given(len(found))
        found[number] = value
        return number

    def lowered(part: Expr, operands: list[Any]) -> object:
        if part.op == "python":
            raise Unsupported(f"the size {part.attr} is not known before it runs")
        return part.attr if part.op == "constant" else ops.recorder.pointwise(part.op, *operands)

    try:
        return fold([read_sympy(expression, as_input)], lowered, found)[0]
    except UnknownSymbol as error:
        raise Unsupported(f"the size {error} is not known before it runs") from None
