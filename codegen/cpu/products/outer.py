"""Multiplies with vectors along the columns."""

from collections.abc import Callable

from codegen.cpu.frame import ZERO, Frame
from codegen.cpu.llvm import Function, Register, constant
from codegen.cpu.primitives import IN_MEMORY
from codegen.cpu.products.blocks import Block, Blocked, Blocking, Rows
from codegen.cpu.products.packing import Matrix, Range, pack, pack_transposed
from codegen.cpu.products.tiles import LINE, Corner, Machine, OuterTile
from codegen.kernel.ir import Instr, Type
from codegen.kernel.products import Dot, Products

_DEPTH = 384


class Outer(Blocked):
    """For any right operand. A piece of it serves every row: in place, or else packed."""

    def __init__(
        self, products: Products, machine: Machine, rows: Rows, blocking: Blocking | None = None
    ) -> None:
        self.tile_rows, self._vectors = machine.outer_tile
        # With fewer rows memory is the limit, and that is read best in long runs.
        many = Blocking(528, machine.cached_columns(_DEPTH), _DEPTH)
        usual = many if rows is Rows.MANY else Blocking(96, 768, _DEPTH)
        super().__init__(products, machine, rows, blocking or usual)
        piece = {Rows.FEW: 16, Rows.SOME: 32}.get(rows)
        self._piece = piece if piece and not blocking else self.blocking.depth
        self._right_pitch = self.blocking.columns + LINE
        self._has_subtotals = self._piece < self.blocking.depth
        self._origin = ZERO
        """The depth at which the subtotals start from nothing."""

    def right_room(self) -> int:
        subtotals = self._has_subtotals * self.blocking.rows * self.totals_pitch
        return self._piece * self._right_pitch + subtotals

    def _tile(self, shape: tuple[int, int], element: Type, pitch: int | None) -> OuterTile:
        return OuterTile(
            *shape, self.machine.lanes, element, self.left_pitch, self.totals_pitch, pitch
        )

    def _each_tile(
        self,
        frame: Frame,
        block: Block,
        left: Register,
        depth: Range,
        span: tuple[Register, Register],
        call: Callable[[tuple[int, int], Corner, Register], None],
        wide: bool = True,
    ) -> None:
        """`call` takes a tile's rows and vectors, its corner, and its column in `span`."""
        f, height, lanes = frame.f, self.tile_rows, self.machine.lanes
        # Each tile of a few rows is a pass over the right operand, so one tile takes them all.
        heights = (height, height // 2, 1) if self.rows is Rows.MANY else range(height, 0, -1)
        bodies = [(self._vectors, heights)] * wide + [(1, (height, height // 2, 1))]
        with f.loop(0, block.rows, height, "strip") as top:
            bottom, first = f.intrinsic("smin", f.add(top, height), block.rows), span[0]
            for vectors, counts in bodies:
                cursor, width = f.variable(top, "row"), vectors * lanes
                stop = f.sub(span[1], f.binary("urem", f.sub(span[1], first), width))
                stop = stop if vectors > 1 else span[1]
                for rows in counts:
                    with f.advancing(cursor, f.sub(bottom, rows - 1), "rows") as row:
                        cursor.set(f.add(row, rows))
                        corner = self.corner(f, block.totals, left, row, depth)
                        if self._has_subtotals:
                            is_first = f.compare("eq", depth.start, self._origin)
                            corner = corner._replace(is_first=is_first)
                        with f.loop(first, stop, width, "column") as column:
                            call((rows, vectors), corner.moved(f, column), column)
                first = stop
            if self.rows is Rows.MANY:  # while these totals are in the nearest cache
                with f.when(f.compare("eq", f.add(depth.start, depth.length), self.stop)):
                    block.finish(top, f.sub(bottom, top))

    def _from_memory(
        self, frame: Frame, load: Instr, block: Block, left: Register, depth: Range, stop: Register
    ) -> None:
        f, (pointer, element) = frame.f, frame.tensor(load.pointer)
        addresses = []
        for position in (depth.start, f.add(depth.start, 1)):
            axes = (*depth.axes, *block.columns.axes)
            scope = frame.bind(block.scope, axes, [position, block.columns.start])
            frame.hoist(scope, load.args)
            addresses.append(scope[load.args[0]])
        pitch = f.sub(addresses[1], addresses[0])

        def call(shape: tuple[int, int], corner: Corner, column: Register) -> None:
            right = f.offset(pointer, IN_MEMORY[element], f.add(addresses[0], column))
            ahead = f.offset(right, IN_MEMORY[element], f.mul(pitch, self._piece))
            self._tile(shape, element, None).call(f, corner, right, pitch, ahead)

        self._each_tile(frame, block, left, depth, (ZERO, stop), call)

    def _from_scratch(
        self, frame: Frame, dot: Dot, block: Block, left: Register, depth: Range, first: Register
    ) -> None:
        f, (axes, start, count) = frame.f, block.columns
        columns = Range(axes, f.add(start, first), f.sub(count, first))
        target = Matrix(f.offset(frame.own_scratch(0), "float", first), self._right_pitch)
        if self.products.lies_along_depth(dot.right, axes):
            pack_transposed(
                frame, block.scope, dot.right, depth, columns, target, self.spare(frame)
            )
        else:
            pack(frame, block.scope, dot.right, depth, columns, target)
        # What lay past the last column could be denormal, and so be slow to multiply.
        with f.when(f.compare("ne", f.binary("and", count, self.machine.lanes - 1), 0)):
            with f.loop(0, depth.length, hint="edge") as row:
                edge = f.add(f.mul(row, target.pitch), columns.length)
                f.store(
                    f.offset(target.start, "float", edge), constant("float", 0, self.machine.lanes)
                )

        def call(shape: tuple[int, int], corner: Corner, column: Register) -> None:
            right = f.offset(frame.own_scratch(0), "float", column)
            share = f.mul(column, shape[0] * self.left_pitch // self.blocking.columns)
            ahead = f.offset(corner.left, "float", f.add(share, shape[0] * self.left_pitch))
            self._tile(shape, Type.FLOAT32, self._right_pitch).call(f, corner, right, ZERO, ahead)

        self._each_tile(frame, block, left, depth, (first, count), call, wide=first == ZERO)

    def _add_subtotals(self, f: Function, block: Block, subtotals: Register) -> None:
        lanes = self.machine.lanes
        with f.loop(0, f.mul(block.rows, self.totals_pitch), self.totals_pitch, "row") as start:
            with f.loop(start, f.add(start, block.columns.length), lanes, "column") as at:
                total, part = (f.offset(p, "float", at) for p in (block.totals, subtotals))
                f.store(total, f.add(f.load(total, "float", lanes), f.load(part, "float", lanes)))

    def _multiply_piece(
        self, frame: Frame, dot: Dot, block: Block, left: Register, depth: Range
    ) -> None:
        f, columns = frame.f, block.columns
        load = self.in_place(dot, columns.axes, self.depth)
        whole = f.binary("and", columns.length, -self.machine.lanes) if load else ZERO
        if load:
            self._from_memory(frame, load, block, left, depth, whole)
        with f.when(f.compare("slt", whole, columns.length)):
            self._from_scratch(frame, dot, block, left, depth, whole)

    def _multiply_in_pieces(
        self, frame: Frame, dot: Dot, block: Block, left: Register, depth: Range
    ) -> None:
        """Short pieces meet in subtotals: thousands in one chain would lose accuracy."""
        f, self._origin = frame.f, depth.start
        is_later = f.compare("ne", depth.start, self.first)
        subtotals = frame.own_scratch(4 * self._piece * self._right_pitch)
        own = block._replace(totals=f.select(is_later, subtotals, block.totals))
        with f.loop(0, depth.length, self._piece, "piece") as first:
            count = f.intrinsic("smin", f.sub(depth.length, first), self._piece)
            piece = Range(depth.axes, f.add(depth.start, first), count)
            self._multiply_piece(frame, dot, own, f.offset(left, "float", first), piece)
        with f.when(is_later):
            self._add_subtotals(f, block, subtotals)

    def multiply(self, frame: Frame, dot: Dot, block: Block) -> None:
        with self.depths(frame, block.left) as (depth, left):
            multiply = self._multiply_in_pieces if self._has_subtotals else self._multiply_piece
            multiply(frame, dot, block, left, depth)
        if self.rows is not Rows.MANY:
            block.finish(ZERO, block.rows)
