"""The variants of a kernel that multiplies tiles: their facts, and the source of each."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

from codegen.kernel.analysis import Stride
from codegen.kernel.ir import Axes, Type
from codegen.kernel.products import Products
from codegen.target import Arguments, Description, Fact, Variant
from codegen.triton.alignment import Alignment
from codegen.triton.dots.precision import Precision
from codegen.triton.dots.tiles import Tiles, Tiling
from codegen.triton.facts import alignment_fact, index_fact
from codegen.triton.module import Code, TritonModule, as_module
from codegen.triton.points import tiles as tile_count
from codegen.triton.primitives import SIGNATURE_TYPES
from codegen.triton.schedule import Device
from concretize.symbolic.expr import FALSE, Expr, constant, product, where

LEAST = 16
"""The shortest side of a tile that tensor cores take."""
_MOST_SPLITS = 32
_MOST_REGISTERS = 255
_MOST_WARPS = 8


class ProductShape(IntEnum):
    """MEDIUM is right for every call."""

    FEW_ROWS_SPLIT, FEW_ROWS, FEW_COLUMNS, MEDIUM, LARGE = range(5)


class DotChoice(NamedTuple):
    """A variant, by the names of its facts."""

    bucket: int
    alignment: int
    wide: int
    tf32: int
    head_width: int = 0
    """Only attention has this fact. 0 is any width."""


class DotFamily(ABC):
    """The variants of one kernel on one device."""

    alignments: list[Alignment]

    def __init__(self, products: Products, halves: dict[int, Precision | None], device: Device):
        """`products` gives the results. `halves` has each `dot`'s half type, if it has one."""
        self.products, self.analysis, self.device = products, products.analysis, device
        self._halves = {
            dot: half if device.multiplies_halves else None for dot, half in halves.items()
        }

    @abstractmethod
    def _buckets(self, sizes: Sequence[Expr]) -> list[tuple[ProductShape, Expr]]:
        """A call takes the first whose condition it meets, or else `MEDIUM`."""

    @abstractmethod
    def schedule(self, variant: Variant) -> Tiling: ...

    @abstractmethod
    def _write(self, tiles: Tiles) -> None: ...

    def facts(self, arguments: Arguments[Expr]) -> tuple[Fact, ...]:
        kernel, sizes = self.analysis.kernel, arguments.sizes
        bucket = constant(int(ProductShape.MEDIUM))
        for label, condition in reversed(self._buckets(sizes)):
            bucket = where(condition, int(label), bucket)
        may_round = None in self._halves.values() and self.device.multiplies_tf32
        return (
            Fact("product shape", bucket),
            alignment_fact(self.alignments, arguments),
            index_fact(kernel, sizes, [points(sizes, loop.axes) for loop in kernel.loops]),
            Fact("TF32", Expr("tf32") if may_round else FALSE),
        )

    @property
    def general(self) -> Variant:
        return DotChoice(int(ProductShape.MEDIUM), alignment=0, wide=1, tf32=0)[:-1]

    def precisions(self, choice: DotChoice) -> dict[int, Precision]:
        full = Precision.TF32 if choice.tf32 else Precision.IEEE
        return {dot: half or full for dot, half in self._halves.items()}

    def _loads(self, operands: Sequence[int]) -> list[int]:
        body = self.analysis.kernel.body
        return [p for p in self.analysis.needed(operands) if body[p].op == "load"]

    def _moves_vectors(self, choice: DotChoice, loads: Sequence[int], lanes: Sequence[int]) -> bool:
        """Otherwise each element of an operand needs registers for its address."""
        return bool(choice.alignment) and all(
            any(self.analysis.stride(load, axis) is Stride.UNIT for axis in lanes)
            and len(self.analysis.kernel.body[load].args) == 1
            for load in loads
        )

    def emit(self, variant: Variant, tiling: Tiling, about: Description) -> TritonModule:
        choice = DotChoice(*variant)
        index_type = Type.INT64 if choice.wide else Type.INT32
        tiles = Tiles(self.products, tiling, self.precisions(choice), index_type)
        self._write(tiles)
        code = Code(tiles.writer.lines, [[tiles.programs, "1"]], {}, [], [])
        if tiling.is_split:
            wanted, possible = 2 * self.device.processors, tile_count(tiles.length, 4 * tiling.step)
            counts = [
                ["tiles", tiles.programs],
                ["splits", f"min({_MOST_SPLITS}, max(1, {wanted} // tiles), {possible})"],
                ["results", f"tiles * splits * {tiling.rows * tiling.columns}"],
            ]
            extra = {f"{s.name}_parts": "*" + SIGNATURE_TYPES[s.type] for s in tiles.partials}
            extra |= {"splits": "i32", "stage": "i32"}
            code = Code(code.lines, [["tiles", "splits"], ["tiles", "1"]], extra, counts, [])
        name = f"split_{tiling.name}" if tiling.is_split else tiling.name
        module = as_module(
            tiles.writer, code, self.alignments[choice.alignment], name, tiling.warps, about
        )
        return module._replace(stages=tiling.stages, registers=_MOST_REGISTERS)


def points(sizes: Sequence[Expr], axes: Axes) -> Expr:
    return product([sizes[axis] for axis in axes])


def lighter(tiling: Tiling) -> Iterator[Tiling]:
    """The tiling, then ones that need less and less shared memory."""
    yield from (tiling._replace(stages=n) for n in range(tiling.stages, 0, -1))
    while tiling.step > LEAST:
        yield (tiling := tiling._replace(stages=1, step=tiling.step // 2))


def fewer_registers(tiling: Tiling) -> Iterator[Tiling]:
    """Tilings in which each thread holds less and less."""
    if tiling.step > LEAST:
        yield (tiling := tiling._replace(step=tiling.step // 2))
    if tiling.warps < _MOST_WARPS:
        yield (tiling := tiling._replace(warps=_MOST_WARPS))
    if tiling.rows > LEAST:
        yield tiling._replace(rows=tiling.rows // 2)


def other_tilings(tiling: Tiling) -> list[Tiling]:
    """What autotuning tries besides `tiling`."""
    return [
        tiling._replace(step=2 * tiling.step),
        tiling._replace(stages=tiling.stages + 1),
        tiling._replace(warps=8 if tiling.warps == 4 else 4),
    ]
