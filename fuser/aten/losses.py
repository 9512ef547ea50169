"""Squared error, and the negative log likelihood, which with `log_softmax` makes cross entropy."""

import torch

from fuser.aten.precision import rounded_once
from fuser.aten.table import lowers
from fuser.builder.ops import Ops
from fuser.builder.values import Integer, Tensor

_NONE, _MEAN = 0, 1


@lowers("mse_loss")
@rounded_once
def _mse_loss(ops: Ops, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    errors = ops.square(x - target)
    return errors if reduction == _NONE else (ops.mean if reduction == _MEAN else ops.sum)(errors)


def _classes(ops: Ops, x: Tensor, target: Tensor, ignored: Integer) -> tuple[int, Tensor, Tensor]:
    """The axis of classes; then, with that axis kept, which targets count and their classes."""
    axis = min(x.ndim - 1, 1)
    column = ops.cast(ops.unsqueeze(target, axis) if target.ndim < x.ndim else target, torch.int64)
    counts = column != ignored
    return axis, counts, ops.where(counts, column, 0)


@lowers("nll_loss_forward", "nll_loss2d_forward")
def _nll_loss(
    ops: Ops, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: Integer
) -> tuple[Tensor, Tensor]:
    axis, counts, classes = _classes(ops, x, target, ignored)
    if axis:
        ops.recorder.require(x.size(0) == target.size(0), "each row needs one target")
    picked = ops.recorder.widened(ops.gather(x, axis, classes))
    share = 1 if weight is None else ops.recorder.widened(ops.index(weight, [classes]))
    losses = ops.where(counts, -picked * share, 0)
    if reduction == _NONE and axis:
        each = ops.contiguous(ops.cast(ops.squeeze(losses, axis), x.dtype))
        return each, ops.full([], 0, x.dtype)
    total = ops.cast(ops.sum(ops.where(counts, share, 0)), picked.dtype)
    loss = ops.sum(losses) / total if reduction == _MEAN else ops.sum(losses)
    return ops.cast(loss, x.dtype), ops.cast(total, x.dtype)


@lowers("nll_loss_backward", "nll_loss2d_backward")
def _nll_loss_backward(
    ops: Ops,
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: Integer,
    total: Tensor,
) -> Tensor:
    axis, counts, classes = _classes(ops, x, target, ignored)
    slope = -ops.recorder.widened(ops.unsqueeze(grad, axis) if grad.ndim and axis else grad)
    if reduction == _MEAN:
        slope = slope / total
    if weight is not None:
        slope = slope * ops.index(weight, [classes])
    # A comparison, unlike a scatter, fuses with the gradient of the softmax that follows.
    each_class = ops.broadcast_in_dim(ops.iota(x.size(axis)), x.shape, [axis])
    result = ops.where(each_class == classes, ops.where(counts, slope, 0), 0)
    return ops.contiguous(ops.cast(result, x.dtype))
