"""What the kernel cache tells the diagnostics."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from codegen.target import Variant

if TYPE_CHECKING:
    from fuser.service.kernels import Request


@contextmanager
def new_variant(request: "Request", variant: Variant, known: Collection[Variant]) -> Iterator[None]:
    """Surrounds the search for a variant that a running plan lacks."""
    yield


@contextmanager
def building(missing: Sequence["Request"], wanted: int) -> Iterator[None]:
    """Surrounds the compiling, or loading from disk, of the kernels that are not in memory.

    Inside `new_variant` under `no_recompiles` it raises, so enter it before changing anything.
    """
    yield


def disk_hit(request: "Request") -> None:
    """One of the kernels being built came from disk. Any thread may say so."""


def evicted(name: str) -> None:
    """A kernel left the memory cache."""
