"""Turns a draft into a kernel and its arguments: merges adjacent loops, drops dead code, and
makes a parameter of everything that the host computes."""

from dataclasses import dataclass
from typing import Any

from codegen.fuse.draft import Argument, Buffer, Draft, Failure
from codegen.fuse.index import Index
from codegen.fuse.space import Space
from codegen.kernel.ir import Instr, Kernel, Type
from codegen.kernel.liveness import live_positions
from concretize.symbolic.poly import ONE, Poly

_LARGEST_LITERAL_STEP = 2


@dataclass(frozen=True)
class Bound:
    """A kernel, with what one launch passes to it."""

    kernel: Kernel
    pointers: tuple[Buffer, ...]
    sizes: tuple[Poly, ...]
    scalars: tuple[Poly, ...]
    passed: tuple[int | None, ...]
    """The `Argument.node` of each scalar."""
    failures: tuple[Failure, ...]


def _merge(draft: Draft, loops: dict[int, Poly], indices: list[dict[int, Poly]]) -> dict[int, Poly]:
    """Where every index runs straight on from one loop into the next, the inner one takes over.
    Loops are named by their `axis` values."""
    symbols, merged = draft.symbols, dict[int, Poly]()
    for inner, extent in loops.items():
        outer = next(reversed(merged), None)
        if outer is not None and all(
            (outer in factors) == (inner in factors)
            and (
                outer not in factors
                or symbols.facts.equal(factors[outer], symbols.compact(factors[inner] * extent))
            )
            for factors in indices
        ):
            extent = symbols.compact(merged.pop(outer) * extent)
        merged[inner] = extent
    return merged


class _Finisher:
    def __init__(self, draft: Draft, outer: dict[int, Poly], inner: dict[int, Poly]) -> None:
        self.draft = draft
        self.axes = {value: axis for axis, value in enumerate([*outer, *inner])}
        self.sizes = [*outer.values(), *inner.values()]
        self.body: dict[Instr, int] = {}
        self.new: dict[int, int] = {}
        self.pointers: dict[Buffer, int] = {}
        self.scalars: dict[tuple[Argument, Type], int] = {}
        self.failures: dict[Failure, int] = {}
        self._parameters: dict[Poly, int] = {}

    def add(self, op: str, type: Type, args: tuple[int, ...] = (), attr: Any = None) -> int:
        return self.body.setdefault(Instr(op, type, args, attr), len(self.body))

    def size(self, poly: Poly, largest_literal: int = 1) -> int:
        if poly.constant is not None and abs(poly.constant) <= largest_literal:
            return self.add("const", Type.INDEX, (), poly.constant)
        if poly not in self._parameters:
            self._parameters[poly] = len(self.sizes)
            self.sizes.append(poly)
        return self.add("size", Type.INDEX, (), self._parameters[poly])

    def affine(self, index: Index) -> int:
        body, last_axis = self.draft.body, len(self.axes) - 1
        terms = [(v, k) for v, k in index.terms if body[v].op != "axis" or v in self.axes]
        terms.sort(key=lambda term: self.axes.get(term[0], -1))
        args = [self.size(index.offset, 0)]
        for value, factor in terms:
            axis = self.axes.get(value)
            term = self.new[value] if axis is None else self.add("axis", Type.INDEX, (), axis)
            args += [term, self.size(factor, _LARGEST_LITERAL_STEP if axis == last_axis else 1)]
        return self.add("affine", Type.INDEX, tuple(args))

    def translate(self, instr: Instr) -> int:
        op, type, _, attr = instr
        if op == "affine":
            return self.affine(attr)
        args = tuple(self.new[arg] for arg in instr.args)
        if op in ("quotient", "within"):
            args, attr = (*args, self.size(attr, 0)), None
        elif op == "scalar":
            attr = self.scalars.setdefault((attr, type), len(self.scalars))
        elif op == "check":
            attr = self.failures.setdefault(attr, len(self.failures) + 1)
        elif op in ("load", "store"):
            pointer = self.pointers.setdefault(attr._replace(store=None), len(self.pointers))
            attr = pointer if op == "load" else attr.store._replace(pointer=pointer)
        return self.add(op, type, args, attr)


def finish(draft: Draft, space: Space) -> Bound:
    body = draft.body
    live = sorted(live_positions(body), key=lambda position: body[position].op == "store")
    indices = [dict(body[p].attr.terms) for p in live if body[p].op == "affine"]
    values = {instr.attr: position for position, instr in enumerate(body) if instr.op == "axis"}
    outer, inner = (
        _merge(
            draft,
            {values[n]: e for n, e in space.loops.items() if (n in space.inner) == side},
            indices,
        )
        for side in (False, True)
    )
    outer = outer or {-1: ONE}
    out = _Finisher(draft, outer, inner)
    for position in live:
        if body[position].op != "axis":
            out.new[position] = out.translate(body[position])
    elements = tuple(buffer.element for buffer in out.pointers)
    scalar_types = tuple(type for _, type in out.scalars)
    kernel = Kernel(len(outer), len(inner), elements, len(out.sizes), scalar_types, tuple(out.body))
    scalars = tuple(argument.value for argument, _ in out.scalars)
    passed = tuple(argument.node for argument, _ in out.scalars)
    pointers, failures = tuple(out.pointers), tuple(out.failures)
    return Bound(kernel, pointers, tuple(out.sizes), scalars, passed, failures)
