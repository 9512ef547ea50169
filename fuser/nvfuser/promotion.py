"""nvFuser's type promotion. It is eager's, but for two rules: a scalar counts with its own type, so
an integer tensor and a `Double` give float64; and arithmetic on narrow floats gives float32."""

from collections.abc import Sequence
from functools import reduce

import torch

from fuser.nvfuser.values import TensorView, Val


def kind(dtype: torch.dtype) -> int:
    """Rising from bool through integers and floats to complex."""
    return 3 if dtype.is_complex else 2 if dtype.is_floating_point else int(dtype is not torch.bool)


def widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def _joined(a: torch.dtype, b: torch.dtype) -> torch.dtype:
    if a is b:
        return a
    is_float8 = any(dtype.is_floating_point and dtype.itemsize == 1 for dtype in (a, b))
    return torch.promote_types(*(map(widened, (a, b)) if is_float8 else (a, b)))


def _outranking(upper: torch.dtype, lower: torch.dtype) -> torch.dtype:
    if lower.is_complex and upper.is_floating_point:
        return widened(upper).to_complex()
    return lower if kind(lower) > kind(upper) else upper


def common_type(operands: Sequence[Val]) -> torch.dtype:
    """Tensors with axes outrank those without, which outrank scalars, unless of a higher kind."""
    tiers: list[list[torch.dtype]] = [[], [], []]
    for x in operands:
        if isinstance(x, TensorView):
            tiers[1 + bool(x.ndim or x.is_reduction)].append(x.type)
        else:
            tiers[0].append(widened(x.type))
    joined = [reduce(_joined, tier) for tier in tiers if tier]
    return reduce(lambda lower, upper: _outranking(upper, lower), joined)


def arithmetic_type(operands: Sequence[Val]) -> torch.dtype:
    return widened(common_type(operands))


def float_type(operands: Sequence[Val]) -> torch.dtype:
    dtype = arithmetic_type(operands)
    return dtype if kind(dtype) > 1 else torch.float32
