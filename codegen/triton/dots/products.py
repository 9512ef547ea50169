"""A kernel of matrix products: one loop over the sum for all of them, then the epilogue."""

from collections.abc import Mapping

from codegen.kernel.ir import Type
from codegen.triton.dots.precision import Precision
from codegen.triton.dots.tiles import Span, Tiles
from codegen.triton.reductions import LoopState
from codegen.triton.writer import TileCode

_RUN = 512
"""A full float32 product sums runs of this length apart, so that a long sum does not drift."""


def _turn(tiles: Tiles, totals: Mapping[int, str]) -> None:
    dots, precisions = tiles.products.dots, tiles.precisions
    span = Span("depth", tiles.products.depth, "start", tiles.tiling.step)
    with tiles.over("left", None, span):
        wanted = dict.fromkeys((dot.left, precisions[dot.position]) for dot in dots)
        lefts = {operand: tiles.operand(*operand, summed=1) for operand in wanted}
    with tiles.over("right", span, None):
        wanted = dict.fromkeys((dot.right, precisions[dot.position]) for dot in dots)
        rights = {operand: tiles.operand(*operand, summed=0) for operand in wanted}
    for position, left, right in dots:
        total, precision = totals[position], precisions[position]
        operands = lefts[left, precision], rights[right, precision]
        tiles.writer.assign(total, tiles.dot(*operands, total, precision))


def write_products(tiles: Tiles) -> None:
    writer, dots, step = tiles.writer, tiles.products.dots, tiles.tiling.step
    totals = {dot.position: f"dot_{dot.position}" for dot in dots}

    def zeros(names: Mapping[int, str]) -> dict[LoopState, tuple[int, ...]]:
        return {LoopState(name, Type.FLOAT32, 0): tiles.shape for name in names.values()}

    def sweep(begin: str, end: str) -> None:
        tiles.hoist(operand for dot in dots for operand in (dot.left, dot.right))
        if Precision.IEEE not in tiles.precisions.values():
            with writer.block(f"for start in tl.range({begin}, {end}, {step}):"):
                _turn(tiles, totals)
            return
        runs = {position: f"run_{position}" for position in totals}
        with writer.block(f"for run in tl.range({begin}, {end}, {_RUN}):"):
            tiles.start(zeros(runs))
            stop = f"tl.minimum(run + {_RUN}, {end})"
            with writer.block(f"for start in tl.range(run, {stop}, {step}):"):
                _turn(tiles, runs)
            merge({totals[position]: run for position, run in runs.items()})

    def merge(parts: Mapping[str, str]) -> None:
        for total, part in parts.items():
            writer.assign(total, f"{total} + {part}")

    def finish() -> None:
        writer.values |= {
            position: TileCode(name, tiles.shape) for position, name in totals.items()
        }
        writer.perform(tiles.analysis.epilogue)

    tiles.place_program()
    tiles.fold(zeros(totals), sweep, merge, finish)
