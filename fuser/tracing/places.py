"""Turns writes through views into pure ops. A place is a tensor's identity; its value changes.

Whether `reshape` or `contiguous` copies depends on layout. That is asked, and guarded on, only
when a write on one side could be seen from the other.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from concretize.graph.ir import Node
from fuser.aten.creation import assigned
from fuser.builder.ops import Ops
from fuser.builder.values import Tensor
from fuser.tracing.aliases import in_place_of, viewed_by
from fuser.tracing.hazards import Hazards

View = Callable[[Tensor], Tensor]
VIEW_OPS = (
    "slice",
    "select",
    "reshape",
    "permute",
    "squeeze",
    "unsqueeze",
    "expand",
    "set",
    "aliased",
)
"""The ops whose result may share its operand's memory."""
_SCATTERS = ("slice_scatter", "index_put", "scatter", "scatter_reduce")


class ViewCall(NamedTuple):
    op: Callable[..., object]
    operands: Sequence[object]
    """Those after the tensor."""
    options: dict[str, object]
    part: int | None
    """Which of its results, if it has several."""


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
    has_complex_views: bool = False
    """To a fusion those are copies."""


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
    repeats: bool = False
    """Whether `view` may show one element of the parent several times."""
    under_repeats: bool = False
    """Whether that holds of any view that may lead to this place."""
    retype_back: View | None = None
    """The inverse of a `view` that changes the dtype."""
    call: "ViewCall | None" = None
    """How to take the same view of a real tensor, if that would give it the same gradient."""
    source: "tuple[Place, View] | None" = None
    """The place that it was taken from, even if as a copy, and a view that lays it out."""
    unwritten: Tensor | None = None
    """See `Memory.layout`."""
    picked: bool = False
    """Whether `view` indexes by a tensor of rank 0. That is a view in eager, but neither to a
    fusion nor to the autograd of a trace."""

    def __post_init__(self) -> None:
        self.unwritten = self.value

    def lineage(self) -> "list[Place]":
        """From this place up to the one that owns the memory."""
        places = [self]
        while places[-1].parent is not None:
            places.append(places[-1].parent)
        return places


class Memory:
    def __init__(self, ops: Ops, may_overlap: Callable[[Tensor], bool]) -> None:
        self._ops, self._may_overlap = ops, may_overlap
        self.hazards = Hazards()
        self.writes_across_picks = False
        """Whether a write has passed between a `picked` place and its parent."""
        self.skipped_a_write = False
        """No fusion can write to complex numbers, so the function must then run eagerly."""
        self.asked_for_layouts = False

    def view(
        self, parent: Place, view: View, value: Tensor, is_view: Callable[[], bool] | None = None
    ) -> Place:
        """`value` is `view` of the parent's value. `is_view` is given if it may be a copy."""
        place = Place(value, parent.family, parent.family.clock, None, view, parent.value)
        place.under_repeats, place.source = parent.under_repeats, (parent, view)
        parent.family.has_complex_views |= value.dtype.is_complex or parent.value.dtype.is_complex
        if parent.value is not parent.unwritten:
            place.unwritten = None
        if is_view is None:
            place.parent = parent
        else:
            parent.family.doubts.append((place, parent, is_view))
        return place

    def layout(self, place: Place) -> Tensor:
        """A value with the strides that `place` has in eager, which no write changes."""
        waiting: list[tuple[Place, View]] = []
        while (value := place.unwritten) is None:
            assert place.source is not None
            waiting.append((place, place.source[1]))
            place = place.source[0]
        for step, view in reversed(waiting):
            value = step.unwritten = view(value)
        return value

    def read(self, place: Place) -> Tensor:
        family = place.family
        if family.input is not None:
            self.hazards.use(family.input)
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
        return value if _is_view_of(base, value) else current

    def _refresh(self, place: Place) -> None:
        for step in reversed(place.lineage()):
            if step.parent and step.view and step.seen is not step.parent.value:
                step.seen = step.parent.value
                step.value = step.view(step.seen)
                self.writes_across_picks |= step.picked
            step.stamp = step.family.clock

    def write(self, place: Place, values: Tensor, fills: bool = False) -> None:
        """With `fills`, all the values are equal."""
        family, old = place.family, self.read(place)
        if old.dtype.is_complex or family.has_complex_views:
            self.skipped_a_write = True
            return
        if place.under_repeats or family.last_written not in (None, place.lineage()[-1]):
            self.settle(family)
            old = self.read(place)
        node = values.node
        if not (node.op in _SCATTERS and node.args[0] == old.position):
            values = assigned(self._ops, old, values)
        self.writes_across_picks |= any(step.picked for step in place.lineage())
        if any(step.repeats for step in place.lineage()):
            if not fills and self._may_overlap(self.layout(place)):
                raise self._ops.recorder.refuse(
                    "a tensor whose elements share memory, as after `expand` or `unfold`, cannot "
                    "be written in place. Write to a `clone`, or to a part that repeats nothing"
                )
            place, values = self._above_repeats(place, values)
        self._store(place, values)
        if family.input is not None:
            self.hazards.write(family.input)

    def _above_repeats(self, place: Place, values: Tensor) -> tuple[Place, Tensor]:
        """The same write, to a place that has each element once. Passed up one view at a time, an
        element's old value would be written back along with its new one."""
        lineage = place.lineage()
        count = 1 + max(number for number, step in enumerate(lineage) if step.repeats)
        if any(step.retype_back for step in lineage[:count]):
            raise self._ops.recorder.refuse(
                "jit cannot write through `view(dtype)` of `expand` or `unfold`"
            )

        def view(value: Tensor) -> Tensor:
            for step in reversed(lineage[:count]):
                value = step.view(value) if step.view else value
            return value

        return lineage[count], self._put(lineage[count].value, view, values)

    def _store(self, place: Place, value: Tensor) -> None:
        family = place.family
        family.clock += 1
        for step in place.lineage():
            if step is family.origin and family.given is not None:
                value = in_place_of(self._ops, value, family.given)  # it keeps its strides
            viewed, step.value, step.stamp = step.value, value, family.clock
            if step.parent and step.view:
                value = self._scatter(step.parent.value, step, viewed, value)
        family.last_written = step
        for step in reversed(place.lineage()):
            if step.parent and step.view:  # and so does each view
                step.seen = step.parent.value
                step.value = in_place_of(self._ops, step.value, step.view(step.seen))

    def settle(self, family: Family) -> None:
        """Finds out which of the doubtful places are views, and passes on the last write."""
        doubts, family.doubts = family.doubts, []
        self.asked_for_layouts |= bool(doubts)
        for place, parent, is_view in doubts:
            if is_view():
                place.parent = parent
        written, family.last_written = family.last_written, None
        if written and written.parent:
            value, written.seen = written.value, None
            self._refresh(written)
            self._store(written, value)

    def _scatter(self, base: Tensor, place: Place, viewed: Tensor, values: Tensor) -> Tensor:
        """`base`, with `values` where `place` looks."""
        ops, view = self._ops, place.view
        assert view is not None
        if place.retype_back:
            return assigned(ops, base, place.retype_back(values))
        steps = view_steps(base, view(base) if view_steps(base, viewed) is None else viewed)
        if steps is not None:
            for node in steps:
                operands = [ops.recorder.wrap(arg) for arg in node.args]
                values = _INVERSES[node.op](ops, values, operands, *node.attrs)
            return values
        if values.dtype is not base.dtype:
            raise ops.recorder.refuse("jit cannot write through a view that has another dtype")
        return self._put(base, view, values)

    def _put(self, base: Tensor, view: View, values: Tensor) -> Tensor:
        ops = self._ops
        flat = ops.reshape(base, [-1])
        with ops.recorder.on(base.node.device):
            positions = view(ops.reshape(ops.iota(flat.size(0)), base.shape))
        updated = ops.index_put(flat, [positions], values)
        return assigned(ops, base, ops.reshape(updated, base.shape))


def _is_view_of(base: Tensor, viewed: Tensor) -> bool:
    nodes, position = base.owner.nodes, viewed.position
    while position != base.position and nodes[position].op in VIEW_OPS:
        position = viewed_by(nodes[position])
    return position == base.position


def view_steps(base: Tensor, viewed: Tensor) -> list[Node] | None:
    """The ops that lead back from `viewed` to `base`, if each can be undone."""
    nodes, position = base.owner.nodes, viewed.position
    steps: list[Node] = []
    while position != base.position:
        if nodes[position].op not in _INVERSES:
            return None
        steps.append(nodes[position])
        position = nodes[position].args[0]
    return steps


def _undo_slice(ops: Ops, values: Tensor, operands: list[Any], axes: tuple[int, ...]) -> Tensor:
    if not axes:
        return values
    return ops.recorder.tensor("slice_scatter", [operands[0], values, *operands[1:]], axes)


def _undo_select(ops: Ops, values: Tensor, operands: list[Any], axis: int) -> Tensor:
    x, position = operands
    fixed = position.node.op == "constant"
    return ops.select_scatter(x, values, axis, position.node.attrs.value if fixed else position)


_INVERSES: dict[str, Callable[..., Tensor]] = {
    "slice": _undo_slice,
    "select": _undo_select,
    "reshape": lambda ops, values, operands: ops.reshape(values, operands[0].shape),
    "permute": lambda ops, values, operands, order: ops.permute(
        values, [order.index(axis) for axis in range(len(order))]
    ),
    "squeeze": lambda ops, values, operands, axes: ops.recorder.tensor("unsqueeze", [values], axes),
    "unsqueeze": lambda ops, values, operands, axes: ops.recorder.tensor("squeeze", [values], axes),
    "set": lambda ops, values, operands, order, always: values,
    "index": lambda ops, values, operands, axes, wraps: ops.recorder.tensor(
        "index_put", [operands[0], values, *operands[1:]], axes, wraps, False
    ),
}
