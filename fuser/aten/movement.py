"""Views, and the copies that only move elements."""

import math
import sys
from collections.abc import Callable, Sequence
from typing import TypeVar

from fuser.aten.creation import Shape, copied
from fuser.aten.table import Decide, lowers
from fuser.builder.movement import Bound
from fuser.builder.ops import Ops
from fuser.builder.values import Integer, Number, Scalar, Tensor


def open_end(end: Bound) -> Bound:
    """ATen writes `x[a:]` with the largest integer, which would make a branch of nothing."""
    return None if isinstance(end, int) and end >= sys.maxsize else end


View = TypeVar("View", bound=Callable[..., Tensor | list[Tensor]])


def _view(*names: str, decides: bool = False) -> Callable[[View], View]:
    """Adds the rows of a view, and of its `_copy` variant."""

    def register(view: View) -> View:
        def copy(ops: Ops, *args: object, **options: object) -> Tensor | list[Tensor]:
            result = view(ops, *args, **options)
            if isinstance(result, list):
                return [copied(ops, part) for part in result]
            return copied(ops, result)

        for packet, dot, overload in (name.partition(".") for name in names):
            lowers(f"{packet}_copy{dot}{overload}", decides=decides)(copy)
        return lowers(*names, decides=decides)(view)

    return register


lowers("sym_size.int")(Ops.size)
lowers("sym_numel")(lambda ops, x: math.prod(x.shape, start=ops.recorder.value(1)))
lowers("_unsafe_view")(Ops.reshape)
lowers("prims::broadcast_in_dim")(Ops.broadcast_in_dim)
lowers("cat")(Ops.cat)
lowers("stack")(Ops.stack)
lowers("flip")(Ops.flip)
lowers("constant_pad_nd")(Ops.pad)
_view("view")(Ops.reshape)
_view("permute")(Ops.permute)
_view("transpose.int")(Ops.transpose)
_view("t")(lambda ops, x: ops.transpose(x, 0, -1))
_view("unsqueeze")(Ops.unsqueeze)
_view("select.int")(Ops.select)
_view("expand")(lambda ops, x, shape, implicit=False: ops.expand(x, shape))
_view("alias", "detach")(lambda ops, x: ops.recorder.tensor("slice", [x], ()))


@_view("slice.Tensor")
def _slice(ops: Ops, x: Tensor, dim: int, start: Bound, end: Bound, step: Bound = 1) -> Tensor:
    return ops.recorder.tensor(
        "slice", [x, start, open_end(end), step], (ops.recorder.axis(dim, x.ndim),)
    )


@_view("squeeze", "squeeze.dim", "squeeze.dims", decides=True)
def _squeeze(
    ops: Ops, x: Tensor, dims: int | Sequence[int] | None = None, *, decide: Decide
) -> Tensor:
    named = ops.recorder.axes(x, dims) if dims or dims in (None, 0) else ()
    return ops.squeeze(x, [axis for axis in named if decide(x.size(axis) == 1)])


@_view("split_with_sizes")
def _split_with_sizes(ops: Ops, x: Tensor, sizes: Shape, dim: int) -> list[Tensor]:
    parts: list[Tensor] = []
    start: Integer = 0
    for size in sizes:
        if isinstance(size, Scalar) or size < 0:
            ops.recorder.require(size >= 0, "the sizes of a split cannot be negative")
        parts.append(_slice(ops, x, dim, start, start + size))
        start = start + size
    ops.recorder.require(x.size(dim) == start, "the sizes of a split must add up to the axis")
    return parts


@_view("split.Tensor", decides=True)
def _split(ops: Ops, x: Tensor, size: Integer, dim: int, *, decide: Decide) -> list[Tensor]:
    divisor = ops.maximum(size, 1) if isinstance(size, Scalar) else max(size, 1)
    last = max(decide((x.size(dim) + divisor - 1) // divisor), 1) - 1
    parts = [_slice(ops, x, dim, size * part, size * (part + 1)) for part in range(last)]
    return [*parts, _slice(ops, x, dim, size * last, None)]


lowers("unsafe_split.Tensor", decides=True)(_split)
lowers("unsafe_split_with_sizes")(_split_with_sizes)


@_view("unbind.int", decides=True)
def _unbind(ops: Ops, x: Tensor, dim: int, *, decide: Decide) -> list[Tensor]:
    return [ops.select(x, dim, position) for position in range(decide(x.size(dim)))]


@lowers("repeat")
def _repeat(ops: Ops, x: Tensor, repeats: Shape) -> Tensor:
    sizes: list[Integer] = [*[1] * (len(repeats) - x.ndim), *x.shape]
    tiles = [count for pair in zip(repeats, sizes) for count in pair]
    own_axes = range(len(tiles) + 1 - 2 * x.ndim, len(tiles), 2)
    tiled = copied(ops, ops.broadcast_in_dim(x, tiles, own_axes))
    return ops.reshape(tiled, [count * size for count, size in zip(repeats, sizes)])


@lowers("roll")
def _roll(ops: Ops, x: Tensor, shifts: Shape, dims: Sequence[int]) -> Tensor:
    if not dims:
        return ops.reshape(_roll(ops, ops.reshape(x, [math.prod(x.shape)]), shifts, [0]), x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        cut = -shift % ops.maximum(x.size(dim), 1)
        x = ops.cat([_slice(ops, x, dim, cut, None), _slice(ops, x, dim, None, cut)], dim)
    return x


def _triangle(comparison: str) -> Callable[..., Tensor]:
    def lowering(ops: Ops, x: Tensor, diagonal: Number) -> Tensor:
        offset = ops.iota(x.size(-1)) - ops.unsqueeze(ops.iota(x.size(-2)), 1)
        kept = ops.recorder.pointwise(comparison, offset, diagonal)
        return ops.contiguous(ops.where(kept, x, False))

    return lowering


lowers("tril")(_triangle("le"))
lowers("triu")(_triangle("ge"))


def _diagonal_places(
    ops: Ops, x: Tensor, offset: int, dim1: int, dim2: int
) -> tuple[list[int], list[Tensor | None]]:
    """An order of the axes that puts these two last, and the diagonal's indices in that order."""
    rows, columns = ops.recorder.axis(dim1, x.ndim), ops.recorder.axis(dim2, x.ndim)
    others = [axis for axis in range(x.ndim) if axis not in (rows, columns)]
    first_row, first_column = max(-offset, 0), max(offset, 0)
    room = ops.minimum(x.size(rows) - first_row, x.size(columns) - first_column)
    positions = [ops.iota(ops.maximum(room, 0), first) for first in (first_row, first_column)]
    return [*others, rows, columns], [*[None] * len(others), *positions]


@lowers("diagonal_copy")
def _diagonal(ops: Ops, x: Tensor, offset: int, dim1: int, dim2: int) -> Tensor:
    order, indices = _diagonal_places(ops, x, offset, dim1, dim2)
    return ops.contiguous(ops.index(ops.permute(x, order), indices))


@lowers("diagonal_scatter")
def _diagonal_scatter(
    ops: Ops, x: Tensor, source: Tensor, offset: int, dim1: int, dim2: int
) -> Tensor:
    order, indices = _diagonal_places(ops, x, offset, dim1, dim2)
    updated = ops.index_put(ops.permute(x, order), indices, ops.cast(source, x.dtype))
    return ops.permute(updated, [order.index(axis) for axis in range(x.ndim)])
