"""A kernel of attention. It holds the scores of one tile of keys at a time, and stores none.

A softmax takes one pass over the keys: the sums are kept relative to the largest score so far.
Other weights take a pass for each reduction that they wait for, and each computes the scores anew.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from codegen.kernel.attention import Attention
from codegen.kernel.ir import Type
from codegen.triton.dots.skipping import visible_range
from codegen.triton.dots.softmax import Softmax
from codegen.triton.dots.tiles import Span, Tiles
from codegen.triton.primitives import COMBINERS, constant
from codegen.triton.reductions import LoopState, Reducer
from codegen.triton.writer import Shape, TileCode


class _Passes:
    def __init__(self, tiles: Tiles, attention: Attention) -> None:
        self.tiles, self.attention, self.writer = tiles, attention, tiles.writer
        (self.scores,), (self.mix,) = attention.scores.dots, attention.mix.dots
        folds = (p for p in tiles.analysis.reductions if p != self.mix.position)
        self.folds = {position: Reducer(self.writer, position) for position in folds}
        self.names = {position: fold.states[0].name for position, fold in self.folds.items()}
        self.carried: dict[LoopState, Shape] = {LoopState("mixed", Type.FLOAT32, 0): tiles.shape}
        self.carried |= {fold.states[0]: self.writer.reduced for fold in self.folds.values()}
        self.keys = Span("key", attention.mix.depth, "start", tiles.tiling.step)
        self._held_queries: str | None = None

    def _prepare(self, begin: str, end: str) -> str:
        """Gives the line that opens a loop over the keys."""
        tiles = self.tiles
        tiles.hoist(arg for p in tiles.analysis.reductions for arg in self.writer.body[p].args)
        begin, end = visible_range(tiles, self.attention, begin, end)
        if tiles.tiling.holds_depth:
            with tiles.each_depth(self.attention.scores) as depth:
                self._held_queries = self._queries(depth)
        return f"for start in tl.range({begin}, {end}, {tiles.tiling.step}):"

    def _queries(self, depth: Span) -> str:
        tiles = self.tiles
        with tiles.over("queries", None, depth):
            return tiles.operand(self.scores.left, tiles.precisions[self.scores.position], summed=1)

    @contextmanager
    def _with_scores(self) -> Iterator[None]:
        tiles, writer, (position, _, right) = self.tiles, self.writer, self.scores
        shape, precision = (tiles.tiling.rows, tiles.tiling.step), tiles.precisions[position]
        scores = writer.assign("scores", constant(0, Type.FLOAT32, shape), shape)
        with tiles.each_depth(self.attention.scores) as depth:
            queries = self._held_queries or self._queries(depth)
            with tiles.over("keys", depth, self.keys):
                keys = tiles.operand(right, precision, summed=0)
            writer.assign("scores", tiles.dot(queries, keys, "scores", precision))
        with tiles.over("scores", None, self.keys):
            writer.values[position] = scores
            yield

    def _of_tile(self, position: int) -> str:
        """A reduction over this tile's keys."""
        fold, writer = self.folds[position], self.writer
        writer.compute(fold.operands)
        return writer.reduce(fold.element(writer.tile), self._combiner(position))

    def _combiner(self, position: int) -> str:
        return COMBINERS[self.writer.body[position].reduction.kind]

    def _combine(self, position: int, part: str) -> None:
        name = self.names[position]
        self.writer.assign(name, f"{self._combiner(position)}({name}, {part})")

    def _publish(self, position: int) -> None:
        writer, code = self.writer, self.names[position]
        if writer.body[position].type is Type.BOOL:
            code = writer.assign(f"reduce_{position}", f"{code} != 0").code
        writer.values[position] = TileCode(code, writer.reduced)

    def _add_values(self, weights: str, before: str) -> None:
        tiles, precision = self.tiles, self.tiles.precisions[self.mix.position]
        with tiles.over("values", self.keys, None):
            values = tiles.operand(self.mix.right, precision, summed=0)
        self.writer.assign("mixed", tiles.dot(weights, values, before, precision))

    def write(self) -> None:
        tiles, writer, mix = self.tiles, self.writer, self.mix
        tiles.start(self.carried)
        loop = self._prepare("0", tiles.length)
        for sweep in tiles.analysis.passes[:-1]:
            with writer.block(loop), self._with_scores():
                for position in sweep.reductions:
                    self._combine(position, self._of_tile(position))
            for position in sweep.reductions:
                self._publish(position)
        with writer.block(loop):
            with self._with_scores():
                weights = tiles.operand(mix.left, tiles.precisions[mix.position], summed=1)
            self._add_values(weights, "mixed")
        writer.values[mix.position] = TileCode("mixed", tiles.shape)
        writer.perform(tiles.analysis.epilogue)


class _OnePass(_Passes):
    def __init__(self, tiles: Tiles, attention: Attention, softmax: Softmax) -> None:
        super().__init__(tiles, attention)
        self.softmax, self.peak = softmax, self.names[softmax.peak]
        self.others = [p for p in self.folds if p != softmax.peak and p not in softmax.totals]

    def _raise_peak(self, top: str) -> None:
        """Assigns `origin`, which new terms are relative to, and `scale` for the old sums."""
        assign = self.writer.assign
        assign("peak", f"maximum({self.peak}, {top})")
        # While every score is minus infinity, the sums stay 0.
        assign("origin", 'tl.where(peak == float("-inf"), 0.0, peak)')
        assign("scale", f"tl.exp({self.peak} - origin)")
        assign(self.peak, "peak")

    def _sweep(self, begin: str, end: str) -> None:
        tiles, writer, softmax = self.tiles, self.writer, self.softmax
        with writer.block(self._prepare(begin, end)):
            with self._with_scores():
                for position in self.others:
                    self._combine(position, self._of_tile(position))
                writer.compute([softmax.score])
                writer.assign("shown", self.folds[softmax.peak].element(writer.tile))
            self._raise_peak(writer.reduce("shown", "maximum"))
            writer.assign("powers", "tl.exp(shown - origin)")
            for name in map(self.names.__getitem__, softmax.totals):
                writer.assign(name, f"{name} * scale + {writer.reduce('powers', 'add')}")
            weights = tiles.converted("powers", tiles.precisions[self.mix.position])
            self._add_values(weights, "mixed * scale")

    def _merge(self, parts: Mapping[str, str]) -> None:
        for position in self.others:
            self._combine(position, parts[self.names[position]])
        self._raise_peak(parts[self.peak])
        self.writer.assign("share", f"tl.exp({parts[self.peak]} - origin)")
        for name in ("mixed", *map(self.names.__getitem__, self.softmax.totals)):
            self.writer.assign(name, f"{name} * scale + {parts[name]} * share")

    def _finish(self) -> None:
        tiles, writer, softmax = self.tiles, self.writer, self.softmax
        # In eager, an infinite maximum makes the whole row NaN.
        for name in ("mixed", *map(self.names.__getitem__, softmax.totals)):
            writer.assign(name, f"{name} + ({self.peak} - {self.peak})")
        for position in self.folds:
            self._publish(position)
        result = writer.values[softmax.power] = TileCode("mixed", tiles.shape)
        for position in softmax.scalings:
            if writer.body[position].op != "narrow":  # the powers were rounded in its place
                writer.compute([position])
                result = writer.values[position]
            writer.values[position] = result
        writer.values[self.mix.position] = result
        writer.perform(tiles.analysis.epilogue)

    def write(self) -> None:
        self.tiles.fold(self.carried, self._sweep, self._merge, self._finish)


def write_attention(tiles: Tiles, attention: Attention, softmax: Softmax | None) -> None:
    tiles.place_program()
    (_OnePass(tiles, attention, softmax) if softmax else _Passes(tiles, attention)).write()
