"""A pointwise kernel that reads some inputs across their rows. Tiles of those are transposed in
registers into scratch memory, and then read as rows."""

from collections.abc import Sequence
from functools import partial

from codegen.cpu.access import Linear, Step
from codegen.cpu.frame import ZERO, Frame, Scope, product
from codegen.cpu.llvm import BITS, Function, Register
from codegen.cpu.primitives import IN_MEMORY
from codegen.cpu.sweep import Sweep
from codegen.kernel.analysis import Analysis, Stride

TILE_ROWS, TILE_COLUMNS = 64, 128
_PITCH = TILE_COLUMNS + 16  # not a power of two, which would put every row in one cache set
BLOCK = 8
_MAX_TILES = 4
_SMALL_STRIDES = (2, 3, 4)

_SHUFFLES = (
    (1, (0, 8, 1, 9, 4, 12, 5, 13), (2, 10, 3, 11, 6, 14, 7, 15)),
    (2, (0, 1, 8, 9, 4, 5, 12, 13), (2, 3, 10, 11, 6, 7, 14, 15)),
    (4, (0, 1, 2, 3, 8, 9, 10, 11), (4, 5, 6, 7, 12, 13, 14, 15)),
)
_ROW_OF_VECTOR = (0, 2, 1, 3, 4, 6, 5, 7)


def transposed_loads(analysis: Analysis) -> tuple[int, list[int]] | None:
    """The axis that some loads run along while striding over the last, and those loads."""
    kernel, body = analysis.kernel, analysis.kernel.body
    if kernel.inner or analysis.scatters:
        return None
    plain = [
        p
        for p in analysis.strided_accesses(kernel.outer - 1)
        if body[p].op == "load"
        and len(body[p].args) == 1
        and all(body[term].op == "axis" for term in body[body[p].args[0]].args[1::2])
    ]
    for axis in reversed(range(kernel.outer - 1)):
        loads = [p for p in plain if analysis.stride(p, axis) is Stride.UNIT]
        if loads:
            return axis, loads[:_MAX_TILES]
    return None


def transpose_block(f: Function, vectors: list[Register]) -> list[Register]:
    for distance, low, high in _SHUFFLES:
        for a in (a for a in range(BLOCK) if not a & distance):
            pair = vectors[a], vectors[a + distance]
            vectors[a], vectors[a + distance] = (
                f.shuffle(pair[0], picks, pair[1]) for picks in (low, high)
            )
    return [vectors[at] for at in _ROW_OF_VECTOR]


def _gather(
    f: Function, source: Register, stride: Register, target: Register, count: Register, element: str
) -> None:
    """Copies elements that are `stride` apart. A few apart, as an image's colours are, they are
    picked out of whole vectors, but for the last, after which there may be nothing to read."""
    done, width = f.variable(ZERO, "done"), 32 if BITS[element] == 8 else 16
    for step in _SMALL_STRIDES:
        with f.when(f.compare("eq", stride, step)):
            done.set(f.binary("and", f.sub(count, 1), -width))
            with f.loop(0, done.get(), width, "picked") as at:
                whole = f.load(f.offset(source, element, f.mul(at, step)), element, step * width)
                f.store(
                    f.offset(target, element, at), f.shuffle(whole, range(0, step * width, step))
                )
    with f.loop(done.get(), count, hint="edge") as at:
        value = f.load(f.offset(source, element, f.mul(at, stride)), element)
        f.store(f.offset(target, element, at), value)


class Transpose:
    def __init__(self, row_axis: int, loads: list[int]) -> None:
        self.row_axis, self.loads = row_axis, loads

    def units(self, f: Function, extents: Sequence[Register]) -> None:
        return None

    def room(self, f: Function, extents: Sequence[Register]) -> int:
        return len(self.loads) * TILE_ROWS * _PITCH * 8

    def _fill(
        self,
        frame: Frame,
        load: int,
        corner: Scope,
        tile: Register,
        rows: Register,
        columns: Register,
    ) -> None:
        f, instr = frame.f, frame.body[load]
        element = IN_MEMORY[frame.kernel.pointers[instr.pointer]]
        address = frame.body[instr.args[0]]
        last = frame.axis_values[frame.kernel.outer - 1]
        stride = corner[dict(zip(address.args[1::2], address.args[2::2]))[last]]
        origin = f.offset(
            frame.pointers[instr.pointer],
            element,
            frame.compute(instr.args[0], [corner[a] for a in address.args]),
        )

        def source(row: Register, column: Register) -> Register:
            return f.offset(origin, element, f.add(f.mul(column, stride), row))

        def target(row: Register, column: Register) -> Register:
            return f.offset(tile, element, f.add(f.mul(row, _PITCH), column))

        whole_rows, whole_columns = (f.binary("and", n, -BLOCK) for n in (rows, columns))
        with f.loop(0, whole_columns, BLOCK, "column") as column:
            with f.loop(0, whole_rows, BLOCK, "row") as row:
                block = [
                    f.load(source(row, f.add(column, k)), element, BLOCK) for k in range(BLOCK)
                ]
                for k, vector in enumerate(transpose_block(f, block)):
                    f.store(target(f.add(row, k), column), vector)
        with f.loop(whole_columns, columns, hint="edge") as column:
            with f.loop(0, whole_rows, hint="edge") as row:
                f.store(target(row, column), f.load(source(row, column), element))
        with f.loop(whole_rows, rows, hint="edge") as row:
            _gather(f, source(row, ZERO), stride, target(row, ZERO), columns, element)

    def write(self, frame: Frame) -> None:
        f, effects, last = frame.f, frame.analysis.epilogue, frame.kernel.outer - 1
        frame.hoist(frame.scope, effects)
        others = [axis for axis in range(last) if axis != self.row_axis]
        height, length = frame.extents[self.row_axis], frame.extents[last]
        counts = [
            f.binary("udiv", f.add(n, size - 1), size)
            for n, size in ((height, TILE_ROWS), (length, TILE_COLUMNS))
        ]
        grid = [*(frame.extents[axis] for axis in others), *counts]
        tiles = {p: frame.own_scratch(n * TILE_ROWS * _PITCH * 8) for n, p in enumerate(self.loads)}
        with frame.count(grid, *frame.share(product(f, grid))) as at:
            top, left = f.mul(at[-2], TILE_ROWS), f.mul(at[-1], TILE_COLUMNS)
            rows = f.intrinsic("smin", f.sub(height, top), TILE_ROWS)
            columns = f.intrinsic("smin", f.sub(length, left), TILE_COLUMNS)
            scope = frame.bind(frame.scope, others, at)
            for load, tile in tiles.items():
                corner = frame.bind(scope, (self.row_axis, last), (top, left))
                self._fill(frame, load, corner, tile, rows, columns)
            with f.loop(0, rows, hint="row") as row:
                index = Linear(f.sub(f.mul(row, _PITCH), left), 1)

                def read(load: int, step: Step) -> Register:
                    return step.load(
                        tiles[load], index, frame.kernel.pointers[frame.body[load].pointer]
                    )

                leaves = {load: partial(read, load) for load in tiles}
                inner = frame.bind(scope, [self.row_axis], [f.add(top, row)])
                Sweep(frame, inner, last, effects, leaves).run(left, f.add(left, columns))
