"""Groups stages into kernels.

Steps run in the order of their creation, and a stage joins only a step at or after everything
that it waits for, so no cycle can form and each stage tries a fixed number of candidates.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from codegen.fuse.attention import nested_values
from codegen.fuse.memory import Memory
from codegen.fuse.space import Domain, Space
from codegen.fuse.stages import find_conflict
from codegen.fuse.storing import LIBRARY, LOAD
from concretize.concrete.ir import RAGGED, ConcreteGraph, Node
from concretize.graph.ops import SCANS
from concretize.normalize.verify import REDUCE

MAX_KERNEL_COST = 400
MAX_KERNEL_STAGES = 16
_MAX_SIBLING_CANDIDATES = 3
_MAX_DOTS = 3
_MAX_REPEATED_COST = 2 * LOAD
_NO_EPILOGUE = RAGGED | REDUCE | {*SCANS, "update"}


@dataclass
class Segment:
    """The stages of one kernel."""

    space: Space
    cost: int


class Refusal(NamedTuple):
    """Why a stage is not in the kernel of a value that it reads or shares an input with."""

    stage: int
    step: int
    reason: str


@dataclass
class Segmentation:
    memory: Memory
    steps: list[Segment | int] = field(default_factory=list)
    """Kernels, and the nodes that are library calls or bare allocations."""
    step_of: dict[int, int] = field(default_factory=dict)
    readers: dict[int, list[int]] = field(default_factory=dict)
    """The steps that load each version."""
    refusals: list[Refusal] = field(default_factory=list)

    def kept(self) -> set[int]:
        """The stages whose values must reach memory."""
        graph, locations = self.memory.graph, self.memory.locations
        kept = {output.root for output in graph.outputs}
        for stage in self.memory.stages:
            if graph.nodes[stage].op == "update":
                kept |= {stage, locations[stage].storage}
            elif any(step != self.step_of[stage] for step in self.readers.get(stage, ())):
                kept.add(stage)
        return kept


def _suits_products(space: Space, stage: int, node: Node) -> bool:
    if node.op == "dot":  # over the very loops of the first, so that they share their tiles
        return space.stages[stage] == next(iter(space.stages.values()))
    return stage in space.outer_stages


class _Grouper:
    def __init__(self, graph: ConcreteGraph) -> None:
        self.graph, self.nodes = graph, graph.nodes
        self.memory = Memory(graph)
        self.result = Segmentation(self.memory)
        self.last_library_step = -1
        self.nested = nested_values(graph)

    def visit(self, position: int) -> None:
        self.memory.visit(position)
        node, result = self.nodes[position], self.result
        if node.op == "result":
            result.step_of[position] = result.step_of[node.args[0]]
        elif (
            node.op in LIBRARY
            or node.op == "empty"
            or (node.is_empty and position in self.memory.stages)
        ):
            result.steps.append(position)
            self._record(position, len(result.steps) - 1)
            if node.op in LIBRARY:
                self.last_library_step = len(result.steps) - 1
        elif position in self.memory.stages:
            if node.op == "update":
                self._store_overlapping_operands(position)
            self._place(position)
            if node.op == "dot":  # as for a library call, but its own siblings may still join it
                self.last_library_step = max(self.last_library_step, result.step_of[position] - 1)

    def _record(self, position: int, step: int) -> None:
        self.result.step_of[position] = step
        for version in self.memory.reads[position]:
            self.result.readers.setdefault(version, []).append(step)

    def _overwritten(self, update: int) -> int:
        return self.memory.locations[self.nodes[update].args[0]].version

    def _store_overlapping_operands(self, update: int) -> None:
        """A shift or a transpose in place must read everything before it writes anything."""
        memory, version = self.memory, self._overwritten(update)
        alone = Space.of(update, Domain.of(self.graph, update))
        if version not in memory.reads[update] or not find_conflict(memory, alone, update):
            return
        operands = self.nodes[update].args[1:]
        for operand in operands:
            if operand not in memory.stages and version in memory.reads[operand]:
                memory.stages[operand] = "it reads what its update overwrites"
                memory.allocate(operand)
                self._place(operand)
        memory.recount(update, set(operands))

    def _earliest_step(self, stage: int) -> int:
        result = self.result

        def after(version: int) -> int:
            return result.step_of.get(version, -1) + (self.nodes[version].op == "update")

        earliest = max(map(after, self.memory.reads[stage]), default=-1)
        if self.nodes[stage].op != "update":
            return earliest
        if self.graph.overlapping:  # the snapshots of other inputs must be complete
            return len(result.steps)
        version = self._overwritten(stage)
        return max(earliest, result.step_of.get(version, -1) + 1, *result.readers.get(version, ()))

    def _candidates(self, stage: int) -> list[int]:
        """The step that makes an operand, then recent ones that read the same memory."""
        result, reads = self.result, self.memory.reads[stage]
        earliest = self._earliest_step(stage)
        producers = [earliest] if earliest in map(result.step_of.get, reads) else []
        shared = {result.readers[version][-1] for version in reads if version in result.readers}
        # Running a sibling before a library call would hold its memory for longer than eager does.
        recent = (s for s in shared if s >= earliest and s > self.last_library_step)
        siblings = sorted(recent, reverse=True)[:_MAX_SIBLING_CANDIDATES]
        return list(dict.fromkeys(producers + siblings))

    def _placements(self, space: Space, stage: int) -> Iterator[Space | None]:
        domain = Domain.of(self.graph, stage)
        same_shape = (
            placement
            for other, placement in space.stages.items()
            if Domain.of(self.graph, other).shape == domain.shape
        )
        for placement in dict.fromkeys(same_shape):
            yield space.place(stage, placement, domain)
        yield space.fit(stage, domain, list(space.loops))
        if space.inner:
            yield space.fit(stage, domain, [n for n in space.loops if n not in space.inner])
        node = self.nodes[stage]
        if node.op in ("copy", "update") and any(self.nodes[s].op == "dot" for s in space.stages):
            # A product's results may go to memory in another order, as heads do to a cache.
            source = self.nodes[node.args[node.op == "update"]]
            while source.op in ("copy", "cast"):
                source = self.nodes[source.args[0]]
            if source.shape == domain.shape:
                as_made = replace(domain, order=source.order)
                yield space.fit(stage, as_made, [n for n in space.loops if n not in space.inner])
        # Such as the count beside a masked sum: it is cheaper to repeat than to launch.
        if node.op in REDUCE and self.memory.costs[stage] <= _MAX_REPEATED_COST:
            rows = (extent for loop, extent in space.loops.items() if loop not in space.inner)
            if not any(map(self.graph.symbols.may_be_empty, rows)):  # or it might never run
                yield space.repeat(stage, domain)

    def _attends(self, stage: int) -> bool:
        return not self.nested.isdisjoint(self.nodes[stage].args)

    def _not_with_products(self, space: Space, stage: int) -> str | None:
        """A kernel of products has tiles, which only an epilogue or another product can follow."""
        node, dots = self.nodes[stage], sum(self.nodes[s].op == "dot" for s in space.stages)
        if not dots or (node.op != "dot" and (node.op in REDUCE or node.op in SCANS)):
            return "a product shares a kernel only with its epilogue and its siblings"
        if node.op == "update" and len(node.args) > 2:
            return "a write through an index keeps its order, which a product's threads would not"
        if node.op == "dot" and any(map(self._attends, (*space.stages, stage))):
            return "attention shares a kernel only with its epilogue"
        if node.op == "dot" and not self.memory.reads[stage].isdisjoint(space.stages):
            return "it is a product of what that kernel computes"
        return "the kernel would be too large" if node.op == "dot" and dots >= _MAX_DOTS else None

    def _join(self, segment: Segment, stage: int) -> str | None:
        """Adds the stage to a kernel, or gives the reason why not."""
        cost = segment.cost + self.memory.costs[stage]
        if cost > MAX_KERNEL_COST or len(segment.space.stages) >= MAX_KERNEL_STAGES:
            return "the kernel would be too large"
        ops = {self.nodes[member].op for member in (*segment.space.stages, stage)}
        if ops & SCANS.keys() and ops & REDUCE:
            return "a running sum does not share a kernel with a reduction"
        if ops & RAGGED and (self.nodes[stage].op in _NO_EPILOGUE or "ragged_reduce" not in ops):
            return "a loop that data steers shares a kernel only with its epilogue"
        if "dot" in ops and (reason := self._not_with_products(segment.space, stage)):
            return reason
        reason = "their shapes or reduced axes differ"
        for space in self._placements(segment.space, stage):
            if space and "dot" in ops and not _suits_products(space, stage, self.nodes[stage]):
                continue
            if space and ops & RAGGED and stage not in space.outer_stages:
                continue
            conflict = space and find_conflict(self.memory, space, stage)
            if space and not conflict:
                segment.space, segment.cost = space, cost
                return None
            reason = conflict or reason
        return reason

    def _place(self, stage: int) -> None:
        steps, refusals = self.result.steps, []
        for number in self._candidates(stage):
            step = steps[number]
            if isinstance(step, Segment):
                reason = self._join(step, stage)
                if reason is None:
                    self._record(stage, number)
                    return
                refusals.append(Refusal(stage, number, reason))
        self.result.refusals += refusals
        steps.append(
            Segment(Space.of(stage, Domain.of(self.graph, stage)), self.memory.costs[stage])
        )
        self._record(stage, len(steps) - 1)


def segment(graph: ConcreteGraph) -> Segmentation:
    grouper = _Grouper(graph)
    for position in range(len(graph.nodes)):
        grouper.visit(position)
    return grouper.result
