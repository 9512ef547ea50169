"""Lowers the stages of one segment into a draft. The same code proves that they may share it."""

from collections.abc import Container

from codegen.fuse.draft import Argument, Draft, DraftStore, Mask, Pointee
from codegen.fuse.evaluate import Evaluator, Passed, Point, Steps
from codegen.fuse.index import ORIGIN, Index
from codegen.fuse.memory import Location, Memory
from codegen.fuse.ragged import position_in_range
from codegen.fuse.space import Space
from codegen.kernel.ir import Type, identity
from concretize.graph.ops import SCANS
from concretize.graph.pointwise import POINTWISE
from concretize.normalize.verify import REDUCE
from concretize.symbolic.poly import ONE, Poly


class StageLowering:
    def __init__(self, memory: Memory, space: Space, passed: Passed) -> None:
        self.memory, self.space, self.nodes = memory, space, memory.graph.nodes
        self.draft = Draft(memory.graph.symbols)
        self.evaluator = Evaluator(memory, self.draft, self._read, passed)
        self.conflict: str | None = None
        self._loops = {n: self.draft.loop(n, extent) for n, extent in space.loops.items()}
        self._produced: dict[int, tuple[Index, int]] = {}
        self._loaded: dict[int, set[Index]] = {}

    def fix(self, loop: int, position: int) -> None:
        """Starts on another point of `loop`, which then has this constant position."""
        self._loops[loop] = Index((), Poly.of(position))
        self._produced, self._loaded = {}, {}
        self.evaluator.forget()

    def _read(self, location: Location, type: Type, address: Index, mask: Mask) -> int:
        if location.version in self._produced:
            own_address, value = self._produced[location.version]
            if address == own_address:
                return value
            self.conflict = "it reads other elements than the ones computed at the same point"
        self._loaded.setdefault(location.storage, set()).add(address)
        return self.draft.load(location.storage, type, address, mask)

    def _point(self, stage: int) -> Point:
        flatten, extents = self.draft.algebra.flatten, self.space.loops
        return tuple(
            flatten([self._loops[n] for n in loops], [extents[n] for n in loops])
            for loops in self.space.stages[stage]
        )

    def _own_address(self, stage: int) -> Index:
        node, point = self.nodes[stage], self._point(stage)
        if node.op == "ragged_reduce":
            point = point[:-1]
        elif node.op in REDUCE:
            axes, keepdim = node.attrs.axes, node.attrs.keepdim
            point = tuple(
                ORIGIN if a in axes else i for a, i in enumerate(point) if keepdim or a not in axes
            )
        return self.evaluator.address(self.memory.locations[stage], point)

    def _per_element(self, stage: int) -> bool:
        op = self.nodes[stage].op
        is_outer = stage in self.space.outer_stages or op in REDUCE or op == "ragged_reduce"
        return bool(self.space.inner) and not is_outer

    def assume(self, stage: int) -> None:
        """Stands in for an earlier stage, whose code does not matter here."""
        node = self.nodes[stage]
        if node.op != "update":
            value = self.draft.add("assumed", Type.of(node.dtype).computed, attr=stage)
            self._produced[stage] = self._own_address(stage), value

    def produce(self, stage: int, kept: bool) -> None:
        node, evaluator, point = self.nodes[stage], self.evaluator, self._point(stage)
        type = Type.of(node.dtype)
        evaluator.covered.add(stage)
        if node.op == "update":
            evaluator.run(self._update(stage, point))
            return
        if node.op == "compact":
            self._compact(stage, point)
            return
        if node.op == "ragged_number":
            self._number_ranges(stage, point)
            return
        if node.op == "ragged_reduce":
            rank = len(self.nodes[node.args[-1]].shape)
            along = position_in_range(evaluator, node, point[:rank], point[-1])
            source = (*point[: rank - 1], along, *point[rank:-1])
            element = evaluator.run(evaluator.fetch(node.args[0], source))
            value = self.draft.add("reduce", type, element, attr=node.attrs.kind)
        elif node.op in REDUCE or node.op in SCANS:
            evaluator.row = point[-1]
            operands = [evaluator.run(evaluator.fetch(arg, point)) for arg in node.args]
            op, kind = ("scan", SCANS[node.op]) if node.op in SCANS else ("reduce", node.op)
            value = self.draft.add(op, type, *operands, attr=kind)
        else:
            value = evaluator.run(evaluator.compute(stage, point, None))
        self._keep(stage, value, kept)

    def produce_identity(self, stage: int, kept: bool) -> None:
        """Of a reduction over nothing."""
        node = self.nodes[stage]
        type = Type.of(node.dtype)
        self._keep(stage, self.draft.const(identity(node.op, type), type), kept)

    def _keep(self, stage: int, value: int, kept: bool) -> None:
        address, type = self._own_address(stage), Type.of(self.nodes[stage].dtype)
        self._produced[stage] = address, value
        if kept:
            write = DraftStore(Pointee(stage, address.offset, type), self._per_element(stage))
            self.draft.store(write, address, value, None)

    def _number_ranges(self, stage: int, point: Point) -> None:
        draft, (row, step) = self.draft, point
        along = position_in_range(self.evaluator, self.nodes[stage], (row,), step)
        address = self.evaluator.address(self.memory.locations[stage], (along,))
        write = DraftStore(Pointee(stage, address.offset, Type.INT64), per_element=True)
        draft.store(write, address, draft.cast(draft.index(row), Type.INT64), None)

    def _compact(self, stage: int, point: Point) -> None:
        """Each true element stores its position after those of the true ones before it."""
        draft, node, wide = self.draft, self.nodes[stage], Type.INT64
        chosen = self.evaluator.run(self.evaluator.fetch(node.args[0], point))
        so_far = one = draft.cast(chosen, wide)
        if self.space.inner:
            so_far = draft.add("scan", wide, one, attr="sum")
        before = draft.add("sub", wide, so_far, one)
        room = draft.add("scalar", wide, attr=Argument(node.shape[0]))
        stores = draft.both(chosen, draft.add("lt", Type.BOOL, before, room))
        place = Index.of(draft.add("cast", Type.INDEX, before))
        address = self.evaluator.address(self.memory.locations[stage], (place,))
        target = Pointee(stage, address.offset, wide)
        write = DraftStore(target, bool(self.space.inner), scattered=True)
        draft.store(write, address, draft.cast(draft.index(point[0]), wide), stores)

    def _update(self, stage: int, point: Point) -> Steps:
        node, location = self.nodes[stage], self.memory.locations[stage]
        _, values, *indices = node.args
        bounds = node.params_by_axis()
        value = yield from self.evaluator.fetch(values, point)
        extents = [extent for _, _, extent in bounds]
        picked, valid = yield from self.evaluator.picked(node, indices, extents, point, None)
        combine = self.draft.algebra.combine
        target = tuple(combine([(i, step)], start) for i, (start, step, _) in zip(picked, bounds))
        address = self.evaluator.address(location, target)
        if self._loaded.get(location.storage, set()) - (set() if indices else {address}):
            self.conflict = "it overwrites elements that other points still have to read"
        in_place = self.nodes[location.storage].op == "input"
        buffer = Pointee(location.storage, address.offset, Type.of(node.dtype))
        flags = node.attrs.accumulate, bool(indices), in_place
        write = DraftStore(buffer, self._per_element(stage), *flags, node.attrs.kind)
        self.draft.store(write, address, value, valid)
        return value


def _reads_at_own_point(memory: Memory, space: Space, stage: int) -> bool:
    """A quick proof for the usual case: only pointwise ops lie between the stage and the others
    that it reads, and each of those lies over the same loops as it does."""
    nodes, placement = memory.graph.nodes, space.stages[stage]
    pending, seen = [stage], {stage}
    for position in pending:  # the list grows
        node = nodes[position]
        if position != stage and position in space.stages:
            same_rank = len(node.shape) == len(space.stages[position]) == len(placement)
            axes = zip(node.shape, space.stages[position], placement)
            if node.op == "update" or not same_rank or any(n != ONE and a != b for n, a, b in axes):
                return False
        elif position != stage and position in memory.locations:
            if memory.locations[position].version in space.stages:
                return False
        elif not memory.reads[position].isdisjoint(space.stages):
            if not (node.op in POINTWISE or node.op in REDUCE or node.op in ("cast", "copy")):
                return False
            pending += set(node.args) - seen
            seen.update(node.args)
    return True


def find_conflict(memory: Memory, space: Space, stage: int) -> str | None:
    """Why the last stage of `space` cannot run at the same points as the others, if it cannot."""
    node = memory.graph.nodes[stage]
    writes_input = (
        node.op == "update" and memory.graph.nodes[memory.locations[stage].storage].op == "input"
    )
    if not writes_input and _reads_at_own_point(memory, space, stage):
        return None
    lowering = StageLowering(memory, space, {})
    for member in space.stages:
        if writes_input or member == stage:
            lowering.produce(member, kept=False)
        elif member in memory.reads[stage]:
            lowering.assume(member)
    return lowering.conflict


def lower_stages(
    memory: Memory, space: Space, kept: Container[int], passed: Passed
) -> StageLowering:
    lowering = StageLowering(memory, space, passed)
    for stage in space.stages:
        lowering.produce(stage, stage in kept)
    return lowering


def lower_unrolled(
    memory: Memory, space: Space, kept: Container[int], passed: Passed, loop: int
) -> StageLowering:
    """`loop` must have a constant extent."""
    lowering = StageLowering(memory, space, passed)
    for position in range(space.loops[loop].constant or 0):
        lowering.fix(loop, position)
        for stage in space.stages:
            lowering.produce(stage, stage in kept)
    return lowering
