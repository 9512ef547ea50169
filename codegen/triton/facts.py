"""The tuning facts of a call, as Python over its arguments."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from codegen.kernel.ir import Kernel, Type
from codegen.target import Arguments, Fact
from codegen.triton.alignment import Alignment
from codegen.triton.schedule import SHORT, Family

INDEX_LIMIT = 2**31 - 2**24
"""Leaves room for the lanes of a tile, and the step of a loop, past the end of an axis."""
_LONGEST_BOUND = 2000


class Choice(NamedTuple):
    """A variant, by the names of its facts."""

    bucket: int
    alignment: int
    wide: int


def facts(family: Family, arguments: Arguments) -> tuple[Fact, ...]:
    kernel = family.analysis.kernel
    extents = [_atom(size) for size in arguments.sizes[: kernel.outer + kernel.inner]]
    outer, inner = product(extents[: kernel.outer]), product(extents[kernel.outer :])

    long = [f"{extents[axis]} > {SHORT}" for axis in family.lanes]
    tests = [" and ".join([*long, _aligned(level, arguments)]) for level in family.alignments[1:]]
    alignment = "0"
    for level, test in enumerate(tests, 1):
        alignment = f"{level} if {test} else {alignment}"

    names = {"outer": outer, "inner": inner, "aligned": tests[0] if tests else "False"}
    if family.peel:
        in_phase = family.peel.in_phase(family.analysis, arguments)
        names["peels"] = f"not ({names['aligned']}) and {in_phase}"
    *conditional, general = family.buckets
    cases = [f"{b.label} if {b.condition.format(*extents, **names)} else " for b in conditional]
    return (
        Fact(family.fact, "".join(cases) + str(general.label)),
        Fact("16-byte alignment", alignment),
        Fact("64-bit indices", _wide(kernel, arguments.sizes, [outer, inner])),
    )


def product(factors: Iterable[str]) -> str:
    return " * ".join(factor for factor in factors if factor != "1") or "1"


def _atom(code: str) -> str:
    return code if code.isidentifier() or code.isdigit() else f"({code})"


def _aligned(level: Alignment, arguments: Arguments) -> str:
    tests = [f"{_atom(arguments.pointers[p])} % {n} == 0" for p, n in level.pointers.items()]
    tests += [f"{_atom(arguments.sizes[s])} % {n} == 0" for s, n in level.sizes.items()]
    return " and ".join(dict.fromkeys(tests))


def _wide(kernel: Kernel, sizes: Sequence[str], counts: list[str]) -> str:
    bounds = magnitudes(kernel, sizes)
    if bounds is None:
        return "1"
    # An affine value's bound covers its operands' too.
    covered = {arg for instr in kernel.body if instr.op == "affine" for arg in instr.args}
    covered |= {
        position
        for position, instr in enumerate(kernel.body)
        if instr.op == "axis" or (instr.op == "size" and instr.attr < kernel.outer + kernel.inner)
    }
    tested = [*counts, *(bound for position, bound in bounds.items() if position not in covered)]
    if any(bound.isdigit() and int(bound) >= INDEX_LIMIT for bound in tested):
        return "1"
    tests = [f"{bound} < {INDEX_LIMIT}" for bound in dict.fromkeys(tested) if not bound.isdigit()]
    return f"0 if {' and '.join(tests)} else 1" if tests else "0"


def magnitudes(kernel: Kernel, sizes: Sequence[str]) -> dict[int, str] | None:
    """For each index value, Python for a bound on its magnitude; None if one has no such bound.

    An index read from data counts as 1: it has 64 bits in every variant, and so has its sum.
    """
    bounds: dict[int, str] = {}
    for position, instr in enumerate(kernel.body):
        if instr.type is not Type.INDEX:
            continue
        operands = [bounds[arg] for arg in instr.args if arg in bounds]
        match instr.op:
            case "axis":
                bound = _atom(sizes[instr.attr])
            case "size":
                size = _atom(sizes[instr.attr])
                positive = size.isdigit() or instr.attr < kernel.outer + kernel.inner
                # Never 0, so that a product is at least each of its factors.
                bound = (
                    size if positive and size != "0" else f"({size} if {size} > 0 else 1 - {size})"
                )
            case "const":
                bound = str(abs(instr.attr))
            case "affine":
                pairs = zip(operands[1::2], operands[2::2])
                terms = [operands[0], *(product(f for f in pair if f != "0") for pair in pairs)]
                bound = _atom(" + ".join(term for term in terms if term != "0") or "0")
            case "quotient" | "where" | "add" | "sub" | "neg" | "minimum" | "maximum":
                bound = _atom(" + ".join(operands))
            case "cast":
                bound = "1"
            case _:
                return None
        if len(bound) > _LONGEST_BOUND:
            return None
        bounds[position] = bound
    return bounds
