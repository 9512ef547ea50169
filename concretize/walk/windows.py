"""Windows: reads along one axis at positions that advance evenly. They take no branch, since the
kernel handles the edges."""

from concretize.concrete.attributes import Span
from concretize.concrete.layout import row_major
from concretize.graph.ir import Node
from concretize.symbolic.conditions import eq, ge, le
from concretize.symbolic.poly import ONE, ZERO, Poly
from concretize.walk.orders import preserved_order, suggested_order
from concretize.walk.state import Number, Tensor, Walk, rule


def _require_reach(walk: Walk, node: Node, extent: Poly, length: Poly, span: Span) -> None:
    """Of the edges that say nothing about the positions beyond a certain distance."""
    edge, repeats = node.attrs.edge, Poly.of(node.attrs.repeats)
    margin = {"inside": ZERO, "reflect": extent - 1, "circular": extent}.get(edge)
    if margin is None:
        return
    moved = walk.symbols.floor_divide((length - 1) * span.step, repeats)
    last = span.start + moved + (span.taps - 1) * span.dilation
    rises = ge(span.step, 0), ge(span.dilation, 0)
    if not walk.requires(*rises, ge(span.start, -margin), le(last, extent - 1 + margin)):
        first, final, size = walk.sizes([span.start, last, extent])
        raise walk.error(f"positions {first} to {final} reach too far for an axis of size {size}")


@rule("window", needs_emptiness=True)
def _window(
    walk: Walk,
    node: Node,
    x: Tensor,
    fill: Number,
    size: Number,
    start: Number,
    step: Number,
    taps: Number | None,
    dilation: Number,
    shifts: Tensor | None = None,
) -> Tensor:
    axis, rank = node.attrs.axis, len(x.shape)
    length = walk.settle(size.poly, axis)
    stacked = () if taps is None else (walk.settle(taps.poly, rank),)
    shape = (*x.shape[:axis], length, *x.shape[axis + 1 :], *stacked)
    image = suggested_order([x])  # which places an axis of extent 1, in case it grows
    order = (*(preserved_order(x) if image == row_major(rank) else image), *[rank] * len(stacked))
    if ZERO in shape or (x.is_empty and node.attrs.edge == "constant"):
        return walk.full(fill, x.dtype, shape, order)
    if x.is_empty:
        raise walk.error(f"axis {axis} has no element to read")
    if shifts and not walk.requires(eq(shifts.shape[0], length)):
        raise walk.error("each window needs a shift")
    span = Span(start.poly, step.poly, (*stacked, ONE)[0], dilation.poly)
    _require_reach(walk, node, x.shape[axis], length, span)
    args = [x.node, walk.fill(fill, x.dtype, shape), *([shifts.node] if shifts else [])]
    return walk.fresh("window", args, x.dtype, shape, order, node.attrs, span)
