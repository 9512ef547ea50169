"""Activations that are no row of the pointwise table, and the gradients of common ones."""

import math

from fuser.aten.precision import rounded_once
from fuser.aten.table import lowers
from fuser.builder.ops import Ops
from fuser.builder.values import Number, Tensor


@lowers("leaky_relu")
@rounded_once
def _leaky_relu(ops: Ops, x: Tensor, slope: Number) -> Tensor:
    return ops.leaky_relu(x, slope)


@lowers("softplus")
@rounded_once
def _softplus(ops: Ops, x: Tensor, beta: Number, threshold: Number) -> Tensor:
    return ops.softplus(x, beta, threshold)


@lowers("hardtanh")
def _hardtanh(ops: Ops, x: Tensor, low: Number, high: Number) -> Tensor:
    return ops.clamp(x, ops.cast(low, x.dtype), ops.cast(high, x.dtype))


@lowers("elu")
@rounded_once
def _elu(ops: Ops, x: Tensor, alpha: Number, scale: Number, input_scale: Number) -> Tensor:
    return ops.where(x > 0, x * scale, ops.expm1(x * input_scale) * (alpha * scale))


@lowers("mish")
@rounded_once
def _mish(ops: Ops, x: Tensor) -> Tensor:
    return x * ops.tanh(ops.log1p(ops.exp(x)))


lowers("hardsigmoid")(rounded_once(lambda ops, x: ops.clamp(x + 3, 0, 6) / 6))
lowers("hardswish")(rounded_once(lambda ops, x: x * ops.clamp(x + 3, 0, 6) / 6))


@lowers("glu")
@rounded_once
def _glu(ops: Ops, x: Tensor, dim: int) -> Tensor:
    size, axes = x.size(dim), (ops.recorder.axis(dim, x.ndim),)
    ops.recorder.require(size % 2 == 0, "glu: the axis must have an even size")
    value = ops.recorder.tensor("slice", [x, None, size // 2, 1], axes)
    return value * ops.sigmoid(ops.recorder.tensor("slice", [x, size // 2, None, 1], axes))


@lowers("threshold_backward")
def _threshold_backward(ops: Ops, grad: Tensor, x: Tensor, threshold: Number) -> Tensor:
    return ops.where(x <= threshold, 0, grad)


@lowers("sigmoid_backward")
@rounded_once
def _sigmoid_backward(ops: Ops, grad: Tensor, y: Tensor) -> Tensor:
    return grad * (1 - y) * y


@lowers("tanh_backward")
@rounded_once
def _tanh_backward(ops: Ops, grad: Tensor, y: Tensor) -> Tensor:
    return grad * (1 - y * y)


@lowers("silu_backward")
@rounded_once
def _silu_backward(ops: Ops, grad: Tensor, x: Tensor) -> Tensor:
    gate = ops.sigmoid(x)
    return grad * gate * (1 + x * (1 - gate))


@lowers("gelu_backward")
@rounded_once
def _gelu_backward(ops: Ops, grad: Tensor, x: Tensor, approximate: str = "none") -> Tensor:
    square = x * x
    if approximate == "none":
        below = 0.5 * (1 + ops.erf(x * math.sqrt(0.5)))
        return grad * (below + x * ops.exp(square * -0.5) * (1 / math.sqrt(2 * math.pi)))
    scale, cubic = math.sqrt(2 / math.pi), 0.044715
    gate = ops.tanh(scale * (x + cubic * square * x))
    slope = scale * (1 + 3 * cubic * square)
    return grad * (0.5 * (1 + gate) + 0.5 * x * (1 - gate * gate) * slope)


@lowers("native_dropout_backward")
@rounded_once
def _dropout_backward(ops: Ops, grad: Tensor, mask: Tensor, scale: Number) -> Tensor:
    return grad * mask * scale
