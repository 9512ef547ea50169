"""No reduction: the threads share the elements, and vectors run along the last axis."""

from collections.abc import Sequence

from codegen.cpu.frame import Frame, product
from codegen.cpu.llvm import Function, Register
from codegen.cpu.sweep import Sweep

_BLOCK = 256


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
            Sweep(frame, scope, axes[-1], effects).run(low, high)


class ShortRows(Pointwise):
    """The last axis is too short for a vector, so vectors run across a block of rows."""

    def write(self, frame: Frame) -> None:
        f, effects, last = frame.f, frame.analysis.epilogue, frame.kernel.outer - 1
        frame.hoist(frame.scope, effects)
        *others, rows, length = frame.extents
        grid = [*others, f.binary("udiv", f.add(rows, _BLOCK - 1), _BLOCK)]
        with frame.count(grid, *frame.share(product(f, grid))) as at:
            top = f.mul(at[-1], _BLOCK)
            bottom = f.intrinsic("smin", f.add(top, _BLOCK), rows)
            with f.loop(0, length, hint="column") as column:
                scope = frame.bind(frame.scope, [*range(last - 1), last], [*at[:-1], column])
                Sweep(frame, scope, last - 1, effects).run(top, bottom)
