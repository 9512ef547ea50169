"""The schedule of a kernel of products. A thread takes a run of columns, for a block of rows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from codegen.cpu.frame import THREADS, ZERO, Frame, Scope, product
from codegen.cpu.llvm import Function, Register
from codegen.cpu.products.blocks import Block, Blocked, divided_up, extent, rounded_up
from codegen.cpu.products.packing import Range
from codegen.cpu.products.tiles import WIDTHS

_FETCH_COST = 4
_FEWEST_ROWS_EACH = 24


def work_of(f: Function, way: Blocked, sizes: Sequence[Register]) -> Register:
    """In additions. To fetch an element of a right operand takes as long as a few."""
    products = way.products
    rows = f.binary("lshr", extent(f, sizes, products.rows), 1)
    each = f.mul(f.add(rows, _FETCH_COST), len(products.dots))
    return f.mul(each, extent(f, sizes, (*products.batch, *products.columns, *way.depth)))


def _shares_rows(f: Function, rows: Register, columns: Register) -> Register:
    """Threads that share the rows each pack all the columns, and the reverse. A few runs of columns
    would also come out uneven."""
    few = f.compare("slt", columns, f.mul(THREADS, 3 * WIDTHS))
    return f.compare("sge", rows, f.select(few, f.mul(THREADS, _FEWEST_ROWS_EACH), columns))


class Multiply:
    def __init__(self, way: Blocked) -> None:
        self.way, self.products = way, way.products
        self._lefts = list(dict.fromkeys(dot.left for dot in self.products.dots))

    def units(self, f: Function, extents: Sequence[Register]) -> None:
        return None

    def work(self, f: Function, extents: Sequence[Register]) -> Register:
        return work_of(f, self.way, extents)

    def _sizes(self, f: Function, extents: Sequence[Register]) -> tuple[Register, Register]:
        """The floats of one product's totals, and of one packed left operand."""
        rows = self.way.most_rows(f, extents)
        return f.mul(rows, self.way.totals_pitch), self.way.left_size(f, extents, rows)

    def room(self, f: Function, extents: Sequence[Register]) -> Register:
        totals, left = self._sizes(f, extents)
        varying = f.add(f.mul(totals, len(self.products.dots)), f.mul(left, len(self._lefts)))
        return f.mul(f.add(varying, self.way.room()), 4)

    @contextmanager
    def _shares(self, frame: Frame) -> Iterator[tuple[Scope, Range, Register, Register]]:
        """This thread's blocks of rows, each with the start and the stop of its columns."""
        f, products = frame.f, self.products
        batch, rows, columns = (
            extent(f, frame.sizes, axes)
            for axes in (products.batch, products.rows, products.columns)
        )
        across = divided_up(f, columns, WIDTHS)
        sharers = f.select(_shares_rows(f, rows, columns), batch, f.mul(batch, across))
        wanted = divided_up(f, THREADS, sharers)
        needed = divided_up(f, rows, self.way.most_rows(f, frame.sizes))
        height = divided_up(f, rows, f.mul(divided_up(f, needed, wanted), wanted))
        height = rounded_up(f, height, self.way.tile_rows)
        grid = [*(frame.sizes[axis] for axis in products.batch), divided_up(f, rows, height)]
        start, stop = frame.share(f.mul(product(f, grid), across))
        first, last = f.binary("udiv", start, across), divided_up(f, stop, across)
        passed = f.variable(f.mul(first, across), "passed")
        with f.when(f.compare("slt", start, stop)), frame.count(grid, first, last) as at:
            before, top = passed.get(), f.mul(at[-1], height)
            passed.set(f.add(before, across))
            low = f.mul(f.intrinsic("smax", f.sub(start, before), 0), WIDTHS)
            high = f.intrinsic("smin", f.mul(f.sub(stop, before), WIDTHS), columns)
            count = f.intrinsic("smin", f.sub(rows, top), height)
            scope = frame.bind(frame.scope, products.batch, at)
            yield scope, Range(products.rows, top, count), low, high

    def write(self, frame: Frame) -> None:
        f, way, dots = frame.f, self.way, self.products.dots
        operands = [operand for dot in dots for operand in (dot.left, dot.right)]
        frame.hoist(frame.scope, [*operands, *frame.analysis.epilogue])
        way.cover(f, ZERO, extent(f, frame.sizes, way.depth), way.most_rows(f, frame.sizes))
        of_totals, of_left = self._sizes(f, frame.sizes)
        free = frame.own_scratch(4 * way.room())
        totals = {
            d.position: f.offset(free, "float", f.mul(of_totals, n)) for n, d in enumerate(dots)
        }
        free = f.offset(free, "float", f.mul(of_totals, len(dots)))
        lefts = {v: f.offset(free, "float", f.mul(of_left, n)) for n, v in enumerate(self._lefts)}
        with self._shares(frame) as (scope, rows, low, high):
            frame.hoist(scope, operands)
            for value, left in lefts.items():
                way.pack_left(frame, scope, value, rows, left)
            with f.loop(low, high, way.blocking.columns, "columns") as start:
                count = f.intrinsic("smin", f.sub(high, start), way.blocking.columns)
                columns = Range(self.products.columns, start, count)
                finish = partial(way.finish, frame, scope, (rows, columns), totals)
                for dot in dots:
                    block = Block(
                        scope, lefts[dot.left], rows.length, columns, totals[dot.position]
                    )
                    way.multiply(
                        frame, dot, block._replace(finish=finish) if dot is dots[-1] else block
                    )
