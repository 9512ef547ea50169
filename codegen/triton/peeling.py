"""Rows that do not start or end on a 16-byte boundary.

A program can peel off the few elements at each end of such a row, and move the rest as vectors.
That helps all of its accesses only if they are *in phase*: equally far from a boundary, in every
row. Unlike a mistake in `alignment.py`, one here would be a misaligned access.
"""

from typing import NamedTuple

from codegen.kernel.analysis import Analysis
from codegen.target import Arguments
from codegen.triton.alignment import VECTOR_BYTES, pointer_of
from concretize.symbolic.expr import Expr, constant


class Peel(NamedTuple):
    axis: int
    length: int
    """Elements in a vector."""
    accesses: tuple[int, ...]
    """The loads and stores that are vectors between the ends. The first says where those are."""

    def access_bytes(self, analysis: Analysis, access: int) -> int:
        return min(VECTOR_BYTES, self.length * _itemsize(analysis, access))

    def in_phase(self, analysis: Analysis, arguments: Arguments[Expr]) -> list[Expr]:
        """Tests that all hold if a call's accesses are in phase."""

        def phases(access: int) -> dict[int | None, Expr]:
            """Each part of its address, in elements: the pointer, and the factor of each term."""
            pointer = arguments.pointers[pointer_of(analysis, access)]
            parts: dict[int | None, Expr] = {None: pointer // _itemsize(analysis, access)}
            for term, position in _terms(analysis, access).items():
                factor = analysis.kernel.body[position]
                is_size = factor.op == "size"
                parts[term] = arguments.sizes[factor.number] if is_size else constant(factor.number)
            return parts

        first, tests, zero = phases(self.accesses[0]), [], constant(0)
        for access in self.accesses[1:]:
            own = phases(access)
            period = self.access_bytes(analysis, access) // _itemsize(analysis, access)
            pairs = ((own.get(part, zero), first.get(part, zero)) for part in own | first)
            tests += [((a - b) % period).eq(0) for a, b in pairs if a is not b]
        return tests


def _itemsize(analysis: Analysis, access: int) -> int:
    return analysis.kernel.pointers[pointer_of(analysis, access)].dtype.itemsize


def _terms(analysis: Analysis, access: int) -> dict[int, int]:
    """The factor of each term of an address. Its offset is part of the pointer."""
    body = analysis.kernel.body
    args = body[body[access].args[0]].args
    return dict(zip(args[1::2], args[2::2]))


def _runs_along(analysis: Analysis, access: int, axis: int) -> bool:
    """Whether a row is one run of memory, whose start is known before any pass."""
    body, bit = analysis.kernel.body, 1 << axis
    instr = body[access]
    address = body[instr.args[0]]
    masks = instr.args[1 if instr.op == "load" else 2 :]
    if address.op != "affine" or body[address.args[0]][::3] != ("const", 0):
        return False
    moving = [
        (body[term].op, body[factor].op, body[factor].attr)
        for term, factor in _terms(analysis, access).items()
        if analysis.axes[term] & bit
    ]
    return (
        moving == [("axis", "const", 1)]
        and not analysis.depth[instr.args[0]]
        and not any(analysis.axes[mask] & bit for mask in masks)
        and not (instr.op == "store" and instr.store.accumulate)
    )


def find_peel(analysis: Analysis, axis: int, length: int) -> Peel | None:
    """None unless every access that takes a new element at each point can be a vector. The others,
    such as a bias, stay narrow: they come from the cache."""
    kernel = analysis.kernel
    if kernel.inner > 1 or not kernel.is_flat or analysis.find("scan"):
        return None
    spans = {p: analysis.axes[kernel.body[p].args[0]] for p in analysis.find("load", "store")}
    along = {p: span.bit_count() for p, span in spans.items() if span >> axis & 1}
    large = [p for p, count in along.items() if count == max(along.values())]
    if not all(_runs_along(analysis, access, axis) for access in large):
        return None
    # Rows add in different orders, so they would disagree about a sum that they all repeat.
    row = spans[large[0]] & ~analysis.inner_axes if large else 0
    if any(analysis.axes[reduction] != row for reduction in analysis.reductions):
        return None
    leaders = [p for p in large if _itemsize(analysis, p) * length == VECTOR_BYTES]
    if not leaders:
        return None
    return Peel(axis, length, tuple(dict.fromkeys([leaders[0], *large])))
