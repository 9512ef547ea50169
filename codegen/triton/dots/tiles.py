"""The statements that products and attention share.

A program has one point of the batch, and a tile of rows by columns. Each operand of a `tl.dot` is
computed in a scope of its own, in which the summed axes take the place of the rows or the columns.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from codegen.kernel.analysis import bit_set
from codegen.kernel.ir import Axes, Type
from codegen.kernel.products import Products
from codegen.triton.dots.precision import Precision
from codegen.triton.points import product, tiles, unravel
from codegen.triton.primitives import constant, type_name
from codegen.triton.reductions import LoopState
from codegen.triton.writer import Shape, TileCode, Writer, broadcast, widened

_BAND = 8
"""Neighbouring programs share this many tiles of rows, so that both operands stay in the cache."""


class Tiling(NamedTuple):
    """One program's work."""

    name: str
    rows: int
    columns: int
    step: int
    """The points of the sum, or the keys, that one turn of its loop takes."""
    warps: int
    stages: int
    """How many turns' operands are in flight at once."""
    is_split: bool = False
    """Whether programs share the loop, and a second launch merges their results."""
    depth: int = 0
    """The points of a score's sum that one `tl.dot` takes."""
    holds_depth: bool = False
    """Whether those are all of them."""


class Span(NamedTuple):
    """A run of the points of some axes, numbered as one."""

    name: str
    axes: Axes
    start: str
    length: int


Carried = Mapping[LoopState, Shape]
"""What a loop carries from turn to turn."""


class Tiles:
    def __init__(
        self,
        products: Products,
        tiling: Tiling,
        precisions: Mapping[int, Precision],
        index_type: Type,
    ) -> None:
        self.products, self.tiling, self.precisions = products, tiling, precisions
        self.analysis = products.analysis
        self.shape = tiling.rows, tiling.columns
        self.writer = Writer(self.analysis, self.shape, 1, index_type)
        self.widen = ".to(tl.int64)" if index_type is Type.INT64 else ""
        self.length = self.count(products.depth)
        self._row_tiles = tiles(self.count(products.rows), tiling.rows)
        self._column_tiles = tiles(self.count(products.columns), tiling.columns)
        batch = (self.writer.parameters.sizes[axis] for axis in products.batch)
        self.programs = product([*batch, self._row_tiles, self._column_tiles])
        self.partials: list[LoopState] = []

    def count(self, axes: Axes) -> str:
        return product(self.writer.parameters.sizes[axis] for axis in axes)

    def place_program(self) -> None:
        writer, products, (rows, columns) = self.writer, self.products, self.shape
        assign = writer.assign
        assign("program", f"tl.program_id(0){self.widen}")
        assign("row_tiles", self._row_tiles[1:-1])
        assign("column_tiles", self._column_tiles[1:-1])
        if products.batch:
            unravel(
                writer, assign("batch", "program // (row_tiles * column_tiles)"), products.batch
            )
            assign("program", "program % (row_tiles * column_tiles)")
        assign("band", f"program // column_tiles // {_BAND} * {_BAND}")
        assign("height", f"tl.minimum(row_tiles - band, {_BAND})")
        assign("in_band", "program - band * column_tiles")
        self.place(0, Span("row", products.rows, f"(band + in_band % height) * {rows}", rows))
        self.place(1, Span("column", products.columns, f"in_band // height * {columns}", columns))

    def place(self, dimension: int, span: Span) -> None:
        writer, length = self.writer, span.length
        shape, subscript = ((1, length), "None, :") if dimension else ((length, 1), ":, None")
        lanes = f"tl.arange(0, {length})[{subscript}]"
        code = f"{span.start} + {lanes}" if span.start else lanes + self.widen
        point = writer.define(span.name, code, shape)
        inside = f"{point.code} < {self.count(span.axes)}"
        writer.in_range[dimension] = writer.define(f"{span.name}_mask", inside, shape)
        if span.axes:
            unravel(writer, point, span.axes)

    @contextmanager
    def over(self, name: str, down: Span | None, across: Span | None) -> Iterator[None]:
        """A scope for another tile. None stands for the program's own rows or columns."""
        with self.writer.scope(f"_{name}"):
            spans = down, across
            self.writer.tile = tuple(s.length if s else own for s, own in zip(spans, self.shape))
            for dimension, span in enumerate(spans):
                if span:
                    self.place(dimension, span)
            yield

    @contextmanager
    def each_depth(self, scores: Products) -> Iterator[Span]:
        """What is written inside runs for each span of a score's sum."""
        axes, length = scores.depth, self.tiling.depth
        if self.tiling.holds_depth:
            yield Span("depth", axes, "", length)
            return
        with self.writer.block(f"for level in tl.range(0, {self.count(axes)}, {length}):"):
            yield Span("depth", axes, "level", length)

    def hoist(self, roots: Iterable[int]) -> None:
        """Computes what these values need that is the same at every point of the sums."""
        analysis = self.analysis
        summed = bit_set(range(analysis.kernel.outer, analysis.kernel.rank))
        needed = analysis.needed(roots, self.writer.values)
        self.writer.compute(
            p for p in needed if not (analysis.axes[p] & summed or analysis.depth[p])
        )

    def operand(self, position: int, precision: Precision, summed: int) -> str:
        """A value as `tl.dot` takes it, with zeros past the end of the dimension `summed`."""
        writer, instr = self.writer, self.writer.body[position]
        if instr.op == "load" and self.analysis.kernel.pointers[instr.pointer] is precision.type:
            # With no instruction in between, Triton can copy it straight to shared memory.
            code = writer.load_unconverted(position)
            code = self.converted(code, precision) if precision is Precision.TF32 else code
        else:
            rounds = instr.op == "narrow" and instr.half is precision.type
            source = instr.args[0] if rounds else position
            writer.compute([source])
            code = self.converted(self.masked(writer.values[source], summed), precision)
        return writer.define(f"{precision.value}_{position}", code).code

    def masked(self, value: TileCode, dimension: int) -> str:
        mask = self.writer.in_range[dimension]
        code = f"tl.where({mask.code}, {value.code}, 0.0)"
        return widened(code, broadcast([value.shape, mask.shape]), self.writer.tile)

    @staticmethod
    def converted(code: str, precision: Precision) -> str:
        if precision is Precision.TF32:
            return f"round_to_tf32({code})"
        return code if precision is Precision.IEEE else f"{code}.to({type_name(precision.type)})"

    @staticmethod
    def dot(left: str, right: str, total: str | None, precision: Precision) -> str:
        arguments = [left, right, *filter(None, [total])]
        if precision.type is Type.FLOAT32:
            arguments.append(f'input_precision="{precision.value}"')
        return f"tl.dot({', '.join(arguments)})"

    def start(self, carried: Carried) -> None:
        for state, shape in carried.items():
            self.writer.assign(state.name, constant(state.initial, state.type, shape))

    def fold(
        self,
        carried: Carried,
        sweep: Callable[[str, str], None],
        merge: Callable[[Mapping[str, str]], None],
        finish: Callable[[], None],
    ) -> None:
        """`sweep` takes a range of the sum into what is carried. If the sum is split, `merge` takes
        in one split's results, by the names of the states. `finish` writes the epilogue."""
        writer, step = self.writer, self.tiling.step
        if not self.tiling.is_split:
            self.start(carried)
            sweep("0", self.length)
            finish()
            return
        self.partials = list(carried)
        with writer.block("if stage == 0:"):
            writer.assign("split", f"tl.program_id(1){self.widen}")
            writer.assign("steps", tiles(self.length, step)[1:-1])
            writer.assign("each, spare", "steps // splits, steps % splits")
            for name, split in (("begin", "split"), ("end", "(split + 1)")):
                writer.assign(name, f"({split} * each + tl.minimum({split}, spare)) * {step}")
            self.start(carried)
            sweep("begin", "end")
            for state, shape in carried.items():
                place = self._partial(state, shape, "split")
                writer.line(f"tl.store({place}, {state.name}, mask=row_mask)")
        with writer.block("if stage == 1:"):
            self.start(carried)
            with writer.block("for part in tl.range(0, splits):"):
                parts = {}
                for state, shape in carried.items():
                    code = f"tl.load({self._partial(state, shape, 'part')}, mask=row_mask, other=0)"
                    parts[state.name] = writer.assign(f"{state.name}_part", code).code
                merge(parts)
            finish()

    @staticmethod
    def _partial(state: LoopState, shape: Sequence[int], split: str) -> str:
        rows, columns = shape
        row = f"(tl.program_id(0) * splits + {split}) * {rows} + tl.arange(0, {rows})[:, None]"
        index = f"({row}) * {columns} + tl.arange(0, {columns})[None, :]" if columns > 1 else row
        return f"{state.name}_parts + ({index})"
