"""Reductions as states that can be updated by an element, and merged along the inner dimension.

One merge serves for the lanes of a tile and for the partial results of a split reduction. It adds
as a tree, but a lane of a loop adds one element after another, so there a float sum is compensated.
"""

import math
from typing import NamedTuple

from codegen.kernel.ir import Type, identity
from codegen.triton.primitives import COMBINERS, OPERATORS, literal
from codegen.triton.writer import Value, Writer


class State(NamedTuple):
    name: str
    type: Type
    initial: int | float


class Reduction:
    """A sum, a product, a maximum or a minimum."""

    def __init__(self, writer: Writer, position: int) -> None:
        instr = writer.body[position]
        self.writer = writer
        self.positions = [position]
        self.operand = instr.args[0]
        self._kind = instr.attr
        self._is_bool = instr.type is Type.BOOL
        type = Type.INT32 if self._is_bool else writer.type_of(position)
        initial = identity(instr.attr, Type.BOOL if self._is_bool else type)
        self.states = [State(f"{instr.attr}_{position}", type, initial)]
        compensates = instr.attr == "sum" and type.is_float
        self.aids = [State(f"lost_{position}", type, 0)] if compensates else []
        """What each lane of a loop keeps besides the states."""

    def element(self) -> str:
        """The operand, with the identity in the lanes past the end."""
        code = self.writer.values[self.operand].code + ".to(tl.int32)" * self._is_bool
        state = self.states[0]
        return f"tl.where(inner_mask, {code}, {literal(state.initial, state.type)})"

    def update(self, lanes: list[str]) -> None:
        operator = OPERATORS.get({"sum": "add", "prod": "mul"}.get(self._kind, ""))
        if self.aids:
            both = ", ".join(lanes)
            self.writer.assign(both, f"add_compensated({both}, {self.element()})")
        elif operator:
            self.writer.line(f"{lanes[0]} {operator}= {self.element()}")
        else:
            self.writer.assign(lanes[0], f"{COMBINERS[self._kind]}({lanes[0]}, {self.element()})")

    def merge(self, lanes: list[str], final: bool) -> None:
        """Assigns each state's name. Unless `final`, the states will be merged again."""
        code = self.writer.reduce(lanes[0], COMBINERS[self._kind])
        self.writer.assign(self.states[0].name, code + " != 0" * (final and self._is_bool))

    def publish(self) -> None:
        for position, state in zip(self.positions, self.states):
            self.writer.values[position] = Value(state.name, self.writer.reduced)


class OnlineSoftmax(Reduction):
    """`amax(x)` and `sum(exp(x - amax(x)))` at once.

    A lane sums `exp(x - base)`. Moving the base rescales the sum, which rounds, so it moves only
    when an element is well above it: the earlier roundings then fade rather than add up.
    """

    def __init__(self, writer: Writer, peak: int, total: int) -> None:
        super().__init__(writer, peak)
        type = self.states[0].type
        self.positions.append(total)
        self.states = [State(f"amax_{peak}", type, -math.inf), State(f"sum_{total}", type, 0)]
        self.aids = [State(f"lost_{total}", type, 0), State(f"base_{total}", type, -math.inf)]

    def update(self, lanes: list[str]) -> None:
        peak, total, lost, base = lanes
        assign, suffix = self.writer.assign, self.positions[0]
        new = assign(f"element_{suffix}", self.element()).code
        rise = assign(f"rise_{suffix}", f"gap({new}, {base})").code
        moves = assign(f"moves_{suffix}", f"{rise} > 1.0").code
        # One of the two exponentials of the usual form is always 1.
        ratio = assign(f"ratio_{suffix}", f"libdevice.exp(tl.where({moves}, -{rise}, {rise}))").code
        scale = assign(f"scale_{suffix}", f"tl.where({moves}, {ratio}, 1.0)").code
        term = assign(f"term_{suffix}", f"tl.where({moves}, 1.0, {ratio})").code
        assign(f"{total}, {lost}", f"add_compensated({total} * {scale}, {lost} * {scale}, {term})")
        assign(base, f"tl.where({moves}, {new}, {base})")
        assign(peak, f"maximum({peak}, {new})")

    def merge(self, lanes: list[str], final: bool) -> None:
        peaks, totals, *aids = lanes
        bases = aids[-1] if aids else peaks  # a partial result is relative to its own maximum
        peak, total = (state.name for state in self.states)
        self.writer.assign(peak, self.writer.reduce(peaks, "maximum"))
        # An infinite maximum makes the sum NaN, but only if it is the whole row's.
        distance = f"{bases} - {peak}" if final else f"gap({bases}, {peak})"
        self.writer.assign(
            total, self.writer.reduce(f"{totals} * libdevice.exp({distance})", "add")
        )
