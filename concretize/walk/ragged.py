"""Ops whose data says where each result comes from or goes. Only kernels read that data."""

import torch

from concretize.graph.ir import Node
from concretize.symbolic.conditions import eq, le
from concretize.symbolic.poly import ONE, ZERO
from concretize.walk.state import Number, Tensor, Walk, rule


def _require_pairs(walk: Walk, starts: Tensor, stops: Tensor) -> None:
    if not walk.requires(*map(eq, starts.shape, stops.shape)):
        raise walk.error("each range needs a start and a stop")


@rule("ragged_reduce", needs_emptiness=True)
def _ragged_reduce(walk: Walk, node: Node, x: Tensor, starts: Tensor, stops: Tensor) -> Tensor:
    axis = len(starts.shape) - 1
    _require_pairs(walk, starts, stops)
    if not walk.requires(*map(eq, x.shape[:axis], starts.shape)):
        sizes = f"{walk.sizes(starts.shape[:axis])} and {walk.sizes(x.shape[:axis])}"
        raise walk.error(f"the segments and the data must have equal leading sizes, not {sizes}")
    limit, rest = x.shape[axis], x.shape[axis + 1 :]
    if limit == ZERO:  # the ranges must still be checked, by a kernel that reads nothing else
        x = walk.full(0, x.dtype, (*x.shape[:axis], ONE, *rest))
    args, shape = [x.node, starts.node, stops.node], (*starts.shape, *rest)
    return walk.fresh(node.op, args, x.dtype, shape, None, node.attrs, [limit])


@rule("ragged_number", needs_emptiness=True)
def _ragged_number(walk: Walk, node: Node, starts: Tensor, stops: Tensor, size: Number) -> Tensor:
    _require_pairs(walk, starts, stops)
    length = walk.settle(size.poly, 0)
    if starts.is_empty and length != ZERO:
        raise walk.error(f"there is nothing to repeat, but {walk.value(length)} results are wanted")
    return walk.fresh(node.op, [starts.node, stops.node], torch.int64, [length], params=[length])


@rule("compact")
def _compact(walk: Walk, node: Node, mask: Tensor, count: Number) -> Tensor:
    if not walk.requires(le(count.poly, mask.shape[0])):
        raise walk.error("a mask cannot select more elements than it has")
    length = walk.size(count.poly, 0)
    return walk.fresh(node.op, [mask.node], torch.int64, [ZERO if mask.is_empty else length])
