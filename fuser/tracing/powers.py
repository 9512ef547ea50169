"""`pow` of a tensor and a symbolic number, with gradients. Autograd's own formulas need the
number's value, which would make a trace for each."""

from collections.abc import Sequence
from typing import Any

import torch

from fuser.tracing.numbers import SYMBOLIC, numpy_type

aten = torch.ops.aten

NAMES = ("pow", "__pow__", "__rpow__", "pow_", "__ipow__")


class _ToNumber(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, base: torch.Tensor, exponent: float) -> torch.Tensor:
        ctx.save_for_backward(base)
        ctx.exponent = exponent
        result: torch.Tensor = aten.pow.Tensor_Scalar(base, exponent)
        return result

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        (base,), exponent = ctx.saved_tensors, ctx.exponent
        if exponent == 0:
            return torch.zeros_like(base), None
        return grad * (base.pow(exponent - 1) * exponent), None


class _OfNumber(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, base: float, exponent: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = aten.pow.Scalar(base, exponent)
        ctx.save_for_backward(exponent, result)
        ctx.base = base
        return result

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[None, torch.Tensor]:
        (exponent, result), base = ctx.saved_tensors, ctx.base
        wide = torch.promote_types(result.dtype, torch.float32)
        slope = result * torch.full((), base, dtype=wide, device=result.device).log()
        return None, grad * (torch.where(exponent >= 0, 0, slope) if base == 0 else slope)


def differentiable_power(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """For a call of one of `NAMES`. Gives None where autograd's formulas will do."""
    operands = [*args, *(kwargs[key] for key in ("input", "self", "exponent") if key in kwargs)]
    if len(operands) != 2 or "out" in kwargs or not torch.is_grad_enabled():
        return None
    base, exponent = reversed(operands) if name == "__rpow__" else operands
    # Torch takes a NumPy scalar for a Python number, so `exponent - 1` must not round as NumPy's.
    base, exponent = (x.item() if numpy_type(x) else x for x in (base, exponent))
    if isinstance(base, SYMBOLIC) and getattr(exponent, "requires_grad", False):
        return _OfNumber.apply(base, exponent)  # type: ignore[no-untyped-call]
    if not (isinstance(exponent, SYMBOLIC) and getattr(base, "requires_grad", False)):
        return None
    result = _ToNumber.apply(base, exponent)  # type: ignore[no-untyped-call]
    return base.copy_(result) if name in ("pow_", "__ipow__") else result
