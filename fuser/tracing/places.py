"""Turns writes through views into pure ops. A place is a tensor's identity; its value changes.

Whether `reshape` or `contiguous` copies depends on layout. That is asked, and guarded on, only
when a write on one side could be seen from the other.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from concretize.graph.ir import Node
from fuser.aten.creation import assigned
from fuser.definition.ops import Ops
from fuser.definition.values import Tensor

View = Callable[[Tensor], Tensor]
_SCATTERS = ("slice_scatter", "index_put", "scatter")


@dataclass(eq=False)
class Family:
    """Places that may share memory."""

    input: int | None = None
    """The node of the input whose memory it is."""
    origin: "Place | None" = None
    """That input's own place."""
    given: Tensor | None = None
    """Its value before any write."""
    clock: int = 0
    """The number of writes so far."""
    doubts: "list[tuple[Place, Place, Callable[[], bool]]]" = field(default_factory=list)
    """A place, the one that it may view, and how to find out."""
    last_written: "Place | None" = None


@dataclass(eq=False)
class Place:
    value: Tensor
    family: Family
    stamp: int = 0
    """The family's clock when `value` was last known to be right."""
    parent: "Place | None" = None
    view: View | None = None
    seen: Tensor | None = None
    """The parent's value, when `value` was taken from it."""

    def lineage(self) -> "list[Place]":
        """From this place up to the one that owns the memory."""
        places = [self]
        while places[-1].parent is not None:
            places.append(places[-1].parent)
        return places


class Memory:
    def __init__(self, ops: Ops) -> None:
        self._ops = ops
        self._written: set[int] = set()
        self.hazards: set[tuple[int, int]] = set()
        """Pairs of inputs, of which the second is used after the first is written."""

    def view(
        self, parent: Place, view: View, value: Tensor, is_view: Callable[[], bool] | None = None
    ) -> Place:
        """`value` is `view` of the parent's value. `is_view` is given if it may be a copy."""
        place = Place(value, parent.family, parent.family.clock, None, view, parent.value)
        if is_view is None:
            place.parent = parent
        else:
            parent.family.doubts.append((place, parent, is_view))
        return place

    def read(self, place: Place) -> Tensor:
        family = place.family
        if family.input is not None:
            self.hazards.update((w, family.input) for w in self._written if w != family.input)
        if place.stamp != family.clock:
            if family.doubts and place.lineage()[-1].stamp != family.clock:
                self.settle(family)
            self._refresh(place)
        return place.value

    def as_output(self, place: Place) -> Tensor:
        """Its value, as a view of what it shares memory with. Call it after the last write."""
        family = place.family
        if not family.clock:
            return place.value
        if family.input is not None:
            self.settle(family)
        current = self.read(place)
        *views, root = place.lineage()
        # A view of an input shows what the fusion writes there.
        base = value = (
            family.given if family.given is not None and root is family.origin else root.value
        )
        for step in reversed(views):
            value = step.view(value) if step.view else value
        steps = view_steps(base, value)
        return current if steps is None or any(node.op == "index" for node in steps) else value

    def _refresh(self, place: Place) -> None:
        for step in reversed(place.lineage()):
            if step.parent and step.view and step.seen is not step.parent.value:
                step.seen = step.parent.value
                step.value = step.view(step.seen)
            step.stamp = step.family.clock

    def write(self, place: Place, values: Tensor) -> None:
        family, old = place.family, self.read(place)
        if family.last_written not in (None, place.lineage()[-1]):
            self.settle(family)
            old = self.read(place)
        node = values._node
        if not (node.op in _SCATTERS and node.args[0] == old._position):
            values = assigned(self._ops, old, values)
        self._store(place, values)
        if family.input is not None:
            self._written.add(family.input)

    def _store(self, place: Place, value: Tensor) -> None:
        place.family.clock += 1
        for step in place.lineage():
            viewed, step.value, step.stamp = step.value, value, step.family.clock
            if step.parent and step.view:
                step.seen = value = self._scatter(step.parent.value, step.view, viewed, value)
        place.family.last_written = step

    def settle(self, family: Family) -> None:
        """Finds out which of the doubtful places are views, and passes on the last write."""
        doubts, family.doubts = family.doubts, []
        for place, parent, is_view in doubts:
            if is_view():
                place.parent = parent
        written, family.last_written = family.last_written, None
        if written and written.parent:
            value, written.seen = written.value, None
            self._refresh(written)
            self._store(written, value)

    def _scatter(self, base: Tensor, view: View, viewed: Tensor, values: Tensor) -> Tensor:
        """`base`, with `values` where `view` looks."""
        ops = self._ops
        steps = view_steps(base, view(base) if view_steps(base, viewed) is None else viewed)
        if steps is not None:
            for node in steps:
                operands = [ops._wrap(arg) for arg in node.args]
                values = _INVERSES[node.op](ops, values, operands, *node.attrs)
            return values
        if values.dtype is not base.dtype:
            raise ops._refuse("jit cannot write through a view that has another dtype")
        flat = ops.reshape(base, [-1])
        with ops._on(base._node.device):
            positions = view(ops.reshape(ops.iota(flat.size(0)), base.shape))
        updated = ops.index_put(flat, [positions], values)
        return assigned(ops, base, ops.reshape(updated, base.shape))


def view_steps(base: Tensor, viewed: Tensor) -> list[Node] | None:
    """The ops that lead back from `viewed` to `base`, if each can be undone."""
    nodes, position = base._ops._builder.nodes, viewed._position
    steps: list[Node] = []
    while position != base._position:
        if nodes[position].op not in _INVERSES:
            return None
        steps.append(nodes[position])
        position = nodes[position].args[0]
    return steps


def _undo_slice(ops: Ops, values: Tensor, operands: list[Any], axes: tuple[int, ...]) -> Tensor:
    if not axes:
        return values
    return ops._tensor("slice_scatter", [operands[0], values, *operands[1:]], axes)


def _undo_select(ops: Ops, values: Tensor, operands: list[Any], axis: int) -> Tensor:
    x, position = operands
    fixed = position._node.op == "constant"
    return ops.select_scatter(x, values, axis, position._node.attrs[0] if fixed else position)


def _undo_expand(ops: Ops, values: Tensor, operands: list[Any]) -> Tensor:
    shape = [*[1] * (values.ndim - operands[0].ndim), *operands[0].shape]
    for new, old in zip(values.shape, shape):
        ops._add("require", [new == old], "an expanded tensor cannot be written in place")
    return ops.reshape(values, operands[0].shape)


_INVERSES: dict[str, Callable[..., Tensor]] = {
    "slice": _undo_slice,
    "select": _undo_select,
    "expand": _undo_expand,
    "reshape": lambda ops, values, operands: ops.reshape(values, operands[0].shape),
    "permute": lambda ops, values, operands, order: ops.permute(
        values, [order.index(axis) for axis in range(len(order))]
    ),
    "squeeze": lambda ops, values, operands, axes: ops._tensor("unsqueeze", [values], axes),
    "unsqueeze": lambda ops, values, operands, axes: ops._tensor("squeeze", [values], axes),
    "set": lambda ops, values, operands, order, always: values,
    "index": lambda ops, values, operands, axes, wraps: ops._tensor(
        "index_put", [operands[0], values, *operands[1:]], axes, wraps, False
    ),
}
