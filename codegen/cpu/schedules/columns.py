"""Reductions across rows. Vectors run along the last outer axis, a tile of it at a time, with
each column's accumulator and results in scratch memory. Where tiles are few, the threads split
the rows."""

import math
from collections.abc import Iterator, Sequence
from functools import partial, reduce

from codegen.cpu.access import Step
from codegen.cpu.accumulate import Fold
from codegen.cpu.blocks import fits_blocks
from codegen.cpu.frame import SPLIT, THREAD, THREADS, Frame, Scope, product
from codegen.cpu.llvm import Function, Register, constant
from codegen.cpu.locate import Leaders, beats, if_held, in_one_pass
from codegen.cpu.math import call_math
from codegen.cpu.primitives import IN_MEMORY, cast, pack, widen
from codegen.cpu.reuse import pass_roots, plan_reuse
from codegen.cpu.schedules.passes import PassSweep
from codegen.cpu.sweep import Hook, Sweep, scalars_of
from codegen.kernel.analysis import Analysis
from codegen.kernel.ir import Type
from codegen.kernel.online import online_sums, takes_a_loop, with_online_softmax
from codegen.kernel.positions import located
from codegen.kernel.verify import verify

TILE = 1024
_SHORT_ROW = 128
"""Longer rows make blocks of fewer, since each is a stream to prefetch."""
_ARRAY = (TILE + 24) * 8  # a tail may touch a whole vector past the end


def _per_column(analysis: Analysis, number: int) -> list[int]:
    """What a pass needs that is derived from earlier reductions, once for each column."""
    body = analysis.kernel.body

    def is_derived(p: int) -> bool:
        return (
            bool(analysis.depth[p])
            and not analysis.per_element(p)
            and body[p].type is not Type.INDEX
        )

    roots = pass_roots(analysis, number)
    readers = [p for p in analysis.needed(roots) if not is_derived(p)]
    read = {*roots, *(arg for p in readers for arg in analysis.operands(p))}
    return sorted(p for p in read if is_derived(p) and p not in analysis.reductions)


def _online(analysis: Analysis) -> Analysis:
    """Scores that take a loop, and that all columns share, are computed in one pass only."""

    def pays(peak: int) -> bool:
        is_shared = analysis.depth[peak] == 1 and not analysis.varies(
            peak, analysis.kernel.outer - 1
        )
        return is_shared and takes_a_loop(analysis, analysis.kernel.body[peak].args[0])

    if not analysis.nested:
        return analysis
    return Analysis(verify(with_online_softmax(analysis, pays), rewritten=True))


class Columns:
    def __init__(self, analysis: Analysis) -> None:
        analysis, kernel = _online(analysis), analysis.kernel
        if fits_blocks(analysis, kernel.outer - 1, kernel.inner_axes[-1]):
            analysis = in_one_pass(analysis)
        self.analysis, self.located = analysis, located(analysis)
        self.axis, self.online = analysis.kernel.outer - 1, online_sums(analysis)
        self.kept = plan_reuse(analysis, self.axis, has_scratch=False)
        self.derived = [_per_column(analysis, number) for number in range(len(analysis.passes))]
        names = [("total", p) for p in (*analysis.reductions, *analysis.find("scan"))]
        body = analysis.kernel.body
        names += [("lost", p) for p in analysis.reductions if body[p].type is Type.FLOAT64]
        names += [
            ("value", p) for p in (*analysis.reductions, *(p for d in self.derived for p in d))
        ]
        self.arrays = {name: number * _ARRAY for number, name in enumerate(dict.fromkeys(names))}

    def _grid(self, f: Function, extents: Sequence[Register]) -> list[Register]:
        return [*extents[: self.axis], f.binary("udiv", f.add(extents[self.axis], TILE - 1), TILE)]

    def units(self, f: Function, extents: Sequence[Register]) -> Register | None:
        is_sequential = self.analysis.find("scan") or self.online
        return None if is_sequential else product(f, self._grid(f, extents))

    def room(self, f: Function, extents: Sequence[Register]) -> int:
        return len(self.arrays) * _ARRAY

    def write(self, frame: Frame) -> None:
        f, analysis = frame.f, self.analysis
        grid = self._grid(f, frame.extents)
        inner = frame.extents[self.axis + 1 :]

        def own_rows(scope: Scope) -> tuple[Register, Register]:
            return frame.share(frame.points(frame.kernel.loops[1], scope), SPLIT)

        in_every_tile = own_rows(frame.scope) if analysis.bound is None else None
        with frame.count(grid, *frame.share(product(f, grid), f.binary("xor", SPLIT, 1))) as at:
            left = f.mul(at[-1], TILE)
            right = f.intrinsic("smin", f.add(left, TILE), frame.extents[self.axis])
            tile = _Tile(self, frame, frame.bind(frame.scope, range(self.axis), at), left, right)
            rows = in_every_tile or own_rows(tile.scope)
            for number in range(len(analysis.passes)):
                tile.derive(self.derived[number])
                tile.sweep_rows(number, inner, rows)
            if analysis.epilogue:
                with frame.after_reductions():
                    Sweep(frame, tile.scope, self.axis, analysis.epilogue, tile.leaves).run(
                        left, right
                    )


class _Tile:
    def __init__(
        self, schedule: Columns, frame: Frame, scope: Scope, left: Register, right: Register
    ) -> None:
        self.schedule, self.frame, self.f, self.scope = schedule, frame, frame.f, scope
        self.left, self.right, self.length = left, right, frame.f.sub(right, left)
        self.arrays = {name: frame.own_scratch(offset) for name, offset in schedule.arrays.items()}
        self.leaves: dict[int, Hook] = {}

    def _at(self, kind: str, position: int, element: str, column: Register) -> Register:
        return self.f.offset(self.arrays[kind, position], element, column)

    def _read(self, position: int, step: Step) -> Register:
        type = self.frame.body[position].type
        address = self._at("value", position, IN_MEMORY[type], self.f.sub(step.position, self.left))
        return widen(self.f, self.f.load(address, IN_MEMORY[type], step.width), type)

    def _write(self, position: int, column: Register, value: Register) -> None:
        packed = pack(self.f, value, self.frame.body[position].type)
        self.f.store(self._at("value", position, packed.element, column), packed)

    def derive(self, positions: Sequence[int]) -> None:
        missing = [position for position in positions if position not in self.leaves]

        def visit(step: Step) -> None:
            for position in missing:
                self._write(position, self.f.sub(step.position, self.left), step.get(position))

        if missing:
            Sweep(self.frame, self.scope, self.schedule.axis, missing, self.leaves).run(
                self.left, self.right, visit
            )
        self.leaves = self.leaves | {
            position: partial(self._read, position) for position in missing
        }

    def _accumulate(self, position: int, fold: Fold, step: Step, new: Register) -> Register:
        f, column = self.f, self.f.sub(step.position, self.left)
        address = self._at("total", position, fold.element, column)
        old = f.load(address, fold.element, step.width)
        total = fold.combine(new, old)
        f.store(address, total)
        if fold.compensates:
            address = self._at("lost", position, fold.element, column)
            lost = f.load(address, fold.element, step.width)
            f.store(address, f.add(lost, fold.rounding_error(new, old, total)))
        return total

    def _follow(
        self, position: int, extreme: Fold, step: Step, leaders: Leaders, top: Register
    ) -> None:
        """Moves the positions that a block improves on, before it meets their extreme's total."""
        f, column = self.f, self.f.sub(step.position, self.left)
        total = self._at("total", self.schedule.located[position], extreme.element, column)
        best = extreme.only_real(step, leaders.best.get())  # the lanes past it are the next run's
        takes = beats(extreme, best, f.load(total, extreme.element, step.width))
        rows = f.add(f.convert("zext", leaders.when.get(), "i64"), top)
        address = self._at("total", position, "i64", column)
        f.store(address, f.select(takes, rows, f.load(address, "i64", step.width)))

    def _scan(self, position: int, fold: Fold, step: Step) -> Register:
        return fold.result(self._accumulate(position, fold, step, fold.operand(step)))

    def _rescale(self, sums: Sequence[int], scale: Register) -> None:
        f, width = self.f, self.frame.width
        with f.loop(0, self.length, width, "rescale") as column:
            for name in [(kind, position) for kind in ("total", "lost") for position in sums]:
                if name in self.arrays:
                    address = self._at(*name, "double", column)
                    f.store(address, f.mul(f.load(address, "double", width), scale))

    def _power(self, sums: Sequence[int], value: Register, peak: Register) -> Register:
        """`exp(value - the largest so far)`. The sums follow if `value` is a new largest."""
        f = self.f
        rises = f.compare("ogt", value, peak)
        with f.when(rises):
            gap = f.sub(*(f.convert("fpext", x, "double") for x in (peak, value)))
            self._rescale(sums, call_math(f, "exp", [gap]))
        top = f.select(rises, value, peak)
        # While every value is -inf, the sums stay 0.
        origin = f.select(f.compare("oeq", top, -math.inf), 0, top)
        return call_math(f, "exp", [f.sub(value, origin)])

    def sweep_rows(
        self, number: int, inner: Sequence[Register], rows: tuple[Register, Register]
    ) -> None:
        frame, f, axis = self.frame, self.f, self.schedule.axis
        analysis, width = frame.analysis, frame.width
        reductions = {p: Fold(f, frame.body[p]) for p in analysis.passes[number].reductions}
        scans = {p: Fold(f, frame.body[p]) for p in analysis.find("scan")}
        with f.loop(0, self.length, width, "clear") as column:
            for position, fold in (reductions | scans).items():
                for kind in ("total", "lost")[: 1 + fold.compensates]:
                    start = rows[0] if position in self.schedule.located else fold.identity()
                    f.store(self._at(kind, position, fold.element, column), f.splat(start, width))
        sweep = PassSweep(frame, number, self.schedule.kept, {})
        frame.hoist(self.scope, sweep.roots, [*self.leaves, *sweep.leaves])
        if fits_blocks(analysis, axis, analysis.kernel.inner_axes[-1]):
            self._sweep_blocks(sweep, reductions, inner, rows)
        else:
            self._sweep_each_row(sweep, number, reductions, scans, inner, rows)
        if reductions:
            self._join(reductions)

    def _sweep_blocks(
        self,
        sweep: PassSweep,
        reductions: dict[int, Fold],
        inner: Sequence[Register],
        rows: tuple[Register, Register],
    ) -> None:
        """A block of rows is reduced in registers before it meets the totals."""
        frame, f, axis = self.frame, self.f, self.schedule.axis
        *others, down = frame.kernel.inner_axes

        sought = {p: extreme for p, extreme in self.schedule.located.items() if p in reductions}
        folds = {p: fold for p, fold in reductions.items() if p not in sought}

        def visit(shared: Step, steps: Iterator[Step]) -> None:
            runs = {p: f.variable(fold.start_of_run(shared.width)) for p, fold in folds.items()}
            leaders = {p: Leaders(folds[at], shared.width, 0) for p, at in sought.items()}
            for step in steps:
                sweep.save(step)
                for position, fold in folds.items():
                    runs[position].set(fold.extend_run(runs[position].get(), step))
                for position, leader in leaders.items():
                    value, row = frame.body[position].args
                    leader.add(step.get(value), f.sub(scalars_of(step, [row])[row], first))
            for position, leader in leaders.items():
                self._follow(position, folds[sought[position]], shared, leader, first)
            for position, fold in folds.items():
                run = fold.end_of_run(runs[position].get())
                self._accumulate(position, fold, shared, fold.only_real(shared, run))

        height = f.select(f.compare("sle", self.length, _SHORT_ROW), constant("i64", 16), 8)
        with frame.pieces(inner, *rows) as (at, low, high):
            block = sweep.block(frame.bind(self.scope, others, at), (down, axis), self.leaves)
            top = f.variable(low, "top")
            with f.advancing(top, high, "block") as first:
                top.set(f.intrinsic("smin", f.add(first, height), high))
                block.run((first, top.get()), (self.left, self.right), visit)

    def _sweep_each_row(
        self,
        sweep: PassSweep,
        number: int,
        reductions: dict[int, Fold],
        scans: dict[int, Fold],
        inner: Sequence[Register],
        rows: tuple[Register, Register],
    ) -> None:
        frame, f, axis = self.frame, self.f, self.schedule.axis
        analysis, width = frame.analysis, frame.width
        online = {p: sums for p, sums in self.schedule.online.items() if p in reductions}
        powers: dict[int, Register] = {}
        # A reduction that is the same in every column is computed once.
        shared = {
            position: f.variable(fold.identity())
            for position, fold in reductions.items()
            if not (analysis.varies(position, axis) or fold.compensates or number)
            and fold.instr.reduction.kind != "exp_sum"
        }

        def visit(step: Step) -> None:
            sweep.save(step)
            for position, fold in reductions.items():
                if position in powers:
                    terms = reduce(f.mul, map(step.get, fold.instr.args[1:]), powers[position])
                    self._accumulate(position, fold, step, fold.operand(step, step.vector(terms)))
                elif position not in shared:
                    self._accumulate(position, fold, step, fold.operand(step))

        hooks = {position: partial(self._scan, position, fold) for position, fold in scans.items()}
        with frame.count(inner, *rows) as at:
            scope = frame.bind(self.scope, range(axis + 1, axis + 1 + len(inner)), at)
            row = sweep.sweep(scope, axis, self.leaves, hooks)
            for peak, sums in online.items():
                value = row.scope[frame.body[peak].args[0]]
                powers |= dict.fromkeys(sums, self._power(sums, value, shared[peak].get()))
            row.run(self.left, self.right, visit)
            for position, total in shared.items():
                fold = reductions[position]
                new = cast(f, row.scope[fold.instr.args[0]], fold.instr.type, fold.type)
                total.set(fold.combine(new, total.get()))
        for peak, sums in online.items():
            all_hidden = f.compare("oeq", shared[peak].get(), -math.inf)
            with f.when(f.binary("and", all_hidden, f.compare("slt", *rows)), rarely=True):
                self._rescale(sums, constant("double", math.nan))  # as -inf - -inf is
        for position, total in shared.items():
            with f.loop(0, self.length, width, "share") as column:
                address = self._at("total", position, reductions[position].element, column)
                f.store(address, f.splat(total.get(), width))

    def _part_of(
        self, thread: Register, kind: str, position: int, fold: Fold, column: Register
    ) -> Register:
        array = self.frame.own_scratch(self.schedule.arrays[kind, position], thread)
        address = self.f.offset(array, fold.element, column)
        return self.f.load(address, fold.element, self.frame.width)

    def _join(self, reductions: dict[int, Fold]) -> None:
        """Every thread combines the totals of those that shared its tile, in one order."""
        frame, f, sought = self.frame, self.f, self.schedule.located
        groups = [[p for p in reductions if (p in sought) == waits] for waits in (False, True)]
        with f.when(SPLIT):
            frame.barrier()
        first, last = f.select(SPLIT, 0, THREAD), f.select(SPLIT, THREADS, f.add(THREAD, 1))
        with f.loop(0, self.length, frame.width, "join") as column:
            totals = {p: f.variable(fold.identity(frame.width)) for p, fold in reductions.items()}
            for group in filter(None, groups):
                with f.loop(first, last, hint="thread") as thread:
                    for p in group:
                        fold = reductions[p]
                        part = self._part_of(thread, "total", p, fold, column)
                        if fold.compensates:
                            lost = self._part_of(thread, "lost", p, fold, column)
                            part = fold.corrected(part, lost)
                        if (at := sought.get(p)) is not None:
                            own = self._part_of(thread, "total", at, reductions[at], column)
                            part = if_held(reductions[at], own, totals[at].get(), part)
                        totals[p].set(fold.combine(part, totals[p].get()))
            for p, fold in reductions.items():
                self._write(p, column, fold.result(totals[p].get()))
        with f.when(SPLIT):
            frame.barrier()
        self.leaves = self.leaves | {p: partial(self._read, p) for p in reductions}
