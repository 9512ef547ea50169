"""Overlapping patches of a tensor, and the sums that put them back."""

import math
from collections.abc import Sequence

from fuser.aten.creation import Shape, copied
from fuser.aten.pooling import Pool, pools_of
from fuser.aten.table import Unsupported, lowers
from fuser.aten.windows import Window, along, stacked, summed, tap
from fuser.builder.ops import Ops
from fuser.builder.values import Integer, Tensor


@lowers("unfold_copy")
def _unfold(ops: Ops, x: Tensor, dim: int, size: int, step: int) -> Tensor:
    if not x.ndim:
        return copied(ops, ops.unsqueeze(x, 0)[:size])
    axis = ops.recorder.axis(dim, x.ndim)
    ops.recorder.require(x.size(axis) >= size, "unfold: the window must fit inside the axis")
    window = Window(axis, (x.size(axis) - size) // step + 1, 0, step, size, edge="inside")
    return ops.contiguous(stacked(ops, x, window))


def _overlapped(ops: Ops, patches: Tensor, pool: Pool, length: Integer) -> Tensor:
    """Adds up patches that follow each other along the pool's axis, and run along the next."""
    axis, stride, count = pool.axis, pool.stride, -(-pool.reach // pool.stride)
    if pool.dilation > 1:
        spaced = Window(axis + 1, pool.reach, edge="inside", repeats=pool.dilation)
        is_tap = along(ops, ops.iota(pool.reach) % pool.dilation == 0, axis + 1, patches.ndim)
        patches = ops.where(is_tap, tap(ops, patches, spaced), 0)
    # A patch is `count` pieces of one stride. Piece `t` of patch `i` falls on place `i + t`.
    before, number, after = patches.shape[:axis], patches.size(axis), patches.shape[axis + 2 :]
    whole = tap(ops, patches, Window(axis + 1, count * stride))
    pieces = ops.reshape(whole, [*before, number * count, stride, *after])
    places = number + count - 1
    sums = summed(ops, pieces, [Window(axis, places, 0, count, count, 1 - count)])
    line = ops.reshape(sums, [*before, places * stride, *after])
    return tap(ops, line, Window(axis, length, pool.padding))


@lowers("unfold_backward")
def _unfold_backward(
    ops: Ops, grad: Tensor, shape: Shape, dim: int, size: int, step: int
) -> Tensor:
    if not shape or not size or not grad.dtype.is_floating_point:
        raise Unsupported("it has no windows to add up")
    axis, last = ops.recorder.axis(dim, len(shape)), grad.ndim - 1
    order = [*range(axis + 1), last, *range(axis + 1, last)]
    patches = ops.permute(ops.recorder.widened(grad), order)
    total = _overlapped(ops, patches, Pool(axis, size, step), shape[axis])
    return copied(ops, ops.cast(total, grad.dtype))


def _pools(x: Tensor, rank: int, *settings: Sequence[int]) -> list[Pool]:
    """Of images of this rank."""
    size, dilation, padding, stride = settings
    if rank not in (3, 4) or not x.dtype.is_floating_point or {*map(len, settings)} != {2}:
        raise Unsupported("it is lowered only for images of floats")
    return pools_of(rank, 2, size, stride, padding, dilation)


@lowers("im2col")
def _im2col(ops: Ops, x: Tensor, *settings: Sequence[int]) -> Tensor:
    *batch, channels = x.shape[:-2] or [1]
    pools, rank = _pools(x, x.ndim, *settings), x.ndim
    ops.recorder.require(math.prod(x.shape[-3:]) > 0, "unfold: only the batch may be empty")
    for pool in pools:
        x = stacked(ops, x, pool.window(ops, x.size(pool.axis)))
    patches = copied(ops, ops.permute(x, [*range(rank - 2), rank, rank + 1, rank - 2, rank - 1]))
    rows = channels * math.prod(pool.size for pool in pools)
    return ops.reshape(patches, [*batch, rows, math.prod(patches.shape[-2:])])


@lowers("col2im")
def _col2im(ops: Ops, x: Tensor, shape: Shape, *settings: Sequence[int]) -> Tensor:
    pools, lead = _pools(x, x.ndim + 1, *settings), x.ndim - 1
    if len(shape) != 2:
        raise Unsupported("it is lowered only for images")
    (*batch, rows, columns), area = x.shape, math.prod(pool.size for pool in pools)
    counts = [pool.window(ops, length).length for pool, length in zip(pools, shape)]
    fits = (rows > 0) & (rows % area == 0) & (columns == math.prod(counts))
    ops.recorder.require(fits, "fold: the sizes of the input must suit the windows")
    sizes = [*batch, rows // area, *(pool.size for pool in pools), *counts]
    total = ops.reshape(ops.recorder.widened(x), sizes)
    total = ops.permute(total, [*range(lead), lead + 2, lead, lead + 3, lead + 1])
    for pool, length in zip(pools, shape):
        total = _overlapped(ops, total, pool, length)
    return copied(ops, ops.cast(total, x.dtype))
