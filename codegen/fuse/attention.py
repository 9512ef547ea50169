"""Moves a product, and the work on each of its rows, into the kernel of the product that follows.

That is attention: the scores are a `dot`, any pointwise ops and reductions along the keys turn them
into weights, and a second `dot` sums the values by those. The first becomes a `nested_dot` and the
reductions become `row_reduce`s. Neither is a stage, so the scores never reach a buffer.
"""

from collections.abc import Container, Sequence
from typing import NamedTuple

from concretize.concrete.ir import ConcreteGraph, Node
from concretize.concrete.rewriter import Rewriter
from concretize.graph.pointwise import POINTWISE
from concretize.normalize.ordering import input_updates
from concretize.normalize.verify import REDUCE
from concretize.symbolic.poly import ONE

NESTED = frozenset(("nested_dot", "row_reduce"))
_MOST_VISITED = 256
_MOST_NESTED = 64


class RowReduced(NamedTuple):
    kind: str


def _reduces_rows(node: Node) -> bool:
    is_plain = node.op in REDUCE and node.op != "dot"
    return is_plain and node.attrs.keepdim and node.attrs.axes == (len(node.shape) - 1,)


def _keeps_rows(graph: ConcreteGraph, node: Node) -> bool:
    """Whether each of its rows is computed from whole rows of its operands."""
    if node.op == "reshape":
        last = (len(graph.nodes[node.args[0]].shape) - 1,), (len(node.shape) - 1,)
        return last in node.attrs.groups
    if node.op == "copy":
        return not node.attrs.stored
    return node.op in POINTWISE or node.op in ("cast", "expand") or _reduces_rows(node)


def _row_wise_sources(graph: ConcreteGraph, weights: int) -> list[int]:
    """What `weights` is computed from row by row, and the operands of all that, in order."""
    pending, seen = [weights], {weights}
    for position in pending:  # the list grows
        node = graph.nodes[position]
        if len(seen) < _MOST_VISITED and _keeps_rows(graph, node):
            pending += sorted(set(node.args) - seen, reverse=True)
            seen.update(node.args)
    return sorted(seen)


def _looks_like_attention(inside: Sequence[Node], values: Node) -> bool:
    """Threads share attention by its heads and queries. A norm between two layers is also work on
    rows, but there they must share the columns of the weights."""
    has_heads = any(extent != ONE for extent in values.shape[:-3])
    return any(map(_reduces_rows, inside)) and (has_heads or any(n.op == "exp" for n in inside))


class _Search:
    def __init__(self, graph: ConcreteGraph) -> None:
        self.graph, self.users, self.results = graph, graph.users(), set(graph.results())
        self.overwritten_at = {path[-1]: update for update, path in input_updates(graph).items()}

    def _may_move(self, inside: Container[int], position: int, product: int) -> bool:
        nodes, node = self.graph.nodes, self.graph.nodes[position]
        keys = nodes[nodes[product].args[0]].shape[-1]
        row = nodes[node.args[0]] if _reduces_rows(node) else node
        return (
            position not in self.results
            and (row.shape[-1:] == (keys,) or (row is node and row.shape[-1:] == (ONE,)))
            and all(user in inside or user == product for user in self.users[position])
            and all(self.overwritten_at.get(arg, product) >= product for arg in node.args)
        )

    def nested_in(self, product: int, taken: Container[int]) -> list[int]:
        """The nodes that its kernel can hold, in order. The first is the product of the scores."""
        nodes = self.graph.nodes
        weights, values = nodes[product].args
        if nodes[values].shape[-2:-1] in ((), (ONE,)):
            return []
        sources = _row_wise_sources(self.graph, weights)
        for scores in (p for p in sources if nodes[p].op == "dot" and p not in taken):
            inside = {scores: None}
            for position in sources:
                node = nodes[position]
                if any(arg in inside for arg in node.args) and _keeps_rows(self.graph, node):
                    inside[position] = None
            if (
                len(inside) <= _MOST_NESTED
                and weights in inside
                # A nested loop cannot be skipped, as a launch with no points is.
                and not self.graph.symbols.may_be_empty(nodes[nodes[scores].args[0]].shape[-1])
                and values not in inside
                and nodes[scores].shape[-1:] == nodes[weights].shape[-1:]
                and _looks_like_attention([nodes[position] for position in inside], nodes[values])
                and all(self._may_move(inside, position, product) for position in inside)
            ):
                return list(inside)
        return []


def _as_nested(node: Node) -> Node:
    if node.op == "dot":
        return node._replace(op="nested_dot")
    return node._replace(op="row_reduce", attrs=RowReduced(node.op)) if node.op in REDUCE else node


def find_attention(graph: ConcreteGraph) -> dict[int, list[int]]:
    """By each `dot` that ends an attention, the nodes to nest in it. The first is its scores."""
    dots = [position for position, node in enumerate(graph.nodes) if node.op == "dot"]
    if len(dots) < 2:
        return {}
    search, nested = _Search(graph), dict[int, list[int]]()
    for product in dots:
        if inside := search.nested_in(product, nested):
            nested[product] = inside
    return nested


def nest_attention(graph: ConcreteGraph) -> ConcreteGraph:
    """The nested nodes move to just before their product, which is when their operands are read."""
    nested = find_attention(graph)
    if not nested:
        return graph
    moved, out = {position for inside in nested.values() for position in inside}, Rewriter(graph)
    for position, node in enumerate(graph.nodes):
        for inner in nested.get(position, ()):
            out.new[inner] = out.add(_as_nested(out.remapped(graph.nodes[inner])))
        if position not in moved:
            out.new[position] = out.add(out.remapped(node))
    return out.finish()


def nested_values(graph: ConcreteGraph) -> set[int]:
    """The nodes that only the kernel of the next `dot` can compute."""
    found: set[int] = set()
    for position, node in enumerate(graph.nodes):
        if node.op in NESTED or (found and node.op != "dot" and not found.isdisjoint(node.args)):
            found.add(position)
    return found
