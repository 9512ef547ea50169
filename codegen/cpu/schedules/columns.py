"""Reductions across rows. Vectors run along the last outer axis, a tile of it at a time, with
each column's accumulator and results in scratch memory. Where tiles are few, the threads split
the rows."""

from collections.abc import Sequence
from functools import partial

from codegen.cpu.accumulate import Fold
from codegen.cpu.frame import SPLIT, THREAD, THREADS, Frame, Scope, product
from codegen.cpu.llvm import Function, Value
from codegen.cpu.primitives import IN_MEMORY, cast, pack, widen
from codegen.cpu.reuse import pass_roots, plan_reuse
from codegen.cpu.schedules.passes import PassSweep
from codegen.cpu.sweep import Hook, Step, Sweep
from codegen.kernel.analysis import Analysis
from codegen.kernel.ir import Type

TILE = 1024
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
    read = {*roots, *(arg for p in readers for arg in body[p].args)}
    return sorted(p for p in read if is_derived(p) and body[p].op != "reduce")


class Columns:
    def __init__(self, analysis: Analysis) -> None:
        self.analysis, self.axis = analysis, analysis.kernel.outer - 1
        self.kept = plan_reuse(analysis, self.axis, has_scratch=False)
        self.derived = [_per_column(analysis, number) for number in range(len(analysis.passes))]
        names = [("total", p) for p in analysis.find("reduce", "scan")]
        body = analysis.kernel.body
        names += [("lost", p) for p in analysis.find("reduce") if body[p].type is Type.FLOAT64]
        names += [
            ("value", p) for p in (*analysis.find("reduce"), *(p for d in self.derived for p in d))
        ]
        self.arrays = {name: number * _ARRAY for number, name in enumerate(dict.fromkeys(names))}

    def _grid(self, f: Function, extents: Sequence[Value]) -> list[Value]:
        return [*extents[: self.axis], f.binary("udiv", f.add(extents[self.axis], TILE - 1), TILE)]

    def units(self, f: Function, extents: Sequence[Value]) -> Value | None:
        return None if self.analysis.find("scan") else product(f, self._grid(f, extents))

    def room(self, f: Function, extents: Sequence[Value]) -> int:
        return len(self.arrays) * _ARRAY

    def write(self, frame: Frame) -> None:
        f, analysis = frame.f, self.analysis
        grid = self._grid(f, frame.extents)
        inner = frame.extents[self.axis + 1 :]
        rows = frame.share(product(f, inner), SPLIT)
        with frame.count(grid, *frame.share(product(f, grid), f.binary("xor", SPLIT, 1))) as at:
            left = f.mul(at[-1], TILE)
            right = f.intrinsic("smin", f.add(left, TILE), frame.extents[self.axis])
            tile = _Tile(self, frame, frame.bind(frame.scope, range(self.axis), at), left, right)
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
        self, schedule: Columns, frame: Frame, scope: Scope, left: Value, right: Value
    ) -> None:
        self.schedule, self.frame, self.f, self.scope = schedule, frame, frame.f, scope
        self.left, self.right, self.length = left, right, frame.f.sub(right, left)
        self.arrays = {name: frame.own_scratch(offset) for name, offset in schedule.arrays.items()}
        self.leaves: dict[int, Hook] = {}

    def _at(self, kind: str, position: int, element: str, column: Value) -> Value:
        return self.f.offset(self.arrays[kind, position], element, column)

    def _read(self, position: int, step: Step) -> Value:
        type = self.frame.body[position].type
        address = self._at("value", position, IN_MEMORY[type], self.f.sub(step.position, self.left))
        return widen(self.f, self.f.load(address, IN_MEMORY[type], step.width), type)

    def _write(self, position: int, column: Value, value: Value) -> None:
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

    def _accumulate(self, position: int, fold: Fold, step: Step) -> Value:
        f, column = self.f, self.f.sub(step.position, self.left)
        address = self._at("total", position, fold.element, column)
        new, old = fold.operand(step), f.load(address, fold.element, step.width)
        total = fold.combine(new, old)
        f.store(address, total)
        if fold.compensates:
            address = self._at("lost", position, fold.element, column)
            lost = f.load(address, fold.element, step.width)
            f.store(address, f.add(lost, fold.rounding_error(new, old, total)))
        return total

    def _scan(self, position: int, fold: Fold, step: Step) -> Value:
        return fold.result(self._accumulate(position, fold, step))

    def sweep_rows(self, number: int, inner: Sequence[Value], rows: tuple[Value, Value]) -> None:
        frame, f, axis = self.frame, self.f, self.schedule.axis
        analysis, width = frame.analysis, frame.width
        reductions = {p: Fold(f, frame.body[p]) for p in analysis.passes[number].reductions}
        scans = {p: Fold(f, frame.body[p]) for p in analysis.find("scan")}
        with f.loop(0, self.length, width, "clear") as column:
            for position, fold in (reductions | scans).items():
                for kind in ("total", "lost")[: 1 + fold.compensates]:
                    f.store(self._at(kind, position, fold.element, column), fold.identity(width))
        sweep = PassSweep(frame, number, self.schedule.kept, {})
        frame.hoist(self.scope, sweep.roots, [*self.leaves, *sweep.leaves])

        # A reduction that is the same in every column is computed once.
        shared = {
            position: f.variable(fold.identity())
            for position, fold in reductions.items()
            if not (analysis.axes[position] >> axis & 1 or fold.compensates or number)
        }

        def visit(step: Step) -> None:
            sweep.save(step)
            for position, fold in reductions.items():
                if position not in shared:
                    self._accumulate(position, fold, step)

        hooks = {position: partial(self._scan, position, fold) for position, fold in scans.items()}
        with frame.count(inner, *rows) as at:
            scope = frame.bind(self.scope, range(axis + 1, axis + 1 + len(inner)), at)
            row = sweep.sweep(scope, axis, self.leaves, hooks)
            row.run(self.left, self.right, visit)
            for position, total in shared.items():
                fold = reductions[position]
                new = cast(f, row.scope[fold.instr.args[0]], fold.instr.type, fold.type)
                total.set(fold.combine(new, total.get()))
        for position, total in shared.items():
            with f.loop(0, self.length, width, "share") as column:
                address = self._at("total", position, reductions[position].element, column)
                f.store(address, f.splat(total.get(), width))
        if reductions:
            self._join(reductions)

    def _part_of(self, thread: Value, kind: str, position: int, fold: Fold, column: Value) -> Value:
        array = self.frame.own_scratch(self.schedule.arrays[kind, position], thread)
        address = self.f.offset(array, fold.element, column)
        return self.f.load(address, fold.element, self.frame.width)

    def _join(self, reductions: dict[int, Fold]) -> None:
        """Every thread combines the totals of those that shared its tile, in one order."""
        frame, f = self.frame, self.f
        with f.when(SPLIT):
            frame.barrier()
        first, last = f.select(SPLIT, 0, THREAD), f.select(SPLIT, THREADS, f.add(THREAD, 1))
        with f.loop(0, self.length, frame.width, "join") as column:
            totals = {p: f.variable(fold.identity(frame.width)) for p, fold in reductions.items()}
            with f.loop(first, last, hint="thread") as thread:
                for p, fold in reductions.items():
                    part = self._part_of(thread, "total", p, fold, column)
                    if fold.compensates:
                        part = fold.corrected(part, self._part_of(thread, "lost", p, fold, column))
                    totals[p].set(fold.combine(part, totals[p].get()))
            for p, fold in reductions.items():
                self._write(p, column, fold.result(totals[p].get()))
        with f.when(SPLIT):
            frame.barrier()
        self.leaves = self.leaves | {p: partial(self._read, p) for p in reductions}
