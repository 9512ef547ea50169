"""No reduction: the threads share the elements, and vectors run along the last axis."""

from collections.abc import Sequence

from codegen.cpu.frame import Frame, product
from codegen.cpu.llvm import Function, Value
from codegen.cpu.sweep import Sweep


class Pointwise:
    def units(self, f: Function, extents: Sequence[Value]) -> None:
        return None

    def room(self, f: Function, extents: Sequence[Value]) -> int:
        return 0

    def write(self, frame: Frame) -> None:
        axes, effects = range(frame.kernel.outer), frame.analysis.epilogue
        frame.hoist(frame.scope, effects)
        start, stop = frame.share(product(frame.f, frame.extents), multiple=frame.width)
        with frame.spans(frame.scope, axes, start, stop) as (scope, low, high):
            Sweep(frame, scope, axes[-1], effects).run(low, high)
