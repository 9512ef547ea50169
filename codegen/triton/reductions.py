"""Reductions as states that can be updated by an element, and merged along the inner dimension.

One merge serves for the lanes of a tile and for the partial results of a split reduction.
"""

import math
from typing import NamedTuple

from codegen.kernel.ir import Type
from codegen.triton.primitives import COMBINERS, OPERATORS, identity, literal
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

    def element(self) -> str:
        """The operand, with the identity in the lanes past the end."""
        code = self.writer.values[self.operand].code + ".to(tl.int32)" * self._is_bool
        state = self.states[0]
        return f"tl.where(inner_mask, {code}, {literal(state.initial, state.type)})"

    def update(self, lanes: list[str]) -> None:
        operator = OPERATORS.get({"sum": "add", "prod": "mul"}.get(self._kind, ""))
        if operator:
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
    """`amax(x)` and `sum(exp(x - amax(x)))` at once: the sum is rescaled as the maximum grows."""

    def __init__(self, writer: Writer, peak: int, total: int) -> None:
        super().__init__(writer, peak)
        type = self.states[0].type
        self.positions.append(total)
        self.states = [State(f"amax_{peak}", type, -math.inf), State(f"sum_{total}", type, 0)]

    def update(self, lanes: list[str]) -> None:
        peak, total = lanes
        assign, suffix = self.writer.assign, self.positions[0]
        new = assign(f"element_{suffix}", self.element()).code
        # One of the two exponentials of the usual form is always 1.
        ratio = assign(f"ratio_{suffix}", f"libdevice.exp(-tl.abs(gap({new}, {peak})))").code
        assign(total, f"tl.where({new} > {peak}, {total} * {ratio} + 1.0, {total} + {ratio})")
        assign(peak, f"maximum({peak}, {new})")

    def merge(self, lanes: list[str], final: bool) -> None:
        peaks, totals = lanes
        peak, total = (state.name for state in self.states)
        self.writer.assign(peak, self.writer.reduce(peaks, "maximum"))
        # An infinite maximum makes the sum NaN, but only if it is the whole row's.
        distance = f"{peaks} - {peak}" if final else f"gap({peaks}, {peak})"
        self.writer.assign(
            total, self.writer.reduce(f"{totals} * libdevice.exp({distance})", "add")
        )
