"""Computes one element of a value, by composing the index maps of the ops beneath it.

Each rule is a generator: it yields the elements that it needs and is sent their values, so depth
costs a list entry rather than a stack frame.
"""

from collections.abc import Callable, Generator, Mapping, Sequence

import torch

from codegen.fuse.draft import Argument, Draft, Failure, Mask
from codegen.fuse.elementwise import DraftEmitter
from codegen.fuse.index import ORIGIN, Index
from codegen.fuse.memory import Location, Memory
from codegen.fuse.windows import brought_inside, position_read
from codegen.kernel.ir import Type
from concretize.concrete.ir import Node
from concretize.concrete.layout import Layout
from concretize.errors import OutOfRangeError
from concretize.graph.pointwise import POINTWISE
from concretize.symbolic.poly import ONE, Poly

Point = tuple[Index, ...]
Request = tuple[int, Point, Mask]
Steps = Generator[Request, int, int]
Reader = Callable[[Location, Type, Index, Mask], int]
Passed = Mapping[int, Type]
"""The scalar nodes that become arguments even if they are constants, and the type of each argument.
An integer is a FLOAT64 only where that holds it exactly, and only for readers that want a float."""

_EXACT = frozenset(("where", "maximum", "minimum", "neg", "abs", "relu"))
"""Ops that give back an operand, perhaps with another sign, so a half needs no rounding."""


class Evaluator:
    def __init__(self, memory: Memory, draft: Draft, read: Reader, passed: Passed) -> None:
        self.memory, self.nodes, self.draft, self.read = memory, memory.graph.nodes, draft, read
        self.algebra, self.passed = draft.algebra, passed
        self.covered: set[int] = set()
        self.row = ORIGIN
        """The position along the depth of the `dot` whose operands are being computed."""
        self._values: dict[Request, int] = {}
        self._addresses: dict[tuple[Layout, Point], Index] = {}

    def forget(self) -> None:
        self._values = {}

    def address(self, location: Location, point: Point) -> Index:
        layout = location.layout
        address = self._addresses.get((layout, point))
        if address is None:
            address = self.algebra.combine(zip(point, layout.strides), layout.offset)
            self._addresses[layout, point] = address
        return address

    def run(self, steps: Steps) -> int:
        stack: list[tuple[Request | None, Steps]] = [(None, steps)]
        value: int | None = None
        while True:
            try:
                request = stack[-1][1].send(value)  # type: ignore[arg-type]
            except StopIteration as finished:
                answered, _ = stack.pop()
                if answered is None:
                    return int(finished.value)
                value = self._values[answered] = finished.value
                continue
            position, point, mask = request
            value = self._values.get(request)
            if value is None and position in self.memory.locations:
                location, type = (
                    self.memory.locations[position],
                    Type.of(self.nodes[position].dtype),
                )
                value = self.read(location, type, self.address(location, point), mask)
                self._values[request] = value
            elif value is None:
                stack.append((request, self.compute(position, point, mask)))

    def fetch(self, position: int, point: Point, mask: Mask = None) -> Steps:
        """An element of a value that may broadcast to `point`."""
        shape = self.nodes[position].shape
        own = point[len(point) - len(shape) :]
        own = tuple([ORIGIN if n.constant == 1 else i for i, n in zip(own, shape)])
        return (yield position, own, mask)

    def compute(self, position: int, point: Point, mask: Mask) -> Steps:
        """An element from its operands, even if the value is stored."""
        node = self.nodes[position]
        self.covered.add(position)
        if node.op == "scalar":
            return self._scalar(node, position if position in self.passed else None)
        rule = self._pointwise if node.op in POINTWISE else getattr(self, "_" + node.op)
        steps: Steps = rule(node, point, mask)
        return steps

    def _converted(self, position: int, point: Point, mask: Mask, type: Type) -> Steps:
        node = self.nodes[position]
        if (
            type.is_float
            and self.passed.get(position) is Type.FLOAT64
            and node.dtype is torch.int64
        ):
            argument = Argument(node.params[0], position)
            return self.draft.cast(self.draft.add("scalar", Type.FLOAT64, attr=argument), type)
        value = yield from self.fetch(position, point, mask)
        same = Type.of(node.dtype) is type
        return value if same else self.draft.cast(value, type)

    def _scalar(self, node: Node, passed: int | None) -> Steps:
        yield from ()
        type, literal = Type.of(node.dtype), self.draft.symbols.literal(node.params[0])
        if literal is not None and passed is None:
            return self.draft.const(literal, type)
        wide, argument = (
            Type.FLOAT64 if type.is_float else Type.INT64,
            Argument(node.params[0], passed),
        )
        return self.draft.cast(self.draft.add("scalar", wide, attr=argument), type)

    def _cast(self, node: Node, point: Point, mask: Mask) -> Steps:
        return self._converted(node.args[0], point, mask, Type.of(node.dtype))

    _full = _copy = _expand = _cast

    def _iota(self, node: Node, point: Point, mask: Mask) -> Steps:
        draft = self.draft
        floats = any(self.nodes[arg].dtype.is_floating_point for arg in node.args)
        type = Type.FLOAT64 if floats and node.dtype.is_floating_point else Type.INT64
        start = yield from self._converted(node.args[0], (), mask, type)
        step = yield from self._converted(node.args[1], (), mask, type)
        value = draft.cast(draft.index(point[0]), type)
        if draft.literal(step) != 1:
            value = draft.add("mul", type, value, step)
        if draft.literal(start) != 0:
            value = draft.add("add", type, start, value)
        return draft.cast(value, Type.of(node.dtype))

    def _pointwise(self, node: Node, point: Point, mask: Mask) -> Steps:
        row, type = POINTWISE[node.op], Type.of(node.attrs.dtype)
        values = []
        for number, arg in enumerate(node.args):
            wanted = Type.BOOL if node.op == "where" and not number else type
            if (
                row.exact_scalars
                and not self.nodes[arg].shape
                and self.nodes[arg].dtype is not node.attrs.dtype
            ):
                wanted = type.computed
            values.append((yield from self._converted(arg, point, mask, wanted)))
        emitter = DraftEmitter(self.draft, node.attrs.dtype, mask, node.source)
        last = self.nodes[node.args[-1]]
        if node.op == "pow" and last.op == "scalar":
            literal = self.draft.symbols.literal(last.params[0])
            value = emitter.raise_to_number(values, literal, last.dtype.is_floating_point)
        else:
            value = emitter.expand(node.op, values)
        if self.draft.type(value) is Type.BOOL:
            return self.draft.cast(value, Type.of(node.dtype))
        return value if node.op in _EXACT else self.draft.narrow(value, type)

    def _nested_dot(self, node: Node, point: Point, mask: Mask) -> Steps:
        point = (*point, self.draft.nested_loop(self.nodes[node.args[0]].shape[-1]))
        left = yield from self.fetch(node.args[0], point, mask)
        right = yield from self.fetch(node.args[1], point, mask)
        return self.draft.add("reduce", Type.FLOAT32, left, right, attr="nested_dot")

    def _row_reduce(self, node: Node, point: Point, mask: Mask) -> Steps:
        value = yield from self.fetch(node.args[0], (*point[:-1], self.row), mask)
        return self.draft.add("reduce", Type.of(node.dtype), value, attr=node.attrs.kind)

    def _slice(self, node: Node, point: Point, mask: Mask) -> Steps:
        bounds = zip(point, node.params_by_axis())
        moved = tuple(self.algebra.combine([(i, step)], start) for i, (start, step) in bounds)
        return self.fetch(node.args[0], moved, mask)

    def _permute(self, node: Node, point: Point, mask: Mask) -> Steps:
        by_source = dict(zip(node.attrs.order, point))
        return self.fetch(node.args[0], tuple(by_source[a] for a in range(len(point))), mask)

    def _reshape(self, node: Node, point: Point, mask: Mask) -> Steps:
        shape = self.nodes[node.args[0]].shape
        moved = [ORIGIN] * len(shape)
        for old, new in node.attrs.groups:
            flat = self.algebra.flatten([point[a] for a in new], [node.shape[a] for a in new])
            for axis in reversed(old[1:]):
                quotient = self.draft.divide(flat, shape[axis])
                moved[axis] = self.algebra.combine([(flat, ONE), (quotient, -shape[axis])])
                flat = quotient
            moved[old[0]] = flat
        return self.fetch(node.args[0], tuple(moved), mask)

    def _overlay(
        self, part: int, point: Point, mask: Mask, axes: Sequence[int], rest: int | None
    ) -> Steps:
        """`part` where `point` falls inside it on `axes`, and elsewhere the value `rest`."""
        draft, inside = self.draft, None
        for axis in axes:
            test = draft.within(point[axis], self.nodes[part].shape[axis])
            if draft.literal(test) is False:
                return -1 if rest is None else rest
            inside = draft.both(inside, test)
        value = yield from self.fetch(
            part, point, mask if inside is None else draft.both(mask, inside)
        )
        if inside is None or rest is None:
            return value
        return draft.add("where", draft.type(value), inside, value, rest)

    def _pad(self, node: Node, point: Point, mask: Mask) -> Steps:
        shape = self.nodes[node.args[0]].shape
        fill = yield from self._converted(node.args[1], (), mask, Type.of(node.dtype))
        moved = tuple(self.algebra.shifted(i, -left) for i, left in zip(point, node.params))
        axes = [a for a, left in enumerate(node.params) if left.terms or shape[a] != node.shape[a]]
        return (yield from self._overlay(node.args[0], moved, mask, axes, fill))

    def _window(self, node: Node, point: Point, mask: Mask) -> Steps:
        source, fill, *shifts = node.args
        (axis, edge, _), shape = node.attrs, self.nodes[source].shape
        shift = None
        for table in shifts:
            shift = yield from self._converted(table, (point[axis],), mask, Type.INT64)
        tap = (*point, ORIGIN)[len(shape)]
        position = position_read(self.draft, node, point[axis], tap, shift)
        if edge not in ("constant", "inside"):
            position = brought_inside(self.draft, position, shape[axis], edge)
        moved = (*point[:axis], position, *point[axis + 1 : len(shape)])
        if edge != "constant":
            return (yield from self.fetch(source, moved, mask))
        beyond = yield from self._converted(fill, (), mask, Type.of(node.dtype))
        return (yield from self._overlay(source, moved, mask, [axis], beyond))

    def _cat(self, node: Node, point: Point, mask: Mask) -> Steps:
        axis = node.attrs.axis
        moved, value = list(point), -1
        for part in node.args:
            rest = None if value < 0 else value
            value = yield from self._overlay(part, tuple(moved), mask, [axis], rest)
            moved[axis] = self.algebra.shifted(moved[axis], -self.nodes[part].shape[axis])
        # No part can be reached only where an enclosing mask is false in every lane.
        return value if value >= 0 else self.draft.const(0, Type.of(node.dtype).computed)

    def picked(
        self, node: Node, indices: Sequence[int], extents: Sequence[Poly], point: Point, mask: Mask
    ) -> Generator[Request, int, tuple[Point, Mask]]:
        """The point that a gather reads or an update writes, and the lanes where it is valid."""
        draft, picks, valid = self.draft, [], mask
        for axis, (pick, extent) in enumerate(zip(node.attrs.picks, extents)):
            if pick.kind != "index":
                picks.append(point[pick.which] if pick.kind == "axis" else ORIGIN)
                continue
            raw = yield from self._converted(indices[pick.which], point, mask, Type.INT64)
            size = draft.add("scalar", Type.INT64, attr=Argument(extent))
            zero = draft.const(0, Type.INT64)
            if node.attrs.wraps:
                negative = draft.add("lt", Type.BOOL, raw, zero)
                raw = draft.add(
                    "where", Type.INT64, negative, draft.add("add", Type.INT64, raw, size), raw
                )
            tests = draft.add("le", Type.BOOL, zero, raw), draft.add("lt", Type.BOOL, raw, size)
            ok = draft.add("bitwise_and", Type.BOOL, *tests)
            message = f"an index is out of range for axis {axis}"
            draft.check(ok, mask, Failure(OutOfRangeError, message, node.source))
            valid = draft.both(valid, ok)
            # Not shared between extents, since the algebra keeps one range for each value.
            position = draft.add("cast", Type.INDEX, draft.add("where", Type.INT64, ok, raw, zero))
            self.algebra.extents[position] = extent
            picks.append(Index.of(position))
        return tuple(picks), valid

    def _gather(self, node: Node, point: Point, mask: Mask) -> Steps:
        source, *indices = node.args
        # An invalid index has become 0, which is safe to read, so the mask stays as it is.
        picked, _ = yield from self.picked(node, indices, self.nodes[source].shape, point, mask)
        return (yield from self.fetch(source, picked, mask))
