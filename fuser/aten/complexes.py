"""Complex arithmetic as pairs of reals. Between two such ops, the front ends cancel the views."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch

from fuser.torch_private.schemas import OpOverload

aten = torch.ops.aten
PAIRED = (torch.complex64, torch.complex128)
VIEWS_OF_PAIRS = (aten.view_as_real_copy.default, aten.view_as_complex_copy.default)
"""jit's forms of the two views. A plan takes them without copying where it can."""

Parts = tuple[Any, Any]


def _parts(x: Any, dtype: torch.dtype) -> Parts:
    """In the real type `dtype`. As in eager, a real number gets an imaginary part of 0."""
    if not isinstance(x, torch.Tensor):
        return (x.real, x.imag) if isinstance(x, complex) else (x, 0.0)
    if not x.is_complex():
        return x.to(dtype), 0.0
    real, imaginary = torch.view_as_real(x).to(dtype).unbind(-1)
    return real, imaginary


def _joined(real: torch.Tensor, imaginary: torch.Tensor) -> torch.Tensor:
    """Its axes lie in memory as those of a pointwise result do."""
    model = (real + imaginary).unsqueeze(-1) + real.new_zeros(2)
    pairs = torch.stack(torch.broadcast_tensors(real, imaginary), -1)
    return torch.view_as_complex(aten.copy.default(model, pairs))


def _product(x: Parts, y: Parts) -> Parts:
    (a, b), (c, d) = x, y
    return a * c - b * d, a * d + b * c


def _sum(sign: int, x: Parts, y: Parts, alpha: complex = 1) -> Parts:
    """Eager multiplies even by an `alpha` of 1, so an infinite part makes the other NaN."""
    (a, b), (c, d) = x, _product(y, (alpha.real * sign, float(alpha.imag) * sign))
    return a + c, b + d


def _arithmetic(formula: Callable[..., Any], *operands: Any, **options: Any) -> Any:
    tensors = [x for x in operands if isinstance(x, torch.Tensor)]
    if not any(x.dtype in PAIRED for x in tensors) or len({x.device for x in tensors}) > 1:
        return NotImplemented
    dtype = torch.result_type(*operands) if len(operands) > 1 else operands[0].dtype
    if dtype not in PAIRED or any(x.is_conj() or x.dtype is torch.complex32 for x in tensors):
        return NotImplemented
    result = formula(*(_parts(x, dtype.to_real()) for x in operands), **options)
    return _joined(*result) if isinstance(result, tuple) else result


def _of_reals(formula: Callable[..., Parts], a: torch.Tensor, b: torch.Tensor) -> Any:
    is_valid = a.dtype is b.dtype and a.dtype in (torch.float32, torch.float64)
    return _joined(*formula(a, b)) if is_valid and a.device == b.device else NotImplemented


def _scaled(operation: Callable[..., Any], x: Any, y: Any, alpha: Any = 1) -> Any:
    return operation(x, y, alpha=alpha) if type(alpha) in (int, float, complex) else NotImplemented


COMPLEX: dict[OpOverload, Callable[..., Any]] = {
    aten.add.Tensor: partial(_scaled, partial(_arithmetic, partial(_sum, 1))),
    aten.sub.Tensor: partial(_scaled, partial(_arithmetic, partial(_sum, -1))),
    aten.mul.Tensor: partial(_arithmetic, _product),
    aten.neg.default: partial(_arithmetic, lambda z: (-z[0], -z[1])),
    aten._conj_physical.default: partial(_arithmetic, lambda z: (z[0], -z[1])),
    aten.abs.default: partial(_arithmetic, lambda z: reduce(torch.hypot, z)),
    aten.angle.default: partial(_arithmetic, lambda z: torch.atan2(z[1], z[0])),
    aten.complex.default: partial(_of_reals, lambda real, imaginary: (real, imaginary)),
    aten.polar.default: partial(_of_reals, lambda r, angle: (r * angle.cos(), r * angle.sin())),
}
"""Each gives `NotImplemented` for a call that is not its own, such as one on real tensors."""
