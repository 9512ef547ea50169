"""Turns a draft into a kernel and its arguments: merges adjacent loops, drops dead code, and
makes a parameter of everything that the host computes."""

from dataclasses import dataclass
from functools import partial

from codegen.fuse.draft import Argument, Draft, DraftInstr, DraftStore, Failure, Pointee
from codegen.fuse.index import Index
from codegen.fuse.merging import LoopMerger
from codegen.fuse.space import Space
from codegen.kernel.builder import BodyBuilder
from codegen.kernel.ir import Kernel, Loop, Reduction, Store, Type, loop_nest
from concretize.symbolic.poly import ONE, Poly

_LARGEST_LITERAL_STEP = 2
_LARGEST_LITERAL_DIVISOR = 8


@dataclass(frozen=True)
class Bound:
    """A kernel, with what one launch passes to it."""

    kernel: Kernel
    pointers: tuple[Pointee, ...]
    sizes: tuple[Poly, ...]
    scalars: tuple[Poly, ...]
    passed: tuple[int | None, ...]
    """The `Argument.node` of each scalar."""
    failures: tuple[Failure, ...]

    @property
    def extents(self) -> tuple[Poly, ...]:
        return self.sizes[: self.kernel.rank]


class _Finisher:
    def __init__(self, draft: Draft, outer: dict[int, Poly], inner: dict[int, Poly]) -> None:
        self.draft = draft
        self.axes = {value: axis for axis, value in enumerate([*outer, *inner, *draft.nested])}
        self.sizes = [*outer.values(), *inner.values(), *draft.nested.values()]
        self.outer, self.inner, self.nested = (
            tuple(self.axes[value] for value in loop) for loop in (outer, inner, draft.nested)
        )
        self.builder = BodyBuilder()
        self.new: dict[int, int] = {}
        self.pointers: dict[Pointee, int] = {}
        self.scalars: dict[tuple[Argument, Type], int] = {}
        self.failures: dict[Failure, int] = {}
        self._parameters: dict[Poly, int] = {}

    def size(self, poly: Poly, largest_literal: int = 1) -> int:
        if poly.constant is not None and abs(poly.constant) <= largest_literal:
            return self.builder.const(poly.constant)
        if poly not in self._parameters:
            self._parameters[poly] = len(self.sizes)
            self.sizes.append(poly)
        return self.builder.size(self._parameters[poly])

    def affine(self, index: Index) -> int:
        body, last_axis = self.draft.body, len(self.axes) - 1
        terms = [(v, k) for v, k in index.terms if body[v].op != "axis" or v in self.axes]
        terms.sort(key=lambda term: self.axes.get(term[0], -1))
        args = [self.size(index.offset, 0)]
        for value, factor in terms:
            axis = self.axes.get(value)
            term = self.new[value] if axis is None else self.builder.axis(axis)
            args += [term, self.size(factor, _LARGEST_LITERAL_STEP if axis == last_axis else 1)]
        return self.builder.add("affine", Type.INDEX, *args)

    def _pointer(self, buffer: Pointee) -> int:
        return self.pointers.setdefault(buffer, len(self.pointers))

    def translate(self, instr: DraftInstr) -> int:
        op, type, operands, attr = instr
        if isinstance(attr, Index):
            return self.affine(attr)
        add = partial(self.builder.add, op, type, *(self.new[arg] for arg in operands))
        match attr:
            case Poly():
                return add(self.size(attr, _LARGEST_LITERAL_DIVISOR * (op == "quotient")))
            case Argument():
                return add(attr=self.scalars.setdefault((attr, type), len(self.scalars)))
            case Failure():
                return add(attr=self.failures.setdefault(attr, len(self.failures) + 1))
            case Pointee():
                return add(attr=self._pointer(attr))
            case DraftStore(buffer, per_element, accumulate, scattered, in_place, kind):
                axes = self.outer + self.inner * per_element
                flags = accumulate, scattered, in_place
                return add(attr=Store(self._pointer(buffer), axes, *flags, kind=kind))
            case "nested_dot":
                return add(attr=Reduction("dot", self.nested))
            case str():
                return add(attr=Reduction(attr, self.inner))
            case _:
                return add(attr=attr)


def finish(draft: Draft, space: Space) -> Bound:
    body = draft.body
    live = sorted(draft.live(), key=lambda position: body[position].op == "store")
    merger, values = LoopMerger(draft, live), {loop: value for value, loop in draft.loops.items()}
    outer, inner = (
        merger.merged({values[n]: e for n, e in space.loops.items() if (n in space.inner) == side})
        for side in (False, True)
    )
    outer = outer or {-1: ONE}
    out = _Finisher(draft, outer, inner)
    for position in live:
        if body[position].op != "axis":
            out.new[position] = out.translate(merger.rewritten(position, body[position]))
    elements = tuple(buffer.element for buffer in out.pointers)
    scalar_types = tuple(type for _, type in out.scalars)
    loops = loop_nest(len(outer), len(inner)) + (Loop(out.nested, 1),) * bool(out.nested)
    if draft.bound is not None:
        loops = loops[0], loops[1]._replace(bound=out.new[draft.bound])
    kernel = Kernel(loops, elements, len(out.sizes), scalar_types, out.builder.body)
    scalars = tuple(argument.value for argument, _ in out.scalars)
    passed = tuple(argument.node for argument, _ in out.scalars)
    pointers, failures = tuple(out.pointers), tuple(out.failures)
    return Bound(kernel, pointers, tuple(out.sizes), scalars, passed, failures)
