"""Decisions that a general plan leaves open, so that the host takes them on each call.

An open extent may be 0 in one call and not in the next. Where an op has to know which, and this
call's is 0, the walk starts again and decides that extent at the op which made it. So a tensor
that is known to be empty is a `full` from the start, as in any other walk.

It also starts again if a reduction was left open and a later op decides that its extents are 1,
since a kernel has no loop for such an extent.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from concretize.concrete.key import Field, Key, Kind, Question
from concretize.graph.ir import Graph
from concretize.graph.ops import OPS
from concretize.symbolic.conditions import eq, ge
from concretize.symbolic.poly import ONE, ZERO, Poly
from concretize.walk.decisions import Decisions

Origin = tuple[int, int | None]
"""The dynamic node that made an open extent, and its axis. A reduction has None."""

_MAY_BE_VIEWS = frozenset(
    ("slice", "select", "reshape", "expand", "permute", "squeeze", "unsqueeze", "set", "aliased")
)


class MustDecide(Exception):
    """These open extents are 0 in this call, or these reductions single, and that must be known."""

    def __init__(self, origins: Iterable[Origin]) -> None:
        self.origins = frozenset(origins)


class Openings(Decisions):
    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[Any],
        opened: frozenset[Question],
        decided: frozenset[Origin],
    ) -> None:
        super().__init__(graph, inputs)
        self.symbols.has_open_extents = bool(opened)
        self._opened, self._decided = opened, decided
        self._left_open: dict[Field, None] = {}
        self._open_symbols: set[int] = set()
        """Those that an open decision reads or gives, and those computed from them."""
        self._examined = 0
        self.empty_now: dict[Origin, Poly] = {}
        """The open extents that are 0 in this call."""
        self._open_reductions: dict[Origin, Sequence[Poly]] = {}

    def key(self) -> Key:
        exact = super().key()
        return Key(exact.fields, exact.guard, self.symbols, tuple(self._left_open))

    def leaves_open(self, kind: Kind, *operands: Poly) -> bool:
        """Whether the current op was asked to, or its operands follow from an open decision."""
        if not self._opened:
            return False
        if (self.position, kind) in self._opened:
            return True
        known, definitions = self._open_symbols, self.symbols.definitions
        for symbol in range(self._examined, len(definitions)):
            if any(not known.isdisjoint(arg.symbols()) for arg in definitions[symbol].args):
                known.add(symbol)
        self._examined = len(definitions)
        return any(not known.isdisjoint(self.resolve(poly).symbols()) for poly in operands)

    def leave_open(self, kind: Kind, axis: int | None, *numbers: Poly) -> None:
        """Notes it in the key. Later decisions about `numbers` would change as often."""
        node = self.dynamic.nodes[self.position]
        self._left_open[Field(self.position, kind, axis, "open", (), node.op, node.source)] = None
        self._open_symbols.update(s for poly in numbers for s in self.resolve(poly).symbols())

    def open_extent(self, kind: Kind, axis: int, extent: Poly) -> Poly:
        """An extent that is known not to be negative, and may be 0."""
        extent = self.resolve(extent)
        if extent.constant is not None:
            return extent
        if not self.value(extent):
            if (self.position, axis) in self._decided:
                self.record(kind, axis, "empty", [eq(extent, 0)])
                return ZERO
            self.empty_now[self.position, axis] = extent
        self.leave_open(kind, axis, extent)
        return extent

    def open_reduction(self, extents: Sequence[Poly]) -> bool:
        """Whether the current op reduces over these even in the calls where they are 1."""
        origin = self.position, None
        if origin in self._decided or not self.leaves_open(Kind.REDUCED, *extents):
            return False
        self.leave_open(Kind.REDUCED, None)
        self._open_reductions[origin] = extents
        return True

    def single_reductions(self) -> list[Origin]:
        """The open ones whose extents have since been decided to be 1."""
        found = self._open_reductions.items()
        return [origin for origin, extents in found if all(self.resolve(n) == ONE for n in extents)]

    def size(self, extent: Poly, axis: int) -> Poly:
        """An extent that a scalar gives: as `settle`, unless it is left open."""
        if self.leaves_open(Kind.SIZE, extent) and self.requires(ge(extent, 0)):
            return self.open_extent(Kind.SIZE, axis, extent)
        return self.settle(extent, axis)

    def must_decide(self, extents: Iterable[Poly]) -> MustDecide:
        """For these extents, which are 0 in this call."""
        symbols = {symbol for extent in extents for symbol in self.resolve(extent).symbols()}
        causes = [
            origin
            for origin, extent in self.empty_now.items()
            if self.resolve(extent) == ZERO or symbols.intersection(self.resolve(extent).symbols())
        ]
        assert self.empty_now, "an extent is 0 only where an open one is"
        return MustDecide(causes or self.empty_now)

    def decide_emptiness(self, extents: Iterable[Poly]) -> None:
        """Afterwards each is the constant 0 or at least 1, as if nothing were open."""
        unknown = [n for n in map(self.resolve, extents) if self.symbols.may_be_empty(n)]
        if zeros := [extent for extent in unknown if not self.value(extent)]:
            raise self.must_decide(zeros)
        self.record(Kind.EMPTY, None, "not empty", [ge(extent, 1) for extent in unknown])

    def is_one(self, extent: Poly, axis: int) -> bool:
        """Decides whether an extent is 1."""
        if extent == ONE:
            return True
        self.decide_emptiness([extent])
        branches = {"one": [eq(extent, 1)], "above one": [ge(extent, 2)]}
        return self.choose(Kind.SIZE, axis, branches) == "one"

    @cached_property
    def _seen_through_views(self) -> set[int]:
        nodes = self.dynamic.nodes
        seen = {*self.dynamic.outputs, *(p for p, node in enumerate(nodes) if node.op == "aliased")}
        for position in reversed(range(len(nodes))):
            if position in seen and OPS[nodes[position].op].family in _MAY_BE_VIEWS:
                seen.update(nodes[position].args)
        return seen

    def may_always_copy(self, extents: Sequence[Poly]) -> bool:
        """Whether the current op is left to copy even where eager gives a view. No output shares
        its memory, so nobody can tell."""
        return (
            self.leaves_open(Kind.VIEW, *extents) and self.position not in self._seen_through_views
        )
