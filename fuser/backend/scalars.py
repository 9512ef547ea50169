"""Arithmetic on symbolic numbers, as FX nodes and as SymPy expressions, in a fusion's ops."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import sympy
import torch

from concretize.graph.scalars import SCALAR_OPS
from fuser.aten import Unsupported
from fuser.builder.ops import Ops

_OPERATORS: dict[Any, str] = {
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
    **{
        function: name
        for name in SCALAR_OPS
        if (function := getattr(torch, f"_sym_{name}", None)) is not None
    },
}
_FORMULAS: dict[Any, Callable[..., Any]] = {
    operator.and_: operator.and_,
    operator.or_: operator.or_,
    operator.pow: operator.pow,
    torch.sym_sum: lambda *terms: sum(terms[0] if isinstance(terms[0], Sequence) else terms),
}

_FUNCTIONS = {
    "Add": "add",
    "Mul": "mul",
    "Min": "minimum",
    "Max": "maximum",
    "FloorDiv": "floor_divide",
    "CleanDiv": "floor_divide",
    "Mod": "remainder",
    "PythonMod": "remainder",
    "IntTrueDiv": "div",
    "FloatTrueDiv": "div",
    "Abs": "abs",
    "ToFloat": "float",
    "TruncToInt": "trunc",
    "FloorToInt": "floor",
    "CeilToInt": "ceil",
}
"""By the names of SymPy's classes, and of those that torch adds."""


def is_arithmetic(target: Any) -> bool:
    return target in _OPERATORS or target in _FORMULAS


def lower_arithmetic(ops: Ops, target: Any, args: Sequence[Any]) -> Any:
    if target in _FORMULAS:
        return _FORMULAS[target](*args)
    return ops.recorder.pointwise(_OPERATORS[target], *args)


def lower_expression(ops: Ops, expression: sympy.Expr, known: Callable[[sympy.Expr], Any]) -> Any:
    """`known` gives the value of any part that the fusion has already, or else None."""
    values: dict[sympy.Expr, Any] = {}
    pending = [expression]
    while pending:
        part = pending.pop()
        if part.is_Integer or part.is_Float:
            values[part] = int(part) if part.is_Integer else float(part)
        elif (value := known(part)) is not None:
            values[part] = value
        elif missing := [arg for arg in part.args if arg not in values]:
            pending += [part, *missing]
        else:
            values[part] = _combine(ops, part, [values[arg] for arg in part.args])
    return values[expression]


def _combine(ops: Ops, part: sympy.Expr, operands: list[Any]) -> Any:
    if part.is_Pow and type(operands[1]) is int and 0 <= operands[1] <= 8:
        return ops.pow(*operands)
    if type(part).__name__ == "SliceLength":
        start, stop, extent = operands
        return ops.recorder.pointwise("slice_length", start, stop, 1, extent)
    name = _FUNCTIONS.get(type(part).__name__)
    if name is None:
        raise Unsupported(f"the size {part} is not known before it runs")
    if len(operands) == 1:
        return ops.recorder.pointwise(name, operands[0])
    return reduce(lambda a, b: ops.recorder.pointwise(name, a, b), operands)
