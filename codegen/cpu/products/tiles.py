"""The innermost loops of a product: a tile of results, held in registers while the depth passes.

Each is a function of its own, which adds to float32 totals in scratch memory.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import torch

from codegen.cpu.access import Lanes, Linear
from codegen.cpu.llvm import Function, Register, Variable, constant
from codegen.cpu.primitives import IN_MEMORY, is_unsigned
from codegen.kernel.ir import Type

LINE = 16
"""Floats in a cache line."""
WIDTHS = 48
"""Every tile's width divides this."""
_USUAL_CACHE = 512 << 10
_STEPS_AHEAD = 6
_AHEAD_OF_EACH_STEP = 4
"""Floats. The tiles across one block then fetch a tile of the left between them."""


class Machine(NamedTuple):
    """A processor's vector registers and cache, from which tiles and blocks follow."""

    lanes: int
    registers: int
    cache: int = _USUAL_CACHE
    """The bytes of its second level. The size changes no bit of any result."""
    has_pairs: bool = False
    """Whether one instruction multiplies and adds two bfloat16s in each lane."""

    @staticmethod
    def of(features: frozenset[str]) -> "Machine":
        cache = torch.cpu.get_capabilities().get("l2_cache_size") or _USUAL_CACHE
        if "avx512f" in features:
            return Machine(16, 32, cache, "avx512bf16" in features)
        if "neon" in features:
            return Machine(4, 32, cache)
        return Machine(8 if "avx" in features else 4, 16, cache)

    def cached_columns(self, depth: int) -> int:
        """How many columns of that depth take about a third of the cache. Past four times `WIDTHS`,
        a strip of totals would leave the nearest cache."""
        return WIDTHS * min(max(self.cache // 3 // (4 * depth * WIDTHS), 1), 4)

    @property
    def inner_tile(self) -> tuple[int, int]:
        """Rows and columns. Beside the totals, it holds a vector of each row and of one column."""
        rows = 4 if self.registers > 16 else 3
        return rows, (self.registers - rows - 1) // rows

    @property
    def outer_tile(self) -> tuple[int, int]:
        """Rows, and vectors in each. Three quarters of the registers are totals."""
        vectors = 3 if self.registers > 16 else 2
        return self.registers * 3 // 4 // vectors, vectors


class Corner(NamedTuple):
    """Where a tile starts, and how far it goes."""

    left: Register
    totals: Register
    depth: Register
    is_first: Register

    def moved(self, f: Function, columns: Register) -> "Corner":
        return self._replace(totals=f.offset(self.totals, "float", columns))


def _call(
    f: Function, name: str, corner: Corner, others: Sequence[Register], write: Callable[..., None]
) -> None:
    """Defines the function on first use. `write` takes it, and then its parameters."""
    arguments = [*corner, *others]
    if name not in f.declarations:
        callee = Function(f.features)
        callee.declarations = f.declarations
        parameters = [x._replace(text=f"%argument{n}") for n, x in enumerate(arguments)]
        write(callee, Corner(*parameters[: len(corner)]), *parameters[len(corner) :])
        callee.do("ret void")
        signature = f"internal void @{name}({', '.join(map(str, parameters))})"
        f.declarations[name] = callee.text(signature)
    f.do(f"call void @{name}({', '.join(map(str, arguments))})")


def _totals(f: Function, count: int, lanes: int) -> list[Variable]:
    return [f.variable(constant("float", 0, lanes), "total") for _ in range(count)]


def _keep(
    f: Function, totals: Register, values: Mapping[int, Register], is_first: Register
) -> None:
    """Adds each value at its offset. The first piece of the depth finds nothing there to add to."""
    addresses = {f.offset(totals, "float", offset): value for offset, value in values.items()}
    with f.when(is_first):
        for address, value in addresses.items():
            f.store(address, value)
    with f.when(f.binary("xor", is_first, 1)):
        for address, value in addresses.items():
            f.store(address, f.add(f.load(address, "float", value.lanes), value))


def _widened(f: Function, at: Lanes, start: Register, element: Type) -> Register:
    value = at.load(start, Linear(constant("i64", 0), 1), element)
    if value.is_float:
        return value
    return f.convert("uitofp" if is_unsigned(element) else "sitofp", value, "float")


def _unwidened(f: Function, at: Lanes, start: Register, element: Type) -> Register:
    bits = at.load(start, Linear(constant("i64", 0), 1), Type.INT16)
    return f.convert("bitcast", bits, "bfloat")


def _multiply_add(f: Function, a: Register, b: Register, total: Register) -> Register:
    if a.element == "bfloat":
        return f.call("llvm.x86.avx512bf16.dpbf16ps.512", "float", total.lanes, total, a, b)
    return f.intrinsic("fmuladd", a, b, total)


def _sums_of_lanes(f: Function, vectors: Sequence[Register]) -> list[tuple[Register, int]]:
    """For each vector, a vector and the lane of it that holds its sum. Pairs share each step."""
    lanes = vectors[0].lanes
    level = [(vector, [number] * lanes) for number, vector in enumerate(vectors)]
    half = lanes // 2
    while half:
        low = [lane - half + lanes if lane & half else lane for lane in range(lanes)]
        merged = []
        for (a, of_a), (b, of_b) in zip(level[::2], [*level[1::2], level[-1]]):
            halves = (f.shuffle(a, [pick + shift for pick in low], b) for shift in (0, half))
            merged.append((f.add(*halves), [(of_a + of_b)[pick] for pick in low]))
        level, half = merged, half // 2
    places = {owner: (v, lane) for v, owners in level for lane, owner in enumerate(owners)}
    return [places[number] for number in range(len(vectors))]


class InnerTile(NamedTuple):
    """Vectors run along the depth, and each total's lanes are summed at the end."""

    rows: int
    lanes: int
    element: Type
    """Of the columns, which may be read where they lie."""
    left_pitch: int
    totals_pitch: int
    pairs: bool = False
    """Whether the left is bfloat16 too, and a lane takes two of each."""

    def call(
        self, f: Function, corner: Corner, columns: Sequence[Register], ahead: Sequence[Register]
    ) -> None:
        """`ahead` are columns of a later tile, to fetch meanwhile."""

        def write(f: Function, corner: Corner, *pointers: Register) -> None:
            self._write(f, corner, pointers[: len(columns)], pointers[len(columns) :])

        name = f"inner_tile.{self.rows}.{self.element.value}.{len(ahead)}"
        _call(f, name, corner, [*columns, *ahead], write)

    def _write(
        self, f: Function, corner: Corner, columns: Sequence[Register], ahead: Sequence[Register]
    ) -> None:
        sums = [_totals(f, len(columns), self.lanes) for _ in range(self.rows)]

        read, step = (_unwidened, 2 * self.lanes) if self.pairs else (_widened, self.lanes)

        def multiply(at: Lanes) -> None:
            starts = (f.offset(corner.left, "float", n * self.left_pitch) for n in range(self.rows))
            left = cache(lambda start: read(f, at, start, Type.FLOAT32))
            right = cache(lambda column: read(f, at, column, self.element))
            pairs = [
                (total, start, column)
                for row, start in zip(sums, starts)
                for total, column in zip(row, columns)
            ]
            if self.rows < len(columns):  # the shorter side stays in registers
                pairs.sort(key=lambda pair: columns.index(pair[2]))
            for total, start, column in pairs:
                total.set(_multiply_add(f, left(start), right(column), total.get()))

        whole, rest = (f.binary("and", corner.depth, n) for n in (-step, step - 1))
        stride = max(step, LINE)  # so that each line is fetched once
        lines = f.binary("and", corner.depth, -stride)
        with f.loop(0, lines, stride, "depth") as position:
            for column in ahead:
                f.prefetch(f.offset(column, IN_MEMORY[self.element], position))
            for at in range(0, stride, step):
                multiply(Lanes(f, step, f.add(position, at), None))
        if stride > step:
            with f.loop(lines, whole, step, "depth") as position:
                multiply(Lanes(f, step, position, None))
        with f.when(f.compare("ne", rest, 0)):
            multiply(Lanes(f, step, whole, rest))
        places = iter(_sums_of_lanes(f, [total.get() for row in sums for total in row]))
        results = {}
        for row in range(self.rows):
            own = [next(places) for _ in columns]
            first, last = own[0][0], own[-1][0]
            picks = [lane + self.lanes * (vector != first) for vector, lane in own]
            results[row * self.totals_pitch] = f.shuffle(first, picks, last)
        _keep(f, corner.totals, results, corner.is_first)


class OuterTile(NamedTuple):
    """Vectors run along the columns, and each element of the left is broadcast."""

    rows: int
    vectors: int
    lanes: int
    element: Type
    left_pitch: int
    totals_pitch: int
    right_pitch: int | None
    """None for a right operand that is read where it lies, whose pitch is then passed."""

    def call(
        self, f: Function, corner: Corner, right: Register, pitch: Register, ahead: Register
    ) -> None:
        """Memory from `ahead` on is fetched meanwhile: the next piece of a right operand that is
        read in place, and otherwise the next rows of the left."""
        source = "packed" if self.right_pitch else self.element.value
        name = f"outer_tile.{self.rows}x{self.vectors}.{source}"
        name += f".{self.left_pitch}.{self.totals_pitch}"
        _call(f, name, corner, [right, pitch, ahead], self._write)

    def _write(
        self, f: Function, corner: Corner, right: Register, pitch: Register, ahead: Register
    ) -> None:
        offsets, element = range(0, self.vectors * self.lanes, self.lanes), IN_MEMORY[self.element]
        sums = [_totals(f, len(offsets), self.lanes) for _ in range(self.rows)]

        def multiply(position: Register, steps: int) -> None:
            moved = f.mul(position, self.right_pitch or pitch)
            down = f.offset(corner.left, "float", position)
            if self.right_pitch:
                f.prefetch(f.offset(ahead, "float", f.mul(position, _AHEAD_OF_EACH_STEP)))
            else:
                for at in range(0, offsets.stop, 64 // self.element.dtype.itemsize):
                    f.prefetch(f.offset(ahead, element, f.add(moved, at)))
            for step in range(steps):
                across = f.offset(right, element, f.add(moved, step * (self.right_pitch or 0)))
                for at in range(0, offsets.stop, LINE) if self.right_pitch else ():
                    later = at + _STEPS_AHEAD * (self.right_pitch or 0)
                    f.prefetch(f.offset(across, "float", later), nearest=True)
                lanes = (Lanes(f, self.lanes, constant("i64", at), None) for at in offsets)
                rights = [_widened(f, at, across, self.element) for at in lanes]
                for number, row in enumerate(sums):
                    address = f.offset(down, "float", number * self.left_pitch + step)
                    spread = f.splat(f.load(address, "float"), self.lanes)
                    for total, vector in zip(row, rights):
                        total.set(f.intrinsic("fmuladd", spread, vector, total.get()))

        whole = constant("i64", 0)
        if self.right_pitch and self.rows * self.vectors > 8:
            steps = 2 if self.vectors > 2 else 4  # 48 multiply-adds repay the loop's own work
            whole = f.binary("and", corner.depth, -steps)
            with f.loop(0, whole, steps, "depth") as position:
                multiply(position, steps)
        with f.loop(whole, corner.depth, hint="depth") as position:
            multiply(position, 1)
        results = {
            number * self.totals_pitch + at: total.get()
            for number, row in enumerate(sums)
            for at, total in zip(offsets, row)
        }
        _keep(f, corner.totals, results, corner.is_first)
