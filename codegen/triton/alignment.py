"""Which arguments must be aligned for a kernel's accesses to be 16 bytes wide.

This only chooses what to test. Triton is told no more than what a call was tested for, and draws
its own conclusions, so a mistake here can cost speed but not correctness.
"""

import itertools
from collections.abc import Iterable, Sequence
from functools import cache, partial
from typing import NamedTuple

from codegen.kernel.analysis import Analysis, Stride

VECTOR_BYTES = 16

Needs = frozenset[int] | None
"""The size parameters that must be multiples of the vector length, or None if nothing will do."""


class Alignment(NamedTuple):
    """What a variant may assume: the divisor of some pointers, in bytes, and of some sizes."""

    pointers: dict[int, int]
    sizes: dict[int, int]


def vector_length(analysis: Analysis, lanes: Sequence[int]) -> int:
    """Elements in one access. A mask of bytes beside wider data does not set the length."""
    kernel = analysis.kernel
    widths = {
        kernel.pointers[pointer_of(analysis, access)].dtype.itemsize
        for access in analysis.find("load", "store")
        if any(analysis.stride(access, axis) is Stride.UNIT for axis in lanes)
    }
    return VECTOR_BYTES // min(widths - {1} or widths, default=4)


def pointer_of(analysis: Analysis, access: int) -> int:
    return analysis.kernel.body[access].pointer


def alignment_levels(analysis: Analysis, lanes: Sequence[int]) -> list[Alignment]:
    """Up to three sets of assumptions, each stronger than the last, about vectors along `lanes`.

    The first is empty. The middle one leaves out the accesses that a pad or a cat cuts along the
    vector, which are often misaligned when all the others are not.
    """
    kernel = analysis.kernel
    length = vector_length(analysis, lanes)
    whole: list[tuple[int, frozenset[int]]] = []
    cut: list[tuple[int, frozenset[int]]] = []
    for axis in lanes:
        vectors = _Vectors(analysis, axis, length)
        for access in analysis.find("load", "store"):
            instr = kernel.body[access]
            if instr.op == "store" and instr.store.accumulate:
                continue
            masks = instr.args[1 if instr.op == "load" else 2 :]
            needs = _union([vectors.run[instr.args[0]], *(vectors.uniform[m] for m in masks)])
            if needs is not None:
                group = cut if any(vectors.varies(m) for m in masks) else whole
                group.append((pointer_of(analysis, access), needs | {axis}))

    levels = [Alignment({}, {})]
    for accesses in (whole, whole + cut):
        level = Alignment(
            {p: min(VECTOR_BYTES, length * kernel.pointers[p].dtype.itemsize) for p, _ in accesses},
            {size: length for _, needs in accesses for size in sorted(needs)},
        )
        if level != levels[-1]:
            levels.append(level)
    return levels


def operand_alignments(
    analysis: Analysis, lanes: Sequence[int], operands: Sequence[int], others: Sequence[int]
) -> list[Alignment]:
    """The same for a kernel that multiplies tiles, where each access has vectors of its own length.

    The middle level covers the loads of the `operands` alone, since they are most of the traffic.
    """
    body, pointers = analysis.kernel.body, analysis.kernel.pointers
    vectors_of = cache(partial(_Vectors, analysis))
    levels = [Alignment({}, {})]
    for accesses, takes_cut in ((operands, False), ([*operands, *others], True)):
        level = Alignment({}, {})
        for access, axis in itertools.product(accesses, lanes):
            instr = body[access]
            length = VECTOR_BYTES // pointers[instr.pointer].dtype.itemsize
            vectors, masks = vectors_of(axis, length), instr.args[1 if instr.op == "load" else 2 :]
            needs = _union([vectors.run[instr.args[0]], *(vectors.uniform[m] for m in masks)])
            if needs is not None and (takes_cut or not any(map(vectors.varies, masks))):
                level.pointers[instr.pointer] = VECTOR_BYTES
                for size in sorted(needs | {axis}):
                    level.sizes[size] = max(length, level.sizes.get(size, 1))
        if level != levels[-1]:
            levels.append(level)
    return levels


def _union(needs: Iterable[Needs]) -> Needs:
    result: frozenset[int] = frozenset()
    for sizes in needs:
        if sizes is None:
            return None
        result |= sizes
    return result


class _Vectors:
    """How each value behaves over an aligned group of `length` points along `axis`."""

    def __init__(self, analysis: Analysis, axis: int, length: int) -> None:
        self._analysis, self._axis, self._length = analysis, axis, length
        self.multiple: list[Needs] = []
        """What makes it one multiple of the length."""
        self.run: list[Needs] = []
        """What makes it count up from a multiple of the length."""
        self.uniform: list[Needs] = []
        """What makes it the same at every point."""
        for position in range(len(analysis.kernel.body)):
            varies = self.varies(position)
            self.multiple.append(None if varies else self._multiple(position))
            self.run.append(self._run(position) if varies else None)
            self.uniform.append(self._uniform(position) if varies else frozenset())

    def varies(self, position: int) -> bool:
        return self._analysis.varies(position, self._axis)

    def _multiple(self, position: int) -> Needs:
        instr = self._analysis.kernel.body[position]
        match instr.op:
            case "size":
                return frozenset({instr.number})
            case "const" if isinstance(instr.attr, int) and instr.attr % self._length == 0:
                return frozenset()
            case "affine":
                return self._sum(instr.args)
        return None

    def _run(self, position: int) -> Needs:
        instr = self._analysis.kernel.body[position]
        if instr.op == "affine" and sum(map(self.varies, instr.args)) == 1:
            return self._sum(instr.args)
        return frozenset() if instr.op == "axis" else None

    def _sum(self, args: tuple[int, ...]) -> Needs:
        needs = [self.multiple[args[0]]]
        for term, factor in zip(args[1::2], args[2::2]):
            step = self._analysis.kernel.body[factor]
            if self.varies(term):
                needs.append(self.run[term] if (step.op, step.attr) == ("const", 1) else None)
            else:
                needs.append(self.multiple[term if self.multiple[factor] is None else factor])
        return _union(needs)

    def _uniform(self, position: int) -> Needs:
        instr = self._analysis.kernel.body[position]
        if instr.op == "within":
            return _union([self.run[instr.args[0]], self.multiple[instr.args[1]]])
        if instr.op in ("bitwise_and", "bitwise_or", "bitwise_not"):
            return _union(self.uniform[arg] for arg in instr.args)
        return None
