"""Lets many launches of one kernel share a call, as the updates of a model's parameters do.

On a CPU the threads can then divide the small ones among them, where each alone would run on one.
Launches move only within a *stretch* of steps, in which all allocations come before all releases,
so the peak of memory stays what it was.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

from codegen.kernel.ir import Kernel
from codegen.kernel.products import is_dot
from codegen.plan.ir import Allocate, Free, Launch, Plan, Sharing, Step
from concretize.symbolic.expr import TRUE

_FEWEST = 8
_WHOLE = None
"""In the place of an offset: any part of the buffer."""


@lru_cache(maxsize=256)
def _roles(kernel: Kernel) -> list[tuple[bool, bool]]:
    """For each pointer, whether it is written, and whether only its first element is used."""
    body, written, spread = kernel.body, set(), set()
    for instr in (instr for instr in body if instr.op in ("load", "store")):
        address = body[instr.args[0]]
        start = body[address.args[0]] if address.op == "affine" else address
        if len(address.args) > 1 or (start.op, start.attr) != ("const", 0):
            spread.add(instr.pointer)
        if instr.op == "store":
            written.add(instr.pointer)
    return [(n in written, n not in spread) for n in range(len(kernel.pointers))]


@lru_cache(maxsize=256)
def _is_plain(kernel: Kernel) -> bool:
    return kernel.is_flat and not any(is_dot(i) or i.op == "check" for i in kernel.body)


def _may_share(step: Step) -> bool:
    if not isinstance(step, Launch):
        return False
    return step.device.type == "cpu" and step.when is TRUE and _is_plain(step.kernel)


class _Uses:
    """The last group that has used each part of each buffer in some way."""

    def __init__(self) -> None:
        self._parts: dict[Hashable, int] = defaultdict(lambda: -1)
        self._buffers: dict[int, int] = defaultdict(lambda: -1)

    def last(self, buffer: int, offset: int | None) -> int:
        if offset is _WHOLE:
            return self._buffers[buffer]
        return max(self._parts[buffer, offset], self._parts[buffer, _WHOLE])

    def add(self, buffer: int, offset: int | None, group: int) -> None:
        self._parts[buffer, offset] = max(self._parts[buffer, offset], group)
        self._buffers[buffer] = max(self._buffers[buffer], group)


@dataclass
class _Group:
    launches: list[Launch] = field(default_factory=list)
    sharing: Sharing = Sharing.IN_ANY_ORDER

    def steps(self) -> list[Launch]:
        first, *others = self.launches
        if len(self.launches) < _FEWEST:
            return self.launches
        return [first, *(launch._replace(sharing=self.sharing) for launch in others)]


def _grouped(launches: Sequence[Launch]) -> list[_Group]:
    """Each joins the latest group of its kernel, unless it must wait for a later group."""
    groups: list[_Group] = []
    latest: dict[Kernel, int] = {}
    reads, writes = _Uses(), _Uses()
    for launch in launches:
        uses = [
            ((buffer, offset.integer if is_single else _WHOLE), is_written)
            for (buffer, offset), (is_written, is_single) in zip(
                launch.pointers, _roles(launch.kernel)
            )
        ]
        waits_for = max(
            max(writes.last(*part), reads.last(*part) if is_written else -1)
            for part, is_written in uses
        )
        number = latest.get(launch.kernel)
        if number is None or number < waits_for:
            number = latest[launch.kernel] = len(groups)
            groups.append(_Group())
        elif number == waits_for:
            groups[number].sharing = Sharing.IN_ORDER
        groups[number].launches.append(launch)
        for part, is_written in uses:
            (writes if is_written else reads).add(*part, number)
    return groups


def _stretches(steps: Sequence[Step]) -> Iterator[list[Step]]:
    stretch: list[Step] = []
    has_freed = False
    for step in steps:
        belongs = isinstance(step, Allocate | Free) or _may_share(step)
        if not belongs or (has_freed and isinstance(step, Allocate)):
            yield stretch
            stretch, has_freed = [], False
        if belongs:
            stretch.append(step)
            has_freed |= isinstance(step, Free)
        else:
            yield [step]
    yield stretch


def _rearranged(stretch: list[Step]) -> list[Step]:
    launches = [step for step in stretch if isinstance(step, Launch)]
    groups = _grouped(launches) if len(launches) >= _FEWEST else []
    if all(len(group.launches) < _FEWEST for group in groups):
        return stretch
    freed = tuple(buffer for step in stretch if isinstance(step, Free) for buffer in step.buffers)
    return [
        *(step for step in stretch if isinstance(step, Allocate)),
        *(launch for group in groups for launch in group.steps()),
        *([Free(freed)] if freed else []),
    ]


def share_launches(plan: Plan) -> Plan:
    """No two of its buffers may overlap, unless one takes the memory of the other."""
    steps = [step for stretch in _stretches(plan.steps) for step in _rearranged(stretch)]
    kernels = {s.kernel for s in steps if isinstance(s, Launch) and s.sharing is not Sharing.ALONE}
    # Every launch of such a kernel gets the mark, so that it is compiled once.
    marked = {kernel: replace(kernel, takes_many=True) for kernel in kernels}
    for number, step in enumerate(steps if marked else ()):
        if isinstance(step, Launch) and step.device.type == "cpu" and step.kernel in marked:
            steps[number] = step._replace(kernel=marked[step.kernel])
    return plan._replace(steps=tuple(steps))
