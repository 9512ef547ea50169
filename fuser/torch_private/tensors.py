"""What a tensor does not say in public, and a tensor with no data."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch

_C: Any = torch._C

any_requires_grad: Callable[..., bool] = _C._any_requires_grad


class Wrapper(torch.Tensor):
    """A tensor with no data. C++ asks `__torch_dispatch__` for its sizes and strides."""

    __torch_function__ = _C._disabled_torch_function_impl

    @classmethod
    def make(cls, sizes: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Self:
        wrapper: Self = torch.Tensor._make_wrapper_subclass(
            cls,
            sizes,
            strides=[1] * len(sizes),
            dtype=dtype,
            device=device,
            dispatch_sizes_strides_policy="sizes",
            storage_size=0,
        )
        # Or else a composite op that reads its operand's data would follow a null pointer.
        _C._set_throw_on_mutable_data_ptr(wrapper)
        return wrapper


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor that autograd knows it to be a view of."""
    return tensor._base


def version_of(tensor: torch.Tensor) -> int:
    """It grows with each write in place."""
    return tensor._version


def has_backward_hooks(tensor: torch.Tensor) -> bool:
    return bool(getattr(tensor, "_backward_hooks", None))


def is_lazy(tensor: torch.Tensor) -> bool:
    """Whether its memory does not hold its values."""
    return tensor.is_neg() or tensor._is_zerotensor()


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`apply` without its Python wrapper, which only serves functorch's transforms."""
    base: Any = super(torch.autograd.Function, function)
    apply: Callable[..., Any] = base.apply
    return apply
