"""Joins a launch that reduces rows with a neighbour that reduces the columns of the same data.

Layer norm's backward pass is such a pair. As one kernel they read that data once.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import TypeVar

from codegen.fuse.finish import Bound
from codegen.fuse.grouping import MAX_KERNEL_COST
from codegen.fuse.lower import LoweredSegment, describe
from codegen.kernel.analysis import Analysis
from codegen.kernel.builder import BodyBuilder
from codegen.kernel.ir import Instr, Kernel
from codegen.kernel.products import is_dot
from concretize.concrete.ir import ConcreteGraph

T = TypeVar("T")


def _number_in(parameters: list[T], wanted: T, first: int = 0) -> int:
    if wanted not in parameters[first:]:
        parameters.append(wanted)
    return parameters.index(wanted, first)


def _storages(bound: Bound) -> tuple[set[int], set[int]]:
    """All that it uses, and those that it writes."""
    written = {bound.pointers[store.pointer].storage for store in bound.kernel.stores}
    return {buffer.storage for buffer in bound.pointers}, written


def _are_independent(rows: Bound, columns: Bound) -> bool:
    if any(map(is_dot, (*rows.kernel.body, *columns.kernel.body))):
        return False
    stores = rows.kernel.stores + columns.kernel.stores
    if any(store.in_place or store.accumulate or store.scattered for store in stores):
        return False
    (used, written), (other_used, other_written) = _storages(rows), _storages(columns)
    return used.isdisjoint(other_written) and written.isdisjoint(other_used)


def _are_crosswise(rows: Bound, columns: Bound) -> bool:
    """Whether each runs over the other's loops, exchanged."""
    first, second = rows.kernel, columns.kernel
    if not (first.inner and first.is_flat and second.is_flat and first.outer == second.inner):
        return False
    exchanged = rows.sizes[first.outer : first.rank] + rows.sizes[: first.outer]
    return exchanged == columns.sizes[: second.rank]


def _only_reduces_columns(analysis: Analysis) -> bool:
    """In one pass, and all that it does follows from the results."""
    effects = analysis.find("check", "store")
    follow = all(analysis.depth[p] and not analysis.per_element(p) for p in effects)
    checks = analysis.find("check")
    return analysis.reduces_columns and len(analysis.passes) == 1 and follow and not checks


class _Joiner:
    """Adds the columns' instructions to those of the rows, so that equal ones are merged."""

    def __init__(self, rows: Bound, columns: Bound) -> None:
        self.rows, self.columns, self.out = rows, columns, BodyBuilder()
        kernel = rows.kernel
        self.axes = kernel.inner_axes + kernel.outer_axes
        self.pointers, self.sizes = list(rows.pointers), list(rows.sizes)
        self.scalars = list(zip(rows.scalars, kernel.scalars))
        self.moved: dict[int, int] = {}

    def _terms_in_order(self, instr: Instr) -> Iterator[int]:
        """As lowering lists them."""
        body = self.columns.kernel.body

        def place(term: tuple[int, int]) -> int:
            return self.axes[body[term[0]].number] if body[term[0]].op == "axis" else -1

        yield instr.args[0]
        for term in sorted(zip(instr.args[1::2], instr.args[2::2]), key=place):
            yield from term

    def _translated(self, instr: Instr) -> Instr:
        columns, kernel = self.columns, self.rows.kernel
        match instr.op:
            case "axis":
                return instr._replace(attr=self.axes[instr.number])
            case "size":
                size = columns.sizes[instr.number]
                return instr._replace(attr=_number_in(self.sizes, size, kernel.rank))
            case "scalar":
                scalar = columns.scalars[instr.number], instr.type
                return instr._replace(attr=_number_in(self.scalars, scalar))
            case "affine":
                return instr._replace(args=tuple(self._terms_in_order(instr)))
            case "load":
                buffer = columns.pointers[instr.pointer]
                return instr._replace(attr=_number_in(self.pointers, buffer))
            case "reduce":
                return instr._replace(attr=instr.reduction._replace(axes=kernel.outer_axes))
            case "store":
                pointer = _number_in(self.pointers, columns.pointers[instr.pointer])
                how = instr.store._replace(pointer=pointer, axes=kernel.inner_axes)
                return instr._replace(attr=how)
        return instr

    def join(self) -> Bound:
        kernel, out, own = self.rows.kernel, self.out, dict[int, int]()
        for stores in (False, True):
            for position, instr in enumerate(kernel.body):
                if (instr.op == "store") == stores:
                    own[position] = out.copy(instr, own)
            for position, instr in enumerate(self.columns.kernel.body):
                if (instr.op == "store") == stores:
                    self.moved[position] = out.copy(self._translated(instr), self.moved)
        elements = tuple(buffer.element for buffer in self.pointers)
        types = tuple(type for _, type in self.scalars)
        joined = Kernel(kernel.loops, elements, len(self.sizes), types, out.body)
        return replace(
            self.rows,
            kernel=joined,
            pointers=tuple(self.pointers),
            sizes=tuple(self.sizes),
            scalars=tuple(value for value, _ in self.scalars),
            passed=(None,) * len(types),
        )


def _join(rows: Bound, columns: Bound) -> Bound | None:
    if not (_are_crosswise(rows, columns) and _are_independent(rows, columns)):
        return None
    own, other = Analysis(rows.kernel), Analysis(columns.kernel)
    if own.reduces_columns or not _only_reduces_columns(other):
        return None
    joiner = _Joiner(rows, columns)
    joined, everywhere = joiner.join(), own.outer_axes | own.inner_axes
    loads = {position for position in own.find("load") if own.axes[position] == everywhere}
    saves_a_pass = not loads.isdisjoint(joiner.moved.values())
    return joined if saves_a_pass and len(joined.kernel.body) <= MAX_KERNEL_COST else None


def join_rows_and_columns(
    graph: ConcreteGraph, first: LoweredSegment, second: LoweredSegment
) -> LoweredSegment | None:
    """One launch for two that follow each other, in either order, if they are such a pair."""
    if any(map(graph.symbols.may_be_empty, first.bound.extents)):  # one might run without the other
        return None
    bound = _join(first.bound, second.bound) or _join(second.bound, first.bound)
    if bound is None:
        return None
    covered = tuple(sorted({*first.covered, *second.covered}))
    about = describe([graph.nodes[position] for position in covered])
    return LoweredSegment(bound, about, first.stored + second.stored, covered, second.source)
