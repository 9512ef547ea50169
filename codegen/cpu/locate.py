"""The arithmetic of an `argmax` or an `argmin` that runs beside its extreme."""

from codegen.cpu.access import Step
from codegen.cpu.accumulate import Fold
from codegen.cpu.llvm import Register, constant, sequence
from codegen.cpu.primitives import is_unsigned
from codegen.kernel.analysis import Analysis
from codegen.kernel.positions import NOWHERE, with_positions_in_one_pass
from codegen.kernel.verify import verify


def in_one_pass(analysis: Analysis) -> Analysis:
    kernel = with_positions_in_one_pass(analysis)
    return analysis if kernel is analysis.kernel else Analysis(verify(kernel, rewritten=True))


def beats(extreme: Fold, new: Register, old: Register) -> Register:
    """Whether a later element takes the place of an earlier one. The first NaN beats all."""
    f, relation = extreme.f, "gt" if extreme.kind == "amax" else "lt"
    if not new.is_float:
        return f.compare(("u" if is_unsigned(extreme.type) else "s") + relation, new, old)
    return f.binary("and", f.compare("u" + relation, new, old), f.compare("ord", old, old))


def if_held(extreme: Fold, own: Register, overall: Register, positions: Register) -> Register:
    """The positions of the parts whose `own` extreme is the `overall` one."""
    f = extreme.f
    holds = f.compare("oeq" if own.is_float else "eq", own, overall)
    if own.is_float:
        holds = f.binary("or", holds, f.compare("uno", own, own))
    return f.select(holds, positions, NOWHERE)


class Leaders:
    """Each lane's best element so far, and a number of 32 bits that says when it came."""

    def __init__(self, extreme: Fold, width: int, when: int) -> None:
        self._extreme = extreme
        self.best = extreme.f.variable(extreme.identity(width), "best")
        self.when = extreme.f.variable(constant("i32", when, width), "when")

    def add(self, new: Register, when: Register) -> None:
        f, old = self._extreme.f, self.best.get()
        takes = beats(self._extreme, new, old)
        self.best.set(f.select(takes, new, old))
        self.when.set(f.select(takes, f.convert("trunc", when, "i32"), self.when.get()))


class Locator:
    """Along the vector axis, from `start`. It is used as an `Accumulator` is."""

    longest_run = 1 << 30

    def __init__(self, extreme: Fold, width: int, start: Register) -> None:
        f, self._extreme, self._width = extreme.f, extreme, width
        self._leaders, self._lanes = Leaders(extreme, width, -1), sequence("i64", range(width))
        self._positions = f.variable(f.add(self._lanes, start), "positions")
        self._origin, self._latest = f.variable(start, "origin"), f.variable(start, "latest")

    def add(self, step: Step) -> None:
        f, elements = self._extreme.f, self._extreme.operand(step)
        for first in range(0, step.width, self._width):
            when = f.sub(f.add(step.position, first), self._origin.get())
            self._leaders.add(f.shuffle(elements, range(first, first + self._width)), when)
        self._latest.set(step.position)

    def end_run(self) -> None:
        f, when = self._extreme.f, self._leaders.when.get()
        found = f.add(f.add(f.convert("zext", when, "i64"), self._lanes), self._origin.get())
        self._positions.set(f.select(f.compare("sge", when, 0), found, self._positions.get()))
        self._leaders.when.set(constant("i32", -1, self._width))
        self._origin.set(self._latest.get())

    def candidates(self, overall: Register) -> Register:
        return if_held(self._extreme, self._leaders.best.get(), overall, self._positions.get())
