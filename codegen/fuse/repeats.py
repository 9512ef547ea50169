"""Lowers repeated structure once, and decides which constants become arguments.

Segments *repeat* each other if they differ only in which buffers they use, where in those they
start, and the values of their scalars. Those of one *family* may also differ in their extents,
strides and source lines, which a kernel does not hold either. Where a family's scalars take many
values, as an unrolled loop's do, they are passed, so that the family shares a kernel.
"""

from collections.abc import Container, Hashable, Sequence
from dataclasses import replace

from codegen.fuse.lower import LoweredSegment, lower
from codegen.fuse.memory import Memory
from codegen.fuse.space import Space
from codegen.fuse.storing import computed_operands
from codegen.kernel.ir import Type
from concretize.symbolic.poly import ONE, ZERO, Poly

MAX_SPECIALIZED = 3
"""Up to this many sets of values stay constants, which LLVM and Triton can fold."""
_LARGEST_EXACT_FLOAT = 2**53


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

    def family(self) -> Hashable:
        """The part of the pattern that shapes the kernel's code."""
        entries: list[Hashable] = [tuple(self.space.stages.values()), self.space.inner]
        for number, position in enumerate(self.positions):
            node, location = self._nodes[position], self.memory.locations.get(position)
            if position in self.scalars:
                entries.append(None)
                continue
            entries.append((node.dtype, tuple(extent == ONE for extent in node.shape)))
            if location:
                entries.append(
                    tuple(s if s in (ZERO, ONE) else None for s in location.layout.strides)
                )
            if not location or number < len(self._stages):
                entries.append((node.op, node.attrs, *map(self._number, computed_operands(node))))
        return tuple(entries)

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


def _moved(launch: LoweredSegment, old: _Outline, new: _Outline) -> LoweredSegment:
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


def _argument_types(memory: Memory, family: Sequence[_Outline]) -> list[Type | None]:
    """For each of the family's scalars, the type that it is passed in, or None if it is not."""
    variants = {tuple(outline.scalars.values()) for outline in family}
    types: list[Type | None] = []
    for positions in zip(*(outline.scalars for outline in family)):
        nodes = [memory.graph.nodes[position] for position in positions]
        if len(variants) <= MAX_SPECIALIZED or len({node.params for node in nodes}) == 1:
            types.append(None)
            continue
        integers = [node.params[0].constant for node in nodes if not node.dtype.is_floating_point]
        are_exact = all(n is not None and abs(n) <= _LARGEST_EXACT_FLOAT for n in integers)
        types.append(Type.FLOAT64 if are_exact and len(integers) < len(nodes) else Type.INT64)
    return types


def lower_each(
    memory: Memory, spaces: Sequence[Space], kept: Container[int]
) -> list[LoweredSegment]:
    outlines = [_Outline(memory, space, kept) for space in spaces]
    by_pattern: dict[Hashable, list[_Outline]] = {}
    for outline in outlines:
        by_pattern.setdefault(outline.pattern, []).append(outline)
    families: dict[Hashable, list[list[_Outline]]] = {}
    for repeats in by_pattern.values():
        families.setdefault(repeats[0].family(), []).append(repeats)
    launches: dict[_Outline, LoweredSegment] = {}
    for family in families.values():
        types = _argument_types(memory, [outline for repeats in family for outline in repeats])
        for repeats in family:
            lowered: dict[tuple[Poly, ...], _Outline] = {}
            for outline in repeats:
                passed = {node: type for node, type in zip(outline.scalars, types) if type}
                fixed = tuple(
                    value for node, value in outline.scalars.items() if node not in passed
                )
                first = lowered.setdefault(fixed, outline)
                if first is outline:
                    launches[outline] = lower(memory, outline.space, kept, passed)
                else:
                    launches[outline] = _moved(launches[first], first, outline)
    return [launches[outline] for outline in outlines]
