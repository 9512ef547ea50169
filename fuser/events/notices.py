"""What happens beside a miss, or with none in progress."""

from typing import NamedTuple

from codegen.target import CompiledKernel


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


class Reset(NamedTuple):
    """`fuser.reset` has emptied the caches."""
