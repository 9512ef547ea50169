"""Arithmetic, comparisons and math functions."""

from collections.abc import Callable

import torch

from concretize.graph.pointwise import OF_TORCH
from concretize.graph.promotion import result_type
from fuser.aten.precision import rounded_once
from fuser.aten.table import Unsupported, lowers
from fuser.builder.ops import Ops
from fuser.builder.values import Number, Operand, Tensor

_WITH_SCALAR = ("Tensor", "Scalar")
_EITHER_SCALAR = (*_WITH_SCALAR, "Scalar_Tensor")
_SHIFTS = ("Tensor", "Tensor_Scalar", "Scalar_Tensor")
_OVERLOADS = {
    **dict.fromkeys(("add", "sub"), ("Tensor",)),
    **dict.fromkeys(("mul", "fmod", "copysign"), _WITH_SCALAR),
    **dict.fromkeys(("eq", "ne", "lt", "le", "gt", "ge"), _WITH_SCALAR),
    **dict.fromkeys(("remainder", "bitwise_and", "bitwise_or", "bitwise_xor"), _EITHER_SCALAR),
    **dict.fromkeys(("bitwise_left_shift", "bitwise_right_shift"), _SHIFTS),
    "div": (*_WITH_SCALAR, "Tensor_mode", "Scalar_mode"),
    "floor_divide": ("default", "Scalar"),
    "pow": ("Tensor_Tensor", "Scalar"),
    "where": ("self",),
    "trunc_div": (),
    "gelu_tanh": (),
}
"""The overloads of each row of the pointwise table, where it has others than the default."""


def _method(name: str) -> Callable[..., Tensor]:
    def lowering(ops: Ops, *operands: Operand, **options: object) -> Tensor:
        if not any(isinstance(x, Tensor) for x in operands):
            raise Unsupported("none of its operands is a tensor")
        result: Tensor = getattr(ops, name)(*operands, **options)
        return result

    return lowering


for _name in OF_TORCH:
    _overloads = _OVERLOADS.get(_name, ("default",))
    lowers(*(f"{_name}.{overload}" for overload in _overloads))(_method(_name))
lowers("true_divide.Tensor", "true_divide.Scalar")(_method("div"))
lowers("prims::mul")(_method("mul"))
lowers("prims::round")(_method("round"))
lowers("sgn")(_method("sign"))
lowers("__lshift__.Tensor", "__lshift__.Scalar")(_method("bitwise_left_shift"))
lowers("__rshift__.Tensor", "__rshift__.Scalar")(_method("bitwise_right_shift"))
_add, _sub = _method("add"), _method("sub")
lowers("add.Scalar")(lambda ops, a, b, alpha: _add(ops, a, b, alpha=alpha))
lowers("sub.Scalar")(lambda ops, a, b, alpha: _sub(ops, a, b, alpha=alpha))
lowers("rsub.Tensor", "rsub.Scalar")(lambda ops, a, b, alpha=1: _sub(ops, b, a, alpha=alpha))


_POWERS: dict[float, Callable[[Ops, Tensor], Tensor]] = {
    1: lambda ops, x: ops.set(x),
    2: lambda ops, x: x * x,
    3: lambda ops, x: x * x * x,
    0.5: lambda ops, x: ops.sqrt(x),
    -0.5: lambda ops, x: ops.rsqrt(x),
    -1: lambda ops, x: ops.reciprocal(x),
    -2: lambda ops, x: ops.reciprocal(x * x),
}
"""The exponents that eager also treats apart."""


@lowers("pow.Tensor_Scalar")
def _pow(ops: Ops, x: Tensor, exponent: Number) -> Tensor:
    if x.dtype.is_floating_point and isinstance(exponent, int | float) and exponent in _POWERS:
        return _POWERS[exponent](ops, x)
    if x.dtype is torch.bool and isinstance(exponent, bool):
        raise Unsupported("kernels have no power of bools")
    power: Tensor = ops.pow(x, exponent)
    return power


@lowers("clamp", "clamp.Tensor")
def _clamp(ops: Ops, x: Tensor, low: Operand | None, high: Operand | None) -> Tensor:
    dtype = result_type([ops.recorder.node(item) for item in (x, low, high) if item is not None])
    return ops.cast(ops.clamp(ops.cast(x, dtype), low, high), dtype)


lowers("clamp_min", "clamp_min.Tensor")(lambda ops, x, low: ops.clamp(x, low))
lowers("clamp_max", "clamp_max.Tensor")(lambda ops, x, high: ops.clamp(x, None, high))
lowers("masked_fill.Scalar", "masked_fill.Tensor")(_method("masked_fill"))


@lowers("addcmul")
def _addcmul(ops: Ops, x: Tensor, a: Tensor, b: Tensor, value: Number = 1) -> Tensor:
    dtype = result_type([x.node, a.node, b.node])
    x, a, b = (ops.recorder.widened(ops.cast(item, dtype)) for item in (x, a, b))
    return ops.cast(x + a * ops.cast(value, dtype) * b, dtype)


@lowers("addcdiv")
@rounded_once
def _addcdiv(ops: Ops, x: Tensor, a: Tensor, b: Tensor, value: Number = 1) -> Tensor:
    return x + a * value / b


@lowers("lerp.Scalar", "lerp.Tensor")
@rounded_once
def _lerp(ops: Ops, start: Tensor, end: Tensor, weight: Tensor | Number) -> Tensor:
    # Each half is measured from its own end, so that both ends are exact.
    # A result lies in memory as its first operand does, so `end` never comes first.
    gap = -start + end
    if isinstance(weight, int | float):
        return start + gap * weight if abs(weight) < 0.5 else -(gap * (1 - weight)) + end
    early = ops.recorder.pointwise("abs", weight) < 0.5
    result: Tensor = ops.where(early, start + gap * weight, -(gap * (1 - weight)) + end)
    return result
