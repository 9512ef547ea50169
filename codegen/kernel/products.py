"""Kernels whose reductions are `dot`s, seen as matrix products."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from codegen.kernel.analysis import Analysis, Stride, bit_set
from codegen.kernel.builder import BodyBuilder
from codegen.kernel.ir import Axes, Instr, Kernel, Type


def is_dot(instr: Instr) -> bool:
    return instr.op == "reduce" and instr.reduction.kind == "dot"


def as_sums(kernel: Kernel) -> Kernel:
    """With each `dot` as the sum of a `mul`, which any schedule can run."""
    if not any(map(is_dot, kernel.body)):
        return kernel
    builder, moved = BodyBuilder(), dict[int, int]()
    for position, instr in enumerate(kernel.body):
        if is_dot(instr):
            term = builder.add("mul", instr.type, *(moved[arg] for arg in instr.args))
            total = instr.reduction._replace(kind="sum")
            moved[position] = builder.add("reduce", instr.type, term, attr=total)
        else:
            moved[position] = builder.copy(instr, moved)
    return replace(kernel, loops=kernel.loops_with(moved), body=builder.body)


class Dot(NamedTuple):
    position: int
    left: int
    """The operand that varies along the rows."""
    right: int


@dataclass(frozen=True)
class Products:
    """For each point of `batch`, matrices of `rows` by `columns`, each a sum over `depth`."""

    analysis: Analysis
    dots: tuple[Dot, ...]
    batch: Axes
    rows: Axes
    columns: Axes
    summed: Axes

    @staticmethod
    def of(analysis: Analysis) -> "Products | None":
        """None unless all that the inner loop does is `dot`s that have rows or columns. The
        columns have the last outer axis where they can, since the results lie along it."""
        kernel = analysis.kernel
        found = [(p, kernel.body[p]) for p in analysis.reductions]
        if not found or not all(is_dot(instr) for _, instr in found) or not kernel.is_flat:
            return None
        if len(analysis.passes) > 1 or analysis.passes[0].effects or analysis.scatters:
            return None
        dots = tuple(Dot(position, *instr.args) for position, instr in found)
        groups: dict[tuple[bool, bool], list[int]] = {}
        for axis in kernel.outer_axes:
            right = any(analysis.varies(dot.right, axis) for dot in dots)
            left = not right or any(analysis.varies(dot.left, axis) for dot in dots)
            groups.setdefault((left, right), []).append(axis)
        batch, rows, columns = (
            tuple(groups.get(sides, ())) for sides in ((True, True), (True, False), (False, True))
        )
        products = Products(analysis, dots, batch, rows, columns, kernel.inner_axes)
        operands = [operand for dot in dots for operand in (dot.left, dot.right)]
        if not any(analysis.varies(x, axis) for x in operands for axis in (*rows, *columns)):
            return None
        return products.transposed() if rows[-1:] > columns[-1:] else products

    def transposed(self) -> "Products":
        dots = tuple(Dot(position, right, left) for position, left, right in self.dots)
        return replace(self, dots=dots, rows=self.columns, columns=self.rows)

    def contiguity(self, value: int, axis: int) -> int:
        """Of the loads that an operand makes at each point of the depth."""
        analysis = self.analysis
        loads = [p for p in analysis.needed([value]) if analysis.kernel.body[p].op == "load"]
        summed = bit_set(self.summed)
        return analysis.contiguity((p for p in loads if analysis.axes[p] & summed), axis)

    @cached_property
    def depth(self) -> Axes:
        """The summed axes, in an order that ends with the one that the right operands lie along."""
        inner = self.summed
        last = max(inner[::-1], key=lambda a: sum(self.contiguity(d.right, a) for d in self.dots))
        return (*(axis for axis in inner if axis != last), last)

    def lies_along_depth(self, value: int, others: Axes) -> bool:
        """Whether vectors read an operand better along the depth than along its other axes."""
        if not others:
            return True
        return self.contiguity(value, self.depth[-1]) >= self.contiguity(value, others[-1])

    def plain_load(self, value: int, along: Axes, across: Axes = ()) -> Instr | None:
        """The load, if an operand is nothing but widened elements that are consecutive `along` one
        axis, and evenly spaced `across` at most one."""
        analysis, body = self.analysis, self.analysis.kernel.body
        narrows = body[value].op == "narrow"
        value = body[value].args[0] if narrows else value
        if body[value].op == "cast" and body[body[value].args[0]].type in (Type.INT8, Type.UINT8):
            value = body[value].args[0]  # either half type holds each of these exactly
        elif narrows:
            return None
        load, axes = body[value], bit_set((*along, *across))
        if load.op != "load" or len(load.args) > 1 or len(along) != 1 or len(across) > 1:
            return None
        moving = [p for p in analysis.needed(load.args) if analysis.axes[p] & axes]
        is_affine = all(body[p].op == "axis" or p == load.args[0] for p in moving)
        return load if is_affine and analysis.stride(value, along[0]) is Stride.UNIT else None
