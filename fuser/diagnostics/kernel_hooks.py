"""What the kernel cache tells the diagnostics."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any

from codegen.host.host import HostFunction
from codegen.program import build_program
from codegen.target import CompiledKernel
from concretize.walk.walk import concretize
from fuser.diagnostics import audience, misses
from fuser.diagnostics.calls import remember
from fuser.diagnostics.events import Cause, Level
from fuser.diagnostics.keys import Record
from fuser.diagnostics.misses import Miss
from fuser.diagnostics.variants import LaunchFacts, explain_variant

if TYPE_CHECKING:
    from fuser.service.building import Request

_RECORD = "plan_record"
_MAX_CALLS = 32

_refusal: ContextVar[Callable[[], Exception] | None] = ContextVar("fuser refusal", default=None)


def attach(run: HostFunction, record: Record) -> None:
    """Lets `new_variant` find the plan and its inputs on the stack. To pass them would cost every
    hit something."""
    run.__globals__[_RECORD] = record


def _running_plan() -> tuple[Record, Sequence[Any]]:
    frame = sys._getframe(1)
    while _RECORD not in frame.f_globals:
        assert frame.f_back is not None, "only a plan looks up variants"
        frame = frame.f_back
    return frame.f_globals[_RECORD], frame.f_locals["inputs"]


def _explain(record: Record, inputs: Sequence[Any], request: "Request") -> Cause:
    # Lowering again, when someone asks, is better than keeping every plan's program.
    program, call = build_program(concretize(record.graph, inputs).graph), remember(inputs)
    launches = (launch for launch in program.launches if launch.bound.kernel == request.kernel)
    candidates = [LaunchFacts(record, program, launch, request.target) for launch in launches]
    facts = min(candidates, key=lambda facts: facts.variant(call) != request.variant)
    return explain_variant(record, facts, call)


@contextmanager
def new_variant(request: "Request") -> Iterator[None]:
    """Surrounds the search for a variant that a running plan lacks."""
    record, inputs = _running_plan()
    explain = partial(_explain, record, inputs, request)
    with Miss(Level.VARIANT, record.function) as miss:
        miss.note(explain)
        token = _refusal.set(lambda: miss.refusal(miss.cause or explain()))
        try:
            yield
        finally:
            _refusal.reset(token)
        record.calls.append(remember(inputs))
        del record.calls[1:-_MAX_CALLS]


@contextmanager
def warming(is_miss: bool) -> Iterator[None]:
    """Surrounds warm-up's building of all its kernels, which comes before any of its plans."""
    with Miss(Level.VARIANT, "warm_up") as miss:
        if is_miss:
            miss.confirm(lambda: Cause(note="built ahead of any call"))
        yield


@contextmanager
def building(missing: Sequence["Request"], wanted: int) -> Iterator[list["Request"]]:
    """Surrounds the compiling, or loading from disk, of the kernels that are not in memory. Add
    those that came from disk to the list that it gives.

    Inside `new_variant` under `no_recompiles` it raises, so enter it before changing anything.
    """
    refusal = _refusal.get()
    if missing and refusal and misses.is_forbidden():
        raise refusal()
    loaded: list[Request] = []
    with misses.stage("compile"):
        yield loaded
    if miss := misses.current():
        miss.compiled += len(missing) - len(loaded)
        miss.loaded += len(loaded)
        miss.reused += wanted - len(missing)
    for request in loaded:
        misses.aside(Level.DISK_HIT, f"{request.about.name} was loaded from the disk cache")


def built(kernel: CompiledKernel) -> None:
    """A kernel has been compiled or loaded. Any thread may say so."""
    if "kernels" in audience.topics():
        audience.log("kernels", f"{kernel.name}, for {kernel.target.name}\n{kernel.source}")


def evicted(name: str) -> None:
    """A kernel left the memory cache."""
    misses.aside(Level.EVICTION, f"the kernel {name} left the memory cache, which is full")
