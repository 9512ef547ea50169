"""Lowers repeated structure once. Segments repeat each other if they differ only in which buffers
they use, where in those they start, and the values of their scalars."""

from collections.abc import Container, Hashable, Sequence
from dataclasses import replace
from itertools import compress

from codegen.fuse.families import MAX_SPECIALIZED
from codegen.fuse.lower import Launch, lower
from codegen.fuse.memory import Memory
from codegen.fuse.space import Space
from codegen.fuse.storing import computed_operands
from concretize.symbolic.poly import Poly


class _Outline:
    """A segment's `pattern` holds all that lowering reads, apart from what may differ."""

    def __init__(self, memory: Memory, space: Space, kept: Container[int]) -> None:
        self.memory, self.space, self._nodes = memory, space, memory.graph.nodes
        self.positions = list(space.stages)
        """Its stages, then the values that they read. Repeats list theirs in the same order."""
        self.starts: dict[int, Poly] = {}
        """Its first offset in each storage. The pattern counts the others from there."""
        self._storages: dict[int, int] = {}
        self._stages = {stage: number for number, stage in enumerate(space.stages)}
        self._operands: dict[int, int] = {}
        entries: list[Hashable] = [tuple(space.loops.items()), space.inner]
        for stage, placement in space.stages.items():
            role = placement, stage in space.outer_stages, stage in kept
            entries.append((role, self._computed(stage), self._written(stage)))
        scalars = []
        for number, position in enumerate(self.positions):  # the list grows
            if number < len(space.stages):
                continue
            node = self._nodes[position]
            if position in memory.locations:
                offset = memory.locations[position].layout.offset
                entries.append((node.dtype, node.shape, self._place(position, offset)))
            elif node.op == "scalar":
                entries.append(node.dtype)
                scalars.append(position)
            else:
                entries.append(self._computed(position))
        self.pattern = tuple(entries)
        self.scalars = {position: self._nodes[position].params[0] for position in scalars}

    def _number(self, operand: int) -> int:
        if operand not in self._operands:
            self._operands[operand] = len(self.positions)
            self.positions.append(operand)
        return self._operands[operand]

    def _computed(self, position: int) -> Hashable:
        node = self._nodes[position]
        operands, params = tuple(map(self._number, computed_operands(node))), node.params
        if node.op == "update":
            params = params[len(node.shape) :]  # its starts are part of where it writes
        elif node.op == "pow" and self._nodes[node.args[-1]].op == "scalar":
            params = self._nodes[node.args[-1]].params  # an exponent chooses the code
        return node.op, node.dtype, node.shape, node.attrs, params, node.source, operands

    def _written(self, stage: int) -> Hashable:
        node, (strides, offset) = self._nodes[stage], self.memory.locations[stage].layout
        if node.op == "update":
            for start, stride in zip(node.params, strides):
                offset += start * stride
        return self._place(stage, offset)

    def _place(self, position: int, offset: Poly) -> Hashable:
        version, storage, layout = self.memory.locations[position]
        return (
            self._stages.get(version),
            self._storages.setdefault(storage, len(self._storages)),
            self._nodes[storage].op == "input",
            layout.strides,
            offset - self.starts.setdefault(storage, offset),
        )


def _moved(launch: Launch, old: _Outline, new: _Outline) -> Launch:
    """The launch of `old`, with the arguments of its repeat `new`."""
    bound, compact = launch.bound, new.memory.graph.symbols.compact
    positions, storages = dict(zip(old.positions, new.positions)), dict(zip(old.starts, new.starts))
    pointers = tuple(
        buffer._replace(
            storage=storages[buffer.storage],
            offset=compact(
                buffer.offset - old.starts[buffer.storage] + new.starts[storages[buffer.storage]]
            ),
        )
        for buffer in bound.pointers
    )
    scalars = tuple(
        value if node is None else new.scalars[positions[node]]
        for value, node in zip(bound.scalars, bound.passed)
    )
    passed = tuple(None if node is None else positions[node] for node in bound.passed)
    return replace(
        launch,
        bound=replace(bound, pointers=pointers, scalars=scalars, passed=passed),
        stored=tuple(positions[stage] for stage in launch.stored),
        covered=tuple(sorted(positions[position] for position in launch.covered)),
    )


def _varying(repeats: Sequence[_Outline]) -> list[bool]:
    """Which scalars become arguments. In a few variants, each keeps its own as constants."""
    variants = {tuple(outline.scalars.values()) for outline in repeats}
    return [len(variants) > MAX_SPECIALIZED and len(set(values)) > 1 for values in zip(*variants)]


def lower_each(memory: Memory, spaces: Sequence[Space], kept: Container[int]) -> list[Launch]:
    outlines = [_Outline(memory, space, kept) for space in spaces]
    by_pattern: dict[Hashable, list[_Outline]] = {}
    for outline in outlines:
        by_pattern.setdefault(outline.pattern, []).append(outline)
    launches: dict[_Outline, Launch] = {}
    for repeats in by_pattern.values():
        varying, lowered = _varying(repeats), dict[tuple[Poly, ...], _Outline]()
        for outline in repeats:
            passed = set(compress(outline.scalars, varying))
            fixed = tuple(value for node, value in outline.scalars.items() if node not in passed)
            first = lowered.setdefault(fixed, outline)
            if first is outline:
                launches[outline] = lower(memory, outline.space, kept, passed)
            else:
                launches[outline] = _moved(launches[first], first, outline)
    return [launches[outline] for outline in outlines]
