"""Lets a call be tried without a trace of it left in the caller's tensors or generators."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeGuard

import torch

from fuser.torch_private.tensors import base_of, version_of

Storage = tuple[torch.device, int]
"""A piece of memory, by its device and address."""


def memory_of(tensor: torch.Tensor) -> Storage:
    return tensor.device, tensor.untyped_storage().data_ptr()


def is_ordinary(item: object) -> TypeGuard[torch.Tensor]:
    if not isinstance(item, torch.Tensor):
        return False
    plain = type(item) in (torch.Tensor, torch.nn.Parameter)
    return plain and item.layout is torch.strided and not (item.is_nested or item.is_quantized)


class _Computed(torch.autograd.Function):
    """Gives the same memory as a tensor that is no leaf, and so may be written in place."""

    @staticmethod
    def forward(ctx: object, x: torch.Tensor) -> torch.Tensor:
        return x.detach()

    @staticmethod
    def backward(ctx: object, grad: torch.Tensor) -> torch.Tensor:
        return grad


class Copies:
    """Copies of tensors that have their strides, and share memory as they do."""

    def __init__(self, held: Sequence[torch.Tensor]) -> None:
        """The `held` tensors are not passed, so what shares their memory must go on sharing it."""
        self._held = {id(tensor) for tensor in held}
        self._storages = {memory_of(tensor): tensor.untyped_storage() for tensor in held}
        self._copies: dict[int, torch.Tensor] = {}
        self.leaves: dict[int, torch.Tensor] = {}
        """For each original that requires grad, by id, where its copy's gradient is taken."""

    def of(self, item: Any) -> Any:
        if not is_ordinary(item) or id(item) in self._held:
            return item
        if id(item) not in self._copies:
            with torch.inference_mode(item.is_inference()), torch.enable_grad():
                self._copies[id(item)] = self._copy(item)
        return self._copies[id(item)]

    def _can_view(self, base: torch.Tensor, view: torch.Tensor) -> bool:
        def facts(x: torch.Tensor) -> tuple[object, ...]:
            return x.dtype, x.requires_grad, x.is_conj(), x.is_neg()

        is_bare = is_ordinary(base) and type(view) is torch.Tensor and not vars(view)
        return is_bare and id(base) not in self._held and facts(base) == facts(view)

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        base, memory = base_of(tensor), memory_of(tensor)
        if base is not None and self._can_view(base, tensor):  # AOTAutograd looks for the base
            whole: torch.Tensor = self.of(base)
            if base.requires_grad:
                self.leaves[id(tensor)] = self.leaves[id(base)]
            return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        if memory not in self._storages:
            self._storages[memory] = tensor.untyped_storage().clone()
        copy = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        copy.set_(self._storages[memory], tensor.storage_offset(), tensor.shape, tensor.stride())
        copy = copy.conj() if tensor.is_conj() else copy
        copy = torch.ops.aten._neg_view(copy) if tensor.is_neg() else copy
        if type(tensor) is torch.nn.Parameter:
            copy = torch.nn.Parameter(copy, requires_grad=False)
        if tensor.requires_grad:
            self.leaves[id(tensor)] = copy.requires_grad_()
            copy = copy if tensor.is_leaf else _Computed.apply(copy)  # type: ignore[no-untyped-call]
        vars(copy).update(vars(tensor))
        return copy


def default_generators() -> list[torch.Generator]:
    on_gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    return [torch.default_generator, *on_gpus]


@contextmanager
def restoring(held: Sequence[torch.Tensor]) -> Iterator[None]:
    storages = {memory_of(tensor): tensor.untyped_storage() for tensor in held}
    before = [storage.clone() for storage in storages.values()]
    untracked = [tensor for tensor in held if not tensor.requires_grad]
    try:
        # These shut out the caller's hooks, such as those of checkpointing, which count saves.
        with torch.autograd.graph.saved_tensors_hooks(_save, _unless_written):
            yield
    finally:
        for storage, contents in zip(storages.values(), before):
            if not torch.equal(_bytes(storage), _bytes(contents)):  # it may be mapped read-only
                storage.copy_(contents)
        for tensor in untracked:
            if tensor.grad_fn is not None:
                tensor.detach_()


def _save(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    return tensor.detach(), version_of(tensor)


def _unless_written(saved: tuple[torch.Tensor, int]) -> torch.Tensor:
    """With hooks, autograd leaves this test out."""
    tensor, version = saved
    if version_of(tensor) != version:
        raise RuntimeError("a tensor that a gradient needs has been modified in place.")
    return tensor


def _bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
