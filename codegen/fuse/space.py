"""A kernel's iteration space, and how each of its stages is laid over it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from concretize.concrete.ir import RAGGED, ConcreteGraph
from concretize.concrete.layout import Order, row_major
from concretize.graph.ops import SCANS
from concretize.normalize.verify import REDUCE
from concretize.symbolic.algebra import exact_quotient
from concretize.symbolic.poly import ONE, ZERO, Poly, Shape

Placement = tuple[tuple[int, ...], ...]
"""For each axis of a stage, the loops that count it, outermost first."""


@dataclass(frozen=True)
class Domain:
    """What one stage iterates over."""

    shape: Shape
    order: Order
    reduced: tuple[int, ...] = ()

    @staticmethod
    def of(graph: ConcreteGraph, stage: int) -> "Domain":
        node = graph.nodes[stage]
        if node.op == "dot":
            shape = (*node.shape, graph.nodes[node.args[0]].shape[-1])
            return Domain(shape, row_major(len(shape)), node.attrs.axes)
        if node.op == "compact":
            return Domain(graph.nodes[node.args[0]].shape, (0,), (0,))
        if node.op in RAGGED:  # an extent of 1 would have no loop to stop
            rows = node.shape if node.op == "ragged_reduce" else graph.nodes[node.args[0]].shape
            longest = Poly.of(2) if node.params[0] in (ZERO, ONE) else node.params[0]
            return Domain((*rows, longest), row_major(len(rows) + 1), (len(rows),))
        if node.op in REDUCE or node.op in SCANS:
            operand = graph.nodes[node.args[0]]
            return Domain(operand.shape, operand.order, node.attrs.axes)
        if node.op != "update":
            return Domain(node.shape, node.order)
        shape, picks = graph.nodes[node.args[1]].shape, node.attrs.picks
        if len(node.args) > 2:  # of several writes to one element, the last must win
            return Domain(shape, row_major(len(shape)))
        return Domain(shape, tuple(picks[a].which for a in node.order if picks[a].kind == "axis"))


@dataclass(frozen=True)
class Space:
    loops: Mapping[int, Poly] = field(default_factory=dict)
    """Extents by loop number, outermost first."""
    inner: frozenset[int] = frozenset()
    """The loops that are reduced over."""
    stages: Mapping[int, Placement] = field(default_factory=dict)
    outer_stages: frozenset[int] = frozenset()
    """The stages that run once for each point of the other loops."""

    @staticmethod
    def of(stage: int, domain: Domain) -> "Space":
        long = [axis for axis in domain.order if domain.shape[axis] != ONE]
        numbers = {axis: number for number, axis in enumerate(long)}
        placement = tuple((numbers[a],) if a in numbers else () for a in range(len(domain.shape)))
        inner = frozenset(numbers[axis] for axis in domain.reduced if axis in numbers)
        return Space({numbers[a]: domain.shape[a] for a in long}, inner, {stage: placement})

    def split(self, loop: int, outer_extent: Poly, inner_extent: Poly) -> "Space":
        """`loop` keeps the outer part, and a new loop, numbered last, takes the inner."""
        new = len(self.loops)
        loops: dict[int, Poly] = {}
        for number, extent in self.loops.items():
            loops |= {loop: outer_extent, new: inner_extent} if number == loop else {number: extent}
        stages = {
            stage: tuple(
                tuple(n for old in axis for n in ((old, new) if old == loop else (old,)))
                for axis in placement
            )
            for stage, placement in self.stages.items()
        }
        inner = self.inner | {new} if loop in self.inner else self.inner
        return replace(self, loops=loops, inner=inner, stages=stages)

    def place(self, stage: int, placement: Placement, domain: Domain) -> "Space | None":
        """Adds a stage, unless it reduces over other loops than those here do."""
        reduced = frozenset(loop for axis in domain.reduced for loop in placement[axis])
        used = {loop for axis in placement for loop in axis}
        is_outer = len(used) < len(self.loops)
        if is_outer and used != self.loops.keys() - self.inner:
            return None  # only a reduction is repeated
        if reduced and (is_outer or self.inner not in (reduced, frozenset())):
            return None
        outer_stages = self.outer_stages | {stage} if is_outer else self.outer_stages
        return Space(
            self.loops, self.inner | reduced, {**self.stages, stage: placement}, outer_stages
        )

    def repeat(self, stage: int, domain: Domain) -> "Space | None":
        """Adds a reduction over the same loops as those here, which lacks some of the others and
        so is computed again at each of their points."""
        free, placement = list(self.loops), list[tuple[int, ...]]()
        for axis, extent in enumerate(domain.shape):
            is_inner = axis in domain.reduced
            like = [n for n in free if self.loops[n] == extent and (n in self.inner) == is_inner]
            if extent != ONE and not like:
                return None
            placement.append(tuple(like[:1]))
            free = [n for n in free if n not in like[:1]]
        if not self.inner or not self.inner.isdisjoint(free):
            return None
        return replace(self, stages={**self.stages, stage: tuple(placement)})

    def fit(self, stage: int, domain: Domain, loops: Sequence[int]) -> "Space | None":
        """Lays a domain over `loops` in row-major order, splitting them where it has more axes."""
        space, free = self, list(loops)
        placement: list[tuple[int, ...]] = [()] * len(domain.shape)
        for axis in reversed(domain.order):
            left = domain.shape[axis]
            while left != ONE:
                if not free:
                    return None
                extent = space.loops[free[-1]]
                if (rest := exact_quotient(left, extent)) is not None:
                    placement[axis], left = (free.pop(), *placement[axis]), rest
                elif (rest := exact_quotient(extent, left)) is not None:
                    placement[axis] = (len(space.loops), *placement[axis])
                    space, left = space.split(free[-1], rest, left), ONE
                else:
                    return None
        return None if free else space.place(stage, tuple(placement), domain)
