"""Keeps interpolation whole while AOTAutograd traces. torch would take it apart into indexing above
autograd, and its gradient would then be scatters."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch._C import DispatchKey
from torch._prims_common import suggest_memory_format

_ABOVE_AUTOGRAD = (DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd)


def _result(x: torch.Tensor, shape: Any, *settings: object) -> torch.Tensor:
    return _gradient(x, shape, [*x.shape[:2], *shape])


def _gradient(x: torch.Tensor, new: object, shape: Any, *settings: object) -> torch.Tensor:
    form = suggest_memory_format(x)
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=form)


def _by_factors(resized: Callable[..., object], name: str, *args: object) -> object:
    result = resized(name, *args)
    if result is None:
        raise RuntimeError(f"{name} takes a size or a scale factor for each spatial axis")
    return result


@contextmanager
def _with_kernels(op: Any, changes: dict[DispatchKey, object]) -> Iterator[None]:
    """None takes a kernel away."""
    kernels = {key: kernel for key, kernel in (op.py_kernels | changes).items() if kernel}
    try:
        with patch.dict(op.py_kernels, kernels, clear=True):
            op._dispatch_cache.clear()
            yield
    finally:
        op._dispatch_cache.clear()


@contextmanager
def resizing_whole(names: Iterable[str], resized: Callable[..., object]) -> Iterator[None]:
    """`resized` takes a name and the arguments of its `vec` overload."""
    with ExitStack() as stack:
        for name in names:
            op, backward = (getattr(torch.ops.aten, n) for n in (name, f"{name}_backward"))
            whole = dict.fromkeys(_ABOVE_AUTOGRAD) | {DispatchKey.Meta: _result}
            by_factors = partial(_by_factors, resized, name)
            stack.enter_context(_with_kernels(op.vec, dict.fromkeys(_ABOVE_AUTOGRAD, by_factors)))
            stack.enter_context(_with_kernels(op.default, whole))
            stack.enter_context(_with_kernels(backward.default, {DispatchKey.Meta: _gradient}))
        yield
