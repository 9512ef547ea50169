"""Vector loads and stores. A lane that is masked, or past the end, touches no tensor."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from codegen.cpu.llvm import BITS, Function, Register, constant, sequence
from codegen.cpu.primitives import IN_MEMORY, extreme, narrow, pack, widen
from codegen.kernel.ir import Type

ZEROS = Register("ptr", 0, "@zeros")
"""What masked loads read instead."""
ZEROS_DEFINITION = "@zeros = internal constant [2048 x i8] zeroinitializer, align 64"
_ZEROS_MIDDLE = 1024


class Linear(NamedTuple):
    """An index that is `base + step * i` at position `i` of the vector axis."""

    base: Register
    step: Register | int
    turns: bool = False
    """Whether its step is 1, 0 or -1, as the run has it."""


class Repeated(NamedTuple):
    """An index that is `first + lane // times` in each lane of one vector."""

    first: Register
    times: int


class Lanes:
    """One vector's worth of the vector axis: `width` positions from `position`, of which only
    the first `count` are real if this is a tail."""

    def __init__(self, f: Function, width: int, position: Register, count: Register | None) -> None:
        self.f, self.width, self.position, self.count = f, width, position, count
        self.active = None if count is None else self._real(range(width))

    def _real(self, lanes: Sequence[int]) -> Register:
        assert self.count is not None
        return self.f.compare(
            "slt", sequence("i32", lanes), self.f.convert("trunc", self.count, "i32")
        )

    def first(self, index: Linear) -> Register:
        moved = self.position if index.step == 1 else self.f.mul(self.position, index.step)
        return self.f.add(index.base, moved)

    def vector(self, value: Register | Linear) -> Register:
        if isinstance(value, Register):
            return self.f.splat(value, self.width)
        steps = self.f.mul(sequence("i64", range(self.width)), value.step)
        return self.f.add(steps, self.first(value))

    def _masked(self, mask: Register | None) -> Register | None:
        if mask is None or self.active is None:
            return self.active if mask is None else self.vector(mask)
        return self.f.binary("and", mask, self.active)

    def _has_masked_moves(self, element: str) -> bool:
        return ("avx" if BITS[element] >= 32 else "avx512bw") in self.f.features

    def _load_tail(self, start: Register, element: str) -> Register:
        """A piece of 8, 4, 2 and 1 lanes for each bit of the count, with no branch. The lanes
        past the end are zeros, as a masked load's are."""
        f, count = self.f, self.count
        assert count is not None
        vector, size = Register(element, 1, "zeroinitializer"), 1
        while size < self.width:
            present = f.compare("ne", f.binary("and", count, size), 0)
            address = f.offset(start, element, f.binary("and", count, -2 * size))
            piece = f.load(f.select(present, address, ZEROS), element, size)
            low = f.select(present, piece, vector)
            high = f.select(present, vector, Register(element, size, "zeroinitializer"))
            vector, size = f.shuffle(low, range(2 * size), high), 2 * size
        return vector

    def _store_tail(self, start: Register, vector: Register) -> None:
        """In pieces too. Some processors take tens of cycles over a masked store."""
        f, count, size = self.f, self.count, self.width // 2
        assert count is not None
        nowhere = f.stack(vector.type, "nowhere")
        while size:
            present = f.compare("ne", f.binary("and", count, size), 0)
            address = f.offset(start, vector.element, f.binary("and", count, -2 * size))
            low, high = (f.shuffle(vector, range(at, at + size)) for at in (0, size))
            f.store(f.select(present, address, nowhere), low)
            vector, size = f.select(present, high, low), size // 2

    def load(
        self,
        pointer: Register,
        index: Register | Linear | Repeated,
        type: Type,
        mask: Register | None = None,
    ) -> Register:
        """A `Repeated` index needs a mask that is the same in every lane."""
        if isinstance(index, Repeated):
            return widen(self.f, self._load_repeated(pointer, index, IN_MEMORY[type], mask), type)
        return widen(self.f, self._load(pointer, index, IN_MEMORY[type], mask), type)

    def _load_repeated(
        self, pointer: Register, index: Repeated, element: str, mask: Register | None
    ) -> Register:
        f, times = self.f, index.times
        count = self.count and f.binary("udiv", f.add(self.count, times - 1), times)
        fewer = Lanes(f, self.width // times, constant("i64", 0), count)
        distinct = fewer._load(pointer, Linear(index.first, 1), element, mask)
        return f.shuffle(distinct, [lane // times for lane in range(self.width)])

    def _load_turning(self, start: Register, step: Register, element: str) -> Register:
        f = self.f
        vector = f.variable(f.splat(f.load(start, element), self.width), "turning")
        for sign in (1, -1):
            with f.when(f.compare("eq", step, sign)):
                vector.set(self._load_stepping(start, sign, element))
        return vector.get()

    def _load_stepping(self, start: Register, step: Register | int, element: str) -> Register:
        f, width = self.f, self.width
        if self.count is None or self.active is None:
            return self._load_whole(start, step, element)
        if step == 1 and self._has_masked_moves(element):
            return self._masked_load(start, element, self.active)
        if step == 1:
            return self._load_tail(start, element)
        if step == -1 and self._has_masked_moves(element):
            lanes, first = range(width - 1, -1, -1), f.offset(start, element, 1 - width)
            return f.shuffle(self._masked_load(first, element, self._real(lanes)), lanes)
        if step == 2 and self._has_masked_moves(element):
            mask = self._real([(place + 1) // 2 for place in range(2 * width)])
            return f.shuffle(self._masked_load(start, element, mask), range(0, 2 * width, 2))
        spare = f.stack(f"<{width} x {element}>", "tail")
        f.store(spare, Register(element, width, "zeroinitializer"))
        with f.loop(0, self.count, hint="tail") as lane:
            value = f.load(f.offset(start, element, f.mul(lane, step)), element)
            f.store(f.offset(spare, element, lane), value)
        return f.load(spare, element, width)

    def _load(
        self, pointer: Register, index: Register | Linear, element: str, mask: Register | None
    ) -> Register:
        f, width = self.f, self.width
        if isinstance(index, Linear) and (mask is None or not mask.lanes):
            start, step = f.offset(pointer, element, self.first(index)), index.step
            if mask is not None and not index.turns and step not in (1, -1, 2):
                vector = f.variable(Register(element, width, "zeroinitializer"), "masked")
                with f.when(mask):  # it takes a load for each lane, so it is worth a branch
                    vector.set(self._load_stepping(start, step, element))
                return vector.get()
            if mask is not None:
                start = f.select(mask, start, f.offset(ZEROS, "i8", _ZEROS_MIDDLE))
            if index.turns and isinstance(step, Register):
                return self._load_turning(start, step, element)
            return self._load_stepping(start, step, element)
        lanes = self._masked(mask)
        if isinstance(index, Linear) and index.step == 1 and self._has_masked_moves(element):
            return self._masked_load(f.offset(pointer, element, self.first(index)), element, lanes)
        addresses = f.offset(pointer, element, self.vector(index))
        if lanes is not None:
            addresses = f.select(lanes, addresses, ZEROS)
        values = [f.load(f.extract(addresses, lane), element) for lane in range(width)]
        return self._assemble(values)

    def _assemble(self, values: list[Register]) -> Register:
        vector = Register(values[0].element, self.width, "poison")
        for lane, value in enumerate(values):
            vector = self.f.insert(vector, value, lane)
        return vector

    def _load_whole(self, start: Register, step: Register | int, element: str) -> Register:
        f, width = self.f, self.width
        if step == 1:
            return f.load(start, element, width)
        if step == -1:
            backwards = f.load(f.offset(start, element, 1 - width), element, width)
            return f.shuffle(backwards, range(width - 1, -1, -1))
        if step == 2:  # the second load overlaps the first, so it ends on the last element needed
            low, high = (
                f.load(f.offset(start, element, at), element, width) for at in (0, width - 1)
            )
            return f.shuffle(low, [2 * lane + (2 * lane >= width) for lane in range(width)], high)
        values = []
        for _ in range(width):
            values.append(f.load(start, element))
            start = f.offset(start, element, step)
        return self._assemble(values)

    def _masked_load(self, start: Register, element: str, mask: Register | None) -> Register:
        assert mask is not None
        zeros = Register(element, mask.lanes, "zeroinitializer")
        name = f"llvm.masked.load.{zeros.suffix}.p0"
        return self.f.call(name, element, mask.lanes, start, constant("i32", 1), mask, zeros)

    def store(
        self,
        pointer: Register,
        index: Register | Linear,
        type: Type,
        value: Register,
        mask: Register | None = None,
        accumulate: str | None = None,
    ) -> None:
        f, element = self.f, IN_MEMORY[type]
        if not (isinstance(index, Linear) and index.step == 1 and (mask is None or not mask.lanes)):
            self._store_lanes(pointer, index, type, value, mask, accumulate)
        elif mask is not None:
            with f.when(mask):
                self.store(pointer, index, type, value, None, accumulate)
        else:
            if accumulate:
                value = combined(f, accumulate, self.load(pointer, index, type), value, type)
            start, packed = f.offset(pointer, element, self.first(index)), pack(f, value, type)
            if self.active is None:
                f.store(start, packed)
            elif "avx512bw" in f.features:
                name = f"llvm.masked.store.{packed.suffix}.p0"
                f.call(name, "void", 0, packed, start, constant("i32", 1), self.active)
            else:
                self._store_tail(start, packed)

    def _spill(self, vector: Register) -> Register:
        spare = self.f.stack(vector.type, "lanes")
        self.f.store(spare, vector)
        return spare

    def _store_lanes(
        self,
        pointer: Register,
        index: Register | Linear,
        type: Type,
        value: Register,
        mask: Register | None,
        accumulate: str | None,
    ) -> None:
        """One lane after another, so that of two writes to one element the later wins."""
        f, element = self.f, IN_MEMORY[type]
        if isinstance(index, Linear) and not (self.count or mask or accumulate):
            packed, address = pack(f, value, type), f.offset(pointer, element, self.first(index))
            for number in range(self.width):
                f.store(address, f.extract(packed, number))
                address = f.offset(address, element, index.step)
            return
        lanes = mask and self._masked(mask)
        if self.count or isinstance(index, Linear):
            self._store_in_a_loop(pointer, index, type, value, lanes, accumulate)
            return
        # A scatter's mask is seldom false, and a loop would double its time.
        skips = f.any(f.binary("xor", lanes, 1)) if lanes else constant("i1", False)
        with f.when(f.binary("xor", skips, 1)):
            places = self.vector(index)
            for number in range(self.width):
                at, one = f.extract(places, number), f.extract(value, number)
                store_one(f, pointer, at, type, one, None, accumulate)
        if lanes:
            with f.when(skips):
                self._store_in_a_loop(pointer, index, type, value, lanes, accumulate)

    def _store_in_a_loop(
        self,
        pointer: Register,
        index: Register | Linear,
        type: Type,
        value: Register,
        lanes: Register | None,
        accumulate: str | None,
    ) -> None:
        f, element, count = self.f, IN_MEMORY[type], self.count or self.width
        values = self._spill(pack(f, value, type))
        indices = None if isinstance(index, Linear) else self._spill(self.vector(index))
        with f.true_lanes(lanes) if lanes else f.loop(0, count, hint="lane") as lane:
            if isinstance(index, Linear):
                at = f.add(self.first(index), f.mul(lane, index.step))
            else:
                assert indices is not None
                at = f.load(f.offset(indices, "i64", lane), "i64")
            one = widen(f, f.load(f.offset(values, element, lane), element), type)
            store_one(f, pointer, at, type, one, None, accumulate)


class Step(Lanes):
    """One vector of a sweep along `axis`, with the values computed for it."""

    axis: int
    values: dict[int, Register | Linear]
    repeated: Mapping[int, Repeated] = {}
    """The indices that are also known in this form."""

    def get(self, position: int) -> Register:
        return self.vector(self.values[position])


def combined(f: Function, kind: str, old: Register, value: Register, type: Type) -> Register:
    if kind != "sum":
        return f.mul(old, value) if kind == "prod" else extreme(f, kind == "amax", value, old, type)
    if type is Type.BOOL:
        return f.binary("or", old, value)
    return narrow(f, f.add(old, value), type) if type.is_half else f.add(old, value)


def load_one(
    f: Function, pointer: Register, index: Register, type: Type, mask: Register | None = None
) -> Register:
    address = f.offset(pointer, IN_MEMORY[type], index)
    return widen(
        f, f.load(f.select(mask, address, ZEROS) if mask else address, IN_MEMORY[type]), type
    )


def store_one(
    f: Function,
    pointer: Register,
    index: Register,
    type: Type,
    value: Register,
    mask: Register | None,
    accumulate: str | None,
) -> None:
    if mask is not None:
        with f.when(mask):
            store_one(f, pointer, index, type, value, None, accumulate)
        return
    if accumulate:
        value = combined(f, accumulate, load_one(f, pointer, index, type), value, type)
    f.store(f.offset(pointer, IN_MEMORY[type], index), pack(f, value, type))
