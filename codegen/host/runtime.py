"""What host functions call."""

import ctypes
import mmap
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import NamedTuple

import torch

from codegen.fuse.draft import Failure
from codegen.host.measures import Matcher, remembering
from concretize.errors import FuserError, InputError, ShapeError, Source, located
from concretize.graph.ir import dtype_name
from concretize.symbolic.operations import NAMESPACE
from concretize.walk.inputs import PLAIN_TENSORS

HUGE_PAGE = 2 << 20
HUGE_BUFFER = 4 * HUGE_PAGE
"""From this size on, page faults can cost more than the kernel that fills the buffer."""

Sizes = Sequence[int]
Profiled = Callable[[str], AbstractContextManager[object]]


class Runtime(NamedTuple):
    """What torch offers only in private, or too slowly in public. Whoever links a plan gives it."""

    allocator: Callable[[torch.device], Callable[[Sizes, Sizes, torch.dtype], torch.Tensor]]
    """As `torch.empty_strided`, on that device."""
    reinterpret: Callable[[torch.Tensor, Sizes, Sizes, int], torch.Tensor] | None
    """A tensor in the same memory that torch does not track as a view. The offset is added."""
    is_unshared: Callable[[torch.Tensor], bool]
    """Whether this tensor fills its memory, and is the only way to reach it."""
    matcher: Matcher
    find_op: Callable[[str], Callable[..., object]]
    library_mode: Callable[[], AbstractContextManager[object]]
    """A context in which autograd records nothing and autocast changes no type."""
    dispatch_modes: Callable[[], int]
    function_modes: Callable[[], int]
    """How many of each kind are active."""
    profiling: tuple[object, str]
    """An object, and its attribute that says whether torch's profiler is running."""
    profiled: Profiled
    """A named range in the profiler."""
    enter_device: Callable[[int], int]
    """Makes a GPU current, and gives the one that was."""
    leave_device: Callable[[int], int]
    current_stream: Callable[[int], int]


def _view(base: torch.Tensor, shape: Sizes, strides: Sizes, offset: int) -> torch.Tensor:
    """A view that torch knows to be one, so that it shares the version counter."""
    source = base.detach() if base.requires_grad else base
    return source.as_strided(shape, strides, base.storage_offset() + offset)


def _retyped(
    base: torch.Tensor, dtype: torch.dtype, shape: Sizes, strides: Sizes, offset: int
) -> torch.Tensor:
    """As `_view`, in elements of another type."""
    start, rest = divmod(int(base.storage_offset()) * base.element_size(), dtype.itemsize)
    if rest:
        raise ShapeError(f"a view as {dtype_name(dtype)} must start at a multiple of its size.")
    nothing = base.detach().as_strided((0,), (1,), 0)
    return nothing.view(dtype).as_strided(shape, strides, start + offset)


@cache
def _madvise() -> Callable[[int, int, int], int] | None:
    if sys.platform != "linux":
        return None
    function = ctypes.CDLL(None).madvise
    function.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return function


def _in_huge_pages(tensor: torch.Tensor) -> torch.Tensor:
    madvise, address, size = _madvise(), tensor.data_ptr(), tensor.nbytes
    start, stop = -(-address // HUGE_PAGE) * HUGE_PAGE, (address + size) // HUGE_PAGE * HUGE_PAGE
    if madvise:
        madvise(start, stop - start, mmap.MADV_HUGEPAGE)  # only advice: a refusal changes nothing
    return tensor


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


def _in_profile(profiled: Profiled, loaded: Callable[..., int], name: str) -> Callable[..., int]:
    """Stands in for a loaded kernel while the profiler runs."""

    def launch(*arguments: object) -> int:
        with profiled(name):
            return loaded(*arguments)

    return launch


def namespace(runtime: Runtime) -> dict[str, object]:
    return NAMESPACE | {
        "PLAIN_TENSORS": PLAIN_TENSORS,
        "reinterpret": runtime.reinterpret or _view,
        "view": _view,
        "retyped": _retyped,
        "is_unshared": runtime.is_unshared,
        "remembering": partial(remembering, matcher=runtime.matcher),
        "in_huge_pages": _in_huge_pages,
        "conform": _conform,
        "failure": _failure,
        "profiler": runtime.profiling[0],
        "in_profile": partial(_in_profile, runtime.profiled),
        "library_mode": runtime.library_mode,
        "dispatch_modes": runtime.dispatch_modes,
        "function_modes": runtime.function_modes,
        "enter_device": runtime.enter_device,
        "leave_device": runtime.leave_device,
        "current_stream": runtime.current_stream,
        "increment_version": torch.autograd.graph.increment_version,
    }
