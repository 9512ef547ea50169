"""Computes a block of a product's operand into scratch memory, as float32.

Whatever was fused before the product runs here, by the same sweeps as in any other kernel.
"""

from typing import NamedTuple

from codegen.cpu.access import Linear, Step
from codegen.cpu.frame import Frame, Scope
from codegen.cpu.llvm import Register
from codegen.cpu.schedules.transpose import BLOCK, transpose_block
from codegen.cpu.sweep import Sweep
from codegen.kernel.ir import Axes, Type


class Range(NamedTuple):
    """`length` row-major positions of some axes."""

    axes: Axes
    start: Register
    length: Register


class Matrix(NamedTuple):
    start: Register
    pitch: int


def pack(
    frame: Frame, scope: Scope, value: int, down: Range, across: Range, target: Matrix
) -> None:
    """Vectors run `across`."""
    f = frame.f
    extents = [frame.sizes[axis] for axis in down.axes]
    row = f.variable(target.start, "packed")
    with frame.count(extents, down.start, f.add(down.start, down.length)) as positions:
        at_row = frame.bind(scope, down.axes, positions)
        frame.hoist(at_row, [value])
        cursor = f.variable(row.get(), "packed")
        row.set(f.offset(row.get(), "float", target.pitch))
        stop = f.add(across.start, across.length)
        with frame.spans(at_row, across.axes, across.start, stop) as (inner, low, high):
            start, index = cursor.get(), Linear(f.sub(0, low), 1)
            cursor.set(f.offset(start, "float", f.sub(high, low)))

            def keep(step: Step) -> None:
                step.store(start, index, Type.FLOAT32, step.get(value))

            Sweep(frame, inner, across.axes[-1], [value]).run(low, high, keep)


def pack_transposed(
    frame: Frame,
    scope: Scope,
    value: int,
    down: Range,
    across: Range,
    target: Matrix,
    spare: Matrix,
) -> None:
    """Vectors run `down`, into `BLOCK` rows of `spare`. It writes whole blocks, so `target` must
    have room for both counts rounded up."""
    f = frame.f
    with f.loop(0, across.length, BLOCK, "column") as column:
        count = f.intrinsic("smin", f.sub(across.length, column), BLOCK)
        pack(
            frame, scope, value, Range(across.axes, f.add(across.start, column), count), down, spare
        )
        with f.loop(0, down.length, BLOCK, "row") as row:
            source = f.offset(spare.start, "float", row)
            corner = f.offset(target.start, "float", f.add(f.mul(row, target.pitch), column))
            block = [
                f.load(f.offset(source, "float", n * spare.pitch), "float", BLOCK)
                for n in range(BLOCK)
            ]
            for n, vector in enumerate(transpose_block(f, block)):
                f.store(f.offset(corner, "float", n * target.pitch), vector)
