"""Padding with a tensor's own elements."""

from collections.abc import Iterator
from functools import partial

import torch

from fuser.aten.creation import Shape, assigned
from fuser.aten.table import Unsupported, lowers
from fuser.aten.windows import Window, in_format, summed, tap
from fuser.builder.ops import Ops
from fuser.builder.values import Integer, Tensor


def _sides(x: Tensor, widths: Shape, count: int) -> Iterator[tuple[int, Integer, Integer]]:
    """Each of the `count` last axes, with its widths."""
    if len(widths) != 2 * count or x.ndim - count not in (1, 2):
        raise Unsupported("its widths do not suit its tensor")
    return zip(reversed(range(x.ndim)), widths[::2], widths[1::2])


def _padded(edge: str, count: int, ops: Ops, x: Tensor, widths: Shape) -> Tensor:
    sides, require = list(_sides(x, widths, count)), ops.recorder.require
    if x.dtype is torch.bool:
        raise Unsupported("only ATen knows whether it pads bools")
    for size in x.shape[-count - 1 :]:
        require(size > 0, f"{edge} padding: only the batch may be empty")
    x = in_format(ops, x)
    for axis, left, right in sides:
        size = x.size(axis)
        if edge == "reflect":
            require((size > left) & (size > right), "reflect padding must be less than the size")
        require(size + left + right > 0, f"{edge} padding: the widths crop the whole axis")
        x = tap(ops, x, Window(axis, size + left + right, -left, edge=edge))
    return x


@lowers("_pad_circular")
def _circular(ops: Ops, x: Tensor, widths: Shape) -> Tensor:
    if not all(isinstance(width, int) and width >= 0 for width in widths):
        raise Unsupported("it wraps around what is left after cropping")
    for axis, left, right in _sides(x, widths, len(widths) // 2):
        size = x.size(axis)
        ops.recorder.require((size >= left) & (size >= right), "padding may wrap only once")
        x = tap(ops, x, Window(axis, size + left + right, -left, edge="circular"))
    return ops.contiguous(x)


def _at_least_zero(ops: Ops, width: Integer) -> Integer:
    return max(width, 0) if isinstance(width, int) else ops.maximum(width, 0)


def _gradient(edge: str, count: int, ops: Ops, grad: Tensor, x: Tensor, widths: Shape) -> Tensor:
    """Each element takes the gradient of its own place, and of those in each margin."""
    total = in_format(ops, ops.recorder.widened(grad))
    for axis, left, right in _sides(x, widths, count):
        size, padded = x.size(axis), total
        total = tap(ops, padded, Window(axis, size, left))
        margins = (0, left, left, 0), (size + left, right, size - 2, 1 - size)
        for start, width, mirror, end in margins:
            if isinstance(width, int) and width <= 0:
                continue
            if edge == "reflect":
                margin = tap(ops, padded, Window(axis, _at_least_zero(ops, width), start))
                total = total + tap(ops, margin, Window(axis, size, mirror, -1))
            else:
                whole = Window(axis, 1, start, taps=_at_least_zero(ops, width))
                total = total + tap(ops, summed(ops, padded, [whole]), Window(axis, size, end))
    return assigned(ops, in_format(ops, x), total)


for _name, _edge in (("reflection", "reflect"), ("replication", "replicate")):
    for _count in (1, 2, 3):
        lowers(f"{_name}_pad{_count}d")(partial(_padded, _edge, _count))
        lowers(f"{_name}_pad{_count}d_backward")(partial(_gradient, _edge, _count))
