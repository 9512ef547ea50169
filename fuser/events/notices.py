"""What happens beside a miss, or with none in progress."""

from typing import NamedTuple

from codegen.target import CompiledKernel
from concretize.errors import Source


class KernelBuilt(NamedTuple):
    """It was compiled, or read from disk. Any thread may say so."""

    kernel: CompiledKernel


class DiskHit(NamedTuple):
    kernel: str


class KernelEvicted(NamedTuple):
    kernel: str


class PlanEvicted(NamedTuple):
    kept: int


class TraceEvicted(NamedTuple):
    kept: int


class GraphBreak(NamedTuple):
    """Dynamo cannot trace this line."""

    reason: str
    source: Source
    skips_function: bool
    """Whether it gave up on the whole function, and not on this line alone."""


class StillInEager(NamedTuple):
    """A function that Dynamo gave up on earlier has been called again."""

    function: str
    reason: str
    source: Source
    limit: str | None
    """The setting whose limit it reached, unless a graph break stopped it."""


class WatchBegan(NamedTuple):
    """Someone wants to hear even of what happens on every call."""


class LeftToATen(NamedTuple):
    """An op of a new graph has no lowering that applies. Library calls do not count."""

    op: str
    reason: str
    source: Source
    function: str = ""
    """A backward pass needs it, since it may be built with no miss in progress."""


class RanInEager(NamedTuple):
    """A whole graph or function goes to eager: from now on, or for the call in progress."""

    function: str
    reason: str
    source: Source


class Reset(NamedTuple):
    """`fuser.reset` has emptied the caches."""
