"""Reads and writes of part of a tensor."""

import math
from collections.abc import Callable, Sequence

import torch

from concretize.graph.ir import FLOATS
from fuser.aten.creation import Shape
from fuser.aten.from_data import MASKS, require_fit, true_positions, without_masks
from fuser.aten.movement import open_end
from fuser.aten.table import Unsupported, lowers
from fuser.builder.indexing import along_axis
from fuser.builder.movement import Bound
from fuser.builder.ops import Ops
from fuser.builder.values import Integer, Number, Tensor

Indices = Sequence[Tensor | None]

lowers("select_scatter")(Ops.select_scatter)
lowers("index_select")(Ops.index_select)
lowers("gather")(lambda ops, x, dim, index, sparse_grad=False: ops.gather(x, dim, index))
lowers("scatter.src", "scatter.value")(Ops.scatter)
lowers("scatter_add")(Ops.scatter_add)
lowers("embedding")(lambda ops, weight, index, *training_options: ops.embedding(index, weight))


def _has_mask(indices: Indices) -> bool:
    return any(i is not None and i.dtype in MASKS for i in indices)


def _with_axis(ops: Ops, x: Tensor) -> Tensor:
    """Eager treats a tensor of rank 0 as having one axis, in the ops that index along one."""
    return ops.unsqueeze(x, 0) if not x.ndim else x


@lowers("index.Tensor", "_unsafe_index.Tensor")
def _index(ops: Ops, x: Tensor, indices: Indices) -> Tensor:
    *kept, last = indices
    is_alone = _has_mask([last]) and all(index is None for index in kept)
    if is_alone and last is not None and 1 < last.ndim <= x.ndim <= last.ndim + 1:
        # With its axes merged, no division is needed to find the index on each.
        require_fit(ops, x, last, len(kept))
        sizes, end = x.shape, len(kept) + last.ndim
        rows = ops.reshape(x, [*sizes[: len(kept)], math.prod(last.shape), *sizes[end:]])
        return ops.index(rows, [*kept, true_positions(ops, last)])
    return ops.index(x, without_masks(ops, x, indices))


@lowers("masked_select")
def _masked_select(ops: Ops, x: Tensor, mask: Tensor) -> Tensor:
    if mask.dtype is not torch.bool:
        raise ops.recorder.refuse("masked_select: the mask must be bool")
    shape = ops.where(mask, x, x).shape
    chosen = true_positions(ops, ops.expand(mask, shape))
    return ops.index_select(ops.reshape(ops.expand(x, shape), [-1]), 0, chosen)


@lowers("index_put", "_unsafe_index_put")
def _index_put(ops: Ops, x: Tensor, indices: Indices, values: Tensor, accumulate: bool) -> Tensor:
    if not _has_mask(indices):
        return ops.index_put(x, indices, values, accumulate)
    *kept, mask = indices
    if values.ndim or mask is None or any(index is not None for index in kept):
        if not ops.recorder.read:  # the result's sizes are known, so the graph can stay whole
            raise Unsupported("a mask selects a number of elements that depends on data")
        return ops.index_put(x, without_masks(ops, x, indices), values, accumulate)
    require_fit(ops, x, mask, len(kept))
    spread = ops.broadcast_in_dim(mask, x.shape, range(len(kept), len(kept) + mask.ndim))
    chosen = ops.where(ops.cast(spread, torch.bool), x + values if accumulate else values, x)
    return ops.recorder.tensor("slice_scatter", [x, ops.cast(chosen, x.dtype)], ())


def _range_of(dtype: torch.dtype) -> tuple[float, float]:
    if dtype is torch.bool:
        return False, True
    return (
        (-math.inf, math.inf)
        if dtype in FLOATS
        else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    )


_STARTS: dict[str, Callable[[torch.dtype], float]] = {
    "sum": lambda dtype: 0,
    "mean": lambda dtype: 0,
    "prod": lambda dtype: 1,
    "amax": lambda dtype: _range_of(dtype)[0],
    "amin": lambda dtype: _range_of(dtype)[1],
}
"""What each kind of `scatter_reduce` starts from, without `include_self`."""


@lowers("scatter_reduce.two")
def _scatter_reduce(
    ops: Ops,
    x: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    how: str,
    include_self: bool = True,
) -> Tensor:
    if how not in _STARTS or source.dtype is not x.dtype or (how, x.dtype) == ("mean", torch.bool):
        raise Unsupported("eager raises its own error")
    start = x if include_self else ops.scatter(x, dim, index, _STARTS[how](x.dtype))
    if how == "sum":
        return ops.scatter_add(start, dim, index, source)
    if how != "mean":
        wide = torch.promote_types(x.dtype, torch.int32 if x.dtype not in FLOATS else torch.float32)
        operands = [ops.cast(start, wide), ops.cast(source, wide), index]
        return ops.cast(along_axis(ops, "scatter_reduce", dim, operands, how), x.dtype)
    totals = ops.scatter_add(ops.recorder.widened(start), dim, index, ops.recorder.widened(source))
    counter = torch.int64 if x.dtype in FLOATS else x.dtype  # which wraps in eager too
    own, ones = ops.full(x.shape, int(include_self), counter), ops.full(index.shape, 1, counter)
    counts = ops.scatter_add(own, dim, index, ones)
    counts = ops.where(counts == 0, 1, counts)
    return ops.contiguous(
        ops.cast(totals / counts if x.dtype in FLOATS else totals // counts, x.dtype)
    )


@lowers("masked_scatter")
def _masked_scatter(ops: Ops, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    shape = ops.where(mask, x, x).shape
    chosen = ops.reshape(ops.expand(mask, shape), [-1])
    # Elements that are not chosen read a spare one, so even an empty source can be indexed.
    supply = ops.pad(ops.reshape(source, [-1]), [1, 0])
    taken = ops.index_select(supply, 0, ops.where(chosen, ops.cumsum(chosen, 0), 0))
    return ops.contiguous(ops.where(mask, ops.reshape(taken, shape), x))


def _put_along(
    ops: Ops, x: Tensor, dim: int, index: Tensor, values: Tensor, wraps: bool, accumulate: bool
) -> Tensor:
    target = _with_axis(ops, x)
    operands = [target, values, _with_axis(ops, index)]
    axes = (ops.recorder.axis(dim, target.ndim),)
    result = ops.recorder.tensor("index_put", operands, axes, wraps, accumulate)
    return result if x.ndim else ops.reshape(result, [])


@lowers("index_copy")
def _index_copy(ops: Ops, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return ops.contiguous(_put_along(ops, x, dim, index, source, wraps=False, accumulate=False))


@lowers("index_fill.int_Scalar", "index_fill.int_Tensor")
def _index_fill(ops: Ops, x: Tensor, dim: int, index: Tensor, value: Tensor | Number) -> Tensor:
    fill = ops.cast(ops.recorder.as_tensor(value, x), x.dtype)
    return _put_along(ops, x, dim, index, fill, wraps=True, accumulate=False)


@lowers("index_add")
def _index_add(
    ops: Ops, x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Number = 1
) -> Tensor:
    if type(alpha) is not int or alpha != 1:
        source = source * ops.cast(alpha, x.dtype)
    return ops.contiguous(_put_along(ops, x, dim, index, source, wraps=False, accumulate=True))


@lowers("slice_scatter")
def _slice_scatter(
    ops: Ops, x: Tensor, source: Tensor, dim: int, start: Bound, end: Bound, step: Bound
) -> Tensor:
    return ops.slice_scatter(x, source, dim, start, open_end(end), step)


@lowers("slice_backward")
def _slice_backward(
    ops: Ops, grad: Tensor, shape: Shape, dim: int, start: Bound, end: Bound, step: Bound
) -> Tensor:
    return _slice_scatter(ops, ops.full(shape, 0, grad.dtype), grad, dim, start, end, step)


@lowers("select_backward")
def _select_backward(ops: Ops, grad: Tensor, shape: Shape, dim: int, index: Integer) -> Tensor:
    return ops.select_scatter(ops.full(shape, 0, grad.dtype), grad, dim, index)


@lowers("embedding_dense_backward")
def _embedding_backward(
    ops: Ops, grad: Tensor, index: Tensor, rows: Integer, padding: Integer, by_frequency: bool
) -> Tensor:
    wide = ops.recorder.widened(grad)
    if by_frequency:
        counts = ops.index_put(ops.full([rows], 0, torch.int64), [index], 1, accumulate=True)
        wide = wide / ops.unsqueeze(ops.index(counts, [index]), -1)
    if not isinstance(padding, int) or padding >= 0:
        wide = ops.where(ops.unsqueeze(index == padding, -1), 0, wide)
    zeros = ops.full([rows, grad.size(-1)], 0, wide.dtype)
    return ops.cast(ops.index_put(zeros, [index], wide, accumulate=True), grad.dtype)
