"""Every choice of tile, thread count and threshold that the Triton back end makes.

A kernel belongs to one family, by its code. Each family has a short list of buckets, and a call
takes the first whose condition it meets. The numbers follow three rules, for kernels that are
bound by memory; none has been tuned on hardware.

1. A thread moves two 16-byte vectors of each operand, so that enough loads are in flight.
2. A row stays in registers while that takes at most `ROW_WORDS` words for each thread.
3. Where a reduction's programs would leave processors idle, they take fewer columns each; and if
   that leaves them long loops, it is split, which costs a launch.
"""

from dataclasses import dataclass, replace
from enum import Enum
from typing import NamedTuple

from codegen.kernel.analysis import Analysis, Stride
from codegen.kernel.ir import Kernel
from codegen.kernel.partials import partition
from codegen.triton.alignment import Alignment, alignment_levels, pointer_of, vector_length
from codegen.triton.peeling import Peel, find_peel
from concretize.symbolic.expr import TRUE, Expr, constant, given, where

MIN_THREADS, MAX_THREADS = 128, 512
MAX_PER_THREAD = 16
"""Elements. Each takes a register however narrow it is, and time to compile."""
ROW_WORDS = 64
LARGE_BODY = 96
"""A kernel of more instructions has enough work for each thread in one vector."""
SHORT = 16
"""An axis up to this long gets neither a tile dimension nor vectors."""
PROGRAMS_PER_PROCESSOR = 4
"""What a split aims for."""
ROW_WIDTHS = (16, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384)
ALIGNED_ROW_WIDTHS = (128, 16384)
"""Unaligned rows skip these, which keeps a softmax under 24 variants."""

FLAT, LOOPED, SPLIT, NARROW_LOOPED, NARROW_SPLIT = 1, 0, -1, -2, -3
PEELED, PEELED_SPLIT, SECTORS, BATCHED_SECTORS, BATCHED_SPLIT, BATCHED = range(-4, -10, -1)
"""The labels of the buckets that are not named after the width of their tile."""

outer_points, inner_points, ALIGNED, PEELS = map(given, ("outer", "inner", "aligned", "peels"))
"""What a bucket's condition may ask of a call, besides the `extent` of an axis: the number of outer
and of inner points, whether its accesses are aligned, and whether they can be peeled instead."""


def extent(axis: int) -> Expr:
    return given(axis)


class Device(NamedTuple):
    """What the schedules need to know of a GPU."""

    backend: str
    arch: int | str
    warp_size: int
    processors: int

    @property
    def name(self) -> str:
        return f"cuda:sm_{self.arch}" if self.backend == "cuda" else f"hip:{self.arch}"

    @property
    def multiplies_halves(self) -> bool:
        """Whether its matrix instructions take both float16 and bfloat16."""
        return not isinstance(self.arch, int) or self.arch >= 80

    @property
    def multiplies_tf32(self) -> bool:
        return self.arch >= 80 if isinstance(self.arch, int) else self.arch == "gfx942"

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that one program can have, or a little less."""
        if not isinstance(self.arch, int) or self.arch < 80:
            return 64 * 1024
        return {80: 163, 90: 227, 100: 227}.get(self.arch, 99) * 1024


class Sweep(Enum):
    """How a program covers the inner axes."""

    NONE = "none"
    PERSISTENT = "persistent"
    """One tile holds them, so each element is loaded once."""
    LOOPED = "looped"
    """A loop for each pass."""
    SPLIT = "split"
    """A launch for each pass, in which several programs share a loop and store partial results."""


class Group(NamedTuple):
    """Axes that are numbered as one, and how many of their points a program takes."""

    axes: tuple[int, ...]
    block: int


@dataclass(frozen=True)
class Schedule:
    family: str
    groups: tuple[Group, ...]
    """The outer axes. With inner axes, only the last group lies along the tile."""
    threads: int
    sweep: Sweep = Sweep.NONE
    inner_block: int = 1
    peel: Peel | None = None
    """Only where a program has one row."""

    @property
    def name(self) -> str:
        name = self.family if self.sweep is Sweep.NONE else f"{self.sweep.value}_{self.family}"
        return f"peeled_{name}" if self.peel else name

    @property
    def inner_dimension(self) -> int:
        """Where the inner axes lie in the tile. Memory runs along its last dimension, which is how
        Triton spreads its threads when it can prove nothing about an address."""
        return 0 if self.family == "columns" else 1

    @property
    def outputs(self) -> int:
        """The results of a reduction that one program has."""
        return self.groups[-1].block

    @property
    def tile(self) -> tuple[int, ...]:
        if self.sweep is Sweep.NONE:
            return tuple(group.block for group in self.groups if group.block > 1)
        tile = self.outputs, self.inner_block
        return tile if self.inner_dimension else tile[::-1]

    @property
    def max_splits(self) -> int:
        """The partial results of one program's outputs must fit in a tile."""
        return min(1024, MAX_PER_THREAD * self.threads // self.outputs)


class Bucket(NamedTuple):
    label: int
    condition: Expr
    """The last bucket's is always true."""
    schedule: Schedule


class SweepFamily:
    """The variants of one kernel on one device."""

    def __init__(self, kernel: Kernel, device: Device) -> None:
        self.pieces = partition(kernel)
        """If the kernel has column reductions. The rest then describes the piece for its rows."""
        kernel = self.pieces.rows.kernel if self.pieces else kernel
        self.analysis = analysis = Analysis(kernel)
        self._device = device
        self._outer = tuple(range(kernel.outer))
        last = kernel.outer - 1
        across = None if kernel.inner else _transposed_axis(analysis)
        rows = kernel.inner and not analysis.reduces_columns
        self.lanes = [last + kernel.inner] if rows else [last] if across is None else [last, across]
        """The axes along which memory is contiguous."""
        self.alignments: list[Alignment] = alignment_levels(analysis, self.lanes)
        self._vector = vector_length(analysis, self.lanes)
        has_rows = rows or not (kernel.inner or across is not None)
        self.peel = find_peel(analysis, self.lanes[0], self._vector) if has_rows else None
        vectors = 1 if len(kernel.body) > LARGE_BODY else 2
        self._per_thread = min(MAX_PER_THREAD, vectors * self._vector)
        self._short_tile = MIN_THREADS * (1 if len(kernel.body) > LARGE_BODY else 4)
        if kernel.inner:
            self.fact = "row length bucket" if rows else "column length bucket"
            self.buckets = self._rows() if rows else self._columns()
        else:
            self.fact = "tile width"
            self.buckets = self._pointwise() if across is None else self._transpose(across)
        self.label = constant(self.buckets[-1].label)
        """Of the first bucket whose condition holds."""
        for label, condition, _ in reversed(self.buckets):
            self.label = where(condition, label, self.label)

    def schedule(self, label: int) -> Schedule:
        return next(bucket.schedule for bucket in self.buckets if bucket.label == label)

    def _threads(self, tile: int) -> int:
        return max(MIN_THREADS, min(MAX_THREADS, tile // self._per_thread))

    def _flat(self, tile: int) -> Schedule:
        return Schedule("pointwise", (Group(self._outer, tile),), MIN_THREADS)

    def _pointwise(self) -> list[Bucket]:
        *leading, last = self._outer
        tile = MIN_THREADS * self._per_thread
        if not leading:
            flat = Bucket(FLAT, TRUE, self._flat(tile))
            return [*self._peeled(PEELED, extent(last) >= 4 * tile, flat.schedule), flat]

        def tiled(width: int, condition: Expr) -> Bucket:
            groups = Group(tuple(leading), tile // width), Group((last,), width)
            return Bucket(width, condition, Schedule("pointwise", groups, MIN_THREADS))

        # A tile is at most a quarter of a long axis, so that the last one wastes little.
        narrow = tile // 4 if tile > 256 else 128
        return [
            Bucket(FLAT, extent(last) <= SHORT, self._flat(self._short_tile)),
            tiled(min(64, narrow // 2), extent(last) < 2 * narrow),
            tiled(narrow, extent(last) < 4 * tile),
            *self._peeled(PEELED, TRUE, tiled(tile, TRUE).schedule),
            tiled(tile, TRUE),
        ]

    def _peeled(self, label: int, condition: Expr, schedule: Schedule) -> list[Bucket]:
        peeled = replace(schedule, peel=self.peel)
        return [Bucket(label, condition & PEELS, peeled)] if self.peel else []

    def _transpose(self, across: int) -> list[Bucket]:
        last = self._outer[-1]
        side = 64 if self._vector > 4 else 32
        others = tuple(axis for axis in self._outer if axis not in (across, last))
        groups = (Group(others, 1),) * bool(others) + (Group((across,), side), Group((last,), side))
        return [
            Bucket(
                FLAT,
                (extent(last) <= SHORT) | (extent(across) <= SHORT),
                self._flat(self._short_tile),
            ),
            Bucket(side, TRUE, Schedule("transpose", groups, self._threads(side * side))),
        ]

    def _reduction(self, family: str, sweep: Sweep, outputs: int, width: int) -> Schedule:
        threads = self._threads(outputs * width)
        return Schedule(family, (Group(self._outer, outputs),), threads, sweep, width)

    def _rows(self) -> list[Bucket]:
        tile = MIN_THREADS * self._per_thread
        longest = max(1024, MAX_THREADS * ROW_WORDS // self._words())

        def rows(width: int) -> int:
            return max(1, (self._short_tile if width <= SHORT else tile) // width)

        buckets = [
            Bucket(
                width,
                (inner_points <= width) & (ALIGNED if width in ALIGNED_ROW_WIDTHS else TRUE),
                self._reduction("rows", Sweep.PERSISTENT, rows(width), width),
            )
            for width in ROW_WIDTHS
            if width <= longest
        ]
        looped = self._reduction("rows", Sweep.LOOPED, 1, min(4096, 4 * tile))
        split = self._reduction("rows", Sweep.SPLIT, 1, min(4096, 2 * tile))
        if self.pieces:  # a program keeps a part's rows in order, so it takes them whole
            return [*buckets, Bucket(LOOPED, TRUE, looped)]
        few = outer_points < self._device.processors
        return [
            *buckets,
            *self._peeled(PEELED_SPLIT, few, split),
            Bucket(SPLIT, few, split),
            *self._peeled(PEELED, TRUE, looped),
            Bucket(LOOPED, TRUE, looped),
        ]

    def _columns(self) -> list[Bucket]:
        tile = min(4096, 2 * MIN_THREADS * self._per_thread)
        line = 8 * self._vector  # 128 bytes, a whole cache line
        wide = self._reduction("columns", Sweep.LOOPED, line, tile // line)
        narrow = self._reduction("columns", Sweep.LOOPED, 4, tile // 4)
        buckets = [
            Bucket(n, inner_points <= n, self._reduction("columns", Sweep.PERSISTENT, outputs, n))
            for n, outputs in ((8, tile // 8), (64, max(line // 2, tile // 64)))
        ]
        sector = line // 4
        sectors = self._reduction("columns", Sweep.LOOPED, sector, tile // sector)
        few = self._device.processors * line
        short = (outer_points < few) & (inner_points <= 8 * sectors.inner_block)
        tall = (outer_points < 2 * few) & (inner_points > 16 * wide.inner_block)
        ladder = [
            Bucket(SECTORS, short, sectors),
            Bucket(SPLIT, tall, replace(wide, sweep=Sweep.SPLIT)),
            Bucket(LOOPED, TRUE, wide),
        ]
        return [
            *buckets,
            Bucket(
                NARROW_SPLIT,
                (outer_points <= 8) & (inner_points > 16 * narrow.inner_block),
                replace(narrow, sweep=Sweep.SPLIT),
            ),
            Bucket(NARROW_LOOPED, outer_points <= 8, narrow),
            *self._batched(ladder, line),
            *ladder,
        ]

    def _batched(self, ladder: list[Bucket], line: int) -> list[Bucket]:
        """Where the last outer axis fills a tile, a program stays at one point of the others. It
        then divides once, and loads what all of its columns share just once."""
        *leading, last = self._outer
        batched = []
        for label, (_, condition, flat) in zip((BATCHED_SECTORS, BATCHED_SPLIT, BATCHED), ladder):
            groups = Group(tuple(leading), 1), Group((last,), flat.outputs)
            fills = extent(last) >= line
            batched.append(Bucket(label, fills & condition, replace(flat, groups=groups)))
        return batched if leading else []

    def _words(self) -> float:
        """Roughly, the registers that one element of a row needs: its loads and a temporary.

        A load that every row shares, such as a norm's weight, is rarely live for long.
        """
        analysis, total, widest = self.analysis, 0.0, 1
        for load in filter(analysis.per_element, analysis.find("load")):
            type = analysis.kernel.pointers[pointer_of(analysis, load)]
            words = 2 if type.dtype.itemsize == 8 else 1
            shared = not analysis.axes[load] & ~analysis.inner_axes
            total, widest = total + (words / 2 if shared else words), max(widest, words)
        return total + widest


def _transposed_axis(analysis: Analysis) -> int | None:
    """An axis that is contiguous for most of the accesses that stride along the last one."""
    last = analysis.kernel.outer - 1
    strided = analysis.strided_accesses(last)
    votes = {
        axis: sum(analysis.stride(access, axis) is Stride.UNIT for access in strided)
        for axis in range(last)
    }
    return max(votes, key=votes.__getitem__) if any(votes.values()) else None


def alternatives(schedule: Schedule) -> list[Schedule]:
    """What autotuning tries besides `schedule`: half and twice the threads, and twice the tile."""
    first, *rest = schedule.groups
    if schedule.sweep in (Sweep.LOOPED, Sweep.SPLIT):
        larger = replace(schedule, inner_block=2 * schedule.inner_block)
    else:
        larger = replace(schedule, groups=(first._replace(block=2 * first.block), *rest))
    threads = [replace(schedule, threads=n) for n in (schedule.threads // 2, schedule.threads * 2)]
    # A transpose has two tile dimensions, and its first group, if any, is not one of them.
    fixed = schedule.family == "transpose" or schedule.inner_block > 4096 or schedule.peel
    return threads if fixed else [*threads, larger]
