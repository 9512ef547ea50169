"""Windows along the axes of a tensor, and folds over their elements, which are called taps.
Pooling, padding and interpolation are built from these, and so are their gradients."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import NamedTuple

from fuser.aten.creation import assigned
from fuser.builder.ops import Ops
from fuser.builder.values import Integer, Number, Tensor

_MOST_UNROLLED = 9
_COMBINERS = {"sum": "add", "amax": "maximum", "amin": "minimum"}


class Window(NamedTuple):
    """Tap `t` of window `i` is at `start + shifts[i] + i * step // repeats + t * dilation`."""

    axis: int
    length: Integer
    """How many windows there are."""
    start: Integer = 0
    step: Integer = 1
    taps: Integer = 1
    dilation: Integer = 1
    edge: str = "constant"
    """What lies beyond the axis, as for the `window` op."""
    repeats: int = 1
    shifts: Tensor | None = None
    counts: Tensor | None = None
    """How many taps each window has, if some have fewer than `taps`."""


def along(ops: Ops, table: Tensor, axis: int, rank: int) -> Tensor:
    """Lays the first axis of `table` along `axis` of a tensor of this rank. A second is last."""
    added = tuple(other for other in range(rank) if other != axis)
    return ops.recorder.tensor("unsqueeze", [table], added)


def _read(
    ops: Ops, x: Tensor, w: Window, fill: Number, start: Integer, taps: Integer | None
) -> Tensor:
    operands = [x, fill, w.length, start, w.step, taps, w.dilation]
    shifts = [] if w.shifts is None else [w.shifts]
    return ops.recorder.tensor("window", [*operands, *shifts], w.axis, w.edge, w.repeats)


def tap(ops: Ops, x: Tensor, window: Window, number: int = 0, fill: Number = 0) -> Tensor:
    """One tap of each window."""
    start = window.start + number * window.dilation if number else window.start
    values = _read(ops, x, window, fill, start, None)
    if window.counts is None:
        return values
    return ops.where(along(ops, window.counts, window.axis, x.ndim) > number, values, fill)


def stacked(ops: Ops, x: Tensor, window: Window, fill: Number = 0) -> Tensor:
    """All the taps, along a new last axis."""
    values = _read(ops, x, window, fill, window.start, window.taps)
    if window.counts is None:
        return values
    counts = along(ops, window.counts, window.axis, values.ndim)
    return ops.where(counts > ops.iota(window.taps), values, fill)


def in_format(ops: Ops, x: Tensor) -> Tensor:
    """Channels-last if `x` clearly is, and otherwise contiguous, as ATen's results for images."""
    return ops.cat([x])


def _is_unrolled(windows: Sequence[Window]) -> bool:
    fixed = [window.taps for window in windows if isinstance(window.taps, int)]
    return len(fixed) == len(windows) and 0 < math.prod(fixed) <= _MOST_UNROLLED


class Taps:
    """The taps of windows on several axes. A few are each a *term* of their own, and so fuse as
    pointwise ops do. More make one term, with an axis to reduce for each window."""

    def __init__(self, ops: Ops, windows: Sequence[Window]) -> None:
        self._ops, self.windows = ops, windows
        self.are_unrolled = _is_unrolled(windows)

    @staticmethod
    def in_steps(ops: Ops, windows: Sequence[Window]) -> "list[Taps]":
        """For a fold that may take the axes one after another."""
        return [Taps(ops, windows)] if _is_unrolled(windows) else [Taps(ops, [w]) for w in windows]

    def of(self, x: Tensor, fill: Number = 0) -> list[Tensor]:
        ops, terms = self._ops, [x]
        for window in self.windows:
            if self.are_unrolled and isinstance(window.taps, int):
                pairs = itertools.product(terms, range(window.taps))
                terms = [tap(ops, term, window, number, fill) for term, number in pairs]
            else:
                terms = [stacked(ops, terms[0], window, fill)]
        return terms

    def beside(self, folded: Tensor) -> Tensor:
        """A value for each window, such that it broadcasts to a term."""
        added = () if self.are_unrolled else range(folded.ndim, folded.ndim + len(self.windows))
        return self._ops.recorder.tensor("unsqueeze", [folded], tuple(added))

    def columns(self, table: Tensor) -> list[Tensor]:
        """For each term, its part of a table whose last axis counts the taps of the one window."""
        count = self.windows[0].taps
        if self.are_unrolled and isinstance(count, int):
            return [self._ops.select(table, -1, number) for number in range(count)]
        return [table]

    def fold(self, kind: str, terms: Iterable[Tensor], like: Tensor) -> Tensor:
        """Their `sum`, `amax` or `amin`, with its axes in memory as those of `like` are."""
        ops, (first, *others) = self._ops, terms
        combine: Callable[[Tensor, Tensor], Tensor] = getattr(ops, _COMBINERS[kind])
        if self.are_unrolled:
            return reduce(lambda old, new: combine(new, old), others, first)
        folded = ops.recorder.tensor(kind, [first], tuple(range(like.ndim, first.ndim)), False)
        for window in self.windows:
            like = tap(ops, like, Window(window.axis, window.length))
        return assigned(ops, ops.cast(like, first.dtype), folded)


def summed(ops: Ops, x: Tensor, windows: Sequence[Window]) -> Tensor:
    for taps in Taps.in_steps(ops, windows):
        x = taps.fold("sum", taps.of(x), x)
    return x
