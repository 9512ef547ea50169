"""Ops over segments whose ends are in a tensor. Kernels load those, so the host need not wait."""

import torch

from fuser.aten.from_data import read_item
from fuser.aten.table import lowers
from fuser.builder.ops import Ops
from fuser.builder.values import Integer, Number, Tensor

_KINDS = {"max": "amax", "amax": "amax", "min": "amin", "amin": "amin", "mean": "sum"}
_KINDS |= {"sum": "sum", "prod": "prod"}
_JOINS = {"amax": "maximum", "amin": "minimum", "sum": "add", "prod": "mul"}


def _check_integers(ops: Ops, x: Tensor, what: str) -> None:
    if x.dtype not in (torch.int32, torch.int64) or not x.ndim:
        raise ops.recorder.refuse(f"{what} must be int32 or int64, and have an axis")


def _ranges(ops: Ops, lengths: Tensor, total: Integer | None) -> tuple[Tensor, Tensor]:
    """Their starts and stops. If the lengths miss their `total`, the kernel's check fails."""
    stops = ops.cumsum(lengths, -1)
    starts = stops - lengths
    return starts, stops if total is None else ops.where(stops[..., -1:] == total, stops, -1)


@lowers("segment_reduce")
def _segment_reduce(
    ops: Ops,
    x: Tensor,
    how: str,
    lengths: Tensor | None = None,
    indices: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: Number | None = None,
) -> Tensor:
    recorder, given = ops.recorder, lengths if offsets is None else offsets
    if how not in _KINDS:
        raise recorder.refuse(f"segment_reduce: {how!r} is none of {', '.join(_KINDS)}")
    if given is None or indices is not None:
        raise recorder.refuse("segment_reduce: it takes `lengths` or `offsets`, and no `indices`")
    _check_integers(ops, given, "segment_reduce: the lengths or offsets")
    if recorder.axis(axis, x.ndim) != given.ndim - 1:
        raise recorder.refuse("segment_reduce: `axis` must be the last of the lengths or offsets")
    if offsets is None:
        starts, stops = _ranges(ops, given, None if unsafe else x.size(axis))
    else:
        recorder.require(offsets.size(-1) >= 1, "segment_reduce needs at least one offset")
        starts, stops = ops.pad(offsets, [0, -1]), ops.pad(offsets, [-1, 0])
    result = recorder.tensor("ragged_reduce", [recorder.widened(x), starts, stops], _KINDS[how])
    if initial is not None:
        result = recorder.pointwise(_JOINS[_KINDS[how]], result, initial)
    if how == "mean":
        counts = (stops - starts)[(..., *[None] * (x.ndim - given.ndim))]
        result = result / (counts if initial is None else ops.maximum(counts, 1))
    return ops.cast(result, x.dtype)


@lowers("repeat_interleave.Tensor")
def _repeat_interleave(ops: Ops, repeats: Tensor, output_size: Integer | None = None) -> Tensor:
    """Each number below the length of `repeats`, as often as that says."""
    _check_integers(ops, repeats, "repeat_interleave: the repeats")
    if repeats.ndim != 1:
        raise ops.recorder.refuse("repeat_interleave: the repeats must be a vector")
    starts, stops = _ranges(ops, repeats, output_size)
    if output_size is None:
        total = read_item(ops, ops.where(ops.any(repeats < 0), -1, ops.sum(repeats)))
        ops.recorder.require(total >= 0, "repeat_interleave: repeats cannot be negative")
        output_size = ops.maximum(total, 0)
    numbers = ops.recorder.tensor("ragged_number", [starts, stops, output_size])
    return ops.cast(numbers, repeats.dtype)
