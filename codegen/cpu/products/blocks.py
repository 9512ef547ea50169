"""What the product schedules share: the threads' shares, the left operand, and the epilogue.

A thread takes a block of rows and packs the left operands for it. It then goes through its columns
a block at a time: a subclass multiplies into the totals, and the epilogue runs on those, once.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from functools import partial
from math import lcm
from typing import NamedTuple

from codegen.cpu.access import Linear, Step
from codegen.cpu.frame import THREADS, ZERO, Frame, Scope, product
from codegen.cpu.llvm import Function, Register, constant
from codegen.cpu.products.packing import Matrix, Range, pack, pack_transposed
from codegen.cpu.products.tiles import LINE, Corner, Machine
from codegen.cpu.schedules.transpose import BLOCK
from codegen.cpu.sweep import Sweep
from codegen.kernel.ir import Axes, Instr, Type
from codegen.kernel.products import Dot, Products

_SHARE = 48
"""Threads divide the columns in multiples of this, which every tile's width divides."""
_FETCH_COST = 4
_MOST_PACKED = 1 << 21
"""Floats of one left operand. A block has fewer rows where the depth is long."""


class Rows(IntEnum):
    """How many a call has. It decides how much work on the right operand is repaid."""

    FEW = 0
    SOME = 1
    MANY = 2


class Blocking(NamedTuple):
    rows: int
    columns: int
    depth: int
    """The most of each that a block has."""
    tile_rows: int


def divided_up(f: Function, count: Register, size: Register | int) -> Register:
    return f.binary("udiv", f.add(count, f.add(constant("i64", -1), size)), size)


def rounded_up(f: Function, count: Register, size: int) -> Register:
    return f.mul(divided_up(f, count, size), size)


class Block(NamedTuple):
    """What a subclass multiplies."""

    scope: Scope
    left: Register
    """Packed by blocks of the depth: see `Blocked.depths`."""
    rows: Register
    columns: Range
    totals: Register
    finish: Callable[[Register, Register], None]
    """To be called once for all the rows, or for each run of them, when their totals are done."""
    origin: Register = ZERO
    """The depth at which the totals start from nothing."""


class Blocked:
    def __init__(
        self, products: Products, machine: Machine, rows: Rows, blocking: Blocking
    ) -> None:
        self.products, self.machine, self.rows, self.blocking = products, machine, rows, blocking
        self.depth = products.depth
        # A pitch has a line more than it needs, so that neighbouring rows fall in other cache sets.
        self.left_pitch = blocking.depth + LINE
        self.totals_pitch = blocking.columns + LINE
        self._spare_pitch = max(blocking.rows, blocking.depth) + LINE
        self._length = self._step = self._packed_step = ZERO
        """The depth, that of a block, and the floats in a packed block. `write` computes them."""
        self._lefts = list(dict.fromkeys(dot.left for dot in products.dots))

    def right_room(self) -> int:
        """The floats of scratch memory that `multiply` has, at its start."""
        raise NotImplementedError

    def multiply(self, frame: Frame, dot: Dot, block: Block) -> None:
        raise NotImplementedError

    def in_place(self, dot: Dot, along: Axes, across: Axes = ()) -> Instr | None:
        """The load of a right operand that need not be packed. Each tile of rows would widen a
        narrow one again, so only a few rows may."""
        products = self.products
        load = None if self.rows is Rows.MANY else products.plain_load(dot.right, along, across)
        is_wide = load and products.analysis.kernel.pointers[load.pointer] is Type.FLOAT32
        return load if is_wide or self.rows is Rows.FEW else None

    def corner(
        self, f: Function, block: Block, left: Register, row: Register, depth: Range
    ) -> Corner:
        """Of the tile in the first column. `left` is that of row 0, at the start of `depth`."""
        start = f.offset(left, "float", f.mul(row, self.left_pitch))
        totals = f.offset(block.totals, "float", f.mul(row, self.totals_pitch))
        return Corner(start, totals, depth.length, f.compare("eq", depth.start, block.origin))

    def units(self, f: Function, extents: Sequence[Register]) -> None:
        return None

    def work(self, f: Function, extents: Sequence[Register]) -> Register:
        """In additions. To fetch an element of a right operand takes as long as a few."""
        rows = product(f, (extents[axis] for axis in self.products.rows))
        others = (n for axis, n in enumerate(extents) if axis not in self.products.rows)
        each = f.mul(f.add(f.binary("lshr", rows, 1), _FETCH_COST), len(self.products.dots))
        return f.mul(each, product(f, others))

    def _most_rows(self, f: Function, extents: Sequence[Register]) -> Register:
        """In a block. It is a multiple of a tile's rows and of a transposed block's."""
        rows, depth = (
            product(f, (extents[a] for a in axes)) for axes in (self.products.rows, self.depth)
        )
        most = f.intrinsic(
            "smin", divided_up(f, constant("i64", _MOST_PACKED), depth), self.blocking.rows
        )
        return rounded_up(f, f.intrinsic("smin", rows, most), lcm(self.blocking.tile_rows, BLOCK))

    def _sizes(self, f: Function, extents: Sequence[Register]) -> tuple[Register, Register]:
        """The floats of one operand's totals, and of one packed left operand."""
        rows, depth = self._most_rows(f, extents), product(f, (extents[a] for a in self.depth))
        blocks = divided_up(f, depth, self.blocking.depth)
        return f.mul(rows, self.totals_pitch), f.mul(f.mul(rows, blocks), self.left_pitch)

    def room(self, f: Function, extents: Sequence[Register]) -> Register:
        totals, left = self._sizes(f, extents)
        varying = f.add(f.mul(totals, len(self.products.dots)), f.mul(left, len(self._lefts)))
        return f.mul(f.add(varying, self.right_room() + BLOCK * self._spare_pitch), 4)

    def spare(self, frame: Frame) -> Matrix:
        return Matrix(frame.own_scratch(4 * self.right_room()), self._spare_pitch)

    def extent(self, frame: Frame, axes: Axes) -> Register:
        return product(frame.f, (frame.sizes[axis] for axis in axes))

    @contextmanager
    def depths(self, frame: Frame, left: Register) -> Iterator[tuple[Range, Register]]:
        """Each block of the depth, and where the rows of `left` start for it. The blocks are
        about equal, since a short one would cost as much to finish as a long one."""
        f, cursor, packed = frame.f, frame.f.variable(ZERO), frame.f.variable(left)
        with f.advancing(cursor, self._length, "depth") as start:
            count = f.intrinsic("smin", f.sub(self._length, start), self._step)
            yield Range(self.depth, start, count), packed.get()
            cursor.set(f.add(start, count))
            packed.set(f.offset(packed.get(), "float", self._packed_step))

    @contextmanager
    def _shares(self, frame: Frame) -> Iterator[tuple[Scope, Range, Register, Register]]:
        """This thread's blocks of rows, each with the start and the stop of its columns."""
        f, products, blocking = frame.f, self.products, self.blocking
        batch, rows, columns = (
            self.extent(frame, axes) for axes in (products.batch, products.rows, products.columns)
        )
        across = divided_up(f, columns, _SHARE)
        wanted = divided_up(f, THREADS, f.mul(batch, across))
        needed = divided_up(f, rows, self._most_rows(f, frame.extents))
        height = divided_up(f, rows, f.intrinsic("smax", wanted, needed))
        height = rounded_up(f, height, blocking.tile_rows)
        grid = [*(frame.sizes[axis] for axis in products.batch), divided_up(f, rows, height)]
        start, stop = frame.share(f.mul(product(f, grid), across))
        first, last = f.binary("udiv", start, across), divided_up(f, stop, across)
        passed = f.variable(f.mul(first, across), "passed")
        with f.when(f.compare("slt", start, stop)), frame.count(grid, first, last) as at:
            before, top = passed.get(), f.mul(at[-1], height)
            passed.set(f.add(before, across))
            low = f.mul(f.intrinsic("smax", f.sub(start, before), 0), _SHARE)
            high = f.intrinsic("smin", f.mul(f.sub(stop, before), _SHARE), columns)
            count = f.intrinsic("smin", f.sub(rows, top), height)
            scope = frame.bind(frame.scope, products.batch, at)
            yield scope, Range(products.rows, top, count), low, high

    def _pack_left(
        self, frame: Frame, scope: Scope, value: int, rows: Range, left: Register
    ) -> None:
        with self.depths(frame, left) as (depth, start):
            target = Matrix(start, self.left_pitch)
            if self.products.lies_along_depth(value, rows.axes):
                pack(frame, scope, value, rows, depth, target)
            else:
                pack_transposed(frame, scope, value, rows, depth, target, self.spare(frame))

    def _finish(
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
        extents, row = (
            [frame.sizes[a] for a in rows.axes],
            f.variable(f.mul(first, self.totals_pitch)),
        )
        stop = f.add(columns.start, columns.length)
        with frame.count(extents, rows.start, f.add(rows.start, rows.length)) as positions:
            at_row, cursor = frame.bind(scope, rows.axes, positions), f.variable(row.get())
            row.set(f.add(row.get(), self.totals_pitch))
            with frame.spans(at_row, columns.axes, columns.start, stop) as (inner, low, high):
                index = Linear(f.sub(cursor.get(), low), 1)
                cursor.set(f.add(cursor.get(), f.sub(high, low)))
                leaves = {dot: partial(_read, start, index) for dot, start in totals.items()}
                Sweep(frame, inner, columns.axes[-1], effects, leaves).run(low, high)

    def write(self, frame: Frame) -> None:
        f, dots, blocking = frame.f, self.products.dots, self.blocking
        operands = [operand for dot in dots for operand in (dot.left, dot.right)]
        frame.hoist(frame.scope, [*operands, *frame.analysis.epilogue])
        self._length = self.extent(frame, self.depth)
        blocks = divided_up(f, self._length, blocking.depth)
        self._step = rounded_up(f, divided_up(f, self._length, blocks), LINE)
        self._packed_step = f.mul(self._most_rows(f, frame.extents), self.left_pitch)
        of_totals, of_left = self._sizes(f, frame.extents)
        free = f.offset(self.spare(frame).start, "float", BLOCK * self._spare_pitch)
        totals = {
            d.position: f.offset(free, "float", f.mul(of_totals, n)) for n, d in enumerate(dots)
        }
        free = f.offset(free, "float", f.mul(of_totals, len(dots)))
        lefts = {v: f.offset(free, "float", f.mul(of_left, n)) for n, v in enumerate(self._lefts)}
        with self._shares(frame) as (scope, rows, low, high):
            frame.hoist(scope, operands)
            for value, left in lefts.items():
                self._pack_left(frame, scope, value, rows, left)
            with f.loop(low, high, blocking.columns, "columns") as start:
                count = f.intrinsic("smin", f.sub(high, start), blocking.columns)
                columns = Range(self.products.columns, start, count)
                finish = partial(self._finish, frame, scope, (rows, columns), totals)
                for dot in dots:
                    then = finish if dot is dots[-1] else lambda first, count: None
                    left, own = lefts[dot.left], totals[dot.position]
                    self.multiply(frame, dot, Block(scope, left, rows.length, columns, own, then))


def _read(totals: Register, index: Linear, step: Step) -> Register:
    return step.load(totals, index, Type.FLOAT32)
