"""Column reductions as partial results.

Threads share the rows, so no one of them sees a whole column. Instead the back end puts each row in
a part, whose rows run one after another, and each part has a row of partial results in scratch
memory. One kernel becomes three that have no column reduction:

    clear   sets the partial results to the identity
    rows    does what the kernel does in each row, and combines the row into its part
    merge   reduces over the parts in their order, so the bits do not depend on timing, and does
            what follows from the results

Sums and products of float32 are carried in float64. A sum of float64 keeps its rounding errors.
"""

from collections.abc import Sequence
from typing import NamedTuple

from codegen.kernel.analysis import Analysis
from codegen.kernel.builder import BodyBuilder
from codegen.kernel.ir import Instr, Kernel, Loop, Reduction, Store, Type, identity, loop_nest
from codegen.kernel.liveness import live_positions
from codegen.kernel.verify import verify

_COMBINERS = {"sum": "add", "prod": "mul", "amax": "maximum", "amin": "minimum"}
_BOOL_COMBINERS = {"amax": "bitwise_or", "amin": "bitwise_and"}


class Piece(NamedTuple):
    """Takes the whole kernel's pointers, then any partial results; and the same scalars."""

    kernel: Kernel
    sizes: tuple[int | None, ...]
    """Which of the whole kernel's sizes each of its own is. None is the number of parts."""


class Partition(NamedTuple):
    partials: tuple[Type, ...]
    """Each array has an element for each part and each point of the inner loop."""
    clear: Piece
    rows: Piece
    merge: Piece


class _Partial(NamedTuple):
    """Where one column reduction is kept."""

    instr: Instr
    type: Type
    total: int
    lost: int | None
    """The pointer to what `total` lacks, if it is compensated."""

    @property
    def pointers(self) -> tuple[int, ...]:
        return (self.total,) if self.lost is None else (self.total, self.lost)


def _address(out: BodyBuilder, part: int, axes: Sequence[int]) -> int:
    for axis in axes:
        terms = part, out.size(axis), out.axis(axis), out.const(1)
        part = out.add("affine", Type.INDEX, out.const(0), *terms)
    return part


def _converted(out: BodyBuilder, value: int, source: Type, target: Type) -> int:
    return value if source is target else out.add("cast", target, value)


def _combined(out: BodyBuilder, partial: _Partial, address: int, value: int) -> list[int]:
    """The new contents of each of its arrays."""
    type, kind = partial.type, partial.instr.reduction.kind
    new = _converted(out, value, partial.instr.type, type)
    old = out.add("load", type, address, attr=partial.total)
    total = out.add((_BOOL_COMBINERS if type is Type.BOOL else _COMBINERS)[kind], type, old, new)
    if partial.lost is None:
        return [total]
    added = out.add("sub", type, total, old)
    of_old = out.add("sub", type, old, out.add("sub", type, total, added))
    error = out.add("add", type, of_old, out.add("sub", type, new, added))
    return [total, out.add("add", type, out.add("load", type, address, attr=partial.lost), error)]


def _merged(out: BodyBuilder, partial: _Partial, address: int, parts: int) -> int:
    type = partial.type
    total = out.add("load", type, address, attr=partial.total)
    if partial.lost is not None:  # the loss is NaN once the total is not finite
        lost = out.add("load", type, address, attr=partial.lost)
        is_number = out.add("eq", Type.BOOL, lost, lost)
        total = out.add("where", type, is_number, out.add("add", type, total, lost), total)
    result = out.add("reduce", type, total, attr=Reduction(partial.instr.reduction.kind, (parts,)))
    return _converted(out, result, type, partial.instr.type)


class _Partitioner:
    def __init__(self, analysis: Analysis) -> None:
        self.kernel = kernel = analysis.kernel
        self.pointers = list(kernel.pointers)
        self.partials: dict[int, _Partial] = {}
        for position in analysis.column_reductions:
            instr, first = kernel.body[position], len(self.pointers)
            kind = instr.reduction.kind
            type = Type.FLOAT64 if kind in ("sum", "prod") and instr.type.is_float else instr.type
            compensates = kind == "sum" and instr.type is Type.FLOAT64
            self.partials[position] = _Partial(
                instr, type, first, first + 1 if compensates else None
            )
            self.pointers += [type] * (1 + compensates)
        self.waiting = analysis.after_columns
        self.effects = analysis.find("check", "store")

    def _piece(
        self, loops: tuple[Loop, ...], sizes: Sequence[int | None], out: BodyBuilder
    ) -> Piece:
        kernel = Kernel(loops, tuple(self.pointers), len(sizes), self.kernel.scalars, out.body)
        return Piece(verify(kernel, rewritten=True), tuple(sizes))

    def clear(self) -> Piece:
        out, loops = BodyBuilder(), loop_nest(1 + self.kernel.inner)
        axes = loops[0].axes
        address = _address(out, out.axis(0), axes[1:])
        starts = {
            pointer: out.const(identity(partial.instr.reduction.kind, partial.type), partial.type)
            for partial in self.partials.values()
            for pointer in partial.pointers
        }
        for pointer, start in starts.items():
            out.add("store", self.pointers[pointer], address, start, attr=Store(pointer, axes))
        return self._piece(loops, [None, *self.kernel.inner_axes], out)

    def rows(self) -> Piece:
        kernel, out, moved = self.kernel, BodyBuilder(), dict[int, int]()
        roots = [effect for effect in self.effects if effect not in self.waiting]
        roots += [partial.instr.args[0] for partial in self.partials.values()]
        live = live_positions(kernel.body, [*roots, *kernel.bounds])
        stores = [kernel.body[p] for p in live if kernel.body[p].op == "store"]
        for position in live[: len(live) - len(stores)]:
            moved[position] = out.copy(kernel.body[position], moved)
        address = _address(out, out.add("part", Type.INDEX), kernel.inner_axes)
        contents: dict[int, int] = {}
        for partial in self.partials.values():
            value = moved[partial.instr.args[0]]
            contents.update(zip(partial.pointers, _combined(out, partial, address, value)))
        for store in stores:
            out.copy(store, moved)
        for pointer, value in contents.items():
            how = Store(pointer, kernel.outer_axes + kernel.inner_axes, partial=True)
            out.add("store", self.pointers[pointer], address, value, attr=how)
        return self._piece(kernel.loops_with(moved), range(kernel.sizes), out)

    def merge(self) -> Piece:
        kernel, out, loops = self.kernel, BodyBuilder(), loop_nest(self.kernel.inner, 1)
        columns, (parts,) = (loop.axes for loop in loops)
        sizes = [*kernel.inner_axes, None, *range(kernel.sizes)]
        address = _address(out, out.axis(parts), columns)
        moved = {p: _merged(out, partial, address, parts) for p, partial in self.partials.items()}
        body = [i._replace(args=()) if p in moved else i for p, i in enumerate(kernel.body)]
        for position in live_positions(body, self.waiting.intersection(self.effects)):
            instr = body[position]
            if instr.op == "axis":
                instr = instr._replace(attr=instr.number - kernel.outer)
            elif instr.op == "size":
                instr = instr._replace(attr=instr.number + parts + 1)
            elif instr.op == "store":
                instr = instr._replace(attr=instr.store._replace(axes=columns))
            if position not in moved:
                moved[position] = out.copy(instr, moved)
        return self._piece(loops, sizes, out)


def partition(kernel: Kernel) -> Partition | None:
    """None if the kernel has no column reduction."""
    if kernel.is_flat or not (analysis := Analysis(kernel)).column_reductions:
        return None
    pieces = _Partitioner(analysis)
    partials = tuple(pieces.pointers[len(kernel.pointers) :])
    return Partition(partials, pieces.clear(), pieces.rows(), pieces.merge())
