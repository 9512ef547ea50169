"""The fast paths that plans call. Where a release of torch lacks one, the public way stands in."""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial, reduce
from operator import or_
from typing import Any

import torch

from concretize.graph.calls import find_op
from fuser.torch_private.schemas import fastest

Allocator = Callable[[Sequence[int], Sequence[int], torch.dtype], torch.Tensor]
"""Takes a shape, strides and a type."""
Reinterpret = Callable[[torch.Tensor, Sequence[int], Sequence[int], int], torch.Tensor]
"""Takes a tensor, a shape, strides and an offset from the tensor's own."""

_FAST = torch._C._dynamo.guards
_KEYS = ("AutogradFunctionality", "AutogradOther", "AutocastCPU", "AutocastCUDA")

reinterpret: Reinterpret | None = getattr(_FAST, "_reinterpret_tensor", None)
"""A view that autograd does not know to be one."""
library_mode: Callable[[], AbstractContextManager[Any]] = partial(
    torch._C._ExcludeDispatchKeyGuard,
    reduce(or_, (torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key)) for key in _KEYS)),
)
"""A context in which autograd records nothing and autocast changes no type."""
enter_device: Callable[[int], int] = torch.cuda._exchange_device
"""Makes a GPU the current one, and gives the one before."""
leave_device: Callable[[int], int] = torch.cuda._maybe_exchange_device
profiler = torch.autograd.profiler
PROFILER_FLAG = "_is_profiler_enabled"
"""This attribute of `profiler` says whether it is running. Reading it is cheaper than any call."""


@cache
def allocator(device: torch.device) -> Allocator:
    """On a GPU, it allocates on the current one."""
    fast: Allocator | None = getattr(_FAST, f"_empty_strided_{device.type}", None)
    if fast is not None and not torch.version.hip:
        return fast
    return lambda shape, strides, dtype: torch.empty_strided(
        shape, strides, dtype=dtype, device=device
    )


def _references(tensor: torch.Tensor) -> tuple[int, int]:
    """To its storage, from C++ and from Python."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata), sys.getrefcount(storage)


def is_unshared(tensor: torch.Tensor) -> bool:
    """Whether a CPU tensor fills a block from torch's allocator, and is the only way to reach it.

    Memory from NumPy or a file is not resizable. A GPU may still be copying from pinned memory.
    """
    # What a lone tensor counts differs between releases of torch and of Python.
    if _references(tensor) != _references(allocator(tensor.device)((1,), (1,), torch.uint8)):
        return False
    storage = tensor.untyped_storage()
    fills = storage.nbytes() == tensor.nbytes and not tensor.data_ptr() % 16
    return fills and storage.resizable() and not storage.is_shared() and not tensor.is_pinned()


def matcher(*tensors: torch.Tensor) -> Callable[..., bool]:
    """A test of classes, dispatch keys, types, devices, sizes and strides. It holds no tensor."""
    if not hasattr(_FAST, "TensorGuards"):
        return lambda *others: False
    return _FAST.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def _current_stream(index: int) -> int:
    return int(torch.cuda.current_stream(index).cuda_stream)


def stream_reader() -> Callable[[int], int]:
    """What gives the handle of a GPU's current stream. The public way takes microseconds."""
    return getattr(torch._C, "_cuda_getCurrentRawStream", _current_stream)


def profiled(name: str) -> AbstractContextManager[None]:
    """A range in `torch.profiler`, if that is running."""
    if profiler._is_profiler_enabled:
        return torch._C._profiler._RecordFunctionFast(name)
    return nullcontext()


def find_fast_op(name: str) -> Callable[..., Any]:
    """The op of a `LibraryCall`."""
    return fastest(find_op(name))
