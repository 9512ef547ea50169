"""What generated host functions call. All their use of torch's private API is here."""

import ctypes
import mmap
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any

import torch

from codegen.fuse.draft import Failure
from concretize.errors import FuserError, InputError, ShapeError, Source, located
from concretize.graph.ir import dtype_name
from concretize.graph.scalars import NAMESPACE
from concretize.symbolic.overlap import overlapping
from concretize.walk.inputs import PLAIN_TENSORS

HUGE_PAGE = 2 << 20
HUGE_BUFFER = 4 * HUGE_PAGE
"""From this size on, page faults can cost more than the kernel that fills the buffer."""

_FAST = torch._C._dynamo.guards


def _view(
    base: torch.Tensor, shape: Sequence[int], strides: Sequence[int], offset: int
) -> torch.Tensor:
    """A view that torch knows to be one, so that it shares the version counter."""
    source = base.detach() if base.requires_grad else base
    return source.as_strided(shape, strides, base.storage_offset() + offset)


def _retyped(
    base: torch.Tensor,
    dtype: torch.dtype,
    shape: Sequence[int],
    strides: Sequence[int],
    offset: int,
) -> torch.Tensor:
    """As `_view`, in elements of another type."""
    start, rest = divmod(int(base.storage_offset()) * base.element_size(), dtype.itemsize)
    if rest:
        raise ShapeError(f"a view as {dtype_name(dtype)} must start at a multiple of its size.")
    nothing = base.detach().as_strided((0,), (1,), 0)
    return nothing.view(dtype).as_strided(shape, strides, start + offset)


def constant_name(value: torch.dtype | torch.device) -> str:
    """What a host function calls it."""
    if isinstance(value, torch.dtype):
        return f"{dtype_name(value)}_type"
    return f"{value.type}{'' if value.index is None else value.index}_device"


@cache
def allocator(device: torch.device) -> Callable[..., torch.Tensor]:
    fast: Callable[..., torch.Tensor] | None = getattr(_FAST, f"_empty_strided_{device.type}", None)
    if fast is not None and not torch.version.hip:
        return fast
    return lambda shape, strides, dtype: torch.empty_strided(
        shape, strides, dtype=dtype, device=device
    )


@cache
def _madvise() -> Callable[..., int] | None:
    if sys.platform != "linux":
        return None
    function = ctypes.CDLL(None).madvise
    function.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return function


def _use_huge_pages(address: int, size: int) -> None:
    madvise = _madvise()
    start, stop = -(-address // HUGE_PAGE) * HUGE_PAGE, (address + size) // HUGE_PAGE * HUGE_PAGE
    if madvise:
        madvise(start, stop - start, mmap.MADV_HUGEPAGE)  # only advice: a refusal changes nothing


def _conform(
    tensor: torch.Tensor,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    source: Source,
) -> torch.Tensor:
    """A call's result, laid out as the kernels that read it expect."""
    if tensor.shape != shape or tensor.dtype is not dtype:
        expected = f"{dtype_name(dtype)}{list(shape)}"
        got = f"{dtype_name(tensor.dtype)}{list(tensor.shape)}"
        raise ShapeError(located(f"a library call should give {expected}, but gave {got}.", source))
    if tensor.device != device:
        message = (
            f"a library call should give a tensor on {device}, but gave one on {tensor.device}."
        )
        raise InputError(located(message, source))
    same = all(n == 1 or a == b for n, a, b in zip(shape, strides, tensor.stride()))
    if same and not tensor.data_ptr() % 16 and not tensor.is_neg():
        return tensor
    return torch.empty_strided(shape, strides, dtype=dtype, device=tensor.device).copy_(tensor)


def _failure(failures: Sequence[Failure], number: int) -> FuserError | MemoryError:
    if number < 0:
        return MemoryError("a kernel could not allocate its scratch memory")
    error, message, source = failures[number - 1]
    return error(located(message + ".", source))


def _library_mode() -> Callable[[], Any]:
    """A context in which autograd records nothing and autocast changes no type."""
    key = torch._C.DispatchKey
    names = ("AutogradFunctionality", "AutogradOther", "AutocastCPU", "AutocastCUDA")
    keys = [torch._C.DispatchKeySet(getattr(key, name)) for name in names]
    return partial(torch._C._ExcludeDispatchKeyGuard, keys[0] | keys[1] | keys[2] | keys[3])


def profiled(name: str) -> AbstractContextManager[None]:
    """A range in `torch.profiler`, if that is running."""
    if torch.autograd.profiler._is_profiler_enabled:
        return torch._C._profiler._RecordFunctionFast(name)
    return nullcontext()


class _Profiled:
    """Stands in for a loaded kernel while the profiler runs."""

    def __init__(self, loaded: Any, name: str) -> None:
        self._loaded, self._name = loaded, name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(self._loaded, attribute)

    def __call__(self, *arguments: Any) -> Any:
        with profiled(self._name):
            return self._loaded(*arguments)


@cache
def namespace() -> dict[str, Any]:
    return NAMESPACE | {
        "torch": torch,
        "PLAIN_TENSORS": PLAIN_TENSORS,
        "overlapping": overlapping,
        "reinterpret": getattr(_FAST, "_reinterpret_tensor", _view),
        "view": _view,
        "retyped": _retyped,
        "use_huge_pages": _use_huge_pages,
        "conform": _conform,
        "failure": _failure,
        "profiler": torch.autograd.profiler,
        "Profiled": _Profiled,
        "library_mode": _library_mode(),
        "enter_device": torch.cuda._exchange_device,
        "leave_device": torch.cuda._maybe_exchange_device,
        "increment_version": torch.autograd.graph.increment_version,
    }
