"""The symbols of one of Dynamo's traces, over the ranges."""

from collections.abc import Iterator, Sequence

import sympy
import torch

from concretize.graph.ir import Graph
from concretize.symbolic.expr import Expr, all_of, constant
from fuser.backend.expressions import number_of, read_sympy
from fuser.torch_private.compiler.regions import Region, Shaped
from fuser.warmup.arguments import Leaves
from fuser.warmup.inputs import Input, RangedTensor, input_of


def _pairs(traced: object, given: Input, strided: bool) -> Iterator[tuple[sympy.Basic, Expr]]:
    if isinstance(traced, Shaped) and isinstance(given, RangedTensor):
        yield from zip(traced.sizes, given.sizes)
        yield from zip(traced.strides, given.strides) if strided else ()
    elif isinstance(traced, sympy.Basic) and isinstance(given, Expr):
        yield traced, given


class TraceSymbols:
    def __init__(self, region: Region, leaves: Leaves, inputs: Sequence[Input]) -> None:
        """A symbol takes its value from `leaves`, which are by the frame's names; or else from the
        `inputs` that the graph had in one call; or else from the call that was traced."""
        self._region = region
        self._known: dict[sympy.Basic, Expr] = {}
        for name, leaf in leaves.items():
            self._bind(region.sources[name], input_of(leaf))
        for traced, given in zip(region.inputs, inputs):
            self._bind(traced, given)
        for symbol, hint in region.hints.items():
            self._known.setdefault(symbol, constant(number_of(hint)))

    def _bind(self, traced: object, given: Input) -> None:
        pairs = list(_pairs(traced, given, strided=True))
        if isinstance(traced, Shaped) and isinstance(given, RangedTensor):
            pairs.append((traced.offset, given.offset))
        for expression, value in pairs:
            if expression.is_Symbol:
                self._known.setdefault(expression, value)

    def matches(self, named: tuple[str, object]) -> Expr:
        """That a leaf has the sizes or the value that the trace has for it."""
        name, leaf = named
        strided = getattr(leaf, "strides", None) is not None
        pairs = _pairs(self._region.sources[name], input_of(leaf), strided)
        return all_of(self.read(traced).eq(given) for traced, given in pairs)

    def read(self, expression: sympy.Basic) -> Expr:
        return read_sympy(expression.xreplace(self._region.replacements), self._known.get)

    def _input(self, traced: Shaped | sympy.Basic, dtype: torch.dtype, is_scalar: bool) -> Input:
        if not isinstance(traced, Shaped):
            return self.read(traced)
        if is_scalar:  # a number that eager lets stay on the CPU
            return constant(torch.ones((), dtype=dtype).item())
        sizes, strides = (tuple(map(self.read, part)) for part in (traced.sizes, traced.strides))
        return RangedTensor(dtype, sizes, strides, self.read(traced.offset))

    def inputs(self, graph: Graph, traced: Sequence[Shaped | sympy.Basic]) -> list[Input]:
        nodes = (graph.nodes[spec.node] for spec in graph.inputs)
        return [self._input(x, node.dtype, node.rank is None) for x, node in zip(traced, nodes)]
