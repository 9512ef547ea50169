"""A store whose address depends on data. The threads share an axis along which the address moves
by itself, so no two write one element, and each keeps the order of its own writes."""

from contextlib import ExitStack

from codegen.cpu.frame import ZERO, Frame
from codegen.cpu.schedules.pointwise import Pointwise
from codegen.cpu.sweep import Sweep
from codegen.kernel.analysis import Analysis


def unscattered_axis(analysis: Analysis) -> int | None:
    """The first such axis that all the scattered stores have, in a kernel with one loop."""
    kernel = analysis.kernel
    body, shared = kernel.body, set(kernel.outer_axes)
    if not analysis.scatters or len(kernel.loops) != 1:
        return None
    for store in (body[p] for p in analysis.find("store") if body[p].store.scattered):
        address = body[store.args[0]]
        terms = [body[term] for term in address.args[1::2]] if address.op == "affine" else []
        shared &= {term.number for term in terms if term.op == "axis"}
    return min(shared, default=None)


class Scatters(Pointwise):
    def __init__(self, shared: int) -> None:
        self.shared = shared

    def write(self, frame: Frame) -> None:
        f, effects, last = frame.f, frame.analysis.epilogue, frame.kernel.outer - 1
        frame.hoist(frame.scope, effects)
        own = frame.share(
            frame.extents[self.shared], None, frame.width if self.shared == last else 1
        )
        ranges = [own if a == self.shared else (ZERO, n) for a, n in enumerate(frame.extents)]
        with ExitStack() as loops:
            at = [loops.enter_context(f.loop(*bounds, hint="row")) for bounds in ranges[:-1]]
            Sweep(frame, frame.bind(frame.scope, range(last), at), last, effects).run(*ranges[-1])
