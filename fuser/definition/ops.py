"""`fd.ops`: the builder's own ops, and under their names the rest of torch's."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from fuser.aten import lower
from fuser.builder.ops import Ops
from fuser.builder.values import Scalar, Tensor
from fuser.torch_private.schemas import takes_or_gives_tensors

Inliner = Callable[..., Any]
"""Takes a name, a function of torch's and its arguments, and records the ops that it runs."""
INLINERS: list[Callable[[Ops], Inliner]] = []
"""`fuser/tracing/inlining.py` adds the one there is, since it takes `jit`'s tracer."""

_NAMESPACES = ((F, ""), (torch, ""), (torch.special, "special_"), (torch.linalg, "linalg_"))
"""In order of preference, each with what ATen puts before its names."""
_METHODS = ("unfold",)
"""`F.unfold` is another op than ATen's of that name."""


def _is_op(name: str) -> bool:
    """TorchScript lists some functions that are no ops, such as `manual_seed`."""
    packet = getattr(torch.ops.aten, name, None) if name else None
    return hasattr(packet, "overloads") and takes_or_gives_tensors(packet)


def _is_functional(function: object) -> bool:
    return inspect.isbuiltin(function) or getattr(function, "__module__", "") == F.__name__


def _function_named(name: str) -> Callable[..., object] | None:
    """In-place ops are left out, since values never change."""
    if name.endswith("_") and not name.endswith("shift__"):
        return None
    for namespace, prefix in () if name in _METHODS else _NAMESPACES:
        found = getattr(namespace, name, None)
        if callable(found) and (
            _is_op(prefix + name) or (namespace is F and _is_functional(found))
        ):
            return found  # type: ignore[no-any-return]
    if not _is_op(name):
        return None
    if callable(getattr(torch.Tensor, name, None)):
        return lambda x, *args, **kwargs: getattr(x, name)(*args, **kwargs)
    op: Callable[..., object] = getattr(torch.ops.aten, name)
    return op


class DefinitionOps(Ops):
    def __init__(self) -> None:
        super().__init__()
        self.inliner: Inliner | None = None

    def __getattr__(self, name: str) -> Any:
        if name == "recorder":  # as while it is copied
            raise AttributeError(name)
        function = _function_named(name)
        if function is None:
            names = {*dir(torch.Tensor), *(n for space, _ in _NAMESPACES for n in vars(space))}
            known = {n for n in names if n[0] != "_" and _function_named(n)}
            raise self.recorder.unknown(name, known | {n for n in dir(Ops) if n[0] != "_"})
        return partial(inline, self, name, function)

    def chunk(self, x: Tensor, chunks: int, dim: int = 0) -> list[Tensor]:
        """torch gives fewer chunks for some sizes, but a definition has one number of values."""

        def all_of_them(count: Scalar) -> int:
            self.recorder.require(count == chunks, f"chunk: the axis gives fewer than {chunks}")
            return chunks

        self.recorder.rank(x)
        parts: list[Tensor] = lower(
            self, torch.ops.aten.chunk.default, (x, chunks, dim), {}, all_of_them
        )
        return parts


def inline(
    ops: DefinitionOps, name: str, function: object, /, *args: object, **kwargs: object
) -> Any:
    """Records the ops that a function of torch's tensors runs on these values."""
    ops.inliner = ops.inliner or INLINERS[0](ops)
    return ops.inliner(name, function, args, kwargs)
