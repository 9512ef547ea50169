"""What the ways of multiplying share: the blocks, the left operand, and the epilogue.

A block of rows has its left operand packed. It then meets the columns a block at a time: a subclass
multiplies into the totals, and the epilogue runs on those, once.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from functools import partial
from math import lcm
from typing import NamedTuple

from codegen.cpu.access import Linear, Step
from codegen.cpu.frame import ZERO, Frame, Scope, product
from codegen.cpu.llvm import Function, Register, constant
from codegen.cpu.products.packing import Matrix, Range, pack, pack_transposed
from codegen.cpu.products.tiles import LINE, Corner, Machine
from codegen.cpu.schedules.transpose import BLOCK
from codegen.cpu.sweep import Sweep
from codegen.kernel.ir import Axes, Instr, Type
from codegen.kernel.products import Dot, Products

_MOST_PACKED = 1 << 21
"""Floats of one left operand. A block has fewer rows where the depth is long."""


class Rows(IntEnum):
    """How many a call has. It decides how much work on the right operand is repaid."""

    FEW = 0
    SOME = 1
    MANY = 2


class Blocking(NamedTuple):
    """The most of each that a block has."""

    rows: int
    columns: int
    depth: int


def divided_up(f: Function, count: Register, size: Register | int) -> Register:
    return f.binary("udiv", f.add(count, f.add(constant("i64", -1), size)), size)


def rounded_up(f: Function, count: Register, size: int) -> Register:
    return f.mul(divided_up(f, count, size), size)


def extent(f: Function, sizes: Sequence[Register], axes: Axes) -> Register:
    return product(f, (sizes[axis] for axis in axes))


def _later(first: Register, count: Register) -> None:
    pass


class Block(NamedTuple):
    """What a subclass multiplies."""

    scope: Scope
    left: Register
    """Packed by blocks of the depth: see `Blocked.depths`."""
    rows: Register
    columns: Range
    totals: Register
    finish: Callable[[Register, Register], None] = _later
    """To be called once for all the rows, or for each run of them, when their totals are done."""


class Blocked:
    tile_rows: int

    def __init__(
        self, products: Products, machine: Machine, rows: Rows, blocking: Blocking
    ) -> None:
        self.products, self.machine, self.rows, self.blocking = products, machine, rows, blocking
        self.depth = products.depth
        # A pitch has a line more than it needs, so that neighbouring rows fall in other cache sets.
        self.left_pitch = blocking.depth + LINE
        self.totals_pitch = blocking.columns + LINE
        self._spare_pitch = max(blocking.rows, blocking.depth) + LINE
        self.first = self.stop = self._step = self._packed_step = ZERO

    def right_room(self) -> int:
        """The floats of scratch memory that `multiply` has, at its start."""
        raise NotImplementedError

    def multiply(self, frame: Frame, dot: Dot, block: Block) -> None:
        raise NotImplementedError

    def room(self) -> int:
        """The floats at the start of scratch memory that packing and multiplying may overwrite."""
        return self.right_room() + BLOCK * self._spare_pitch

    def spare(self, frame: Frame) -> Matrix:
        return Matrix(frame.own_scratch(4 * self.right_room()), self._spare_pitch)

    def most_rows(self, f: Function, sizes: Sequence[Register]) -> Register:
        """In a block. It is a multiple of a tile's rows and of a transposed block's."""
        rows, depth = extent(f, sizes, self.products.rows), extent(f, sizes, self.depth)
        most = f.intrinsic(
            "smin", divided_up(f, constant("i64", _MOST_PACKED), depth), self.blocking.rows
        )
        return rounded_up(f, f.intrinsic("smin", rows, most), lcm(self.tile_rows, BLOCK))

    def left_size(self, f: Function, sizes: Sequence[Register], most_rows: Register) -> Register:
        blocks = divided_up(f, extent(f, sizes, self.depth), self.blocking.depth)
        return f.mul(f.mul(most_rows, blocks), self.left_pitch)

    def cover(self, f: Function, first: Register, stop: Register, most_rows: Register) -> None:
        """Sets the part of the depth that is summed from here on. Its blocks are about equal,
        since a short one would cost as much to finish as a long one."""
        length = f.intrinsic("smax", f.sub(stop, first), 1)
        blocks = divided_up(f, length, self.blocking.depth)
        self.first, self.stop = first, stop
        self._step = rounded_up(f, divided_up(f, length, blocks), LINE)
        self._packed_step = f.mul(most_rows, self.left_pitch)

    @contextmanager
    def depths(self, frame: Frame, left: Register) -> Iterator[tuple[Range, Register]]:
        """Each block of the depth, and where the rows of `left` start for it."""
        f, cursor, packed = frame.f, frame.f.variable(self.first), frame.f.variable(left)
        with f.advancing(cursor, self.stop, "depth") as start:
            count = f.intrinsic("smin", f.sub(self.stop, start), self._step)
            yield Range(self.depth, start, count), packed.get()
            cursor.set(f.add(start, count))
            packed.set(f.offset(packed.get(), "float", self._packed_step))

    def in_place(self, dot: Dot, along: Axes, across: Axes = ()) -> Instr | None:
        """The load of a right operand that need not be packed. Each tile of rows would widen a
        narrow one again, so only a few rows may."""
        products = self.products
        load = None if self.rows is Rows.MANY else products.plain_load(dot.right, along, across)
        is_wide = load and products.analysis.kernel.pointers[load.pointer] is Type.FLOAT32
        return load if is_wide or self.rows is Rows.FEW else None

    def corner(
        self, f: Function, totals: Register, left: Register, row: Register, depth: Range
    ) -> Corner:
        """Of the tile in the first column. `left` is that of row 0, at the start of `depth`."""
        start = f.offset(left, "float", f.mul(row, self.left_pitch))
        totals = f.offset(totals, "float", f.mul(row, self.totals_pitch))
        return Corner(start, totals, depth.length, f.compare("eq", depth.start, self.first))

    def pack_left(
        self, frame: Frame, scope: Scope, value: int, rows: Range, left: Register
    ) -> None:
        with self.depths(frame, left) as (depth, start):
            target = Matrix(start, self.left_pitch)
            if self.products.lies_along_depth(value, rows.axes):
                pack(frame, scope, value, rows, depth, target)
            else:
                pack_transposed(frame, scope, value, rows, depth, target, self.spare(frame))

    def finish(
        self,
        frame: Frame,
        scope: Scope,
        block: tuple[Range, Range],
        totals: dict[int, Register],
        first: Register,
        count: Register,
    ) -> None:
        """Runs the epilogue on `count` rows of a block."""
        f, effects, columns = frame.f, frame.analysis.epilogue, block[1]
        rows = Range(block[0].axes, f.add(block[0].start, first), count)
        extents = [frame.sizes[axis] for axis in rows.axes]
        row, stop = (
            f.variable(f.mul(first, self.totals_pitch)),
            f.add(columns.start, columns.length),
        )
        with frame.count(extents, rows.start, f.add(rows.start, rows.length)) as positions:
            at_row, cursor = frame.bind(scope, rows.axes, positions), f.variable(row.get())
            row.set(f.add(row.get(), self.totals_pitch))
            with frame.spans(at_row, columns.axes, columns.start, stop) as (inner, low, high):
                index = Linear(f.sub(cursor.get(), low), 1)
                cursor.set(f.add(cursor.get(), f.sub(high, low)))
                leaves = {dot: partial(read, start, index) for dot, start in totals.items()}
                Sweep(frame, inner, columns.axes[-1], effects, leaves).run(low, high)


def read(totals: Register, index: Linear, step: Step) -> Register:
    return step.load(totals, index, Type.FLOAT32)
