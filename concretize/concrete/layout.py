"""Strides: how eager lays out a fresh tensor, and how a view's follow from its operand's."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from concretize.concrete.attributes import Group
from concretize.concrete.ir import ConcreteGraph, Node
from concretize.concrete.ir import Layout as Layout
from concretize.concrete.ir import Order as Order
from concretize.symbolic.poly import ONE, ZERO, Poly, Shape
from concretize.symbolic.symbols import Symbols

Extent = TypeVar("Extent")


def row_major(rank: int) -> Order:
    return tuple(range(rank))


def packed_strides(
    shape: Sequence[Extent], order: Order, one: Extent, times: Callable[[Extent, Extent], Extent]
) -> tuple[Extent, ...]:
    """Those that leave no gap. An extent may be a `Poly` or an `Expr`."""
    strides = [one] * len(shape)
    for outer, inner in zip(order[-2::-1], order[:0:-1]):
        strides[outer] = times(strides[inner], shape[inner])
    return tuple(strides)


def dense(shape: Shape, order: Order, symbols: Symbols) -> Layout:
    def times(stride: Poly, extent: Poly) -> Poly:
        return stride if extent == ZERO else symbols.compact(stride * extent)

    return Layout(packed_strides(shape, order, ONE, times))


def complete_order(partial: Sequence[int], rank: int) -> Order:
    """Puts each missing axis just outside the one that follows it."""
    order = list(partial)
    for axis in reversed(range(rank)):
        if axis not in order:
            order.insert(order.index(axis + 1) if axis + 1 < rank else len(order), axis)
    return tuple(order)


def elementwise_order(shape: Shape, operands: Sequence[Sequence[int]]) -> Order:
    """The order that eager gives a pointwise result. Each operand lists the axes along which it
    really moves; the first that has both of two axes settles which is outside."""

    def is_outside(a: int, b: int) -> bool | None:
        both = (order for order in operands if a in order and b in order)
        return next((order.index(a) < order.index(b) for order in both), None)

    if all(list(order) == sorted(order) for order in operands):
        return row_major(len(shape))
    inner_first = [axis for axis in reversed(range(len(shape))) if shape[axis] != ONE]
    for start in range(1, len(inner_first)):
        moving = start
        for other in reversed(range(start)):
            outside = is_outside(inner_first[other], inner_first[moving])
            if outside:
                inner_first[other], inner_first[moving] = inner_first[moving], inner_first[other]
                moving = other
            elif outside is not None:
                break
    return complete_order(inner_first[::-1], len(shape))


def merged_strides(
    groups: Sequence[Group], shape: Shape, layout: Layout, symbols: Symbols
) -> list[tuple[Poly, Poly]]:
    """The pairs that must be equal for a reshape of this operand to be a view."""
    return [
        (layout.strides[outer], symbols.compact(layout.strides[inner] * shape[inner]))
        for old, _ in groups
        for outer, inner in zip(old, old[1:])
    ]


def view_layout(view: Node, shape: Shape, layout: Layout, symbols: Symbols) -> Layout:
    """The layout of `view`, given its operand's. A reshape must be known to be a view."""
    strides, offset = layout
    match view.op:
        case "slice":
            bounds = view.params_by_axis()
            for stride, (start, _) in zip(strides, bounds):
                offset = symbols.compact(offset + start * stride)
            strides = tuple(symbols.compact(s * step) for s, (_, step) in zip(strides, bounds))
        case "permute":
            strides = tuple(strides[axis] for axis in view.attrs.order)
        case "expand":
            added = len(view.shape) - len(shape)
            kept = zip(strides, shape, view.shape[added:])
            strides = (ZERO,) * added + tuple(
                ZERO if old == ONE and new != ONE else stride for stride, old, new in kept
            )
        case "reshape":
            innermost = {new[-1]: strides[old[-1]] for old, new in view.attrs.groups if old and new}
            reshaped = [ONE] * len(view.shape)
            stride = ONE
            for axis in reversed(range(len(view.shape))):
                reshaped[axis] = innermost.get(axis, stride)
                stride = symbols.compact(reshaped[axis] * view.shape[axis])
            strides = tuple(reshaped)
    return Layout(strides, offset)


def fold_view(view: Node, shape: Shape, layout: Layout, symbols: Symbols) -> Layout | None:
    """As `view_layout`, or None where no strides are known to describe the result."""
    if view.op == "reshape":
        pairs = merged_strides(view.attrs.groups, shape, layout, symbols)
        if not all(symbols.facts.equal(a, b) for a, b in pairs):
            return None
    return view_layout(view, shape, layout, symbols)


def same_layout(shape: Shape, a: Layout, b: Layout, symbols: Symbols) -> bool:
    """Whether they are known to put every element in the same place."""
    pairs = [(x, y) for extent, x, y in zip(shape, a.strides, b.strides) if extent != ONE]
    return all(symbols.facts.equal(x, y) for x, y in [*pairs, (a.offset, b.offset)])


def fills_its_span(node: Node, symbols: Symbols) -> bool:
    """Whether the strides of an input or a copy leave no gap and repeat no element."""
    packed = dense(node.shape, node.order, symbols)
    return same_layout(node.shape, Layout(node.params), packed, symbols)


def writes_apart(graph: ConcreteGraph) -> bool:
    """Whether the key proves that no element which is written is any other element of an input."""
    written = (graph.nodes[target] for target, _ in graph.writes)
    return not graph.overlapping and all(fills_its_span(x, graph.symbols) for x in written)
