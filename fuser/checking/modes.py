"""What watches eager's ops during a check."""

import math
from collections.abc import Sequence

import torch

from concretize.errors import Source
from fuser.builder.source import users_line
from fuser.checking.copies import Storage, is_ordinary, memory_of
from fuser.torch_private import schemas
from fuser.torch_private.pytree import tree_leaves, tree_map

_UNINITIALIZED = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")


class Lines:
    """Notes the user's line that last made or wrote each piece of memory."""

    def __init__(self) -> None:
        self._lines: dict[Storage, Source] = {}
        self.draws = False
        """Whether any op may have drawn random numbers."""

    def dispatch(
        self, op: schemas.OpOverload, args: Sequence[object], kwargs: dict[str, object]
    ) -> object:
        result = op(*args, **kwargs)
        self.draws |= torch.Tag.nondeterministic_seeded in op.tags
        is_view = schemas.schema_of(op).views
        for tensor in filter(is_ordinary, tree_leaves(result)):
            if not (is_view and memory_of(tensor) in self._lines):
                self._lines[memory_of(tensor)] = users_line()
        return result

    def of(self, item: object) -> Source | None:
        return self._lines.get(memory_of(item)) if is_ordinary(item) else None


class Rounding:
    """Moves each operand of each op by a rounding error. How far that moves a result shows how
    far two correct programs may differ, as where a sum cancels or an `argmax` is nearly tied."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._generator = torch.Generator().manual_seed(seed)

    def dispatch(
        self, op: schemas.OpOverload, args: Sequence[object], kwargs: dict[str, object]
    ) -> object:
        schema = schemas.schema_of(op)
        if not schema.views and torch.Tag.inplace_view not in op.tags:
            # Batch norm's schema does not admit that it writes its statistics.
            kept = (*schema.written, "running_mean", "running_var")
            args = [
                x if name in kept else tree_map(self._moved, x)
                for name, x in zip(schema.names, args)
            ]
        result = op(*args, **kwargs)
        if schemas.name_of(op) in _UNINITIALIZED:  # so that what is never written may be anything
            result.fill_(
                ((math.nan, math.inf) if result.is_floating_point() else (0, 1))[self._seed % 2]
            )
        return result

    def _moved(self, item: object) -> object:
        if not is_ordinary(item) or not (item.is_floating_point() or item.is_complex()):
            return item
        if item.element_size() < 2:  # torch has no arithmetic for these
            return item
        signs = torch.randint(-1, 2, item.shape, generator=self._generator, device="cpu")
        moved = item + item * (signs.to(item.device, item.dtype) * torch.finfo(item.dtype).eps)
        return torch.empty_like(item).copy_(torch.where(moved.isfinite(), moved, item))
