"""The tuning facts of a call, as expressions over its arguments."""

from collections.abc import Sequence
from typing import NamedTuple

from codegen.kernel.ir import Kernel, Type
from codegen.target import Arguments, Fact
from codegen.triton.alignment import Alignment
from codegen.triton.schedule import (
    ALIGNED,
    PEELS,
    SHORT,
    SweepFamily,
    extent,
    inner_points,
    outer_points,
)
from concretize.symbolic.expr import FALSE, Expr, all_of, constant, product, substitute, where

INDEX_LIMIT = 2**31 - 2**24
"""Leaves room for the lanes of a tile, and the step of a loop, past the end of an axis."""
_LARGEST_BOUND = 200
"""In operands, when written out. A chain of reshapes doubles it at each step."""


class SweepChoice(NamedTuple):
    """A variant, by the names of its facts."""

    bucket: int
    alignment: int
    wide: int


def facts(family: SweepFamily, arguments: Arguments[Expr]) -> tuple[Fact, ...]:
    kernel = family.analysis.kernel
    partials = (constant(0),) * (len(kernel.pointers) - len(arguments.pointers))
    arguments = arguments._replace(pointers=arguments.pointers + partials)
    extents = arguments.sizes[: kernel.outer + kernel.inner]
    outer, inner = product(extents[: kernel.outer]), product(extents[kernel.outer :])

    nested = arguments.sizes[len(extents) : kernel.rank]

    long = [extents[axis] > SHORT for axis in family.lanes]
    tests = [all_of([*long, *_aligned(level, arguments)]) for level in family.alignments[1:2]]
    measures = {extent(axis): size for axis, size in enumerate(extents)}
    measures |= {outer_points: outer, inner_points: inner, ALIGNED: tests[0] if tests else FALSE}
    if family.peel:
        measures[PEELS] = all_of(
            [~measures[ALIGNED], *family.peel.in_phase(family.analysis, arguments)]
        )
    return (
        Fact(family.fact, *substitute([family.label], measures)),
        alignment_fact(family.alignments, arguments, long),
        index_fact(kernel, arguments.sizes, [outer, inner, *nested]),
    )


def alignment_fact(
    levels: Sequence[Alignment], arguments: Arguments[Expr], also: Sequence[Expr] = ()
) -> Fact:
    """The highest level that a call meets. All but the first `also` need these tests to hold."""
    highest = constant(0)
    for number, level in enumerate(levels[1:], 1):
        highest = where(all_of([*also, *_aligned(level, arguments)]), number, highest)
    return Fact("16-byte alignment", highest)


def index_fact(kernel: Kernel, sizes: Sequence[Expr], counts: list[Expr]) -> Fact:
    """`counts` are the numbers of points in the kernel's loops."""
    return Fact("64-bit indices", _wide(kernel, sizes, counts))


def _aligned(level: Alignment, arguments: Arguments[Expr]) -> list[Expr]:
    tests = [(arguments.pointers[p] % n).eq(0) for p, n in level.pointers.items()]
    return tests + [(arguments.sizes[s] % n).eq(0) for s, n in level.sizes.items()]


def _wide(kernel: Kernel, sizes: Sequence[Expr], counts: list[Expr]) -> Expr:
    bounds = magnitudes(kernel, sizes)
    if bounds is None:
        return constant(1)
    # An affine value's bound covers its operands' too.
    covered = {arg for instr in kernel.body if instr.op == "affine" for arg in instr.args}
    covered |= {
        position
        for position, instr in enumerate(kernel.body)
        if instr.op in ("axis", "size") and instr.number < kernel.outer + kernel.inner
    }
    tested = [*counts, *(bound for position, bound in bounds.items() if position not in covered)]
    return where(all_of(bound < INDEX_LIMIT for bound in tested), 0, 1)


def magnitudes(kernel: Kernel, sizes: Sequence[Expr]) -> dict[int, Expr] | None:
    """For each index value, a bound on its magnitude; None if one has no such bound.

    An index read from data counts as 1: it has 64 bits in every variant, and so has its sum.
    """
    bounds: dict[int, Expr] = {}
    lengths: dict[int, int] = {}
    for position, instr in enumerate(kernel.body):
        if instr.type is not Type.INDEX:
            continue
        operands = [bounds[arg] for arg in instr.args if arg in bounds]
        match instr.op:
            case "axis":
                bound = sizes[instr.number]
            case "part":
                bound = product(sizes[: kernel.outer])
            case "size":
                bound = sizes[instr.number]
                if instr.number >= kernel.rank:
                    # Never 0, so that a product is at least each of its factors.
                    bound = where(bound > 0, bound, 1 - bound)
            case "const":
                bound = constant(abs(instr.number))
            case "affine":
                pairs = zip(operands[1::2], operands[2::2])
                terms = (
                    product(factor for factor in pair if factor.integer != 0) for pair in pairs
                )
                bound = sum(terms, operands[0])
            case "quotient" | "where" | "add" | "sub" | "neg" | "minimum" | "maximum":
                bound = sum(operands, constant(0))
            case "cast":
                bound = constant(1)
            case _:
                return None
        lengths[position] = sum(lengths.get(arg, 0) for arg in instr.args) or 1
        if lengths[position] > _LARGEST_BOUND:
            return None
        bounds[position] = bound
    return bounds
