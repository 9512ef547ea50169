"""What a back end provides."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import torch

from codegen.kernel.ir import Kernel
from concretize.symbolic.expr import Expr

T = TypeVar("T")

Variant = tuple[int, ...]
"""The values of a kernel's tuning facts in one call."""
Loaded = Callable[..., int | None]
"""A kernel that is ready to launch."""


class Fact(NamedTuple):
    """Something about a call that a schedule specializes on. It takes a few values only."""

    name: str
    """What it is, for diagnostics: "row length bucket"."""
    expression: Expr
    """Made of integer arithmetic, comparisons and `where` only, so that a solver can read it."""


class Arguments(NamedTuple, Generic[T]):
    """A launch's arguments: expressions, or their names in the host function."""

    pointers: tuple[T, ...]
    sizes: tuple[T, ...]
    scalars: tuple[T, ...]


class Description(NamedTuple):
    """What a kernel covers, for the people who read its code. It is no part of its identity."""

    name: str
    header: tuple[str, ...]


@dataclass(frozen=True)
class CompiledKernel:
    """One variant of a kernel, compiled for one target. Plain data, so it can be stored."""

    name: str
    source: str
    """Triton source, or LLVM IR."""
    binary: bytes
    """A cubin, an hsaco or an object file."""
    target: "Target" = field(repr=False, compare=False)
    metadata: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """Whatever else the target needs to load and launch it. It must fit JSON."""

    @property
    def assembly(self) -> str:
        """PTX, AMDGCN or native assembly."""
        return self.target.assembly(self)


class Target(Protocol):
    """A back end, for one kind of device."""

    name: str
    """"cpu", "interpreter", "cuda:sm_90" or "hip:gfx942"."""

    def __hash__(self) -> int: ...

    @property
    def fingerprint(self) -> str:
        """Everything besides the kernel that shapes a binary: features and tool versions."""

    def facts(self, kernel: Kernel, arguments: Arguments[Expr]) -> tuple[Fact, ...]:
        """The facts that choose a variant. They are computed before anything is allocated, so
        `arguments.pointers` only agree with the real addresses modulo 16."""

    def general(self, kernel: Kernel) -> Variant:
        """The variant that is right for every call, whatever its facts."""

    def compile(self, kernel: Kernel, variant: Variant, about: Description) -> CompiledKernel:
        """Schedules, emits and compiles. Needs no device, and may run in several threads."""

    def assembly(self, compiled: CompiledKernel) -> str: ...

    def load(self, kernel: Kernel, compiled: CompiledKernel) -> Loaded:
        """Makes a kernel ready to launch. Dropping the result frees its native code."""

    def prologue(self, device_index: int | None) -> tuple[list[str], dict[str, object]]:
        """Lines to run once in each call before its launches, and the globals that these lines
        and the launches use, besides those of the host's runtime. The tensors' device is current by
        then."""

    def launch(self, kernel: Kernel, loaded: str, arguments: Arguments[str]) -> str:
        """A Python expression that launches `loaded`. Pointers are integer addresses. Its value
        is the number of a `check` that failed, or false."""

    def launch_many(
        self, kernel: Kernel, loaded: str, launches: Sequence[Arguments[str]], in_any_order: bool
    ) -> str:
        """The same for several launches of a kernel that `takes_many`."""


TargetFor = Callable[[torch.device], Target]
"""Gives the back end of each device that a plan launches kernels on."""
