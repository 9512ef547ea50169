"""Resizes: `pad`, with negative widths too, and `cat`."""

from collections.abc import Sequence

from concretize.concrete.key import Kind
from concretize.concrete.layout import Order, row_major
from concretize.errors import ArgumentError
from concretize.graph.ir import Node
from concretize.symbolic import shapes
from concretize.symbolic.conditions import either, eq, gt, le
from concretize.symbolic.poly import ONE, ZERO, Poly
from concretize.walk.orders import preserved_order, suggested_order
from concretize.walk.slices import Window, take_windows
from concretize.walk.state import Number, Tensor, Walk, rule


def _decide_resize(walk: Walk, axis: int, n: Poly, left: Poly, right: Poly) -> tuple[str, Poly]:
    """The branch of one axis, or "open", and its new extent."""
    from concretize.walk.bounds import PAD_FITS, PADDED, decided_pad

    arguments = left, right, n
    if not walk.requires(*PAD_FITS.clauses("fits", arguments)):
        widths = f"({walk.value(left)}, {walk.value(right)})"
        raise walk.error(f"widths {widths} crop more than axis {axis} of size {walk.value(n)} has")
    if (left, right) != (ZERO, ZERO) and walk.leaves_open(Kind.LENGTH, *arguments):
        walk.leave_open(Kind.RESIZE, axis, left, right)
        total = walk.symbols.compact(decided_pad("general").filled(arguments))  # in every branch
        return "open", walk.open_extent(Kind.LENGTH, axis, total)
    branch = walk.branch(Kind.RESIZE, axis, PADDED, arguments)
    total = decided_pad(branch).filled(arguments)
    if branch == "identity":
        return branch, total
    lengths = {"empty": [eq(total, 0)], "one": [eq(total, 1)], "general": [gt(total, 1)]}
    length = walk.choose(Kind.LENGTH, axis, lengths)
    extent = ZERO if length == "empty" else ONE if length == "one" else walk.resolve(total)
    return branch, walk.symbols.compact(extent)


def _suggested_order(walk: Walk, operands: Sequence[Tensor]) -> Order:
    """Whether an image counts as channels-last depends on which of its axes are 0 or 1 long."""
    if any(len(x.shape) in (4, 5) and x.order != row_major(len(x.shape)) for x in operands):
        for x in operands:
            for axis, extent in enumerate(x.shape):
                if walk.leaves_open(Kind.SIZE, extent):
                    walk.is_one(extent, axis)
    return suggested_order([walk.current(x) for x in operands])


def _only_crops(walk: Walk, x: Tensor, value: Number, widths: Sequence[Number]) -> bool:
    """For open widths. Eager's crop ignores the value and keeps the order of the axes, so it is
    told from a pad where either would show."""
    crops = [le(width.poly, 0) for width in widths]
    if walk.symbols.truth(crops) == ONE:
        return True
    if _suggested_order(walk, [x]) == preserved_order(walk.current(x)):
        try:
            walk.fill(value, x.dtype, (ZERO,))
        except ArgumentError:
            walk.unusable = ()
        else:
            return False
    branches = {"crop": crops, "general": [either(*(gt(width.poly, 0) for width in widths))]}
    return walk.choose(Kind.RESIZE, None, branches) == "crop"


@rule("pad")
def _pad(walk: Walk, node: Node, x: Tensor, value: Number, *widths: Number) -> Tensor:
    rank = len(x.shape)
    lefts, shape, branches = [ZERO] * rank, list(x.shape), set()
    for axis, left, right in zip(reversed(range(rank)), widths[::2], widths[1::2]):
        branch, shape[axis] = _decide_resize(walk, axis, x.shape[axis], left.poly, right.poly)
        lefts[axis] = left.poly
        branches.add(branch)
    x = walk.current(x)
    crops = branches <= {"identity", "crop", "open"}
    if crops and ("open" not in branches or _only_crops(walk, x, value, widths)):
        windows = [Window(-left, ONE, extent) for left, extent in zip(lefts, shape)]
        return take_windows(walk, x, windows, copies=True)
    order = _suggested_order(walk, [x])
    if "all fill" in branches or x.is_empty:
        return walk.full(value, x.dtype, shape, order)
    fill = walk.fill(value, x.dtype, shape)
    return walk.fresh("pad", [x.node, fill], x.dtype, shape, order, (), lefts)


def _is_placeholder(x: Tensor) -> bool:
    """Eager lets an empty vector join tensors of any shape."""
    return x.shape == (ZERO,)


@rule("cat")
def _cat(walk: Walk, node: Node, *operands: Tensor) -> Tensor:
    axis = node.attrs.axis
    walk.decide_emptiness(x.shape[0] for x in operands if len(x.shape) != node.rank)
    parts = [x for x in operands if not _is_placeholder(x)] or list(operands)
    first = parts[0]
    for part in parts:
        others = [eq(a, b) for i, (a, b) in enumerate(zip(first.shape, part.shape)) if i != axis]
        if len(part.shape) != node.rank or not walk.requires(*others):
            two = f"{walk.sizes(first.shape)} and {walk.sizes(part.shape)}"
            raise walk.error(f"shapes may differ only on axis {axis}, but two are {two}")
    shape = shapes.joined([part.shape for part in parts], axis, walk.symbols)
    filled = [part for part in map(walk.current, parts) if not part.is_empty]
    if not filled:
        return walk.full(0, node.dtype, shape)
    order = _suggested_order(walk, [walk.current(x) for x in operands])
    if len(filled) > 1:
        return walk.fresh(
            "cat", [part.node for part in filled], node.dtype, shape, order, node.attrs
        )
    if filled[0].dtype is node.dtype:
        return walk.copy(filled[0], order)
    return walk.fresh("cast", [filled[0].node], node.dtype, filled[0].shape, order)
