"""What a miss needs built, at each level of cache, and what came of it.

A field that is a function costs something to work out, so it is called only by a subscriber that
wants it, and only while that subscriber handles the event.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from codegen.fuse.lowered import Lowered
from codegen.kernel.ir import Kernel
from codegen.target import Target, Variant
from concretize.errors import Source
from fuser.events.records import PlanRecord

Arguments = Mapping[str, str]
"""The repr of each number, string, size and the like among a call's arguments, by name."""


class FailedGuard(NamedTuple):
    text: str
    """Dynamo's account of the first guard that failed."""
    arguments: Arguments
    """Those of the call that made the trace."""


class NewFrame(NamedTuple):
    """No trace of a `torch.compile` frame serves the call."""

    source: Source
    locals: Mapping[str, object]
    globals: Mapping[str, object]
    arguments: Arguments
    all_dynamic: bool
    """Whether `dynamic=True` was given."""
    closest: Callable[[], FailedGuard | None]
    """Of the closest earlier trace, if there is one."""


class Difference(NamedTuple):
    """Something that a `jit` trace demands, and that the call has otherwise. None means absent."""

    label: str
    old: str | None
    new: str | None
    name: str | None
    """Of the argument or the variable. None for one of torch's settings."""
    kind: str | None
    """Such as "tensor" and "number", which the trace takes as inputs."""
    value: object


class FailedBranch(NamedTuple):
    """Python asked for the value of a symbolic expression, and the call gives another."""

    text: str
    value: object
    source: Source
    old: Mapping[str, object]
    """The numbers and shapes that it depends on, by name, in the call that made the trace."""
    new: Mapping[str, object]


class FailedDemand(NamedTuple):
    """The call looks the same as the one that was traced, but has another object."""

    text: str


class NotKept(NamedTuple):
    reason: str
    """What the function did that kept its last trace from serving another call."""


Mismatch = list[Difference] | FailedBranch | FailedDemand | NotKept


class NewTrace(NamedTuple):
    """No trace of a `jit` function serves the call."""

    source: Source
    number: int
    """Its place among the function's traces, from 1."""
    closest: Callable[[], Mismatch | None]


class NewPlan(NamedTuple):
    """No plan of a graph has the call's key."""

    record: PlanRecord
    number: int
    """Its place among the plans that calls of this graph have needed, from 1. 0 in warm-up."""
    earlier: Callable[[], Sequence[PlanRecord]]
    """The most recently used first."""
    was_evicted: bool


class NewVariant(NamedTuple):
    """A running plan lacks the variant of a kernel that the call's tuning facts choose."""

    record: PlanRecord
    inputs: Sequence[object]
    target: Target
    kernel: Kernel
    variant: Variant
    in_memory: bool
    """Whether another plan has it, so that nothing is compiled or read from disk."""


class WarmKernels(NamedTuple):
    """Warm-up builds all its kernels at once, before any of its plans."""


Need = NewFrame | NewTrace | NewPlan | NewVariant | WarmKernels


class LimitReached(NamedTuple):
    """Dynamo refused to trace the frame again."""

    setting: str
    limit: int


class Demands(NamedTuple):
    branches: Sequence[tuple[str, object]]
    """The text and the value of each expression that Python asked for."""
    facts: Mapping[str, str]


class TraceMade(NamedTuple):
    demands: Callable[[], Demands]


class PlanBuilt(NamedTuple):
    lowered: Lowered


Outcome = LimitReached | TraceMade | PlanBuilt
