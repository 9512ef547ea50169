"""The result of concretizing a graph for one call."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from concretize.concrete.ir import ConcreteGraph
from concretize.concrete.key import Key
from concretize.concrete.printing import format_graph
from concretize.graph.ir import Graph

if TYPE_CHECKING:
    import sympy


@dataclass(frozen=True, eq=False, repr=False)
class Concretization:
    key: Key
    graph: ConcreteGraph
    dynamic: Graph
    device: torch.device | None
    """The fusion's own device, if any tensor input lies on it."""

    @property
    def ops(self) -> list[str]:
        """The names of the ops that are left, in order."""
        return [node.op for node in self.graph.nodes if node.op not in ("input", "scalar")]

    @property
    def shapes(self) -> list["tuple[sympy.Expr, ...]"]:
        """For each output, its extents as SymPy expressions. A number has none."""
        from concretize.symbolic.as_sympy import as_expressions

        graph = self.graph
        shapes = [graph.nodes[output.node].shape for output in graph.outputs]
        extents = iter(as_expressions(graph.symbols, [n for shape in shapes for n in shape]))
        return [tuple(next(extents) for _ in shape) for shape in shapes]

    def __repr__(self) -> str:
        return format_graph(self.graph, [spec.name for spec in self.dynamic.inputs])
