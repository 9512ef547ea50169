"""Reductions, softmax and scans."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from fuser.aten.creation import Type
from fuser.aten.normalization import moments
from fuser.aten.table import Unsupported, lowers
from fuser.builder.ops import Ops
from fuser.builder.recorder import Dims
from fuser.builder.values import Number, Scalar, Tensor

lowers("sum", "sum.dim_IntList")(Ops.sum)
lowers("prod", "prod.dim_int")(Ops.prod)
lowers("mean", "mean.dim")(Ops.mean)
lowers("amax", "max")(Ops.amax)
lowers("amin", "min")(Ops.amin)
lowers("argmax")(Ops.argmax)
lowers("argmin")(Ops.argmin)
lowers("cumsum")(Ops.cumsum)


@lowers("cumprod")
def _cumprod(ops: Ops, x: Tensor, dim: int, dtype: Type = None) -> Tensor:
    operand = ops.cast(x, dtype or x.dtype)
    result = ops.recorder.tensor("cumprod", [operand], ops.recorder.axes(x, dim))
    return ops.cast(result, dtype or result.dtype)


@lowers("logcumsumexp")
def _logcumsumexp(ops: Ops, x: Tensor, dim: int) -> Tensor:
    return ops.recorder.tensor("logcumsumexp", [x], ops.recorder.axes(x, dim))


def _running(name: str) -> Callable[..., tuple[Tensor, Tensor]]:
    def lowering(ops: Ops, x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
        """The position is the latest at which the extreme so far, or a NaN, was met."""
        axes = ops.recorder.axes(x, dim)
        values = ops.recorder.tensor(name, [x], axes)
        if not axes:
            return values, ops.full([], 0, torch.int64)
        positions = ops.broadcast_in_dim(ops.iota(x.size(dim)), x.shape, axes)
        met = ops.where((values == x) | ops.isnan(x), positions, 0)
        return values, ops.recorder.tensor("cummax", [met], axes)

    return lowering


lowers("cummax")(_running("cummax"))
lowers("cummin")(_running("cummin"))


def _truth(name: str) -> Callable[..., Tensor]:
    def lowering(ops: Ops, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
        # Here alone, an empty list of axes means none rather than all.
        axes = ops.recorder.axes(x, dims) if dims or dims in (None, 0) else ()
        return ops.recorder.tensor(name, [x], axes, keepdim)

    return lowering


def _extreme(name: str) -> Callable[..., tuple[Tensor, Tensor]]:
    def lowering(ops: Ops, x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
        ordered = ops.cast(x, torch.uint8) if x.dtype is torch.bool else x
        position = getattr(ops, f"arg{name}")(ordered, dim, keepdim)
        return getattr(ops, f"a{name}")(x, dim, keepdim), position

    return lowering


Pair = tuple[Tensor, Tensor]
Spread = TypeVar("Spread", Tensor, Pair)


def _spread(method: Callable[..., Spread]) -> Callable[..., Spread]:
    def lowering(
        ops: Ops, x: Tensor, dims: Dims, correction: Number | None = None, keepdim: bool = False
    ) -> Spread:
        return method(ops, x, dims, 1 if correction is None else correction, keepdim)

    return lowering


def _std_mean(ops: Ops, x: Tensor, dims: Dims, correction: Number, keepdim: bool) -> Pair:
    return ops.std(x, dims, correction, keepdim), ops.mean(x, dims, keepdim)


for _name in ("any", "all"):
    lowers(_name, f"{_name}.dim", f"{_name}.dims")(_truth(_name))
lowers("max.dim")(_extreme("max"))
lowers("min.dim")(_extreme("min"))
lowers("var.correction")(_spread(Ops.var))
lowers("std.correction")(_spread(Ops.std))
lowers("std_mean.correction")(_spread(_std_mean))


@lowers("var_mean.correction")
def _var_mean(
    ops: Ops, x: Tensor, dims: Sequence[int], *, of_norm: bool = False, **options: object
) -> Pair:
    return moments(ops, x, dims) if of_norm else _spread(Ops.var_mean)(ops, x, dims, **options)


@lowers("prims::var")
def _prims_var(ops: Ops, x: Tensor, dims: Dims, correction: Number) -> Tensor:
    return ops.recorder.tensor(
        "var", [x, correction], ops.recorder.axes(x, dims) if dims else (), False
    )


@lowers("prims::sum")
def _prims_sum(ops: Ops, x: Tensor, dims: Dims) -> Tensor:
    return ops.cast(
        ops.recorder.tensor("sum", [x], ops.recorder.axes(x, dims) if dims else (), False), x.dtype
    )


@lowers("aminmax")
def _aminmax(ops: Ops, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Pair:
    return ops.amin(x, dim, keepdim), ops.amax(x, dim, keepdim)


@lowers("linalg_vector_norm")
def _vector_norm(
    ops: Ops, x: Tensor, order: Number, dims: Dims, keepdim: bool, dtype: Type = None
) -> Tensor:
    if isinstance(order, Scalar):
        raise Unsupported("the order of a norm must be a constant")
    dtype = dtype or x.dtype
    wide = ops.recorder.widened(ops.cast(x, dtype))
    if order == 2:
        norm = ops.sqrt(ops.sum(wide * wide, dims, keepdim))
    elif order == 1:
        norm = ops.sum(abs(wide), dims, keepdim)
    elif order == 0:
        norm = ops.sum(wide != 0, dims, keepdim)
    elif math.isinf(order):
        norm = (ops.amax if order > 0 else ops.amin)(abs(wide), dims, keepdim)
    else:
        norm = ops.sum(abs(wide) ** order, dims, keepdim) ** (1 / order)
    return ops.cast(norm, dtype)


@lowers("logsumexp")
def _logsumexp(ops: Ops, x: Tensor, dims: Dims, keepdim: bool) -> Tensor:
    dtype = x.dtype if x.dtype.is_floating_point else torch.get_default_dtype()
    wide, axes = ops.recorder.widened(ops.cast(x, dtype)), ops.recorder.axes(x, dims)
    # `amax` refuses an empty axis, so that one alone is padded.
    widths = [(0, ops.maximum(1 - x.size(a), 0) if a in axes else 0) for a in range(x.ndim)]
    padded = ops.pad(wide, [width for pair in reversed(widths) for width in pair], -math.inf)
    top = ops.amax(padded, dims, keepdim=True)
    top = ops.where(ops.isinf(top), 0, top)
    total = ops.log(ops.sum(ops.exp(wide - top), dims, keepdim=True)) + top
    return ops.cast(total, dtype) if keepdim else ops.set(ops.squeeze(ops.cast(total, dtype), axes))


@lowers("_softmax")
def _softmax(ops: Ops, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return ops.softmax(x, dim, torch.float32 if half_to_float else None)


@lowers("_log_softmax")
def _log_softmax(ops: Ops, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return ops.log_softmax(x, dim, torch.float32 if half_to_float else None)


@lowers("_safe_softmax")
def safe_softmax(ops: Ops, x: Tensor, dim: int, dtype: Type) -> Tensor:
    hidden = ops.all(x == -math.inf, dim, keepdim=True)
    return ops.contiguous(ops.where(hidden, 0, ops.softmax(x, dim, dtype)))


@lowers("_softmax_backward_data")
def _softmax_backward(ops: Ops, grad: Tensor, y: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    grad, y = ops.recorder.widened(grad), ops.recorder.widened(y)
    return ops.contiguous(ops.cast(y * (grad - ops.sum(grad * y, dim, keepdim=True)), dtype))


@lowers("_log_softmax_backward_data")
def _log_softmax_backward(
    ops: Ops, grad: Tensor, y: Tensor, dim: int, dtype: torch.dtype
) -> Tensor:
    grad, y = ops.recorder.widened(grad), ops.recorder.widened(y)
    return ops.contiguous(ops.cast(grad - ops.exp(y) * ops.sum(grad, dim, keepdim=True), dtype))
