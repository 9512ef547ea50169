"""The arithmetic of reductions. Float sums and products accumulate in float64, so a long sum is
as accurate as a short one. A sum of float64 has no wider type, and keeps its rounding errors."""

from codegen.cpu.access import Step
from codegen.cpu.llvm import Function, Register, constant
from codegen.cpu.primitives import IN_MEMORY, cast, extreme
from codegen.kernel.ir import Instr, Type, identity

FLOAT32_RUN = 256
"""How many float32 elements are summed, a few in each lane, before they are widened."""


class Fold:
    """How one `reduce` or `scan` combines values."""

    def __init__(self, f: Function, instr: Instr) -> None:
        self.f, self.instr = f, instr
        self.kind = "sum" if instr.reduction.kind == "exp_sum" else instr.reduction.kind
        widens = self.kind in ("sum", "prod") and instr.type.is_float
        self.type = (
            Type.FLOAT64 if widens else Type.UINT8 if instr.type is Type.BOOL else instr.type
        )
        self.element = IN_MEMORY[self.type]
        self.compensates = (
            instr.op == "reduce" and self.kind == "sum" and instr.type is Type.FLOAT64
        )

    def identity(self, lanes: int = 0) -> Register:
        return constant(self.element, identity(self.kind, self.type), lanes)

    def combine(self, new: Register, old: Register) -> Register:
        if self.kind in ("amax", "amin"):
            return extreme(self.f, self.kind == "amax", new, old, self.type)
        return self.f.add(old, new) if self.kind == "sum" else self.f.mul(old, new)

    def rounding_error(self, new: Register, old: Register, total: Register) -> Register:
        """Exactly what `total = old + new` lost."""
        f = self.f
        added = f.sub(total, old)
        return f.add(f.sub(old, f.sub(total, added)), f.sub(new, added))

    def corrected(self, total: Register, lost: Register) -> Register:
        """The loss is NaN once the total is not finite."""
        return self.f.select(self.f.compare("ord", lost, lost), self.f.add(total, lost), total)

    def operand(self, step: Step, elements: Register | None = None) -> Register:
        """This step's elements, with the identity in the lanes past the end."""
        value = cast(self.f, elements or step.get(self.instr.args[0]), self.instr.type, self.type)
        return self.f.select(step.active, value, self.identity()) if step.active else value

    def result(self, total: Register) -> Register:
        return cast(self.f, total, self.type, self.instr.type)

    def halve(self, vector: Register) -> Register:
        half = vector.lanes // 2
        return self.combine(*(self.f.shuffle(vector, range(at, at + half)) for at in (0, half)))

    def across(self, vector: Register) -> Register:
        while vector.lanes > 1:
            vector = self.halve(vector)
        return self.f.extract(vector, 0)


class Accumulator:
    """A reduction in registers: along the vector axis, or one in `each_lane`."""

    def __init__(self, fold: Fold, width: int, each_lane: bool = False) -> None:
        f = fold.f
        self.fold, self.width = fold, width
        self.in_runs = not each_lane and fold.kind == "sum" and fold.instr.type is Type.FLOAT32
        self._total = f.variable(fold.identity(width // 4 if self.in_runs else width), "total")
        self._run = f.variable(constant("float", 0, width), "partial") if self.in_runs else None
        self._lost = f.variable(fold.identity(width), "lost") if fold.compensates else None

    def add(self, step: Step) -> None:
        f = self.fold.f
        if self._run is None:
            new, old = self.fold.operand(step), self._total.get()
            total = self.fold.combine(new, old)
            self._total.set(total)
            if self._lost is not None:
                self._lost.set(f.add(self._lost.get(), self.fold.rounding_error(new, old, total)))
            return
        value = step.get(self.fold.instr.args[0])
        self._run.set(
            f.add(self._run.get(), f.select(step.active, value, 0) if step.active else value)
        )

    def end_run(self) -> None:
        f, fold = self.fold.f, self.fold
        if self._run is not None:
            widened = f.convert("fpext", fold.halve(fold.halve(self._run.get())), "double")
            self._total.set(f.add(self._total.get(), widened))
            self._run.set(constant("float", 0, self.width))

    def lanes(self) -> Register:
        total = self._total.get()
        return total if self._lost is None else self.fold.corrected(total, self._lost.get())

    def total(self) -> Register:
        return self.fold.across(self.lanes())


class RowScan:
    """A running sum along the vector axis."""

    def __init__(self, fold: Fold) -> None:
        self.fold = fold
        self._carried = fold.f.variable(fold.identity(), "carried")

    def __call__(self, step: Step) -> Register:
        f, width, sums = self.fold.f, step.width, self.fold.operand(step)
        distance = 1
        while distance < width:
            picks = [lane - distance if lane >= distance else width for lane in range(width)]
            sums = f.add(sums, f.shuffle(sums, picks, self.fold.identity(width)))
            distance *= 2
        sums = f.add(sums, self._carried.get())
        self._carried.set(f.extract(sums, width - 1))
        return self.fold.result(sums)
