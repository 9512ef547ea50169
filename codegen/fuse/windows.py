"""The index map of a `window`."""

from codegen.fuse.draft import Draft
from codegen.fuse.index import ORIGIN, Index
from codegen.kernel.ir import Type
from concretize.concrete.attributes import Span
from concretize.concrete.ir import Node
from concretize.symbolic.poly import ONE, ZERO, Poly


def position_read(draft: Draft, node: Node, window: Index, tap: Index, shift: int | None) -> Index:
    """It may lie beyond an edge."""
    algebra, span = draft.algebra, Span(*node.params)
    moved = algebra.combine([(window, span.step)])
    if node.attrs.repeats > 1:
        moved = draft.divide(moved, Poly.of(node.attrs.repeats))
    parts = [(moved, ONE), (tap, span.dilation)]
    if shift is not None:
        forward = draft.add("maximum", Type.INT64, shift, draft.const(0, Type.INT64))
        parts.append((Index.of(draft.add("cast", Type.INDEX, forward)), ONE))
    return algebra.combine(parts, span.start)


def brought_inside(draft: Draft, position: Index, extent: Poly, edge: str) -> Index:
    """Each of the three cases is affine, so a back end can cut its loops between them."""
    algebra = draft.algebra
    slope, offsets = {
        "reflect": (-ONE, (ZERO, extent * 2 - 2)),
        "replicate": (ZERO, (ZERO, extent - 1)),
        "circular": (ONE, (extent, -extent)),
    }[edge]
    before, after = (draft.index(algebra.combine([(position, slope)], at)) for at in offsets)
    value = own = draft.index(position)
    if not algebra.below(position, extent):
        fits = draft.add("lt", Type.BOOL, own, draft.index(algebra.shifted(ORIGIN, extent)))
        value = draft.add("where", Type.INDEX, fits, value, after)
    if not algebra.at_least(position, ZERO):
        early = draft.add("lt", Type.BOOL, own, draft.index(ORIGIN))
        value = draft.add("where", Type.INDEX, early, before, value)
    return position if value == own else Index.of(value)
