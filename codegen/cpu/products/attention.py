"""The schedule of attention.

A thread takes a block of queries, and computes their scores into scratch memory. The passes over
each row turn those into weights where they lie, which is where the second product wants its packed
left operand. So the ops between the products run once for each score, and round as eager does.

Where blocks are few and keys are many, as in decoding, the threads split the keys of each block.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from codegen.cpu.access import Linear, Step
from codegen.cpu.accumulate import PLAIN_RUN, Accumulator, Fold
from codegen.cpu.frame import ONE, ROOM, SPLIT, THREAD, THREADS, ZERO, Frame, Scope
from codegen.cpu.llvm import Function, Register, constant
from codegen.cpu.products.blocks import Block, Blocking, Rows, divided_up, extent, read, rounded_up
from codegen.cpu.products.hidden import keys_needed
from codegen.cpu.products.inner import Inner
from codegen.cpu.products.outer import Outer
from codegen.cpu.products.packing import Range
from codegen.cpu.products.schedule import work_of
from codegen.cpu.products.tiles import LINE, Machine
from codegen.cpu.reuse import plan_reuse
from codegen.cpu.schedules.passes import PassSweep
from codegen.cpu.schedules.rows import joined
from codegen.kernel.attention import Attention
from codegen.kernel.ir import Type

_QUERIES, _KEYS, _FEATURES = 96, 192, 192
"""The most in a block. The last also bounds a block of the scores' depth."""
_SHORT_KEYS = 512
"""Up to this many, a mask hides more from smaller blocks than those cost. No fewer are split."""
_SOFTMAX_COST = 24


class _Scratch(NamedTuple):
    """Where each part starts, in floats."""

    queries: Register
    scores: Register
    totals: Register
    kept: Register
    end: Register


class Attend:
    def __init__(self, attention: Attention, machine: Machine, rows: Rows) -> None:
        self.attention, self.analysis = attention, attention.analysis
        scores, (dot,) = attention.scores, attention.scores.dots
        is_inner = rows is not Rows.MANY and scores.lies_along_depth(dot.right, scores.columns)
        blocking = Blocking(_QUERIES, _KEYS, _FEATURES)
        self.scores = (Inner if is_inner else Outer)(scores, machine, rows, blocking)
        self.mix = Outer(attention.mix, machine, rows, Blocking(_QUERIES, _FEATURES, _KEYS))
        self.hiding = attention.hiding if rows is Rows.MANY else None
        (self.key,) = attention.mix.depth
        self.kept = plan_reuse(self.analysis, self.key, has_scratch=True)

    def work(self, f: Function, extents: Sequence[Register]) -> Register:
        scores = self.attention.scores
        count = extent(f, extents, (*scores.batch, *scores.rows, self.key))
        products = f.add(work_of(f, self.scores, extents), work_of(f, self.mix, extents))
        return f.add(products, f.mul(count, _SOFTMAX_COST))

    def units(self, f: Function, extents: Sequence[Register]) -> Register:
        """Threads share many rows instead."""
        mix = self.attention.mix
        is_long = f.compare("sgt", extents[self.key], _SHORT_KEYS)
        is_low = f.compare("sle", extent(f, extents, mix.rows), LINE)
        return f.select(f.binary("and", is_long, is_low), extent(f, extents, mix.batch), 1 << 32)

    def _most_rows(self, f: Function, extents: Sequence[Register]) -> Register:
        """A multiple of each tile's rows."""
        most = f.intrinsic("smin", *(way.most_rows(f, extents) for way in (self.scores, self.mix)))
        return rounded_up(f, most, 24)

    def _kept_size(self, f: Function, extents: Sequence[Register]) -> Register:
        """A row of the widest type."""
        return f.mul(rounded_up(f, extents[self.key], LINE), 2)

    def _scratch(self, f: Function, extents: Sequence[Register]) -> _Scratch:
        rows, starts = self._most_rows(f, extents), [constant("i64", self._shared_room())]
        for size in (
            self.scores.left_size(f, extents, rows),
            self.mix.left_size(f, extents, rows),
            f.mul(rows, self.mix.totals_pitch),
            f.mul(self._kept_size(f, extents), len(self.kept)),
        ):
            starts.append(f.add(starts[-1], size))
        return _Scratch(*starts)

    def _shared_room(self) -> int:
        return max(self.scores.room(), self.mix.room())

    def room(self, f: Function, extents: Sequence[Register]) -> Register:
        return f.mul(self._scratch(f, extents).end, 4)

    @contextmanager
    def _blocks(self, frame: Frame) -> Iterator[tuple[Scope, Range]]:
        """The threads take blocks in turns, which evens out what a causal mask leaves of them."""
        f, mix, sizes = frame.f, self.attention.mix, frame.sizes
        batch, rows = extent(f, sizes, mix.batch), extent(f, sizes, mix.rows)
        most = self._most_rows(f, sizes)
        if self.hiding:
            is_short = f.compare("sle", sizes[self.key], _SHORT_KEYS)
            most = f.select(is_short, f.intrinsic("smin", most, _QUERIES // 2), most)
        team = f.select(SPLIT, ONE, THREADS)
        count = divided_up(f, rows, most)
        # A few blocks that the threads cannot share evenly are cut finer.
        is_few = f.compare("slt", f.mul(batch, count), f.mul(team, 4))
        is_uneven = f.compare("ne", f.binary("urem", f.mul(batch, count), team), 0)
        finer = f.mul(divided_up(f, count, team), team)
        count = f.select(f.binary("and", is_few, is_uneven), finer, count)
        height = rounded_up(f, divided_up(f, rows, count), self.mix.tile_rows)
        count = divided_up(f, rows, height)
        cursor = f.variable(f.select(SPLIT, ZERO, THREAD), "block")
        with f.advancing(cursor, f.mul(batch, count), "block") as number:
            cursor.set(f.add(number, team))
            point, top = f.binary("urem", number, batch), f.binary("udiv", number, batch)
            with frame.count([sizes[a] for a in mix.batch], point, f.add(point, 1)) as positions:
                top = f.mul(top, height)
                block = Range(mix.rows, top, f.intrinsic("smin", f.sub(rows, top), height))
                yield frame.bind(frame.scope, mix.batch, positions), block

    def _pass(
        self, frame: Frame, scope: Scope, number: int, row: Register, kept: dict[int, Register]
    ) -> None:
        """The last pass writes the weights over the scores."""
        f, weight = frame.f, self.attention.mix.dots[0].left
        is_last = number == len(self.analysis.passes) - 1
        reductions = () if is_last else self.analysis.passes[number].reductions
        sweep = PassSweep(frame, number, self.kept, kept, [weight] if is_last else None)
        score = self.attention.scores.dots[0].position
        frame.hoist(scope, sweep.roots, {score, *sweep.leaves})
        folds = [Fold(f, frame.body[position]) for position in reductions]
        accumulators = [Accumulator(fold, frame.width) for fold in folds]
        with self.mix.depths(frame, row) as (keys, start):
            index = Linear(f.sub(0, keys.start), 1)

            def visit(step: Step) -> None:
                sweep.save(step)
                for accumulator in accumulators:
                    accumulator.add(step)
                if is_last:
                    step.store(start, index, Type.FLOAT32, step.get(weight))

            leaves = {score: partial(read, start, index)}
            stop = f.add(keys.start, keys.length)
            sweep.sweep(scope, self.key, leaves, {}).run(keys.start, stop, visit)
            assert _KEYS <= PLAIN_RUN
            for accumulator in accumulators:
                accumulator.end_run()
        if reductions:
            totals = joined(frame, folds, [accumulator.total() for accumulator in accumulators])
            scope |= {p: fold.result(total) for p, fold, total in zip(reductions, folds, totals)}

    def _weigh(self, frame: Frame, scope: Scope, rows: Range, scratch: _Scratch) -> None:
        f, size = frame.f, self._kept_size(frame.f, frame.sizes)
        kept = {
            value: _at(frame, f.add(scratch.kept, f.mul(size, count)))
            for count, value in enumerate(self.kept)
        }
        row, extents = f.variable(_at(frame, scratch.scores)), [frame.sizes[a] for a in rows.axes]
        with frame.count(extents, rows.start, f.add(rows.start, rows.length)) as positions:
            at_row, start = frame.bind(scope, rows.axes, positions), row.get()
            row.set(f.offset(start, "float", self.mix.left_pitch))
            for number in range(len(self.analysis.passes)):
                self._pass(frame, at_row, number, start, kept)

    def _add_other_threads(self, frame: Frame, block: Block, keys: Register) -> None:
        """The first thread adds the totals of those that had any keys, in order."""
        f, lanes, pitch = frame.f, self.mix.machine.lanes, self.mix.totals_pitch
        frame.barrier()
        having = f.select(f.compare("eq", THREAD, 0), divided_up(f, keys, self.mix.stop), ZERO)
        with f.loop(1, having, hint="thread") as thread:
            other = f.offset(block.totals, "i8", f.mul(thread, ROOM))
            with f.loop(0, f.mul(block.rows, pitch), pitch, "row") as start:
                with f.loop(start, f.add(start, block.columns.length), lanes, "column") as at:
                    own, theirs = (f.offset(p, "float", at) for p in (block.totals, other))
                    f.store(own, f.add(f.load(own, "float", lanes), f.load(theirs, "float", lanes)))

    def write(self, frame: Frame) -> None:
        f, sizes, attention = frame.f, frame.sizes, self.attention
        (scores,), (mix,) = attention.scores.dots, attention.mix.dots
        operands = [scores.left, scores.right, mix.left, mix.right]
        frame.hoist(frame.scope, [*operands, *self.analysis.epilogue], [scores.position])
        most, scratch = self._most_rows(f, sizes), self._scratch(f, sizes)
        queries, weights, totals = (_at(frame, start) for start in scratch[:3])
        features = extent(f, sizes, attention.mix.columns)
        self.scores.cover(f, ZERO, extent(f, sizes, self.scores.depth), most)
        with self._blocks(frame) as (scope, rows):
            frame.hoist(scope, operands, [scores.position])
            keys = sizes[self.key]
            if self.hiding:
                keys = keys_needed(frame, scope, attention, self.hiding, rows)
            self.mix.cover(f, *frame.share(keys, SPLIT, LINE), most)
            self.scores.pack_left(frame, scope, scores.left, rows, queries)
            with self.mix.depths(frame, weights) as (span, start):
                self.scores.multiply(frame, scores, Block(scope, queries, rows.length, span, start))
            self._weigh(frame, scope, rows, scratch)
            with f.loop(0, features, _FEATURES, "features") as first:
                count = f.intrinsic("smin", f.sub(features, first), _FEATURES)
                columns = Range(attention.mix.columns, first, count)
                block = Block(scope, weights, rows.length, columns, totals)
                self.mix.multiply(frame, mix, block)
                with f.when(SPLIT, rarely=True):
                    self._add_other_threads(frame, block, keys)
                with frame.after_reductions():
                    done = {mix.position: totals}
                    self.mix.finish(frame, scope, (rows, columns), done, ZERO, rows.length)


def _at(frame: Frame, floats: Register) -> Register:
    return frame.own_scratch(frame.f.mul(floats, 4))
