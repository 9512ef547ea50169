"""Reductions along the contiguous axis. A thread takes whole rows, which stay in cache between
the passes; where rows are few and long, the threads split each one."""

from collections.abc import Sequence

from codegen.cpu.access import Step
from codegen.cpu.accumulate import Accumulator, Fold, RowScan
from codegen.cpu.frame import SPLIT, THREADS, Frame, Scope, product
from codegen.cpu.llvm import Function, Register
from codegen.cpu.locate import Locator, in_one_pass
from codegen.cpu.reuse import plan_reuse
from codegen.cpu.schedules.ahead import Ahead
from codegen.cpu.schedules.passes import PassSweep
from codegen.kernel.analysis import Analysis
from codegen.kernel.positions import located


def joined(frame: Frame, folds: Sequence[Fold], totals: Sequence[Register]) -> list[Register]:
    """Where the threads split a row, each combines all their totals, in one order. Those pass
    through the start of scratch memory."""
    f = frame.f
    results = [f.variable(total, "joined") for total in totals]
    with f.when(SPLIT, rarely=True):
        for slot, (fold, total) in enumerate(zip(folds, totals)):
            f.store(frame.own_scratch(8 * slot), total)
            results[slot].set(fold.identity())
        frame.barrier()
        with f.loop(0, THREADS, hint="thread") as thread:
            for slot, fold in enumerate(folds):
                part = f.load(frame.own_scratch(8 * slot, thread), fold.element)
                results[slot].set(fold.combine(part, results[slot].get()))
        frame.barrier()
    return [variable.get() for variable in results]


class Rows:
    def __init__(self, analysis: Analysis) -> None:
        self.analysis = analysis = in_one_pass(analysis)
        kernel, self.located = analysis.kernel, located(analysis)
        self.inner = range(kernel.outer, kernel.outer + kernel.inner)
        self.kept = plan_reuse(analysis, self.inner[-1], has_scratch=kernel.inner == 1)
        self.in_scratch = [value for value, how in self.kept.items() if how.store is None]
        self.partials = -(-len(analysis.reductions) // 8) * 64

    def units(self, f: Function, extents: Sequence[Register]) -> Register | None:
        return None if self.analysis.find("scan") else product(f, extents[: self.inner[0]])

    def _scratch_row(self, f: Function, extents: Sequence[Register], count: int) -> Register | int:
        """Where the scratch row after the first `count` begins."""
        body = self.analysis.kernel.body
        bytes = sum(body[value].type.dtype.itemsize for value in self.in_scratch[:count])
        length = f.binary("and", f.add(extents[self.inner[-1]], 63), -64)
        return f.add(f.mul(length, bytes), self.partials)

    def room(self, f: Function, extents: Sequence[Register]) -> Register | int:
        return self._scratch_row(f, extents, len(self.in_scratch))

    def _pass(
        self,
        frame: Frame,
        scope: Scope,
        sweep: PassSweep,
        ahead: Ahead,
        reductions: Sequence[int],
        span: tuple[Register, Register],
    ) -> None:
        f, body = frame.f, frame.body
        frame.hoist(scope, sweep.roots, sweep.leaves)
        sought = {p: extreme for p, extreme in self.located.items() if p in reductions}
        locators = [Locator(Fold(f, body[p]), frame.width, span[0]) for p in sought.values()]
        reductions = [position for position in reductions if position not in sought]
        folds = [Fold(f, body[position]) for position in reductions]
        accumulators = [Accumulator(fold, frame.width) for fold in folds]
        scans = {
            position: RowScan(Fold(f, body[position]), body)
            for position in self.analysis.find("scan")
        }

        keepers: list[Accumulator | Locator] = [*accumulators, *locators]

        def visit(step: Step) -> None:
            ahead.fetch(step)
            sweep.save(step)
            for keeper in keepers:
                keeper.add(step)

        def after_run() -> None:
            for keeper in keepers:
                keeper.end_run()

        longest = min((a.longest_run for a in keepers if a.longest_run), default=None)
        with frame.spans(scope, self.inner, *span) as (inner, low, high):
            sweep.sweep(inner, self.inner[-1], {}, scans).run(low, high, visit, longest, after_run)
        if reductions:
            totals = joined(frame, folds, [accumulator.total() for accumulator in accumulators])
            scope |= {p: fold.result(total) for p, fold, total in zip(reductions, folds, totals)}
        for (position, extreme), locator in zip(sought.items(), locators):
            fold = Fold(f, body[position])
            first = fold.across(locator.candidates(scope[extreme]))
            (scope[position],) = joined(frame, [fold], [first])

    def write(self, frame: Frame) -> None:
        f, analysis, outer = frame.f, self.analysis, self.inner[0]
        frame.hoist(
            frame.scope,
            [
                *analysis.find("check", "store"),
                *(frame.body[p].args[0] for p in analysis.reductions),
            ],
        )
        scratch_rows = {
            value: frame.own_scratch(self._scratch_row(f, frame.extents, count))
            for count, value in enumerate(self.in_scratch)
        }
        rows = frame.share(product(f, frame.extents[:outer]), f.binary("xor", SPLIT, 1))

        def own_span(scope: Scope) -> tuple[Register, Register]:
            return frame.share(frame.points(frame.kernel.loops[1], scope), SPLIT, frame.width)

        in_every_row = own_span(frame.scope) if analysis.bound is None else None
        with frame.count(frame.extents[:outer], *rows) as positions:
            scope = frame.bind(frame.scope, range(outer), positions)
            span = in_every_row or own_span(scope)
            for number, sweep in enumerate(analysis.passes):
                self._pass(
                    frame,
                    scope,
                    PassSweep(frame, number, self.kept, scratch_rows),
                    Ahead(frame, scope, number),
                    sweep.reductions,
                    span,
                )
            if analysis.epilogue:
                with frame.after_reductions():
                    frame.perform(scope, analysis.epilogue)
