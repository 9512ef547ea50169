"""Maps programs and the lanes of their tiles to the points of a kernel."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from codegen.kernel.ir import Type
from codegen.triton.alignment import VECTOR_BYTES, pointer_of
from codegen.triton.peeling import Peel
from codegen.triton.schedule import Group, Schedule
from codegen.triton.writer import Shape, TileCode, Writer, broadcast


def product(factors: Iterable[str]) -> str:
    return " * ".join(factors) or "1"


def tiles(count: str, block: int) -> str:
    return count if block == 1 else f"(({count} + {block - 1}) // {block})"


def unravel(writer: Writer, point: TileCode, axes: Sequence[int]) -> None:
    """Places these axes, given the number of a point of them all."""
    for axis in reversed(axes[1:]):
        extent = writer.parameters.sizes[axis]
        writer.axes[axis] = writer.define(f"i{axis}", f"{point.code} % {extent}", point.shape)
        name = f"i{axes[0]}" if axis == axes[1] else f"before{axis}"
        point = writer.define(name, f"{point.code} // {extent}", point.shape)
    writer.axes[axes[0]] = point


class Points:
    def __init__(self, writer: Writer, schedule: Schedule) -> None:
        self._writer, self._schedule = writer, schedule
        kernel = writer.analysis.kernel
        self.outer_axes, self.inner_axes = kernel.outer_axes, kernel.inner_axes
        self.widen = ".to(tl.int64)" if writer.index_type is Type.INT64 else ""

    def count(self, axes: Sequence[int]) -> str:
        return product(self._writer.parameters.sizes[axis] for axis in axes)

    def lanes(self, block: int, dimension: int) -> TileCode:
        rank = len(self._writer.tile)
        shape: Shape = tuple(block if d == dimension else 1 for d in range(rank))
        subscript = "" if rank == 1 else "[None, :]" if dimension else "[:, None]"
        return TileCode(f"tl.arange(0, {block}){subscript}", shape)

    @property
    def tile_count(self) -> str:
        return product(
            tiles(self.count(group.axes), group.block) for group in self._schedule.groups
        )

    def place_program(self, number_of_tile: str = "tl.program_id(0)") -> str:
        """Places the outer axes, but for one that is peeled. Gives which tile of the last group
        this program has."""
        writer, groups, peel = self._writer, self._schedule.groups, self._schedule.peel
        writer.assign("program", number_of_tile + self.widen)
        dimensions = list(range(len(writer.tile)))
        if self.inner_axes:
            dimensions.remove(writer.inner_dimension)
        chosen = []
        for number, group in reversed(list(enumerate(groups))):
            name = "outer" if len(groups) == 1 else f"outer{number}"
            tile = "program"
            if number:
                count = tiles(self.count(group.axes), group.block)
                writer.assign(f"{name}_tiles", count[1:-1] if group.block > 1 else count)
                tile = writer.assign(f"{name}_tile", f"program % {name}_tiles").code
                writer.assign("program", f"program // {name}_tiles")
            chosen.append(tile)
            if group.block == 1:
                unravel(writer, writer.assign(name, tile), group.axes)
            elif not (peel and peel.axis in group.axes):
                self._place(name, f"{tile} * {group.block}", group, dimensions.pop())
        return chosen[0]

    def place_inner(self, start: str) -> None:
        group = Group(self.inner_axes, self._schedule.inner_block)
        self._place("inner", start, group, self._writer.inner_dimension, self._writer.row_length)

    def _place(
        self, name: str, start: str, group: Group, dimension: int, count: TileCode | None = None
    ) -> None:
        """Spreads a group's points, from `start`, along a dimension of the tile."""
        writer = self._writer
        lanes = self.lanes(group.block, dimension)
        code = f"{start} + {lanes.code}" if start else lanes.code + self.widen
        point = writer.assign(name, code, lanes.shape)
        count = count or TileCode(self.count(group.axes), ())
        shape = broadcast([lanes.shape, count.shape])
        writer.in_range[dimension] = writer.assign(f"{name}_mask", f"{name} < {count.code}", shape)
        unravel(writer, point, group.axes)

    def find_ends(self, peel: Peel) -> None:
        """Assigns `head`, the elements before this row's first whole vector, and `middle`, those
        in its whole vectors."""
        writer, leader, extent = self._writer, peel.accesses[0], self.count([peel.axis])
        address = writer.body[leader].args[0]
        with writer.scope("_first"):
            writer.axes[peel.axis] = TileCode("0", ())
            writer.compute([address])
            pointer = writer.parameters.pointers[pointer_of(writer.analysis, leader)]
            writer.assign("first", f"({pointer} + {writer.values[address].code}).to(tl.int64)")
        gap = f"(-first & {VECTOR_BYTES - 1}).to(tl.int32) // {VECTOR_BYTES // peel.length}"
        writer.assign("head", f"tl.minimum({gap}, {extent})")
        writer.assign("middle", f"({extent} - head) // {peel.length} * {peel.length}")

    def place_middle(self, peel: Peel, start: str) -> None:
        writer, dimension = self._writer, len(self._writer.tile) - 1
        lanes = self.lanes(writer.tile[-1], dimension)
        writer.assign("past_head", f"{start} + {lanes.code}")
        writer.in_range[dimension] = writer.assign("middle_mask", "past_head < middle", lanes.shape)
        writer.axes[peel.axis] = writer.assign(f"i{peel.axis}", "head + past_head", lanes.shape)
        writer.promised = {p: peel.access_bytes(writer.analysis, p) for p in peel.accesses}

    @contextmanager
    def on_the_ends(self, peel: Peel, width: int, condition: str = "") -> Iterator[None]:
        """The head, and what follows the middle, as one tile of this width."""
        writer, dimension = self._writer, len(self._writer.tile) - 1
        with writer.scope("_ends"):
            writer.tile = (*writer.tile[:-1], width)
            lanes = self.lanes(width, dimension)
            lane = writer.define("lane", lanes.code).code
            code = f"tl.where({lane} < head, {lane}, {lane} + middle)"
            point = writer.axes[peel.axis] = writer.define(f"i{peel.axis}", code, lanes.shape)
            inside = f"{point.code} < {self.count([peel.axis])}"
            inside = f"({inside}) & ({condition})" if condition else inside
            writer.in_range[dimension] = writer.define("mask", inside, lanes.shape)
            yield
