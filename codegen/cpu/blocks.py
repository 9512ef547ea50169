"""A sweep over a block of rows that takes each vector down all of them before the next.

What the rows share is then done once for the block: the cuts into runs, the mask of a tail, and
each value that varies only along the vectors. Costly values that vary only from row to row are
computed first, a vector of rows at a time.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy

from codegen.cpu.access import Linear, Step, load_one
from codegen.cpu.frame import Frame, Scope
from codegen.cpu.llvm import Register
from codegen.cpu.reuse import cost_of
from codegen.cpu.sweep import Hook, Sweep, compute_inside, may_cut
from codegen.kernel.analysis import Analysis

MOST_ROWS = 64
_COST_OF_A_CUT = 6
_WORTH_LISTING = 4


def _only_along(analysis: Analysis, positions: Iterable[int], axis: int, other: int) -> list[int]:
    return [p for p in positions if analysis.varies(p, axis) and not analysis.varies(p, other)]


def fits_blocks(analysis: Analysis, axis: int, down: int) -> bool:
    """Whether the rows, which `down` counts, may be taken in any order, and have the same runs."""
    cuts = (p for p in range(len(analysis.axes)) if may_cut(analysis, p, axis))
    is_plain = analysis.kernel.is_flat and not analysis.scatters and not analysis.find("scan")
    return is_plain and not any(analysis.varies(p, down) for p in cuts)


def shared_cost(analysis: Analysis, axis: int, down: int, of_a_cut: int = _COST_OF_A_CUT) -> int:
    """Of what a block does once, and a sweep of each row would do again."""
    body, shared = (
        analysis.kernel.body,
        _only_along(analysis, range(len(analysis.axes)), axis, down),
    )
    return sum(of_a_cut if may_cut(analysis, p, axis) else cost_of(body[p]) for p in shared)


class Block:
    def __init__(
        self,
        frame: Frame,
        scope: Scope,
        axes: tuple[int, int],
        roots: Sequence[int],
        leaves: Mapping[int, Hook] | None = None,
        width: int = 0,
    ) -> None:
        """`axes` count the rows and run along the vectors. The rest is as for a `Sweep`."""
        analysis, (down, axis), leaves = frame.analysis, axes, leaves or {}
        self.frame, self.down, self.scope = frame, down, dict(scope)
        self.row_leaves = {p: hook for p, hook in leaves.items() if analysis.varies(p, down)}
        frame.hoist(self.scope, roots, leaves)
        needed = analysis.needed(roots, {*self.scope, *leaves})
        by_row = {
            p for p in _only_along(analysis, needed, down, axis) if frame.body[p].op != "check"
        }
        read = {arg for p in needed if p not in by_row for arg in analysis.operands(p)}
        self.listed = {
            p: frame.f.stack(f"[{MOST_ROWS} x i64]", "rows")
            for p in sorted(by_row & {*read, *roots})
            if self._is_costly(analysis.needed([p], self.scope), by_row)
        }
        needed = analysis.needed(roots, {*self.scope, *leaves, *self.listed})
        self.inside = [p for p in needed if analysis.varies(p, down)]
        read = {*roots, *(arg for p in self.inside for arg in analysis.operands(p))}
        shared = [p for p in sorted(read) if not analysis.varies(p, down)]
        others = {p: hook for p, hook in leaves.items() if p not in self.row_leaves}
        self.row_leaves = {p: hook for p, hook in self.row_leaves.items() if p in read}
        self.sweep = Sweep(frame, self.scope, axis, shared, others, width=width)

    def _is_costly(self, needed: Sequence[int], by_row: set[int]) -> bool:
        body, analysis = self.frame.body, self.frame.analysis
        at_hand = {*by_row, *self.scope}
        is_whole = all(arg in at_hand for p in needed for arg in analysis.operands(p))
        return is_whole and sum(cost_of(body[p]) for p in needed) >= _WORTH_LISTING

    def _list(self, top: Register, bottom: Register) -> None:
        index = Linear(self.frame.f.sub(0, top), 1)

        def visit(step: Step) -> None:
            for position, values in self.listed.items():
                step.store(values, index, self.frame.body[position].type, step.get(position))

        Sweep(self.frame, self.scope, self.down, self.listed).run(top, bottom, visit)

    def run(
        self,
        rows: tuple[Register, Register],
        columns: tuple[Register, Register],
        visit: Callable[[Step, Iterator[Step]], None] = lambda shared, steps: _exhaust(steps),
    ) -> None:
        """There are at most `MOST_ROWS`. For each vector, `visit` gets what the rows share, and
        must iterate over their steps: the body of its `for` is that of the loop over the rows."""
        frame, f = self.frame, self.frame.f
        if self.listed:
            self._list(*rows)
        stores = (frame.body[p].args[0] for p in frame.analysis.find("store") if self.row_leaves)
        addresses = sorted({*frame.analysis.needed(stores)}.intersection(self.inside))

        def steps(shared: Step) -> Iterator[Step]:
            with f.loop(*rows, hint="down") as row:
                step = copy(shared)
                step.values = {**shared.values, **frame.bind({}, [self.down], [row])}
                for position, values in self.listed.items():
                    type = frame.body[position].type
                    step.values[position] = load_one(f, values, f.sub(row, rows[0]), type)
                compute_inside(frame, step, addresses)
                step.values |= {p: load(step) for p, load in self.row_leaves.items()}
                compute_inside(frame, step, (p for p in self.inside if p not in addresses))
                yield step

        self.sweep.run(*columns, lambda shared: visit(shared, steps(shared)))


def _exhaust(steps: Iterator[Step]) -> None:
    for _ in steps:
        pass
