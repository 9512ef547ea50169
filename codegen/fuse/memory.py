"""Where each stored value lives. Views of a buffer fold into its strides and an offset."""

from typing import NamedTuple

from codegen.fuse.storing import (
    IN_MEMORY,
    LOAD,
    choose_stages,
    computed_operands,
    library_operands,
    own_cost,
)
from concretize.concrete.ir import VIEWS, ConcreteGraph
from concretize.concrete.layout import Layout, dense, fold_view


class Location(NamedTuple):
    version: int
    """The node that last wrote this memory."""
    storage: int
    """The node that it was allocated for, or the input."""
    layout: Layout


class Memory:
    """Filled in graph order, so that a stage can be added just before it is needed."""

    def __init__(self, graph: ConcreteGraph) -> None:
        self.graph = graph
        self.stages = choose_stages(graph)
        self.locations: dict[int, Location] = {}
        self.reads: list[frozenset[int]] = []
        """The versions that computing each node loads from."""
        self.costs: list[int] = []
        self._library_operands = library_operands(graph)

    def visit(self, position: int) -> None:
        node, symbols = self.graph.nodes[position], self.graph.symbols
        operands = set(computed_operands(node))
        self.reads.append(frozenset())
        self.costs.append(own_cost(node))
        self.recount(position, operands)
        source = self.locations.get(node.args[0]) if node.args else None
        if node.op == "update":
            assert source is not None
            self.locations[position] = source._replace(version=position)
        elif node.op in IN_MEMORY or position in self.stages:
            self.allocate(position)
        elif node.op in VIEWS:
            shape = self.graph.nodes[node.args[0]].shape
            layout = source and fold_view(node, shape, source.layout, symbols)
            if source and layout:
                self.locations[position] = source._replace(layout=layout)
            elif position in self._library_operands:
                self.stages[position] = "a library call reads it, and no strides describe it"
                self.allocate(position)

    def recount(self, position: int, operands: set[int]) -> None:
        located = self.locations
        reads = [{located[a].version} if a in located else self.reads[a] for a in operands]
        self.reads[position] = frozenset().union(*reads)
        costs = (LOAD if arg in located else self.costs[arg] for arg in operands)
        self.costs[position] = own_cost(self.graph.nodes[position]) + sum(costs)

    def allocate(self, position: int) -> None:
        node = self.graph.nodes[position]
        has_strides = node.op in ("input", "copy") and node.params
        layout = (
            Layout(node.params)
            if has_strides
            else dense(node.shape, node.order, self.graph.symbols)
        )
        self.locations[position] = Location(position, position, layout)
