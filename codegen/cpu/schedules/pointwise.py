"""No reduction: the threads share the elements, and vectors run along the last axis."""

from collections.abc import Sequence
from contextlib import ExitStack

from codegen.cpu.blocks import MOST_ROWS, Block, fits_blocks, shared_cost
from codegen.cpu.frame import Frame, product
from codegen.cpu.llvm import Function, Register, constant
from codegen.cpu.sweep import Sweep
from codegen.kernel.analysis import Analysis

_BLOCK = 256
_BLOCK_ELEMENTS, _BLOCK_LENGTH, _FEWEST_ROWS = 1024, 1024, 8
"""A block of short rows stays in the first cache. Each long row is a stream to prefetch."""
_WORTH_SHARING = 6
_LONG_ROW, _LONG_ROW_WITH_MASKS = 512, 48
"""Such a row gains more from going through memory in order than from sharing its runs."""


class Pointwise:
    def units(self, f: Function, extents: Sequence[Register]) -> None:
        return None

    def room(self, f: Function, extents: Sequence[Register]) -> int:
        return 0

    def write(self, frame: Frame) -> None:
        axes, effects = range(frame.kernel.outer), frame.analysis.epilogue
        frame.hoist(frame.scope, effects)
        start, stop = frame.share(product(frame.f, frame.extents), multiple=frame.width)
        with frame.spans(frame.scope, axes, start, stop) as (scope, low, high):
            width = frame.width_for(axes[-1], effects)
            Sweep(frame, scope, axes[-1], effects, width=width).run(low, high)


class RowBlocks(Pointwise):
    """The rows share their runs or costly values, so each vector is taken down a block of them."""

    @staticmethod
    def pays(analysis: Analysis) -> bool:
        last = analysis.kernel.outer - 1
        fits = last > 0 and fits_blocks(analysis, last, last - 1)
        return fits and shared_cost(analysis, last, last - 1) >= _WORTH_SHARING

    def write(self, frame: Frame) -> None:
        f, last = frame.f, frame.kernel.outer - 1
        if shared_cost(frame.analysis, last, last - 1, of_a_cut=0) >= _WORTH_SHARING:
            self._write_blocks(frame)
            return
        long = _LONG_ROW_WITH_MASKS if "avx512bw" in f.features else _LONG_ROW
        frame.hoist(frame.scope, frame.analysis.epilogue)
        with f.when(f.compare("sge", frame.extents[last], long)):
            super().write(frame)
        with f.when(f.compare("slt", frame.extents[last], long)):
            self._write_blocks(frame)

    def _write_blocks(self, frame: Frame) -> None:
        f, effects, last = frame.f, frame.analysis.epilogue, frame.kernel.outer - 1
        frame.hoist(frame.scope, effects)
        *others, rows, length = frame.extents
        height = f.intrinsic("smax", f.binary("udiv", _BLOCK_ELEMENTS, length), _FEWEST_ROWS)
        height = f.intrinsic("smin", height, MOST_ROWS)
        sides = (rows, height), (length, constant("i64", _BLOCK_LENGTH))
        grid = [*others, *(f.binary("udiv", f.add(n, f.sub(side, 1)), side) for n, side in sides)]
        with frame.count(grid, *frame.share(product(f, grid))) as at:
            starts = [f.mul(number, side) for number, (_, side) in zip(at[-2:], sides)]
            down, across = (
                (start, f.intrinsic("smin", f.add(start, side), n))
                for start, (n, side) in zip(starts, sides)
            )
            scope, width = (
                frame.bind(frame.scope, range(last - 1), at),
                frame.width_for(last, effects),
            )
            Block(frame, scope, (last - 1, last), effects, width=width).run(down, across)


class ShortRows(Pointwise):
    """The last axes are too short for a vector, so vectors run across a block of rows."""

    def __init__(self, short_axes: int) -> None:
        self.short_axes = short_axes

    def write(self, frame: Frame) -> None:
        f, effects, axes = frame.f, frame.analysis.epilogue, range(frame.kernel.outer)
        frame.hoist(frame.scope, effects)
        down = axes[-1 - self.short_axes]
        *others, rows = frame.extents[: down + 1]
        grid = [*others, f.binary("udiv", f.add(rows, _BLOCK - 1), _BLOCK)]
        with frame.count(grid, *frame.share(product(f, grid))) as at, ExitStack() as loops:
            top = f.mul(at[-1], _BLOCK)
            bottom = f.intrinsic("smin", f.add(top, _BLOCK), rows)
            within = [
                loops.enter_context(f.loop(0, length, hint="column"))
                for length in frame.extents[down + 1 :]
            ]
            scope = frame.bind(frame.scope, (a for a in axes if a != down), [*at[:-1], *within])
            Sweep(frame, scope, down, effects).run(top, bottom)
