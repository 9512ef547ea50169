"""Lays a kernel's passes out as a schedule says: on one tile, in loops, or in several launches."""

from codegen.kernel.analysis import Analysis, Pass, bit_set
from codegen.kernel.ir import Kernel, Type
from codegen.kernel.online import online_sums, with_online_softmax
from codegen.kernel.positions import located, with_positions_in_one_pass
from codegen.kernel.verify import verify
from codegen.triton.points import Points, tiles
from codegen.triton.primitives import constant, literal, type_name
from codegen.triton.reductions import (
    LaneLayout,
    Locator,
    LoopState,
    OnlineSoftmax,
    Reducer,
    ScanTotal,
)
from codegen.triton.schedule import Schedule, Sweep
from codegen.triton.writer import TileCode, Writer, widened


def _analyze(kernel: Kernel, sweep: Sweep) -> Analysis:
    """A pass over a row that is not in registers reads it from memory again."""
    analysis = Analysis(kernel)
    if sweep in (Sweep.NONE, Sweep.PERSISTENT):
        return analysis
    online = with_positions_in_one_pass(Analysis(with_online_softmax(analysis)))
    verify(online, rewritten=True)
    return Analysis(online, scans_take_a_pass=sweep is Sweep.SPLIT)


class Sweeps:
    def __init__(self, kernel: Kernel, schedule: Schedule, index_type: Type, vector: int) -> None:
        """`vector` is the number of elements in one access."""
        self.schedule, self._vector = schedule, vector
        self.analysis = analysis = _analyze(kernel, schedule.sweep)
        self.writer = writer = Writer(analysis, schedule.tile, schedule.inner_dimension, index_type)
        self.points = Points(writer, schedule)
        self._scans = analysis.find("scan")
        online, sought = online_sums(analysis), located(analysis)
        self.reductions: dict[int, Reducer] = {}
        for p in analysis.reductions:
            if p in online:
                self.reductions[p] = OnlineSoftmax(writer, p, online[p])
            elif p in sought:
                self.reductions[p] = Locator(writer, p, sought[p])
            elif writer.body[p].reduction.kind != "exp_sum":
                self.reductions[p] = (ScanTotal if p in self._scans else Reducer)(writer, p)
        self._length = "middle" if schedule.peel else self.points.count(self.points.inner_axes)
        """Of what the loops run over."""
        self.partials = [state for r in self.reductions.values() for state in r.states]
        self.stages = [True] * len(analysis.passes) + [False] * bool(analysis.epilogue)

    def write(self) -> None:
        writer, points = self.writer, self.points
        if not self.analysis.find("part"):
            self._write_tile(points.place_program())
            return
        # Each row of a program's tile is a part, and takes every `parts`-th row of the kernel.
        outputs, first = self.schedule.outputs, f"tl.program_id(0){points.widen}"
        lanes = points.lanes(outputs, 0) if outputs > 1 else TileCode("0", ())
        writer.part = writer.assign("part", f"{first} * {outputs} + {lanes.code}", lanes.shape)
        with writer.block(
            f"for tile in tl.range({first}, {points.tile_count}, parts // {outputs}):"
        ):
            self._write_tile(points.place_program("tile"))
            # The next row may load a partial result in another thread than the one that stored it.
            writer.line("tl.debug_barrier()")

    def _write_tile(self, tile: str) -> None:
        writer = self.writer
        if self.analysis.bound is not None:
            writer.row_length, self._length = writer.length(self.analysis.kernel.loops[1], "length")
        if self.schedule.peel:
            self.points.find_ends(self.schedule.peel)
        for scan in self._scans:
            start = constant(writer.start_of(scan), writer.carry_type(scan), writer.reduced)
            writer.assign(f"carry_{scan}", start)
        match self.schedule.sweep:
            case Sweep.NONE:
                self._pointwise(tile)
            case Sweep.PERSISTENT:
                self._persistent()
            case Sweep.LOOPED:
                self._looped()
            case Sweep.SPLIT:
                self._split()

    def _pointwise(self, tile: str) -> None:
        writer, peel = self.writer, self.schedule.peel
        if peel is None:
            writer.perform(self.analysis.epilogue)
            return
        with writer.scope():
            self.points.place_middle(peel, f"{tile} * {writer.tile[-1]}")
            writer.perform(self.analysis.epilogue)
        with writer.block(f"if {tile} == 0:"), self.points.on_the_ends(peel, 2 * peel.length):
            writer.perform(self.analysis.epilogue)

    def _reductions_of(self, sweep: Pass) -> list[Reducer]:
        return [self.reductions[p] for p in sweep.reductions if p in self.reductions]

    def _roots(self, sweep: Pass) -> list[int]:
        operands = [p for reduction in self._reductions_of(sweep) for p in reduction.operands]
        return operands + [arg for p in sweep.effects for arg in self.writer.body[p].args]

    def _persistent(self) -> None:
        writer = self.writer
        self.points.place_inner("")
        # Loads go first where they can: one that follows a reduction would wait for its barrier.
        analysis = self.analysis
        nested = {position for loop in analysis.nested.values() for position in loop.inside}
        writer.compute(p for p in analysis.find("load") if not (analysis.depth[p] or p in nested))
        for sweep in self.analysis.passes:
            writer.compute(self._roots(sweep))
            for reduction in self._reductions_of(sweep):
                reduction.merge([reduction.element(writer.tile)], final=True)
                reduction.publish()
            writer.perform(sweep.effects)
        del writer.in_range[writer.inner_dimension]
        writer.perform(self.analysis.epilogue)

    def _looped(self) -> None:
        for sweep in self.analysis.passes:
            self.writer.line("")
            self._loop(sweep, "0", self._length)
            for reduction in self._reductions_of(sweep):
                reduction.publish()
        self.writer.perform(self.analysis.epilogue)

    @property
    def _lanes(self) -> int:
        """The threads that lie along the inner dimension of a loop's tile."""
        schedule = self.schedule
        if schedule.inner_dimension:
            return min(schedule.inner_block // self._vector, schedule.threads)
        beside = max(1, schedule.outputs // self._vector)
        return max(1, min(schedule.inner_block, schedule.threads // beside))

    def _fold(self, reduction: Reducer) -> LaneLayout:
        schedule, analysis = self.schedule, self.analysis
        block, dimension = schedule.inner_block, schedule.inner_dimension
        across = bit_set(schedule.groups[-1].axes)
        varies = any(analysis.axes[position] & across for position in reduction.positions)
        if not (dimension or varies or analysis.depth[reduction.operands[0]]):
            return LaneLayout(1, dimension, 1, block, 1)  # it is the same in every column
        vector = self._vector if dimension else 1
        return LaneLayout(
            schedule.outputs, dimension, block // vector // self._lanes, self._lanes, vector
        )

    def _loop(self, sweep: Pass, begin: str, end: str) -> None:
        writer, analysis = self.writer, self.analysis
        block, peel = self.schedule.inner_block, self.schedule.peel
        is_split = self.schedule.sweep is Sweep.SPLIT
        roots = self._roots(sweep)
        writer.compute(p for p in analysis.needed(roots) if not analysis.per_element(p))
        folds = {reduction: self._fold(reduction) for reduction in self._reductions_of(sweep)}
        lanes = {
            reduction: [
                writer.assign(f"{s.name}_lanes", constant(s.initial, s.type, fold.state)).code
                for s in (*reduction.states, *reduction.aids)
            ]
            for reduction, fold in folds.items()
        }

        def visit(on_the_ends: bool = False) -> None:
            writer.compute(roots)
            for reduction, fold in folds.items():
                own = fold._replace(repeats=1, vector=1) if on_the_ends else fold
                reduction.update(lanes[reduction], own)
            writer.perform(sweep.effects)

        if len(analysis.passes) > 1:
            writer.eviction = "evict_first" if sweep is analysis.passes[-1] else "evict_last"
        if peel:
            with self.points.on_the_ends(peel, self._lanes, "split == 0" * is_split):
                visit(on_the_ends=True)
        # A pass that runs back over the one before it starts on what is still in the cache.
        backwards = analysis.passes.index(sweep) % 2 and not self._scans
        with writer.block(f"for start in tl.range({begin}, {end}, {block}):"):
            start = "start"
            if backwards:
                last = f"({end} - 1) // {block} * {block}"
                start = writer.assign("mirrored", f"{last} - (start - {begin})").code
            if peel:
                self.points.place_middle(peel, start)
            else:
                self.points.place_inner(start)
            visit()
            for scan in (p for p in self._scans if p in writer.values):
                last = f"inner == start + {block - 1}"
                chosen = f"tl.where({last}, partial_{scan}, 0)"
                total = f"{writer.reduce(chosen, 'add')}.to({type_name(writer.carry_type(scan))})"
                writer.assign(f"carry_{scan}", f"{writer.combiner(scan)}(carry_{scan}, {total})")
        for reduction, fold in folds.items():
            reduction.merge([fold.as_tile(name) for name in lanes[reduction]], final=not is_split)
            for state in reduction.states if fold.outputs < self.schedule.outputs else ():
                writer.assign(state.name, widened(state.name, (1, 1), writer.reduced))

    def _split(self) -> None:
        writer, analysis, block = self.writer, self.analysis, self.schedule.inner_block
        writer.assign("split", f"tl.program_id(1){self.points.widen}")
        steps = writer.assign("steps", tiles(self._length, block)[1:-1]).code
        writer.assign("each, spare", f"{steps} // splits, {steps} % splits")
        for name, split in (("begin", "split"), ("end", "(split + 1)")):
            writer.assign(name, f"({split} * each + tl.minimum({split}, spare)) * {block}")
        if len(self.schedule.groups) > 1:
            columns = self.points.count(self.schedule.groups[1].axes)
            writer.assign("outer, outer_mask", f"outer0 * {columns} + outer1, outer1_mask")
        mask = ", mask=outer_mask" if writer.in_range else ""
        for stage, sweep in enumerate(analysis.passes):
            writer.line("")
            with writer.block(f"if stage == {stage}:"):
                self._merge_partials(self._roots(sweep))
                self._loop(sweep, "begin", "end")
                for state in (s for r in self._reductions_of(sweep) for s in r.states):
                    pointer = self._partial(state, "split")
                    if not writer.in_range:
                        pointer = f"tl.broadcast_to({pointer}, [1, 1])"
                    writer.line(f"tl.store({pointer}, {state.name}{mask})")
        if analysis.epilogue:
            writer.line("")
            with writer.block(f"if stage == {len(analysis.passes)}:"):
                self._merge_partials([a for p in analysis.epilogue for a in writer.body[p].args])
                writer.perform(analysis.epilogue)

    def _partial(self, state: LoopState, split: str) -> str:
        """Its pointer. Neighbours in the tile's last dimension are neighbours in memory."""
        if self.schedule.inner_dimension:
            return f"{state.name}_parts + outer * splits + {split}"
        outputs = self.points.count(self.points.outer_axes)
        return f"{state.name}_parts + {split} * {outputs} + outer"

    def _merge_partials(self, roots: list[int]) -> None:
        """Finishes the reductions that `roots` need. The order is fixed, and so are the bits."""
        writer = self.writer
        used = {
            *roots,
            *(arg for p in self.analysis.needed(roots) for arg in self.analysis.operands(p)),
        }
        reductions = [r for r in self.reductions.values() if not used.isdisjoint(r.positions)]
        if reductions:
            parts = self.points.lanes(self.schedule.max_splits, writer.inner_dimension)
            writer.assign("part", parts.code)
            writer.assign("part_mask", "(part < splits)" + " & outer_mask" * bool(writer.in_range))
        for reduction in reductions:
            reduction.finish_splits([self._load_partials(state) for state in reduction.states])

    def _load_partials(self, state: LoopState) -> str:
        other = literal(state.initial, state.type)
        code = f"tl.load({self._partial(state, 'part')}, mask=part_mask, other={other})"
        return self.writer.assign(f"{state.name}_splits", code).code
