"""Reductions as states that can be updated by a tile, and merged along the inner dimension.

One merge serves for the lanes of a tile and for the partial results of a split reduction. It adds
as a tree, but a lane of a loop adds one tile after another, so there a float sum is compensated.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from codegen.kernel.ir import Type, identity
from codegen.kernel.positions import NOWHERE
from codegen.triton.primitives import COMBINERS, literal, type_name
from codegen.triton.writer import Shape, TileCode, Writer, broadcast, widened


class LoopState(NamedTuple):
    name: str
    type: Type
    initial: int | float


class LaneLayout(NamedTuple):
    """How a loop's tile falls on its lanes, each of which keeps one state.

    The inner dimension is `repeats * lanes * vector`. That is how Triton deals a tile out to
    threads, so a lane's elements are in one thread and combine with no shuffle.
    """

    outputs: int
    inner_dimension: int
    repeats: int
    lanes: int
    vector: int

    def _around(self, *inner: int) -> Shape:
        return (self.outputs, *inner) if self.inner_dimension else (*inner, self.outputs)

    @property
    def state(self) -> Shape:
        return self._around(1, self.lanes, 1)

    @property
    def tile(self) -> Shape:
        return self._around(self.repeats * self.lanes * self.vector)

    def spread(self, tile: str) -> str:
        return f"tl.reshape({tile}, {list(self._around(self.repeats, self.lanes, self.vector))})"

    def combine(self, spread: str, combiner: str) -> str:
        """Gives a value of the shape of a state."""
        for axis, size in ((2, self.vector), (0, self.repeats)):
            if size > 1:
                axis += self.inner_dimension
                spread = f"tl.reduce({spread}, {axis}, {combiner}, keep_dims=True)"
        return spread

    def as_tile(self, state: str) -> str:
        return f"tl.reshape({state}, {list(self._around(self.lanes))})"


class Reducer:
    """A sum, a product, a maximum or a minimum."""

    def __init__(self, writer: Writer, position: int) -> None:
        instr = writer.body[position]
        self.writer = writer
        self.positions = [position]
        self.operands = list(instr.args)
        self._kind = kind = instr.reduction.kind
        self._is_bool = instr.type is Type.BOOL
        type = Type.INT32 if self._is_bool else writer.type_of(position)
        initial = identity(kind, Type.BOOL if self._is_bool else type)
        self.states = [LoopState(f"{kind}_{position}", type, initial)]
        self.aids = (
            [LoopState(f"lost_{position}", type, 0)] if kind == "sum" and type.is_float else []
        )
        """What each lane of a loop keeps besides the states."""

    def element(self, tile: Shape) -> str:
        """A tile of the operand, with the identity in the lanes past the end."""
        return self._masked(self.operands[0], self.states[0], tile)

    def _masked(self, position: int, state: LoopState, tile: Shape) -> str:
        writer = self.writer
        operand, mask = writer.values[position], writer.in_range[writer.inner_dimension]
        code = operand.code + ".to(tl.int32)" * self._is_bool
        code = f"tl.where({mask.code}, {code}, {literal(state.initial, state.type)})"
        return widened(code, broadcast([operand.shape, mask.shape]), tile)

    def update(self, lanes: list[str], fold: LaneLayout) -> None:
        combiner, names = COMBINERS[self._kind], ", ".join(lanes)
        part = fold.combine(fold.spread(self.element(fold.tile)), combiner)
        part = self.writer.define(f"part_{self.positions[0]}", part).code
        self.writer.assign(
            names, f"{'add_compensated' if self.aids else combiner}({names}, {part})"
        )

    def merge(self, lanes: list[str], final: bool) -> None:
        """Assigns each state's name. Unless `final`, the states will be merged again."""
        code = self.writer.reduce(lanes[0], COMBINERS[self._kind])
        self.writer.assign(self.states[0].name, code + " != 0" * (final and self._is_bool))

    def publish(self) -> None:
        for position, state in zip(self.positions, self.states):
            self.writer.values[position] = TileCode(state.name, self.writer.reduced)

    def finish_splits(self, parts: list[str]) -> None:
        """Brings the result into scope, given each state's partial results."""
        self.merge(parts, final=True)
        self.publish()


class ScanTotal(Reducer):
    """The total of one split of a scan, from which the later splits go on."""

    def finish_splits(self, parts: list[str]) -> None:
        (scan,), writer = self.positions, self.writer
        wide = f"{parts[0]}.to({type_name(writer.carry_type(scan))})"
        start = literal(writer.start_of(scan), writer.carry_type(scan))
        earlier = f"tl.where(part < split, {wide}, {start})"
        writer.assign(f"carry_{scan}", writer.reduce(earlier, writer.combiner(scan)))


class Locator(Reducer):
    """An `argmax` or an `argmin`. Each lane keeps its own extreme, and where that first was."""

    def __init__(self, writer: Writer, position: int, extreme: int) -> None:
        super().__init__(writer, extreme)
        self.positions, self.operands = [position], list(writer.body[position].args)
        best = self.states[0]._replace(name=f"best_{position}")
        self.states = [LoopState(f"position_{position}", Type.INT64, NOWHERE), best]

    def _if_held(self, own: str, overall: str, positions: str) -> str:
        nowhere = literal(NOWHERE, Type.INT64)
        return f"tl.where(({own} == {overall}) | ({own} != {own}), {positions}, {nowhere})"

    def update(self, lanes: list[str], fold: LaneLayout) -> None:
        (position, best), combiner = lanes, COMBINERS[self._kind]

        def define(name: str, code: str) -> str:
            return self.writer.define(f"{name}_{self.positions[0]}", code).code

        elements, places = (
            fold.spread(self._masked(operand, state, fold.tile))
            for operand, state in zip(self.operands, reversed(self.states))
        )
        new = define("elements", elements)
        top = define("top", f"{combiner}({best}, {fold.combine(new, combiner)})")
        found = fold.combine(self._if_held(new, top, places), "minimum")
        self.writer.assign(position, f"minimum({self._if_held(best, top, position)}, {found})")
        self.writer.assign(best, top)

    def merge(self, lanes: list[str], final: bool) -> None:
        writer, (position, best) = self.writer, (state.name for state in self.states)
        writer.assign(best, writer.reduce(lanes[1], COMBINERS[self._kind]))
        writer.assign(position, writer.reduce(self._if_held(lanes[1], best, lanes[0]), "minimum"))


class OnlineSoftmax(Reducer):
    """`amax(x)` and its `exp_sum`s at once.

    A lane sums `exp(x - base)`. Moving the base rescales the sum, which rounds, so it moves only
    when an element is well above it: the earlier roundings then fade rather than add up.
    """

    def __init__(self, writer: Writer, peak: int, sums: Sequence[int]) -> None:
        super().__init__(writer, peak)
        type = self.states[0].type
        self.positions += sums
        self.operands += [weight for total in sums for weight in writer.body[total].args[1:]]
        self.states += [LoopState(f"sum_{total}", type, 0) for total in sums]
        self.aids = [LoopState(f"lost_{total}", type, 0) for total in sums]
        self.aids.append(LoopState(f"base_{sums[0]}", type, -math.inf))

    def update(self, lanes: list[str], fold: LaneLayout) -> None:
        peak, *totals = lanes[: len(self.states)]
        *losses, base = lanes[len(self.states) :]
        assign = self.writer.assign

        def define(name: str, code: str) -> str:
            return self.writer.define(f"{name}_{self.positions[0]}", code).code

        new = define("elements", fold.spread(self.element(fold.tile)))
        top = define("top", fold.combine(new, "maximum"))
        moved = define("moved", f"tl.where({top} > {base} + 1.0, {top}, {base})")
        scale = define("scale", f"libdevice.exp(gap({base}, {moved}))")
        # While every element is -inf, the sum stays 0.
        origin = define("origin", f'tl.where({moved} == float("-inf"), 0.0, {moved})')
        # The short exponential errs by as much as the subtraction before it has already.
        exp = "tl.exp" if self.states[0].type is Type.FLOAT32 else "libdevice.exp"
        powers = f"{exp}({new} - {origin})"
        if len(totals) > 1:
            powers = define("powers", powers)
        for position, state, total, lost in zip(
            self.positions[1:], self.states[1:], totals, losses
        ):
            weights = (
                self._masked(w, state, fold.tile) for w in self.writer.body[position].args[1:]
            )
            part = define(
                "part", fold.combine(" * ".join([powers, *map(fold.spread, weights)]), "add")
            )
            scaled = f"{total} * {scale}, {lost} * {scale}"
            assign(f"{total}, {lost}", f"add_compensated({scaled}, {part})")
        assign(base, moved)
        assign(peak, f"maximum({peak}, {top})")

    def merge(self, lanes: list[str], final: bool) -> None:
        writer, (peaks, *totals) = self.writer, lanes[: len(self.states)]
        # A partial result is relative to its own maximum.
        bases = lanes[-1] if len(lanes) > len(self.states) else peaks
        peak, *sums = (state.name for state in self.states)
        writer.assign(peak, writer.reduce(peaks, "maximum"))
        # An infinite maximum makes the sum NaN, but only if it is the whole row's.
        distance = f"{bases} - {peak}" if final else f"gap({bases}, {peak})"
        for name, total in zip(sums, totals):
            code = writer.reduce(f"{total} * libdevice.exp({distance})", "add")
            if final and writer.row_length:
                code = f"tl.where({writer.row_length.code} > 0, {code}, 0.0)"
            writer.assign(name, code)
