"""Cuts a graph that reads numbers from its tensors into parts that do not.

A *read* is an `item`, or a call whose results are `unsized`. What it gives is an input of the parts
after it, so each part is an ordinary graph, with a guard and plans of its own.

Each read happens as early as it can, so that those which are ready together share one wait for the
device. Everything else happens as late as it can, so that it fuses with what reads it. Inputs are
written only by the last part, so a call that fails before then has changed nothing.

Values are named by their positions in the whole graph.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from concretize.errors import DefinitionError, located
from concretize.graph.builder import GraphBuilder
from concretize.graph.calls import Call
from concretize.graph.ir import Device, Graph, Node, kind_of
from concretize.graph.ops import OPS

READS = ("item", "unsized")
_VIEWS = frozenset(("slice", "select", "reshape", "expand", "permute", "squeeze", "unsqueeze"))
_FREE = _VIEWS | {"aliased", "constant", "size", "scalar", "require", "full", "iota"}
_ANYWHERE = -1


class Part(NamedTuple):
    graph: Graph
    takes: tuple[int, ...]
    gives: tuple[int, ...]


class Read(NamedTuple):
    """Brings one tensor to the host. It is a vector, unless it has no `positions`."""

    tensor: int
    items: tuple[int, ...]
    positions: tuple[int, ...] | None


class Unsized(NamedTuple):
    """A call that alone knows the sizes of its results."""

    node: int
    call: Call
    operands: tuple[int, ...]
    results: tuple[int, ...]
    positions: tuple[int, ...]


class Parts(NamedTuple):
    steps: tuple[Part | Read | Unsized, ...]
    outputs: tuple[int, ...]


def has_reads(graph: Graph) -> bool:
    return any(node.op in READS for node in graph.nodes)


def _is_view(node: Node) -> bool:
    """Whether it may share memory with its first operand."""
    may_stay = node.op == "set" and node.attrs.order is not None and not node.attrs.always
    return may_stay or node.op in _VIEWS


def _is_repeated(node: Node) -> bool:
    """Whether each part that needs it has its own. Any other value is passed on in memory."""
    return _is_view(node) or OPS[node.op].family in _FREE


def _has_effects(node: Node) -> bool:
    return node.op == "call" and not node.attrs.call.pure


class _Cutter:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.whole = graph, GraphBuilder()
        self.nodes = self.whole.nodes
        """Those of the graph, and then those that gather what is read."""
        self.nodes += graph.nodes
        self.specs = {spec.node: spec for spec in graph.inputs}
        self.results: dict[int, list[int]] = defaultdict(list)
        for position, node in enumerate(graph.nodes):
            if node.op in ("result", "unsized"):
                self.results[node.args[0]].append(position)
        self.unsized = {node.args[0] for node in graph.nodes if node.op == "unsized"}
        self.effects = [p for p, node in enumerate(graph.nodes) if _has_effects(node)]
        self.effect_before = dict(zip(self.effects[1:], self.effects))
        self.earliest = self._earliest_parts()
        self.last = max(self.earliest)
        self.members: list[set[int]] = [set() for _ in range(self.last + 1)]
        self.taken: list[set[int]] = [set() for _ in range(self.last + 1)]
        self.home: dict[int, int] = {}
        """The first part that computes each value."""

    def _earliest_parts(self) -> list[int]:
        earliest: list[int] = []
        for position, node in enumerate(self.nodes):
            before = [self.effect_before[position]] if position in self.effect_before else []
            part = max((earliest[arg] for arg in (*node.args, *before)), default=0)
            earliest.append(part + (node.op == "item" or position in self.unsized))
            if node.op == "result" and part > earliest[node.args[0]]:  # its sizes come later
                for together in (node.args[0], *self.results[node.args[0]]):
                    if together < position:
                        earliest[together] = part
        return earliest

    def _claim(self, roots: Iterable[int], part: int) -> None:
        """Gives `part` these values, and whatever they need that no earlier part has computed."""
        members, taken, pending = self.members[part], self.taken[part], list(roots)
        while pending:
            position = pending.pop()
            node, is_done = self.nodes[position], self.home.get(position, part) < part
            if position in members or (node.op == "call" and is_done):
                continue
            is_late = node.op in READS and self.earliest[position] > part
            if is_late or position in self.unsized:
                message = "a call's results must all have sizes that are known before it, or none."
                raise DefinitionError(located(message, node.source))
            if node.op in ("input", *READS) or (is_done and not _is_repeated(node)):
                taken.add(position)
                continue
            members.add(position)
            self.home.setdefault(position, part)
            pending += [*node.args, *self.results.get(position, ()), *self._effect_due(position)]

    def _effect_due(self, position: int) -> list[int]:
        """The call with effects that must come before this one, unless it runs between parts."""
        before = self.effect_before.get(position)
        return [] if before is None or before in self.unsized else [before]

    def _add(self, op: str, args: Iterable[int], attrs: tuple[object, ...], like: int) -> int:
        return self.whole.add(op, list(args), attrs, self.nodes[like].source)

    def _in_memory(self, position: int) -> int:
        """A view of a written input would show its old contents, until the last part has run."""
        base = position
        while _is_view(self.nodes[base]):
            base = self.nodes[base].args[0]
        is_aliased = self.nodes[base].op == "aliased"
        return self._add("set", [position], (None, True), position) if is_aliased else position

    def _read(self, items: list[int]) -> Read:
        """Of items of one kind, on one device."""
        nodes = self.nodes
        operands = {(nodes[item].args[0], nodes[item].attrs.elements): item for item in items}
        (only, _), *others = operands
        if not others and not nodes[only].rank:
            return Read(self._in_memory(only), tuple(items), None)
        starts, vectors, length = {}, [], 0
        for (operand, count), item in operands.items():
            vectors.append(self._add("reshape", [operand, self.whole.constant(count)], (), item))
            starts[operand, count], length = length, length + count
        joined = self._add("cat", vectors, (0,), items[0]) if others else vectors[0]
        places = ((nodes[item].args[0], *nodes[item].attrs) for item in items)
        positions = tuple(starts[operand, count] + at for operand, at, count in places)
        return Read(self._in_memory(joined), tuple(items), positions)

    def _call(self, position: int) -> Unsized:
        node, results = self.nodes[position], tuple(self.results[position])
        operands = tuple(map(self._in_memory, node.args))
        positions = tuple(self.nodes[result].attrs.position for result in results)
        return Unsized(position, node.attrs.call, operands, results, positions)

    def _reads(self) -> list[list[Read | Unsized]]:
        """Those that follow each part."""
        reads: list[list[Read | Unsized]] = [[] for _ in self.members]
        together: dict[tuple[int, Device, str], list[int]] = defaultdict(list)
        for position, node in enumerate(self.graph.nodes):
            after = self.earliest[position] - 1
            if node.op == "item":
                device = self.nodes[node.args[0]].device
                together[after, device, kind_of(node.dtype)].append(position)
            elif position in self.unsized:
                reads[after].append(self._call(position))
        for (after, _, _), items in together.items():
            reads[after].append(self._read(items))
        return reads

    def _place_unused(self) -> None:
        """An op that nothing needs still checks its operands. It does so where they are made."""
        used = {arg for node in self.nodes for arg in node.args}
        parts, unused = list[int](), list[tuple[int, int]]()
        for position, node in enumerate(self.graph.nodes):
            if node.op in READS or position in self.unsized:
                part = self.earliest[position]
            elif position in self.home and not _is_repeated(node):
                part = self.home[position]
            elif node.op == "call":
                part = self.last
            else:
                part = max((parts[arg] for arg in node.args), default=_ANYWHERE)
            parts.append(part)
            is_computed = node.op not in ("input", "constant", *READS)
            if is_computed and position not in self.home and position not in used:
                unused.append((self.last if part == _ANYWHERE else part, position))
        for part, position in sorted(unused, reverse=True):  # so that none is passed on
            self._claim([position], part)

    def _name(self, position: int) -> str:
        if position in self.specs:
            return self.specs[position].name
        node = self.nodes[position]
        return f"<{'number' if node.rank is None else 'tensor'} from {node.source.place}>"

    def _part(self, number: int, gives: tuple[int, ...]) -> Part:
        nodes, builder, takes = self.nodes, GraphBuilder(), sorted(self.taken[number])

        def tells_device(position: int) -> bool:
            return nodes[position].rank is not None and nodes[position].device is None

        if not any(map(tells_device, takes)):
            takes += [position for position in self.specs if tells_device(position)][:1]
        new: dict[int, int] = {}
        for position in takes:
            _, _, _, dtype, rank, source, device = nodes[position]
            any_shape = None if rank is None else (-1,) * rank
            shape = self.specs[position].shape if position in self.specs else any_shape
            new[position] = builder.input(self._name(position), dtype, shape, source, device)
        for position in sorted(self.members[number]):
            op, args, attrs, _, _, source, device = nodes[position]
            new[position] = builder.add(op, [new[arg] for arg in args], attrs, source, device)
        for position in gives:
            builder.output(new[position])
        for write in self.graph.writes if number == self.last else ():
            builder.write(new[self.graph.inputs[write.input].node], new[write.node], write.source)
        return Part(builder.finish(), tuple(takes), gives)

    def cut(self) -> Parts:
        graph, reads, wanted = self.graph, self._reads(), list[set[int]]()
        for number, following in enumerate(reads):
            needed = {p for r in following for p in _operands(r)}
            if number == self.last:
                needed = set(graph.outputs)
            wanted.append({p for p in needed if not self._is_at_hand(p, number)})
            calls = (read.node for read in following if isinstance(read, Unsized))
            self._claim([*wanted[-1], *(p for c in calls for p in self._effect_due(c))], number)
        written = [p for w in graph.writes for p in (graph.inputs[w.input].node, w.node)]
        self._claim([*written, *(p for p in self.effects if p not in self.unsized)], self.last)
        self._place_unused()
        passed = {p for following in reads for read in following for p in _operands(read)}
        for position in passed.union(graph.outputs, *self.taken):
            if position in self.home and not _is_repeated(self.nodes[position]):
                wanted[self.home[position]].add(position)
        steps: list[Part | Read | Unsized] = []
        for number, following in enumerate(reads):
            if self.members[number] or self.taken[number]:
                steps.append(self._part(number, tuple(sorted(wanted[number]))))
            steps += following
        return Parts(tuple(steps), graph.outputs)

    def _is_at_hand(self, position: int, part: int) -> bool:
        """Whether the host has it before this part. An input that is returned is detached first."""
        node = self.nodes[position]
        if node.op == "input":
            return part < self.last
        return node.op in READS or (position in self.home and not _is_repeated(node))


def _operands(read: Read | Unsized) -> tuple[int, ...]:
    return (read.tensor,) if isinstance(read, Read) else read.operands


def cut(graph: Graph) -> Parts:
    return _Cutter(graph).cut()
