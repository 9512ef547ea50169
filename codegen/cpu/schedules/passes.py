"""The sweep of one pass of a reduction, with the values that it keeps or reads back."""

from collections.abc import Mapping, Sequence
from functools import partial

from codegen.cpu.access import Linear, Step
from codegen.cpu.blocks import Block
from codegen.cpu.frame import ZERO, Frame, Scope
from codegen.cpu.llvm import Register
from codegen.cpu.reuse import Kept, pass_roots
from codegen.cpu.sweep import Hook, Sweep
from codegen.kernel.ir import Type


class PassSweep:
    def __init__(
        self,
        frame: Frame,
        number: int,
        kept: Mapping[int, Kept],
        scratch_rows: Mapping[int, Register],
        roots: Sequence[int] | None = None,
    ) -> None:
        """`roots` stand in for what the pass reduces and stores."""
        self.frame, self.kept, self.scratch_rows = frame, kept, scratch_rows
        self.saved = [value for value, how in kept.items() if how.saved_in == number]
        self.leaves: dict[int, Hook] = {
            value: partial(self._read, value)
            for value, how in kept.items()
            if number in how.read_in
        }
        stores = (kept[value].store for value in (*self.saved, *self.leaves))
        addresses = [frame.body[store].args[0] for store in stores if store is not None]
        self.roots = [*(roots or pass_roots(frame.analysis, number)), *self.saved, *addresses]

    def _place(self, value: int, step: Step) -> tuple[Register, Register | Linear, Type]:
        frame, store = self.frame, self.kept[value].store
        if store is None:
            return self.scratch_rows[value], Linear(ZERO, 1), frame.body[value].type
        pointer, type = frame.tensor(frame.body[store].pointer)
        return pointer, step.values[frame.body[store].args[0]], type

    def _read(self, value: int, step: Step) -> Register:
        return step.load(*self._place(value, step))

    def save(self, step: Step) -> None:
        for value in self.saved:
            step.store(*self._place(value, step), step.get(value))

    def sweep(
        self,
        scope: Scope,
        axis: int,
        leaves: Mapping[int, Hook],
        scans: Mapping[int, Hook],
    ) -> Sweep:
        leaves = {**leaves, **self.leaves}
        width = 0 if scans else self.frame.width_for(axis, self.roots, leaves)
        return Sweep(self.frame, scope, axis, self.roots, leaves, scans, width)

    def block(self, scope: Scope, axes: tuple[int, int], leaves: Mapping[int, Hook]) -> Block:
        varies = self.frame.analysis.varies
        leaves = {**leaves, **{p: read for p, read in self.leaves.items() if varies(p, axes[0])}}
        width = self.frame.width_for(axes[1], self.roots, leaves)
        return Block(self.frame, scope, axes, self.roots, leaves, width)
