"""Lets a library call give a view in place of a copy, where nothing could tell the two apart."""

from dataclasses import replace

from concretize.concrete.ir import VIEWS, ConcreteGraph
from concretize.graph.attributes import Called

VIEW_FOR = {
    "aten.view_copy.dtype": "aten.view.dtype",
    "aten.view_as_real_copy.default": "aten.view_as_real.default",
    "aten.view_as_complex_copy.default": "aten.view_as_complex.default",
}


def borrow_views(graph: ConcreteGraph) -> ConcreteGraph:
    """No plan reuses memory that a call has seen, so only updates and the caller write it."""
    nodes = list(graph.nodes)
    calls = [p for p, n in enumerate(nodes) if n.op == "call" and n.attrs.call.name in VIEW_FOR]
    if not calls:
        return graph
    users, returned = graph.users(), set(graph.results())

    def root(position: int) -> int:
        while nodes[position].op in VIEWS:
            position = nodes[position].args[0]
        return position

    updated = {root(node.args[0]) for node in nodes if node.op == "update"}
    for position in calls:
        call, (operand,) = nodes[position].attrs.call, nodes[position].args
        source, results = root(operand), set(users[position])
        is_private = nodes[operand].op not in (*VIEWS, "input", "result", "update")
        is_private = is_private and len(users[operand]) == 1 and operand not in returned
        is_only_read = returned.isdisjoint(results) and updated.isdisjoint({source, *results})
        # A result may be a view already, of memory that is not in sight here.
        is_steady = not graph.writes and not (updated and nodes[source].op == "result")
        if is_private or (is_only_read and is_steady):
            borrowing = Called(replace(call, name=VIEW_FOR[call.name]))
            nodes[position] = nodes[position]._replace(attrs=borrowing)
    return replace(graph, nodes=tuple(nodes))
