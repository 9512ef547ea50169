"""Layer norm, and the moments of the other norms. They stay in float32 for half inputs."""

import math
from collections.abc import Callable, Sequence

import torch

from fuser.aten.creation import Shape
from fuser.aten.table import lowers
from fuser.builder.ops import Ops
from fuser.builder.values import Number, Tensor

aten = torch.ops.aten

_BATCH_NORMS = (
    *(aten.batch_norm, aten.native_batch_norm, aten._native_batch_norm_legit),
    *(aten._native_batch_norm_legit_functional, aten._batch_norm_with_update_functional),
)


def moments(ops: Ops, x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Cheaper than `var_mean`, and like eager's kernel only good until the squares overflow. The
    mean of the deviations corrects the first estimate, so equal elements normalize to 0."""
    largest = torch.finfo(x.dtype).max
    share = 1 / ops.maximum(math.prod(x.size(axis) for axis in axes), 1)
    estimate = ops.clamp(ops.sum(x * share, axes, keepdim=True), -largest, largest)
    deviation = x - estimate
    drift = ops.mean(deviation, axes, keepdim=True)
    square = ops.mean(deviation * deviation, axes, keepdim=True)
    variance = ops.where(square > largest, square, ops.maximum(square - drift * drift, 0))
    return variance, estimate + drift


def takes_moments(op: object, within: object, is_dense: Callable[[], bool]) -> bool:
    """Whether `op` is the `var_mean` in torch's formula for `within`, and `moments` will do for it.
    Eager's batch norm of a tensor that is not dense squares in float64, so that one keeps `var`."""
    if op is not aten.var_mean.correction:
        return False
    norm = getattr(within, "overloadpacket", None)
    return norm is aten.instance_norm or (norm in _BATCH_NORMS and is_dense())


@lowers("native_layer_norm")
def _layer_norm(
    ops: Ops, x: Tensor, shape: Shape, weight: Tensor | None, bias: Tensor | None, eps: Number
) -> tuple[Tensor, Tensor, Tensor]:
    axes = range(x.ndim - len(shape), x.ndim)
    for axis, size in zip(axes, shape):
        ops.recorder.require(x.size(axis) == size, "the last axes must have the normalized shape")
    wide = ops.recorder.widened(x)
    variance, mean = moments(ops, wide, axes)
    scale = ops.rsqrt(variance + eps)
    y = (wide - mean) * scale
    if weight is not None:
        y = y * weight
    if bias is not None:
        y = y + bias
    return ops.contiguous(ops.cast(y, x.dtype)), mean, scale


@lowers("native_layer_norm_backward")
def _layer_norm_backward(
    ops: Ops,
    grad: Tensor,
    x: Tensor,
    shape: Shape,
    mean: Tensor,
    scale: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    first = x.ndim - len(shape)
    axes = range(first, x.ndim)
    grad = ops.recorder.widened(grad)
    normal = (ops.recorder.widened(x) - mean) * scale

    def for_input() -> Tensor:
        weighted = grad if weight is None else grad * weight
        centred = weighted - ops.mean(weighted, axes, keepdim=True)
        along = ops.mean(weighted * normal, axes, keepdim=True)
        return ops.contiguous(ops.cast((centred - normal * along) * scale, x.dtype))

    def for_parameter(terms: Tensor, parameter: Tensor) -> Tensor:
        return ops.cast(
            ops.recorder.tensor("sum", [terms], tuple(range(first)), False), parameter.dtype
        )

    return (
        for_input() if wanted[0] else None,
        for_parameter(grad * normal, weight) if wanted[1] and weight is not None else None,
        for_parameter(grad, bias) if wanted[2] and bias is not None else None,
    )
