"""`x[index]` and `x[index] = value` as ATen ops. Torch's own versions guard on the bounds."""

import operator
from collections.abc import Sequence
from typing import Any

import torch

from concretize.errors import ArgumentError, IndexTypeError, OutOfRangeError, located
from fuser.aten.from_data import MASKS
from fuser.builder.source import users_line
from fuser.tracing.numbers import expected

aten = torch.ops.aten


def int_from(x: torch.Tensor) -> Any:
    """The one element of a tensor of integers or bools."""
    return (x.long() if x.dtype is torch.bool else x).item()


def _integer(item: object) -> Any:
    if item is None or isinstance(item, torch.SymInt):
        return item
    if isinstance(item, torch.Tensor):
        if item.is_floating_point() or item.is_complex():
            message = "a tensor that is a slice's bound must hold an integer."
            raise IndexTypeError(located(message, users_line()))
        return int_from(item)
    if isinstance(item, float) or not hasattr(item, "__index__"):
        message = f"an index or a slice's bound must be an int, not {item.__class__.__name__}."
        raise IndexTypeError(located(message, users_line()))
    return operator.index(item)


def _normalized(item: Any, device: torch.device) -> Any:
    if item is None or item is Ellipsis or isinstance(item, slice | torch.Tensor | bool):
        return item
    if isinstance(item, Sequence) or getattr(item, "shape", None):
        return torch.tensor(item, dtype=None if len(item) else torch.int64, device=device)
    return _integer(item)


def _axes_taken(item: object) -> int:
    if isinstance(item, torch.Tensor) and item.dtype in MASKS:
        return item.ndim
    return 0 if item is None or item is Ellipsis or isinstance(item, bool) else 1


def _sliced(x: torch.Tensor, axis: int, bounds: slice) -> Any:
    start, stop, step = map(_integer, (bounds.start, bounds.stop, bounds.step))
    if start is None and stop is None and step is None:
        return x
    if step is not None and not expected(step > 0):
        raise ArgumentError(located("a slice's step must be greater than zero.", users_line()))
    return aten.slice.Tensor(x, axis, start, stop, 1 if step is None else step)


def _apply_views(
    x: torch.Tensor, index: object, writing: bool
) -> tuple[Any, list[torch.Tensor | None]]:
    """The view that ints and slices select, and the tensors that then index it."""
    items = [_normalized(i, x.device) for i in (index if isinstance(index, tuple) else (index,))]
    spare = x.ndim - sum(map(_axes_taken, items))
    if spare < 0:
        message = f"too many indices for a tensor of rank {x.ndim}."
        raise OutOfRangeError(located(message, users_line()))
    indices: list[torch.Tensor | None] = []
    axis = indexed = 0
    for item in items:
        if item is Ellipsis:
            axis, spare = axis + spare, 0
        elif item is None:
            x, axis = aten.unsqueeze.default(x, axis), axis + 1
        elif isinstance(item, slice):
            x, axis = _sliced(x, axis, item), axis + 1
        elif not isinstance(item, torch.Tensor | bool):
            x = aten.select.int(x, axis, item)
        elif not writing and _axes_taken(item) and not item.ndim:  # type: ignore[union-attr]
            x = aten.index.Tensor(x, [*[None] * axis, item])  # as an int would
        else:
            if isinstance(item, bool):
                x = aten.unsqueeze.default(x, axis)
                item = torch.zeros(int(item), dtype=torch.int64, device=x.device)
            indices += [*[None] * (axis - indexed), item]
            indexed = axis = axis + _axes_taken(item)
    return x, indices


def get_item(x: torch.Tensor, index: object) -> Any:
    view, indices = _apply_views(x, index, writing=False)
    if indices:
        return aten.index.Tensor(view, indices)
    view = aten.alias.default(x) if view is x else view
    parts = index if isinstance(index, tuple) else (index,)
    if not any(isinstance(part, torch.Tensor) for part in parts):  # which could change
        view.subscript = (x, index)
    return view


def set_item(x: torch.Tensor, index: object, value: Any) -> None:
    origin = getattr(value, "subscript", None)
    if origin and origin[0] is x and origin[1] is index:
        return  # the end of `x[index] += y`, which has already written through the view
    view, indices = _apply_views(x, index, writing=True)
    if not isinstance(value, torch.Tensor):
        value = torch.full((), value, dtype=x.dtype, device=x.device)
    if indices:
        converts = not any(i is not None and i.ndim for i in indices) or not value.ndim
        aten.index_put_.default(view, indices, value.to(x.dtype) if converts else value)
    elif view.ndim and not value.ndim and value.is_cpu:  # which may repeat elements
        aten.fill_.Tensor(view, value)
    else:
        extra = value.ndim - view.ndim
        aten.copy_.default(view, value.reshape(value.shape[extra:]) if extra > 0 else value)
