"""Numbers that are read from tensors, and the ops whose sizes are such numbers."""

import math
from collections.abc import Sequence

import torch

from fuser.aten.table import Unsupported, lowers
from fuser.builder.ops import Ops
from fuser.builder.values import Scalar, Tensor

MASKS = (torch.bool, torch.uint8)


@lowers("_local_scalar_dense")
def read_item(ops: Ops, x: Tensor, position: int = 0, elements: int = 1) -> Scalar:
    read, key = ops.recorder.read, ("item", x.position, position, elements)
    if key not in read:
        read[key] = ops.recorder.scalar("item", [x], position, elements)
    item: Scalar = read[key]
    return item


def true_positions(ops: Ops, x: Tensor) -> Tensor:
    """Where it is not zero, in row-major order. Only their count is read by the host."""
    read, key = ops.recorder.read, ("positions", x.position)
    if key not in read:
        mask = ops.reshape(x if x.dtype is torch.bool else x != 0, [math.prod(x.shape)])
        count = ops.maximum(read_item(ops, ops.sum(mask)), 0)
        read[key] = ops.recorder.tensor("compact", [mask, count])
    positions: Tensor = read[key]
    return positions


def _coordinates(ops: Ops, x: Tensor) -> list[Tensor]:
    rest, found = true_positions(ops, x), list[Tensor]()
    for size in reversed(x.shape[1:]):
        above = ops.div(rest, size, rounding_mode="trunc")
        rest, found = above, [rest - above * size, *found]
    return [rest, *found]


@lowers("nonzero")
def _nonzero(ops: Ops, x: Tensor) -> Tensor:
    """Eager keeps each axis's indices together in memory."""
    return ops.transpose(ops.stack(_coordinates(ops, x))[: x.ndim], 0, 1)


def require_fit(ops: Ops, x: Tensor, mask: Tensor, first_axis: int) -> None:
    for axis, size in enumerate(mask.shape, first_axis):
        ops.recorder.require(size == x.size(axis), "a mask must have the indexed axes' sizes")


def without_masks(ops: Ops, x: Tensor, indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Each mask becomes an index for each of its axes."""
    plain: list[Tensor | None] = []
    for index in indices:
        if index is None or index.dtype not in MASKS:
            plain.append(index)
        elif not index.ndim:
            raise Unsupported("a mask of rank 0 adds an axis")
        else:
            require_fit(ops, x, index, len(plain))
            plain += _coordinates(ops, index)
    return plain
