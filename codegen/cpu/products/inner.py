"""Multiplies with vectors along the depth."""

from collections.abc import Sequence

from codegen.cpu.frame import ZERO, Frame
from codegen.cpu.llvm import Function, Register, constant
from codegen.cpu.primitives import IN_MEMORY
from codegen.cpu.products.blocks import Block, Blocked, Blocking, Rows, extent
from codegen.cpu.products.packing import Matrix, Range, pack
from codegen.cpu.products.tiles import LINE, Corner, InnerTile, Machine
from codegen.kernel.ir import Instr, Type
from codegen.kernel.products import Dot, Products


class Inner(Blocked):
    """For a right operand that lies along the depth, as the weight of `nn.Linear` does."""

    pairs = False

    def __init__(
        self, products: Products, machine: Machine, rows: Rows, blocking: Blocking | None = None
    ) -> None:
        self.tile_rows, self._width = machine.inner_tile
        super().__init__(products, machine, rows, blocking or Blocking(96, 192, 1024))

    def right_room(self) -> int:
        return max(self._width * self.left_pitch, 2 * self.totals_pitch + 2 * LINE)  # or pointers

    def _list_columns(self, frame: Frame, load: Instr, block: Block) -> Register:
        """A table of where each starts, for this block and a tile beyond. Gives its last entry."""
        f, (axes, start, count) = frame.f, block.columns
        pointer, element = frame.tensor(load.pointer)
        stop = f.intrinsic(
            "smin", f.add(f.add(start, count), self._width), extent(f, frame.sizes, axes)
        )
        entry = f.variable(frame.own_scratch(0), "entry")
        with frame.count([frame.sizes[axis] for axis in axes], start, stop) as positions:
            scope = frame.bind(block.scope, (*axes, *self.depth), [*positions, ZERO])
            frame.hoist(scope, load.args)
            f.store(entry.get(), f.offset(pointer, IN_MEMORY[element], scope[load.args[0]]))
            entry.set(f.offset(entry.get(), "ptr", 1))
        return f.sub(f.sub(stop, start), 1)

    def multiply(self, frame: Frame, dot: Dot, block: Block) -> None:
        f, width = frame.f, self._width
        # A few rows are one tile, twice as tall and half as wide, so a weight is widened once.
        height = self.tile_rows * (2 if self.rows is Rows.FEW else 1)
        load, scratch = self.in_place(dot, self.depth), frame.own_scratch(0)
        element = frame.kernel.pointers[load.pointer] if load else Type.FLOAT32
        last = self._list_columns(frame, load, block) if load else None
        with f.loop(0, block.columns.length, width, "tile") as column:
            with self.depths(frame, block.left) as (depth, left):

                def listed(number: Register) -> Register:
                    assert last is not None
                    entry = f.offset(scratch, "ptr", f.intrinsic("smin", number, last))
                    return f.offset(f.load(entry, "ptr"), IN_MEMORY[element], depth.start)

                # A tile past the last column reads that one again, into totals that nothing uses.
                if load:
                    columns = [listed(f.add(column, n)) for n in range(width)]
                else:
                    columns = self._packed(frame, dot, block, column, depth)
                fetched = 0 if not load else width if self.rows is Rows.FEW else 2
                turn = f.variable(ZERO, "turn")
                with f.loop(0, block.rows, height, "rows") as row:
                    later = f.add(f.add(column, width), turn.get())
                    ahead = [listed(f.add(later, n)) for n in range(fetched)]
                    turn.set(f.intrinsic("smin", f.add(turn.get(), fetched), width - fetched))
                    rows = f.intrinsic("smin", f.sub(block.rows, row), height)
                    corner = self.corner(f, block.totals, left, row, depth).moved(f, column)
                    for count in range(1, height + 1):
                        pitches = self.left_pitch, self.totals_pitch
                        tile = InnerTile(count, self.machine.lanes, element, *pitches, self.pairs)
                        with f.when(f.compare("eq", rows, count)):
                            self._call(f, tile, corner, columns, ahead)
        block.finish(ZERO, block.rows)

    def _call(
        self,
        f: Function,
        tile: InnerTile,
        corner: Corner,
        columns: Sequence[Register],
        ahead: Sequence[Register],
    ) -> None:
        if tile.rows <= self.tile_rows:
            tile.call(f, corner, columns, ahead)
            return
        half = len(columns) // 2
        tile.call(f, corner, columns[:half], ahead[: len(ahead) // 2])
        rest = ahead[len(ahead) - len(ahead) // 2 :]
        tile.call(f, corner.moved(f, constant("i64", half)), columns[half:], rest)

    def _packed(
        self, frame: Frame, dot: Dot, block: Block, column: Register, depth: Range
    ) -> list[Register]:
        f, (axes, start, count) = frame.f, block.columns
        real = f.intrinsic("smin", f.sub(count, column), self._width)
        target = Matrix(frame.own_scratch(0), self.left_pitch)
        pack(frame, block.scope, dot.right, Range(axes, f.add(start, column), real), depth, target)
        rows = (f.intrinsic("smin", f.sub(real, 1), n) for n in range(self._width))
        return [f.offset(target.start, "float", f.mul(row, target.pitch)) for row in rows]
