"""The vector loop.

The axis is cut into runs that end wherever a pad, a cat or a window changes sides, or a reshape's
quotient steps. Inside a run those are scalars, so its loop has no vector mask and no division. Each
run is whole vectors, then a masked tail. A quotient by a small constant would leave no room for a
vector, so it stays inside the runs, and its loads repeat each element.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from codegen.cpu.access import Linear, Repeated, Step
from codegen.cpu.frame import ONE, ZERO, Frame, Scope
from codegen.cpu.llvm import Function, Register, constant
from codegen.cpu.primitives import IN_MEMORY, pack
from codegen.kernel.analysis import Analysis, Stride
from codegen.kernel.ir import Type

_NEVER = constant("i64", 1 << 62)


Hook = Callable[[Step], Register]


def may_cut(analysis: Analysis, position: int, axis: int) -> bool:
    """Whether it tests or divides an index that moves along the axis."""
    body, instr = analysis.kernel.body, analysis.kernel.body[position]
    is_cut = instr.op in ("within", "quotient", "lt") and body[instr.args[0]].type is Type.INDEX
    return is_cut and analysis.varies(position, axis)


def linear(frame: Frame, position: int, args: Sequence[Register | Linear]) -> Register | Linear:
    """An `affine` of scalars and linear indices."""
    f = frame.f
    scalars = [arg.base if isinstance(arg, Linear) else arg for arg in args]
    base = frame.compute(position, scalars)
    total: Register | int = 0
    for term, factor, source in zip(args[1::2], scalars[2::2], frame.body[position].args[2::2]):
        if isinstance(term, Linear):
            step: Register | int
            if factor == ONE:
                step = term.step
            elif frame.body[source].op == "const" and isinstance(term.step, int):
                step = frame.body[source].number * term.step
            else:
                step = factor if term.step == 1 else f.mul(factor, term.step)
            if isinstance(step, int) and isinstance(total, int):
                total += step
            else:
                total = step if total == 0 else f.add(total, step)
    turns = any(isinstance(arg, Linear) and arg.turns and arg.step is total for arg in args)
    return base if total == 0 else Linear(base, total, turns)


def _either(f: Function, test: Register, *choices: Register | Linear) -> Linear | None:
    """A `where` of indices, if each moves by at most one."""
    a, b = (x if isinstance(x, Linear) else Linear(x, 0) for x in choices)
    if not all(x.turns or x.step in (1, 0, -1) for x in (a, b)):
        return None
    base = f.select(test, a.base, b.base)
    if a.step == b.step:
        return Linear(base, a.step, a.turns)
    return Linear(base, f.select(test, f.add(ZERO, a.step), b.step), turns=True)


def compute_vector(frame: Frame, step: Step, position: int) -> None:
    """Any instruction but a scan, for one step."""
    f, instr = frame.f, frame.body[position]
    values, args = step.values, instr.args

    def scalar_or_vector(arg: int) -> Register:
        value = values[arg]
        return value if isinstance(value, Register) else step.vector(value)

    if instr.op == "load":
        pointer, type = frame.tensor(instr.pointer)
        masks = list(map(scalar_or_vector, args[1:]))
        repeated = None if any(mask.lanes for mask in masks) else step.repeated.get(args[0])
        values[position] = step.load(pointer, repeated or values[args[0]], type, *masks)
    elif instr.op == "store":
        pointer, type = frame.tensor(instr.pointer)
        mask = scalar_or_vector(args[2]) if len(args) > 2 else None
        step.store(pointer, values[args[0]], type, step.get(args[1]), mask, instr.store.combines)
    elif instr.op == "check":
        failed = f.binary("xor", scalar_or_vector(args[0]), 1)
        if failed.lanes and step.active:
            failed = f.binary("and", failed, step.active)
        frame.fail_if(f.any(failed), instr.number)
    elif position in frame.analysis.nested:
        values[position] = frame.reduce_nested(frame, position, step)
    else:
        operands = [scalar_or_vector(arg) for arg in args]
        values[position] = frame.compute(position, operands)
        if instr.op == "affine":
            _note_repeats(frame, step, position, operands)


def _note_repeats(frame: Frame, step: Step, affine: int, operands: list[Register]) -> None:
    args = frame.body[affine].args
    moving = [number for number, operand in enumerate(operands) if operand.lanes]
    if len(moving) == 1 and args[moving[0]] in step.repeated and operands[moving[0] + 1] == ONE:
        operands[moving[0]], times = step.repeated[args[moving[0]]]
        step.repeated = {**step.repeated, affine: Repeated(frame.compute(affine, operands), times)}


def scalars_of(step: Step, positions: Iterable[int]) -> Scope:
    """Those that are the same in every lane."""
    values = ((position, step.values[position]) for position in positions)
    return {p: value for p, value in values if isinstance(value, Register) and not value.lanes}


def compute_inside(frame: Frame, step: Step, positions: Iterable[int]) -> None:
    """At one point of a scalar loop inside a step, whose position the step's values hold."""
    for position in (p for p in positions if frame.body[p].op != "axis"):
        op, operands = frame.body[position].op, frame.analysis.operands(position)
        args, scalars = [step.values[arg] for arg in operands], scalars_of(step, operands)
        if all(arg in scalars for arg in operands) and op not in ("store", "check"):
            step.values[position] = frame.compute(position, [scalars[arg] for arg in operands])
        elif op == "affine" and all(isinstance(arg, Linear) or not arg.lanes for arg in args):
            step.values[position] = linear(frame, position, args)
        else:
            compute_vector(frame, step, position)


class _Run(NamedTuple):
    known: dict[int, Register | Linear]
    """All that is constant or linear in it."""
    repeating: dict[int, tuple[Linear, int]]
    """The operands of the quotients that step inside its vectors."""


class Sweep:
    def __init__(
        self,
        frame: Frame,
        scope: Scope,
        axis: int,
        roots: Iterable[int],
        leaves: Mapping[int, Hook] | None = None,
        scans: Mapping[int, Hook] | None = None,
        width: int = 0,
    ) -> None:
        """Computes `roots`, running those that are effects. `leaves` supply values without their
        operands, and `scans` compute theirs from them. `width` is that of the whole vectors, if it
        is a multiple of the frame's."""
        self.frame, self.f, self.body = frame, frame.f, frame.body
        self.leaves, self.scans = leaves or {}, scans or {}
        self.scope = {p: value for p, value in scope.items() if p not in self.leaves}
        roots = list(roots)
        frame.hoist(self.scope, roots, self.leaves)
        self.order = frame.analysis.needed(roots, {*self.scope, *self.leaves})
        self.used = {*roots, *(arg for p in self.order for arg in frame.analysis.operands(p))}
        self.axis, self.width = axis, width or frame.width
        self.twins = self._find_twins()

    def _steady(
        self, op: str, index: Linear, size: Register, start: Register
    ) -> tuple[Register, Register]:
        """A `within`, an `lt` or a `quotient` at `start`, and for how many positions it lasts."""
        f, step = self.f, index.step
        assert isinstance(step, int)
        at = f.add(index.base, f.mul(start, step))
        if step < 0:  # mirror it, so that it rises
            at = f.sub(f.sub(size, 1), at)
        if op == "quotient":
            value = f.binary("udiv", f.intrinsic("smax", at, 0), size)
            lasts = f.sub(f.mul(f.add(value, 1), size), at)
        else:
            value = f.compare("ult" if op == "within" else "slt", at, size)
            lasts = f.select(value, f.sub(size, at), _NEVER)
        if op != "lt":
            lasts = f.select(f.compare("slt", at, 0), f.sub(0, at), lasts)
        return value, f.binary("udiv", f.add(lasts, abs(step) - 1), abs(step))

    def _divisor(self, position: int) -> int:
        """Of a `quotient` by a constant, and otherwise 0."""
        instr = self.body[position]
        is_constant = instr.op == "quotient" and self.body[instr.args[1]].op == "const"
        return self.body[instr.args[1]].number if is_constant else 0

    def _is_steady(self, position: int, index: Linear) -> bool:
        op, step = self.body[position].op, index.step
        if op == "quotient":
            return step == 1 and not self._divisor(position)
        return isinstance(step, int) and (op == "within" or (op == "lt" and step > 0))

    def _begin_run(self, start: Register, length: Register) -> tuple[_Run, Register]:
        """The run from `start`, and its length."""
        f, run = self.f, _Run(dict(self.scope), {})
        known = run.known
        for position in self.order:
            op, operands = self.body[position].op, self.frame.analysis.operands(position)
            if position == self.frame.axis_values.get(self.axis):
                known[position] = Linear(ZERO, 1)
            elif op not in ("store", "check", "scan") and all(arg in known for arg in operands):
                args = [known[arg] for arg in operands]
                scalars = [arg for arg in args if isinstance(arg, Register)]
                first, times = args[0], self._divisor(position)
                if len(scalars) == len(args):
                    known[position] = self.frame.compute(position, scalars)
                elif op == "affine":
                    known[position] = linear(self.frame, position, args)
                elif isinstance(first, Register):
                    if op == "where" and (chosen := _either(f, first, *args[1:])):
                        known[position] = chosen
                elif scalars and self._is_steady(position, first):
                    known[position], lasts = self._steady(op, first, scalars[0], start)
                    length = f.intrinsic("smin", length, lasts)
                elif times and first.step == 1 and self.frame.width % times == 0:
                    # Each vector must start where the quotient steps, or end before that.
                    run.repeating[position] = first, times
                    ahead = f.binary("and", f.sub(0, f.add(first.base, start)), times - 1)
                    lasts = f.select(f.compare("eq", ahead, 0), _NEVER, ahead)
                    length = f.intrinsic("smin", length, lasts)
        return run, length

    def _vector(self, run: _Run, step: Step, visit: Callable[[Step], None]) -> None:
        step.axis, step.values = self.axis, dict(run.known)
        step.repeated = {
            position: Repeated(self.f.binary("udiv", step.first(dividend), times), times)
            for position, (dividend, times) in run.repeating.items()
        }
        step.values |= {p: load(step) for p, load in self.leaves.items() if p in self.used}
        for instr in self.order:
            if instr in self.scans:
                step.values[instr] = self.scans[instr](step)
            elif instr not in run.known and instr not in self.twins:
                compute_vector(self.frame, step, instr)
        if self.twins:
            self._store_twins(step)
        visit(step)

    def _find_twins(self) -> list[int]:
        """Two plain stores of one type at one address, if they are all the sweep's stores."""
        found = [p for p in self.order if self.body[p].op == "store"]
        stores, pointers = [self.body[p] for p in found], self.frame.kernel.pointers
        if len(stores) != 2 or any(len(s.args) > 2 or s.store.accumulate for s in stores):
            return []
        is_strided = self.frame.analysis.stride(found[0], self.axis) is Stride.OTHER
        are_alike = len({(s.args[0], pointers[s.pointer]) for s in stores}) == 1
        return found if is_strided and are_alike else []

    def _store_twins(self, step: Step) -> None:
        """Where they fill every other element, as the parts of complex numbers do, they become
        whole vectors."""
        f, stores = self.f, [self.body[p] for p in self.twins]
        index, apart = step.values[stores[0].args[0]], constant("i1", True)
        if isinstance(index, Linear) and index.step == 2 and step.count is None:
            (even, type), (odd, _) = (self.frame.tensor(store.pointer) for store in stores)
            apart = f.compare("ne", f.offset(even, IN_MEMORY[type], 1), odd)
            with f.when(f.binary("xor", apart, 1)):
                first, second = (pack(f, step.get(store.args[1]), type) for store in stores)
                lanes = [lane // 2 + lane % 2 * step.width for lane in range(2 * step.width)]
                start = f.offset(even, IN_MEMORY[type], step.first(index))
                f.store(start, f.shuffle(first, lanes, second))
        with f.when(apart):
            for position in self.twins:
                compute_vector(self.frame, step, position)

    def run(
        self,
        start: Register,
        stop: Register,
        visit: Callable[[Step], None] = lambda step: None,
        longest_run: int | None = None,
        after_run: Callable[[], None] = lambda: None,
    ) -> None:
        f, width = self.f, self.frame.width
        cursor = f.variable(start, "run")
        with f.advancing(cursor, stop, "run") as first:
            length = f.sub(stop, first)
            run, length = self._begin_run(
                first, f.intrinsic("smin", length, longest_run) if longest_run else length
            )
            whole, end = f.add(first, f.binary("and", length, -self.width)), f.add(first, length)
            with f.loop(first, whole, self.width, "vector") as position:
                self._vector(run, Step(f, self.width, position, None), visit)
            if self.width == width:
                with f.when(f.compare("ne", whole, end)):
                    self._vector(run, Step(f, width, whole, f.sub(end, whole)), visit)
            else:
                with f.loop(whole, end, width, "tail") as position:
                    count = f.intrinsic("smin", f.sub(end, position), width)
                    self._vector(run, Step(f, width, position, count), visit)
            after_run()
            cursor.set(end)
