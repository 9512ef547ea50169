"""Has a tensor keep the order of its axes in memory when it is written.

Functionalization gives it the result of the pure op, which may lie otherwise. Later ops would pass
that order on to their results, and a random op would draw in it.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from fuser.torch_private.compiler.symbols import hint


def _order(x: torch.Tensor) -> list[int] | None:
    """Of the axes that are longer than 1, in this call. A copy that is not needed does no harm."""
    if x.layout is not torch.strided or x.is_nested:
        return None
    sizes, strides = ([hint(n) or 0 for n in numbers] for numbers in (x.shape, x.stride()))
    axes = [axis for axis, size in enumerate(sizes) if size > 1]
    return sorted(axes, key=strides.__getitem__) if all(strides[a] for a in axes) else None


@contextmanager
def keeping_order(targets: Sequence[Any]) -> Iterator[None]:
    """Around an op that writes these functional tensors."""
    before = [target.from_functional() for target in targets]
    yield
    for target, old in zip(targets, before):
        new = target.from_functional()
        was, now = _order(old), _order(new)
        is_same_shape = [*map(hint, old.shape)] == [*map(hint, new.shape)]
        if is_same_shape and was and now and was != now:
            torch._functionalize_replace(target.elem, torch.ops.aten.copy.default(old, new))
            target.commit_update()
            target.sync()
