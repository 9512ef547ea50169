"""Ops that read or replace part of a tensor. All become a `gather` or an `update`."""

from collections.abc import Sequence

from concretize.concrete.attributes import Gathered, Pick, Updated
from concretize.concrete.layout import Order, elementwise_order, row_major
from concretize.errors import OutOfRangeError
from concretize.graph.ir import Node
from concretize.symbolic import shapes
from concretize.symbolic.conditions import le
from concretize.symbolic.poly import ONE, ZERO, Shape
from concretize.walk import determinism
from concretize.walk.arithmetic import broadcast_shapes
from concretize.walk.orders import preserved_order
from concretize.walk.reshapes import add_axes, expand_to
from concretize.walk.slices import Window, decide_windows, keeps_everything, take_windows
from concretize.walk.state import Number, Tensor, Walk, rule

Picks = tuple[Pick, ...]


def _check_pickable(walk: Walk, x: Tensor, axes: Sequence[int], index_shape: Shape) -> None:
    picked = [x.shape[axis] for axis in axes]
    walk.decide_emptiness([*picked, *(index_shape if ZERO in picked else ())])
    for axis in axes:
        if x.shape[axis] == ZERO and ZERO not in index_shape:
            raise walk.error(
                f"every index is out of range for axis {axis} of size 0", OutOfRangeError
            )


def _advanced(
    walk: Walk, x: Tensor, indices: Sequence[Tensor], axes: tuple[int, ...]
) -> tuple[Shape, Picks, list[Tensor]]:
    """The shape of `x[indices]`, its picks, and the indices with that rank."""
    index_shape = broadcast_shapes(walk, [index.shape for index in indices], OutOfRangeError)
    _check_pickable(walk, x, axes, index_shape)
    shape, before, after = shapes.indexed(x.shape, axes, index_shape)
    end = len(shape) - len(after)
    picks = {axis: Pick("axis", axis) for axis in before}
    picks |= {axis: Pick("axis", position) for position, axis in enumerate(after, end)}
    picks |= {axis: Pick("index", number) for number, axis in enumerate(axes)}
    aligned = [
        add_axes(walk, index, [*range(end - len(index.shape)), *range(end, len(shape))])
        for index in map(walk.current, indices)
    ]
    return walk.resolved(shape), tuple(picks[axis] for axis in range(len(x.shape))), aligned


def _along(walk: Walk, x: Tensor, index: Tensor, axis: int) -> Picks:
    """The picks of `gather` and `scatter`."""
    fits = [le(i, n) for other, (i, n) in enumerate(zip(index.shape, x.shape)) if other != axis]
    if not index.is_empty and not walk.requires(*fits):
        larger = f"the index {walk.sizes(index.shape)} is larger than {walk.sizes(x.shape)}"
        raise walk.error(f"{larger} on an axis other than {axis}")
    _check_pickable(walk, x, [axis], index.shape)
    return tuple(Pick("index") if a == axis else Pick("axis", a) for a in range(len(x.shape)))


def _update(
    walk: Walk,
    x: Tensor,
    operands: Sequence[Tensor],
    order: Order,
    attrs: Updated,
    windows: Sequence[Window] | None = None,
) -> Tensor:
    if operands[0].is_empty:
        return walk.copy(x, order)
    windows = windows or [Window(ZERO, ONE, extent) for extent in x.shape]
    params = [window[column] for column in range(3) for window in windows]
    args = [x.node, *(operand.node for operand in operands)]
    return walk.fresh("update", args, x.dtype, x.shape, order, attrs, params)  # type: ignore[arg-type]


@rule("index")
def _index(walk: Walk, node: Node, x: Tensor, *indices: Tensor) -> Tensor:
    axes, wraps = node.attrs
    shape, picks, aligned = _advanced(walk, x, indices, axes)
    kept = [picks[axis].which for axis in walk.current(x).moving_axes if axis not in axes]
    moving = [kept, *(index.moving_axes for index in aligned)]
    order = elementwise_order(shape, moving) if wraps else None
    args = [x.node, *(index.node for index in aligned)]
    return walk.fresh("gather", args, x.dtype, shape, order, Gathered(picks, wraps))


@rule("gather", needs_emptiness=True)
def _gather(walk: Walk, node: Node, x: Tensor, index: Tensor) -> Tensor:
    picks = _along(walk, x, index, node.attrs.axis)
    attrs = Gathered(picks, wraps=False)
    return walk.fresh("gather", [x.node, index.node], x.dtype, index.shape, None, attrs)


@rule("index_put")
def _index_put(walk: Walk, node: Node, x: Tensor, values: Tensor, *indices: Tensor) -> Tensor:
    axes, wraps, accumulate = node.attrs
    shape, picks, aligned = _advanced(walk, x, indices, axes)
    operands = [expand_to(walk, values, shape), *aligned]
    if determinism.needs_order(walk, operands[0], indices, accumulate):
        put = determinism.index_put(axes, wraps, accumulate)
        return determinism.in_order(walk, put, [x, operands[0], *indices], preserved_order(x))
    return _update(walk, x, operands, preserved_order(x), Updated(picks, wraps, accumulate))


@rule("scatter", needs_emptiness=True)
def _scatter(walk: Walk, node: Node, x: Tensor, values: Tensor, index: Tensor) -> Tensor:
    axis, is_reduction = node.attrs.axis, node.op == "scatter_reduce"
    accumulate, kind = (True, node.attrs.kind) if is_reduction else (node.attrs.accumulate, "sum")
    picks, order = _along(walk, x, index, axis), row_major(len(x.shape))
    if index.is_empty:
        return walk.copy(x, order)
    if not walk.requires(*(le(i, n) for i, n in zip(index.shape, values.shape))):
        larger = f"{walk.sizes(index.shape)} is larger than the values {walk.sizes(values.shape)}"
        raise walk.error(f"the index {larger}")
    used = take_windows(walk, values, [Window(ZERO, ONE, extent) for extent in index.shape])
    if kind in ("sum", "prod") and determinism.needs_order(walk, used, [index], accumulate):
        scatter = determinism.scatter(axis, accumulate, kind)
        return determinism.in_order(walk, scatter, [x, used, index], order)
    return _update(walk, x, [used, index], order, Updated(picks, False, accumulate, kind))


@rule("slice_scatter")
def _slice_scatter(
    walk: Walk, node: Node, x: Tensor, values: Tensor, *bounds: Number | None
) -> Tensor:
    windows = decide_windows(walk, x, bounds, node.attrs.axes)
    values = expand_to(walk, values, [window.length for window in windows], may_open=True)
    if keeps_everything(walk, x, windows):
        return walk.copy(values, preserved_order(x))
    return _update(walk, x, [values], preserved_order(x), Updated.block(len(x.shape)), windows)
