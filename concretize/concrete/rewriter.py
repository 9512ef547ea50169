"""Builds a new concrete graph from an old one, which stays as it is."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from concretize.concrete.attributes import Copied
from concretize.concrete.ir import ConcreteGraph, Node


class Rewriter:
    def __init__(self, graph: ConcreteGraph, merges_equal_nodes: bool = False) -> None:
        self.graph = graph
        self.nodes: list[Node] = []
        self.new: dict[int, int] = {}
        """The new node that stands for each old one."""
        self._seen: dict[tuple[object, ...], int] | None = {} if merges_equal_nodes else None

    def add(self, node: Node) -> int:
        position = len(self.nodes)
        if self._seen is not None and node.op not in ("call", "empty"):
            position = self._seen.setdefault((*node[:-2], node.device), position)
        if position == len(self.nodes):
            self.nodes.append(node)
        return position

    def remapped(self, node: Node) -> Node:
        return Node(node.op, tuple([self.new[arg] for arg in node.args]), *node[2:])

    def copy_of(self, position: int, like: Node | None = None, stored: bool = False) -> int:
        """A `copy` of a new node, laid out as `like` is."""
        _, _, dtype, shape, order, _, _, source, device = like or self.nodes[position]
        attrs = Copied(stored)
        return self.add(Node("copy", (position,), dtype, shape, order, attrs, (), source, device))

    def finish(self, **changes: Any) -> ConcreteGraph:
        new, graph = self.new, self.graph
        if "outputs" not in changes:
            changes["outputs"] = tuple(
                output._replace(node=new[output.node], root=new[output.root])
                for output in graph.outputs
            )
        if "writes" not in changes:
            changes["writes"] = tuple((new[target], new[value]) for target, value in graph.writes)
        return replace(graph, nodes=tuple(self.nodes), **changes)


def _live(graph: ConcreteGraph) -> Iterable[int]:
    live = [False] * len(graph.nodes)
    for position in graph.results():
        live[position] = True
    for position in reversed(range(len(live))):
        if live[position]:
            for arg in graph.nodes[position].args:
                live[arg] = True
    return (position for position, is_live in enumerate(live) if is_live)


def remove_dead_code(graph: ConcreteGraph) -> ConcreteGraph:
    live = list(_live(graph))
    if len(live) == len(graph.nodes):
        return graph
    out = Rewriter(graph)
    for position in live:
        out.new[position] = out.add(out.remapped(graph.nodes[position]))
    return out.finish()
