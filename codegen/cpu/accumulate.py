"""The arithmetic of reductions. Float sums and products accumulate in float64, so a long sum is
as accurate as a short one. A sum of float64 has no wider type, and keeps its rounding errors."""

from collections.abc import Sequence

from codegen.cpu.access import Step
from codegen.cpu.llvm import Function, Register, constant
from codegen.cpu.math import call_math
from codegen.cpu.primitives import IN_MEMORY, cast, extreme
from codegen.kernel.ir import Instr, Type, identity

_OF_PARTS = {"exp_sum": "sum", "argmax": "amin", "argmin": "amin"}
PLAIN_RUN = 256
"""How many floats are summed plainly, a few in each lane, before they meet the total."""
_MOST_IN_A_LANE = 8
"""Of float64, whose terms may share their last bits, so that the errors all have one sign."""


class Fold:
    """How one `reduce` or `scan` combines values."""

    def __init__(self, f: Function, instr: Instr) -> None:
        self.f, self.instr = f, instr
        self.kind = _OF_PARTS.get(instr.reduction.kind, instr.reduction.kind)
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
        if self.kind == "logsumexp":
            return self._log_add_exp(new, old)
        return self.f.add(old, new) if self.kind == "sum" else self.f.mul(old, new)

    def _log_add_exp(self, a: Register, b: Register) -> Register:
        f = self.f
        a, b = f.match(a, b)
        high, low = (extreme(f, largest, a, b, self.type) for largest in (True, False))
        gap = f.select(f.compare("oeq", a, b), 0, f.sub(low, high))  # equal infinities have none
        return f.add(high, call_math(f, "log1p", [call_math(f, "exp", [gap])]))

    def rounding_error(self, new: Register, old: Register, total: Register) -> Register:
        """Exactly what `total = old + new` lost."""
        f = self.f
        added = f.sub(total, old)
        return f.add(f.sub(old, f.sub(total, added)), f.sub(new, added))

    def corrected(self, total: Register, lost: Register) -> Register:
        """The loss is NaN once the total is not finite."""
        return self.f.select(self.f.compare("ord", lost, lost), self.f.add(total, lost), total)

    def operand(self, step: Step, elements: Register | None = None) -> Register:
        """This step's elements, as the total takes them."""
        value = cast(self.f, elements or step.get(self.instr.args[0]), self.instr.type, self.type)
        return self.only_real(step, value)

    def only_real(self, step: Step, value: Register) -> Register:
        """With the identity in the lanes past the end."""
        return self.f.select(step.active, value, self.identity()) if step.active else value

    @property
    def _run_type(self) -> Type:
        """A few terms of a sum are added in their own type."""
        return self.instr.type if self.kind == "sum" else self.type

    def start_of_run(self, lanes: int) -> Register:
        return constant(IN_MEMORY[self._run_type], identity(self.kind, self._run_type), lanes)

    def extend_run(self, run: Register, step: Step) -> Register:
        """In each lane, even those past the end."""
        new = cast(self.f, step.get(self.instr.args[0]), self.instr.type, self._run_type)
        return self.combine(new, run)

    def end_of_run(self, run: Register) -> Register:
        return cast(self.f, run, self._run_type, self.type)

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
        in_runs = not each_lane and fold.kind == "sum" and fold.instr.type.is_float
        self.longest_run = None
        if in_runs:
            self.longest_run = _MOST_IN_A_LANE * width if fold.compensates else PLAIN_RUN
        lanes = width // 4 if in_runs else width
        self._total = f.variable(fold.identity(lanes), "total")
        self._run = f.variable(fold.start_of_run(width), "partial") if in_runs else None
        self._lost = f.variable(fold.identity(lanes), "lost") if fold.compensates else None

    def _narrowed(self, vector: Register) -> Register:
        return self.fold.halve(vector) if vector.lanes > self.width else vector

    def _add_to_total(self, new: Register) -> None:
        old = self._total.get()
        total = self.fold.combine(new, old)
        self._total.set(total)
        if self._lost is not None:
            lost = self.fold.rounding_error(new, old, total)
            self._lost.set(self.fold.f.add(self._lost.get(), lost))

    def add(self, step: Step) -> None:
        f = self.fold.f
        if self._run is None:
            self._add_to_total(self._narrowed(self.fold.operand(step)))
            return
        value = self._narrowed(step.get(self.fold.instr.args[0]))
        self._run.set(
            f.add(self._run.get(), f.select(step.active, value, 0) if step.active else value)
        )

    def end_run(self) -> None:
        fold = self.fold
        if self._run is not None:
            self._add_to_total(fold.end_of_run(fold.halve(fold.halve(self._run.get()))))
            self._run.set(fold.start_of_run(self.width))

    def lanes(self) -> Register:
        total = self._total.get()
        return total if self._lost is None else self.fold.corrected(total, self._lost.get())

    def total(self) -> Register:
        return self.fold.across(self.lanes())


class RowScan:
    """A scan along the vector axis."""

    def __init__(self, fold: Fold, body: Sequence[Instr]) -> None:
        self.fold, operand = fold, body[fold.instr.args[0]]
        of_bools = operand.op == "cast" and body[operand.args[0]].type is Type.BOOL
        self._in_bytes = of_bools and fold.kind == "sum" and not fold.type.is_float
        """The counts within one vector fit in bytes, and so in one register."""
        self._carried = fold.f.variable(fold.identity(), "carried")

    def _as_a_tree(self, vector: Register) -> Register:
        fold, f, width, distance = self.fold, self.fold.f, vector.lanes, 1
        nothing = fold.identity(width)
        if self._in_bytes:
            vector, nothing = f.convert("trunc", vector, "i8"), constant("i8", 0, width)
        while distance < width:
            picks = [lane - distance if lane >= distance else width for lane in range(width)]
            vector = fold.combine(f.shuffle(vector, picks, nothing), vector)
            distance *= 2
        vector = f.convert("zext", vector, fold.element)
        return fold.combine(f.splat(self._carried.get(), width), vector)

    def _in_order(self, vector: Register) -> Register:
        """Part of a product could overflow where the whole does not."""
        f, so_far = self.fold.f, self._carried.get()
        for lane in range(vector.lanes):
            so_far = self.fold.combine(f.extract(vector, lane), so_far)
            vector = f.insert(vector, so_far, lane)
        return vector

    def __call__(self, step: Step) -> Register:
        fold = self.fold
        scanned = (self._in_order if fold.kind == "prod" else self._as_a_tree)(fold.operand(step))
        self._carried.set(fold.f.extract(scanned, step.width - 1))
        return fold.result(scanned)
