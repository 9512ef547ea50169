"""Reads the SymPy expressions of one of Dynamo's traces as quantities."""

from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch

from concretize.graph.ir import Graph
from fuser.backend.private.regions import Region, Shaped
from fuser.warmup.inputs import Geometry, Input
from fuser.warmup.quantities import Quantity, all_of, apply, fold, opaque

_FOLDS = {
    **{"Add": "add", "Mul": "mul", "Min": "minimum", "Max": "maximum"},
    **{"And": "logical_and", "Or": "logical_or"},
}
_OPS = {
    **{"Equality": "eq", "Unequality": "ne", "Not": "logical_not", "Abs": "abs"},
    **{"StrictLessThan": "lt", "LessThan": "le", "StrictGreaterThan": "gt", "GreaterThan": "ge"},
    **dict.fromkeys(("FloorDiv", "CleanDiv"), "floor_divide"),
    **dict.fromkeys(("Mod", "PythonMod"), "remainder"),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), "div"),
    **{"FloorToInt": "floor", "CeilToInt": "ceil", "TruncToInt": "trunc", "ToFloat": "float"},
    "Where": "where",
}
_MAX_POWER = 8


class DependsOnData(Exception):
    """A symbol has no value until a kernel has run."""


def _number(expression: Any) -> bool | int | float:
    if expression is sympy.true or expression is sympy.false:
        return bool(expression)
    return int(expression) if expression.is_Integer else float(expression)


def _pairs(traced: Any, given: Input, strided: bool) -> Iterator[tuple[Any, Quantity]]:
    if isinstance(traced, Shaped) and isinstance(given, Geometry):
        yield from zip(traced.sizes, given.sizes)
        yield from zip(traced.strides, given.strides) if strided else ()
    elif isinstance(traced, sympy.Basic) and isinstance(given, Quantity):
        yield traced, given


class Symbols:
    def __init__(self, region: Region) -> None:
        self._region = region
        self._known: dict[Any, Quantity] = {}

    def bind(self, traced: Any, given: Input) -> None:
        """A symbol keeps the first value that it is given."""
        offsets = (
            [(traced.offset, given.offset)]
            if isinstance(traced, Shaped) and isinstance(given, Geometry)
            else []
        )
        for expression, quantity in [*_pairs(traced, given, strided=True), *offsets]:
            if expression.is_Symbol:
                self._known.setdefault(expression, quantity)

    def matches(self, traced: Any, given: Input, strided: bool) -> Quantity:
        return all_of(apply("eq", self.read(e), x) for e, x in _pairs(traced, given, strided))

    def _compute(self, expression: Any) -> Quantity:
        if expression.is_Symbol:
            if expression not in self._region.hints:
                raise DependsOnData
            return Quantity(_number(self._region.hints[expression]))
        if not expression.args:
            return Quantity(_number(expression))
        kind, operands = type(expression).__name__, [self._known[x] for x in expression.args]
        if kind in _FOLDS:
            return fold(_FOLDS[kind], operands, 0)
        if kind in _OPS:
            return apply(_OPS[kind], *operands)
        if kind == "SliceLength":
            start, stop, extent = operands
            return apply("slice_length", start, stop, 1, extent)
        if kind in ("Pow", "PowByNatural") and expression.args[1] in range(_MAX_POWER):
            return fold("mul", operands[:1] * int(expression.args[1]), 1)
        if kind == "ExprCondPair":
            return opaque(None, operands)  # its Piecewise is evaluated as a whole
        values = {s: sympy.sympify(self._known[s].value) for s in expression.free_symbols}
        return opaque(_number(expression.xreplace(values)), operands)

    def read(self, root: Any) -> Quantity:
        root = root.xreplace(self._region.replacements)
        pending = [root]
        while pending:
            expression = pending.pop()
            if expression not in self._known:
                if missing := [x for x in expression.args if x not in self._known]:
                    pending += [expression, *missing]
                else:
                    self._known[expression] = self._compute(expression)
        return self._known[root]

    def _input(self, traced: Any, dtype: torch.dtype, is_scalar: bool) -> Input:
        if not isinstance(traced, Shaped):
            return self.read(traced)
        if is_scalar:  # a number that eager lets stay on the CPU
            return Quantity(torch.ones((), dtype=dtype).item())
        sizes, strides = (tuple(map(self.read, part)) for part in (traced.sizes, traced.strides))
        return Geometry(dtype, sizes, strides, self.read(traced.offset))

    def inputs(self, graph: Graph, traced: Sequence[Any]) -> list[Input]:
        nodes = (graph.nodes[spec.node] for spec in graph.inputs)
        return [self._input(x, node.dtype, node.rank is None) for x, node in zip(traced, nodes)]
