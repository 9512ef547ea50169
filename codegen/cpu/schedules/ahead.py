"""Keeps memory busy through all the passes over a row.

The first pass waits for memory while the later ones, which find the row in cache, leave it idle. So
the last fetches the next row, and the one before it fetches what the last will write.
"""

from codegen.cpu.access import Step
from codegen.cpu.frame import ZERO, Frame, Scope
from codegen.cpu.llvm import Register
from codegen.cpu.primitives import IN_MEMORY
from codegen.cpu.reuse import pass_roots
from codegen.kernel.analysis import Analysis, Stride

_ARITHMETIC = ("const", "size", "scalar", "axis", "affine", "quotient")
_MOST_STREAMS = 4


def _streams(analysis: Analysis, number: int) -> list[int]:
    """The accesses of a pass that walk another stretch of memory in each row. Their addresses take
    no load, so that of a row past the last is safe to compute."""
    kernel, body = analysis.kernel, analysis.kernel.body
    return [
        position
        for position in analysis.needed(pass_roots(analysis, number))
        if body[position].op in ("load", "store")
        and not (body[position].op == "store" and body[position].store.partial)
        and analysis.stride(position, kernel.outer) is Stride.UNIT
        and analysis.varies(body[position].args[0], kernel.outer - 1)
        and all(body[p].op in _ARITHMETIC for p in analysis.needed(body[position].args[:1]))
    ]


def _wanted(analysis: Analysis, number: int) -> tuple[list[int], int]:
    """The accesses that a pass fetches for, and how many rows ahead."""
    kernel, last = analysis.kernel, len(analysis.passes) - 1
    if not (kernel.outer and kernel.inner == 1 and last and number >= last - 1):
        return [], 0
    first = _streams(analysis, 0)
    if number == last:
        return first, 1
    return [access for access in _streams(analysis, last) if access not in first], 0


class Ahead:
    """What one pass over the row of `scope` fetches."""

    def __init__(self, frame: Frame, scope: Scope, number: int) -> None:
        self.f, outer = frame.f, frame.kernel.outer
        self.starts: list[tuple[Register, str]] = []
        accesses, rows = _wanted(frame.analysis, number)
        for access in accesses[:_MOST_STREAMS]:
            at = [scope.get(frame.axis_values.get(axis, -1), ZERO) for axis in range(outer)]
            row = frame.bind(
                frame.scope, range(outer + 1), [*at[:-1], self.f.add(at[-1], rows), ZERO]
            )
            instr = frame.body[access]
            frame.hoist(row, instr.args[:1])
            pointer, type = frame.tensor(instr.pointer)
            element = IN_MEMORY[type]
            self.starts.append((self.f.offset(pointer, element, row[instr.args[0]]), element))

    def fetch(self, step: Step) -> None:
        for start, element in self.starts:
            self.f.prefetch(self.f.offset(start, element, step.position), nearest=True)
