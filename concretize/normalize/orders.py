"""Eager makes a reduction's result row-major. Where only a copy sees it, that order is free."""

from dataclasses import replace

from concretize.concrete.ir import ConcreteGraph
from concretize.normalize.verify import REDUCE


def reduce_into_order(graph: ConcreteGraph) -> ConcreteGraph:
    """A reduction that is only copied lies as its copy does, so that neither is strided."""
    nodes, users, results = list(graph.nodes), graph.users(), set(graph.results())
    for position, node in enumerate(nodes):
        if node.op in REDUCE and len(users[position]) == 1 and position not in results:
            user = nodes[users[position][0]]
            if user.op == "copy" and user.shape == node.shape:
                nodes[position] = node._replace(order=user.order)
    return replace(graph, nodes=tuple(nodes))
