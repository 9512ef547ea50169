"""Turns a `matmul` into a `dot`, which kernels compute and fuse like any other reduction."""

import heapq
from collections.abc import Callable, Container
from functools import cache, partial
from typing import NamedTuple

import torch

from codegen.fuse.attention import find_attention
from concretize.concrete.attributes import Regrouped
from concretize.concrete.ir import ConcreteGraph, Node
from concretize.concrete.layout import complete_order
from concretize.concrete.rewriter import Rewriter
from concretize.graph.attributes import OfType, Permutation, Reduced
from concretize.graph.ir import HALVES
from concretize.graph.pointwise import POINTWISE
from concretize.symbolic.poly import ONE
from concretize.symbolic.shapes import permuted, unsqueezed

GENERATED_TYPES = (torch.float32, *HALVES)
_LONGEST_EPILOGUE = 48


def _with_unit_axis(out: Rewriter, operand: int, axis: int, at: Node) -> int:
    node = out.nodes[operand]
    moved = [old + (old >= axis) for old in range(len(node.shape))]
    shape = unsqueezed(node.shape, [axis])
    order = complete_order([moved[old] for old in node.order], len(shape))
    groups = Regrouped(True, tuple(((old,), (new,)) for old, new in enumerate(moved)))
    view = Node("reshape", (operand,), node.dtype, shape, order, groups, (), at.source, at.device)
    return out.add(view)


def _with_depth_last(out: Rewriter, operand: int, at: Node) -> int:
    node = out.nodes[operand]
    *batch, depth, column = range(len(node.shape))
    axes = (*batch, column, depth)
    shape, order = permuted(node.shape, axes), tuple(axes[axis] for axis in node.order)
    attrs = Permutation(axes)
    return out.add(
        Node("permute", (operand,), node.dtype, shape, order, attrs, (), at.source, at.device)
    )


def _as_dot(out: Rewriter, node: Node) -> int:
    """A half type is summed in float32, and is rounded once, after its bias."""
    a, b, *bias = node.args
    left, right = (len(out.nodes[operand].shape) for operand in (a, b))
    b = _with_depth_last(out, b, node) if right > 1 else b
    if left > 1 and right > 1:
        a, b = _with_unit_axis(out, a, left - 1, node), _with_unit_axis(out, b, right - 2, node)
    wide = node._replace(dtype=torch.float32)
    value = out.add(wide._replace(op="dot", args=(a, b), attrs=Reduced((len(node.shape),), False)))
    if bias:
        value = out.add(wide._replace(op="add", args=(value, *bias), attrs=OfType(torch.float32)))
    return (
        value if node.dtype is torch.float32 else out.add(node._replace(op="cast", args=(value,)))
    )


def _with_dots(graph: ConcreteGraph, chosen: Container[int]) -> ConcreteGraph:
    out = Rewriter(graph)
    for position, old in enumerate(graph.nodes):
        node = out.remapped(old)
        out.new[position] = _as_dot(out, node) if position in chosen else out.add(node)
    return out.finish()


def _in_attention(graph: ConcreteGraph) -> set[int]:
    """The matmuls that would pair up in kernels of attention, if all were generated."""
    matmuls = [
        position
        for position, node in enumerate(graph.nodes)
        if node.op == "matmul" and node.dtype in GENERATED_TYPES
    ]
    tried = _with_dots(graph, set(matmuls))
    origins = dict(zip((p for p, node in enumerate(tried.nodes) if node.op == "dot"), matmuls))
    pairs = find_attention(tried).items()
    return {origins[dot] for mix, inside in pairs for dot in (inside[0], mix)}


class Candidate(NamedTuple):
    """A matmul, as it is shown to whoever chooses between a kernel and the library."""

    graph: ConcreteGraph
    position: int
    attention: Callable[[], Container[int]]
    """Searches the graph once, and only if it is asked."""

    @property
    def node(self) -> Node:
        return self.graph.nodes[self.position]

    @property
    def is_attention(self) -> bool:
        return self.position in self.attention()


Generates = Callable[[Candidate], bool]
"""Whether a matmul is to be a kernel, and not a library call."""


def generate_products(graph: ConcreteGraph, generates: Generates) -> ConcreteGraph:
    """The others stay library calls."""
    attention = cache(partial(_in_attention, graph))
    matmuls = (position for position, node in enumerate(graph.nodes) if node.op == "matmul")
    chosen = {p for p in matmuls if generates(Candidate(graph, p, attention))}
    return _with_dots(graph, chosen) if chosen else graph


def _keeps_each_element(graph: ConcreteGraph, user: Node, operand: Node) -> bool:
    if user.op in ("reshape", "permute"):
        return True
    long = [[extent for extent in node.shape if extent != ONE] for node in (user, operand)]
    is_pointwise = user.op in POINTWISE or user.op == "cast"
    return long[0] == long[1] and (is_pointwise or (user.op, user.order) == ("copy", operand.order))


def _epilogue_end(graph: ConcreteGraph, users: list[list[int]], results: set[int], dot: int) -> int:
    uses = [(user, dot) for user in users[dot]]
    heapq.heapify(uses)
    end = dot
    for _ in range(_LONGEST_EPILOGUE):
        if not uses:
            break
        user, operand = heapq.heappop(uses)
        if operand in results or not _keeps_each_element(
            graph, graph.nodes[user], graph.nodes[operand]
        ):
            break
        if uses and uses[0][0] == user:
            continue
        if not uses and graph.nodes[user].op not in ("reshape", "permute"):
            end = user
        for later in users[user]:
            heapq.heappush(uses, (later, user))
    return end


def epilogue_ends(graph: ConcreteGraph) -> set[int]:
    """For each `dot`, the last pointwise value through which all its uses pass. Storing that in
    place of the dot costs no more memory, and spares its readers the work."""
    dots = [position for position, node in enumerate(graph.nodes) if node.op == "dot"]
    if not dots:
        return set()
    users, results = graph.users(), set(graph.results())
    return {_epilogue_end(graph, users, results, dot) for dot in dots}
