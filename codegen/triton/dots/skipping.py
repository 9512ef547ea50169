"""Trims the tiles of keys that a mask hides from all of a program's rows, at both ends."""

from codegen.kernel.attention import Attention, Hiding
from codegen.kernel.ir import Type
from codegen.triton.dots.tiles import Span, Tiles
from codegen.triton.points import tiles as tile_count
from codegen.triton.primitives import constant, literal


def _trim(tiles: Tiles, hiding: Hiding, end: str, start: str, move: str) -> None:
    """Moves one `end` inwards while the tile at `start` is hidden. One tile always remains."""
    writer, step = tiles.writer, tiles.tiling.step
    writer.assign("searching", f"stop - first > {step}")
    with writer.block("while searching:"):
        with tiles.over(end, None, Span("key", tiles.products.depth, start, step)):
            writer.compute([hiding.position])
            value = writer.values[hiding.position].code
            if isinstance(hiding.when, bool):
                shown = f"~{value}" if hiding.when else value
            else:
                shown = f"({value} != {literal(hiding.when, Type.FLOAT32)})"
            shown = " & ".join([shown, *(mask.code for mask in writer.in_range.values())])
            writer.assign("hidden", f"tl.reduce(({shown}).to(tl.int32), None, maximum) == 0")
        writer.assign(end, f"tl.where(hidden, {end} {move} {step}, {end})")
        writer.assign("searching", f"hidden & (stop - first > {step})")


def _probe(tiles: Tiles, name: str, position: int) -> None:
    """Adds 0 where the value is finite, and otherwise NaN."""
    writer = tiles.writer
    writer.compute([position])
    inside = " & ".join(mask.code for mask in writer.in_range.values())
    writer.assign(name, f"{name} + tl.where({inside}, {writer.values[position].code} * 0.0, 0.0)")


def visible_range(tiles: Tiles, attention: Attention, begin: str, end: str) -> tuple[str, str]:
    """In eager a hidden value that is not finite spoils its row, as does such a key under a mask
    that is added. So skipped ones are still read, and if any is not finite none is skipped."""
    hiding, writer, tiling = attention.hiding, tiles.writer, tiles.tiling
    if hiding is None:
        return begin, end
    step, keys = tiling.step, Span("key", attention.mix.depth, "skipped", tiling.step)
    writer.assign("low", constant(0, writer.index_type) if begin == "0" else begin)
    writer.assign("high", f"{tile_count(end, step)} * {step}")
    writer.assign("first, stop", "low, high")
    _trim(tiles, hiding, "stop", f"stop - {step}", "-")
    _trim(tiles, hiding, "first", "first", "+")

    probes = {"value_probe": (step, tiling.columns)}
    if not isinstance(hiding.when, bool):
        probes["key_probe"] = tiling.depth, step
    for name, shape in probes.items():
        writer.assign(name, constant(0, Type.FLOAT32, shape))
    with writer.block(f"for turn in tl.range(low, high - (stop - first), {step}):"):
        writer.assign("skipped", "tl.where(turn < first, turn, turn + (stop - first))")
        with tiles.over("hidden_values", keys, None):
            _probe(tiles, "value_probe", attention.mix.dots[0].right)
        if "key_probe" in probes:
            with (
                tiles.each_depth(attention.scores) as depth,
                tiles.over("hidden_keys", depth, keys),
            ):
                _probe(tiles, "key_probe", attention.scores.dots[0].right)
    writer.assign(
        "finite", " + ".join(f"tl.reduce({name}, None, add)" for name in probes) + " == 0"
    )
    writer.assign("first, stop", "tl.where(finite, first, low), tl.where(finite, stop, high)")
    return "first", "stop"
