"""What every schedule shares: the parameters, the thread's share of the work, scalar loops over
the outer axes, and the values that do not change inside them."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager

from codegen.cpu.access import Step, load_one, store_one
from codegen.cpu.llvm import Function, Register, constant
from codegen.cpu.primitives import IN_REGISTERS, apply
from codegen.cpu.widths import doubled, width_of
from codegen.kernel.analysis import Analysis
from codegen.kernel.ir import Kernel, Loop, Type

Scope = dict[int, Register]
"""The scalar value of each instruction that has one here."""

PARAMETERS = (
    "ptr %arguments, ptr %status, ptr %scratch, i64 %room, i1 %split, i64 %thread, i64 %threads"
)
"""Each thread has `room` bytes of `scratch`. If `split`, the threads share each reduction."""
ARGUMENTS, STATUS, SCRATCH = (
    Register("ptr", 0, name) for name in ("%arguments", "%status", "%scratch")
)
ROOM, THREAD, THREADS = (Register("i64", 0, name) for name in ("%room", "%thread", "%threads"))
SPLIT = Register("i1", 0, "%split")
ZERO, ONE = constant("i64", 0), constant("i64", 1)
_SHORT_PART, _GAP = 512, 32
"""In elements. Longer parts spend little of their time on the line where they meet."""


def argument(
    f: Function, slot: int, element: str, hint: str, slots: Register = ARGUMENTS
) -> Register:
    return f.load(f.offset(slots, "i64", slot), element, hint=hint)


def product(f: Function, values: Iterable[Register]) -> Register:
    total = ONE
    for value in values:
        total = value if total is ONE else f.mul(total, value)
    return total


def parts_of_a_thread(f: Function, kernel: Kernel, extents: Sequence[Register]) -> Register:
    """How many rows of partial results a thread has. It uses the first. The others are a gap,
    which keeps two threads from passing a cache line to and fro at every row."""
    length = product(f, (extents[axis] for axis in kernel.inner_axes))
    unused = f.binary("udiv", f.add(length, _GAP - 1), length)
    return f.add(f.select(f.compare("slt", length, _SHORT_PART), unused, 0), 1)


class Frame:
    def __init__(
        self,
        f: Function,
        analysis: Analysis,
        reduce_nested: "Callable[[Frame, int, Scope | Step], Register]",
    ) -> None:
        """`reduce_nested` writes a nested loop, at one point or for one vector. It is handed in
        because it is built from sweeps, which are built on this."""
        self.f, self.analysis, self.reduce_nested = f, analysis, reduce_nested
        self.kernel = kernel = analysis.kernel
        self.body = kernel.body
        count = len(kernel.pointers)
        self.pointers = [argument(f, slot, "ptr", "tensor") for slot in range(count)]
        self.sizes = [argument(f, count + slot, "i64", "size") for slot in range(kernel.sizes)]
        self.extents = self.sizes[: kernel.outer + kernel.inner]
        self.axis_values = {self.body[p].number: p for p in analysis.find("axis")}
        self.width = width_of(analysis, f.features)
        self.scope: Scope = {}
        for position, instr in enumerate(self.body):
            element = IN_REGISTERS[instr.type]
            if instr.op == "const":
                self.scope[position] = constant(element, instr.literal)
            elif instr.op == "size":
                self.scope[position] = self.sizes[instr.number]
            elif instr.op == "part":
                self.scope[position] = f.mul(THREAD, parts_of_a_thread(f, kernel, self.extents))
            elif instr.op == "scalar":
                self.scope[position] = argument(
                    f, count + kernel.sizes + instr.number, element, "scalar"
                )

    def tensor(self, number: int) -> tuple[Register, Type]:
        """A pointer, and the type of its elements."""
        return self.pointers[number], self.kernel.pointers[number]

    def width_for(self, axis: int, roots: Iterable[int], leaves: Container[int] = ()) -> int:
        """Of the whole vectors of a sweep that computes `roots`."""
        needed = self.analysis.needed(roots, leaves)
        return self.width * (1 + doubled(self.analysis, self.f.features, needed, axis))

    def own_scratch(self, offset: Register | int, thread: Register = THREAD) -> Register:
        return self.f.offset(SCRATCH, "i8", self.f.add(self.f.mul(thread, ROOM), offset))

    def share(
        self, total: Register, shared: Register | None = None, multiple: int = 1
    ) -> tuple[Register, Register]:
        """This thread's part of `range(total)`, or all of it where `shared` is false."""
        f = self.f
        each = f.binary("udiv", f.add(total, f.sub(THREADS, 1)), THREADS)
        each = f.binary("and", f.add(each, multiple - 1), -multiple)
        start = f.intrinsic("smin", f.mul(each, THREAD), total)
        stop = f.intrinsic("smin", f.add(start, each), total)
        return (
            (start, stop)
            if shared is None
            else (f.select(shared, start, 0), f.select(shared, stop, total))
        )

    def barrier(self) -> None:
        self.f.call("GOMP_barrier", "void", 0)

    @contextmanager
    def after_reductions(self) -> Iterator[None]:
        """Where the threads have split a reduction, only the first runs this block."""
        f = self.f
        with f.when(SPLIT, rarely=True):
            self.barrier()  # the others may still read what an in-place store overwrites
        with f.when(f.binary("or", f.binary("xor", SPLIT, 1), f.compare("eq", THREAD, 0))):
            yield

    @contextmanager
    def count(
        self, extents: Sequence[Register], start: Register, stop: Register
    ) -> Iterator[list[Register]]:
        """Loops over row-major positions `start` to `stop`, dividing only before the first."""
        f = self.f
        if not extents:
            with f.when(f.compare("slt", start, stop)):
                yield []
            return
        with self.pieces(extents, start, stop) as (positions, low, high):
            with f.loop(low, high, hint="row") as position:
                yield [*positions, position]

    @contextmanager
    def pieces(
        self, extents: Sequence[Register], start: Register, stop: Register
    ) -> Iterator[tuple[list[Register], Register, Register]]:
        """Covers row-major positions `start` to `stop` with ranges of the last axis."""
        f, (*others, length) = self.f, extents
        if not others:
            yield [], start, stop
            return
        digits, rest = [], f.binary("udiv", start, length)
        passed = f.variable(f.select(f.compare("slt", start, stop), f.mul(rest, length), stop))
        for extent in reversed(others):
            digits.append(f.variable(f.binary("urem", rest, extent), "digit"))
            rest = f.binary("udiv", rest, extent)
        with f.advancing(passed, stop, "rows") as before:
            current = [digit.get() for digit in digits]
            low = f.intrinsic("smax", f.sub(start, before), 0)
            yield current[::-1], low, f.intrinsic("smin", f.sub(stop, before), length)
            passed.set(f.add(before, length))
            carry = ONE
            for digit, value, extent in zip(digits, current, reversed(others)):
                advanced = f.add(value, carry)
                wraps = f.compare("eq", advanced, extent)
                digit.set(f.select(wraps, 0, advanced))
                carry = f.convert("zext", wraps, "i64")

    def bind(self, scope: Scope, axes: Iterable[int], positions: Iterable[Register]) -> Scope:
        known = self.axis_values
        return scope | {known[axis]: at for axis, at in zip(axes, positions) if axis in known}

    @contextmanager
    def spans(
        self, scope: Scope, axes: Sequence[int], start: Register, stop: Register
    ) -> Iterator[tuple[Scope, Register, Register]]:
        """Covers row-major positions `start` to `stop` of `axes` with ranges of the last one."""
        f = self.f
        if len(axes) == 1:
            yield dict(scope), start, stop
            return
        length = self.sizes[axes[-1]]
        first, last = (
            f.binary("udiv", start, length),
            f.binary("udiv", f.add(stop, f.sub(length, 1)), length),
        )
        passed = f.variable(f.mul(first, length), "passed")
        with self.count([self.sizes[axis] for axis in axes[:-1]], first, last) as positions:
            before = passed.get()
            passed.set(f.add(before, length))
            low, high = (
                f.intrinsic("smax", f.sub(start, before), 0),
                f.intrinsic("smin", f.sub(stop, before), length),
            )
            yield self.bind(scope, axes, positions), low, high

    def hoist(self, scope: Scope, roots: Iterable[int], leaves: Iterable[int] = ()) -> None:
        """Adds to `scope` all that `roots` need and that follows from what it holds."""
        for position in self.analysis.needed(roots, {*scope, *leaves}):
            operands = self.analysis.operands(position)
            pure = self.body[position].op not in ("axis", "scan", "store", "check")
            if pure and all(arg in scope for arg in operands):
                scope[position] = self.compute(position, [scope[arg] for arg in operands])

    def points(self, loop: Loop, scope: Scope) -> Register:
        """How many a loop has. `scope` must hold what its bound varies along."""
        extent = product(self.f, (self.sizes[axis] for axis in loop.axes))
        if loop.bound is None:
            return extent
        self.hoist(scope, [loop.bound])
        return self.f.intrinsic("smin", self.f.intrinsic("smax", scope[loop.bound], 0), extent)

    def compute(self, position: int, args: Sequence[Register]) -> Register:
        """An instruction that has no effect. A load or a nested loop must be given scalars."""
        f, instr = self.f, self.body[position]
        if nested := self.analysis.nested.get(position):
            return self.reduce_nested(self, position, dict(zip(nested.captures, args)))
        if instr.op == "load":
            pointer, type = self.tensor(instr.pointer)
            return load_one(f, pointer, args[0], type, *args[1:])
        if instr.op == "affine":
            total = args[0]
            for term, factor in zip(args[1::2], args[2::2]):
                scaled = term if factor == ONE else f.mul(term, factor)
                total = scaled if total == ZERO else f.add(total, scaled)
            return total
        return apply(f, instr, self.body[instr.args[-1]].type, args)

    def fail_if(self, failed: Register, number: int) -> None:
        with self.f.when(failed, rarely=True):
            self.f.do(f"store atomic i32 {number}, {STATUS} monotonic, align 4")

    def perform(self, scope: Scope, effects: Sequence[int]) -> None:
        """Runs checks and stores at one point."""
        self.hoist(scope, effects)
        for instr in (self.body[position] for position in effects):
            args = [scope[arg] for arg in instr.args]
            if instr.op == "check":
                self.fail_if(self.f.binary("xor", args[0], 1), instr.number)
            else:
                pointer, type = self.tensor(instr.pointer)
                mask = args[2] if len(args) > 2 else None
                store_one(self.f, pointer, args[0], type, args[1], mask, instr.store.combines)
