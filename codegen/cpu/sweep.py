"""The vector loop.

The axis is cut into runs that end wherever a pad or a cat changes sides or a reshape's quotient
steps. Inside a run those are scalars, so its loop has no vector mask and no division. Each run is
whole vectors, then one masked tail.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence

from codegen.cpu.access import Linear, Step
from codegen.cpu.frame import ZERO, Frame, Scope
from codegen.cpu.llvm import Register, constant

_NEVER = constant("i64", 1 << 62)


Hook = Callable[[Step], Register]


def linear(frame: Frame, position: int, args: Sequence[Register | Linear]) -> Register | Linear:
    """An `affine` of scalars and linear indices."""
    f = frame.f
    scalars = [arg.base if isinstance(arg, Linear) else arg for arg in args]
    base = frame.compute(position, scalars)
    total: Register | int = 0
    for term, factor, source in zip(args[1::2], scalars[2::2], frame.body[position].args[2::2]):
        if isinstance(term, Linear):
            step: Register | int
            if frame.body[source].op == "const" and isinstance(term.step, int):
                step = frame.body[source].number * term.step
            else:
                step = factor if term.step == 1 else f.mul(factor, term.step)
            if isinstance(step, int) and isinstance(total, int):
                total += step
            else:
                total = step if total == 0 else f.add(total, step)
    return base if total == 0 else Linear(base, total)


def compute_vector(frame: Frame, step: Step, position: int) -> None:
    """Any instruction but a scan, for one step."""
    f, instr = frame.f, frame.body[position]
    values, args = step.values, instr.args

    def scalar_or_vector(arg: int) -> Register:
        value = values[arg]
        return value if isinstance(value, Register) else step.vector(value)

    if instr.op == "load":
        pointer, type = frame.tensor(instr.pointer)
        masks = map(scalar_or_vector, args[1:])
        values[position] = step.load(pointer, values[args[0]], type, *masks)
    elif instr.op == "store":
        pointer, type = frame.tensor(instr.pointer)
        mask = scalar_or_vector(args[2]) if len(args) > 2 else None
        step.store(pointer, values[args[0]], type, step.get(args[1]), mask, instr.store.accumulate)
    elif instr.op == "check":
        failed = f.binary("xor", scalar_or_vector(args[0]), 1)
        if failed.lanes and step.active:
            failed = f.binary("and", failed, step.active)
        frame.fail_if(f.any(failed), instr.number)
    elif position in frame.analysis.nested:
        values[position] = frame.reduce_nested(frame, position, step)
    else:
        values[position] = frame.compute(position, [scalar_or_vector(arg) for arg in args])


class Sweep:
    def __init__(
        self,
        frame: Frame,
        scope: Scope,
        axis: int,
        roots: Iterable[int],
        leaves: Mapping[int, Hook] | None = None,
        scans: Mapping[int, Hook] | None = None,
    ) -> None:
        """Computes `roots`, running those that are effects. `leaves` supply values without their
        operands, and `scans` compute theirs from them."""
        self.frame, self.f, self.body = frame, frame.f, frame.body
        self.leaves, self.scans = leaves or {}, scans or {}
        self.scope = {p: value for p, value in scope.items() if p not in self.leaves}
        roots = list(roots)
        frame.hoist(self.scope, roots, self.leaves)
        self.order = frame.analysis.needed(roots, {*self.scope, *self.leaves})
        self.used = {*roots, *(arg for p in self.order for arg in frame.analysis.operands(p))}
        self.axis = axis

    def _steady(
        self, op: str, index: Linear, size: Register, start: Register
    ) -> tuple[Register, Register]:
        """A `within` or a `quotient` at `start`, and for how many positions it stays that."""
        f = self.f
        at = f.add(index.base, f.mul(start, index.step))
        if index.step == -1:  # mirror it, so that it rises
            at = f.sub(f.sub(size, 1), at)
        early = f.compare("slt", at, 0)
        if op == "within":
            value = f.compare("ult", at, size)
            lasts = f.select(value, f.sub(size, at), _NEVER)
        else:
            value = f.binary("udiv", f.intrinsic("smax", at, 0), size)
            lasts = f.sub(f.mul(f.add(value, 1), size), at)
        return value, f.select(early, f.sub(0, at), lasts)

    def _begin_run(
        self, start: Register, length: Register
    ) -> tuple[dict[int, Register | Linear], Register]:
        """All that is constant or linear in the run from `start`, and the run's length."""
        known: dict[int, Register | Linear] = dict(self.scope)
        for position in self.order:
            op, operands = self.body[position].op, self.frame.analysis.operands(position)
            if position == self.frame.axis_values.get(self.axis):
                known[position] = Linear(ZERO, 1)
            elif op not in ("store", "check", "scan") and all(arg in known for arg in operands):
                args = [known[arg] for arg in operands]
                scalars = [arg for arg in args if isinstance(arg, Register)]
                first, steps = args[0], {"within": (1, -1), "quotient": (1,)}.get(op, ())
                if len(scalars) == len(args):
                    known[position] = self.frame.compute(position, scalars)
                elif op == "affine":
                    known[position] = linear(self.frame, position, args)
                elif isinstance(first, Linear) and first.step in steps:
                    known[position], lasts = self._steady(op, first, scalars[0], start)
                    length = self.f.intrinsic("smin", length, lasts)
        return known, length

    def _vector(
        self,
        known: dict[int, Register | Linear],
        position: Register,
        count: Register | None,
        visit: Callable[[Step], None],
    ) -> None:
        step = Step(self.f, self.frame.width, position, count)
        step.axis, step.values = self.axis, dict(known)
        step.values |= {p: load(step) for p, load in self.leaves.items() if p in self.used}
        for instr in self.order:
            if instr in self.scans:
                step.values[instr] = self.scans[instr](step)
            elif instr not in known:
                compute_vector(self.frame, step, instr)
        visit(step)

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
            known, length = self._begin_run(
                first, f.intrinsic("smin", length, longest_run) if longest_run else length
            )
            whole = f.add(first, f.binary("and", length, -width))
            with f.loop(first, whole, width, "vector") as position:
                self._vector(known, position, None, visit)
            rest = f.binary("and", length, width - 1)
            with f.when(f.compare("ne", rest, 0)):
                self._vector(known, whole, rest, visit)
            after_run()
            cursor.set(f.add(first, length))
