"""Subscribes to the runtime's events. A miss is explained only if someone will read that."""

import os
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from concretize.errors import FuserError, Source
from fuser.diagnostics import advice, audience
from fuser.diagnostics.causes import complete, explain, level_of
from fuser.diagnostics.events import Cause, Event, Level, Place, printable
from fuser.diagnostics.keys import MANY_PLANS, source_of
from fuser.diagnostics.pictures import picture
from fuser.events import notices
from fuser.events.bus import subscribe
from fuser.events.callers import call_site
from fuser.events.misses import Miss, MissBegan, MissEnded, current_miss
from fuser.events.needs import Need, NewPlan, NewTrace, NewVariant, PlanBuilt

WARN_AT = {Level.JIT_TRACE: 8, Level.PLAN: MANY_PLANS}


class _Explained(NamedTuple):
    cause: Cause
    asides: list[tuple[Level, Callable[[], Cause]]]
    """Such as disk hits and graph breaks, which are reported after the miss that led to them."""


_explained = weakref.WeakKeyDictionary[Miss, _Explained]()
_forbidden_here = ContextVar("fuser no_recompiles", default=False)
_forbidden_everywhere: set[object] = set()
_warned: set[tuple[str, Source]] = set()
_logged_as_eager: set[tuple[str, str]] = set()


class RecompileError(FuserError, RuntimeError):
    """A call under `no_recompiles` needed something that has not been built."""

    event: Event
    """The explanation, as data."""


@contextmanager
def no_recompiles(*, all_threads: bool = False) -> Iterator[None]:
    """In the block, a call that would trace, build a plan or compile raises `RecompileError`.

    Like `torch.no_grad`, it holds for this thread or task alone, unless `all_threads` is given.
    """
    entry, token = object(), _forbidden_here.set(True)
    if all_threads:
        _forbidden_everywhere.add(entry)
    try:
        yield
    finally:
        _forbidden_everywhere.discard(entry)
        _forbidden_here.reset(token)


def _event(level: Level, function: str, cause: Cause) -> Event:
    return Event(
        **dict(cause),
        level=level,
        function=function,
        call_site=Place.of(call_site()),
        time=time.time(),
        process=os.getpid(),
        thread=threading.current_thread().name,
    )


def _refusal(event: Event) -> RecompileError:
    headline = (
        f"{event.function} ({event.call_site.short}) needs a new {event.level}, "
        "but is under fuser.no_recompiles()."
    )
    error = RecompileError(printable("\n  ".join([headline, *event.lines()])))
    error.event = event
    return error


class _Warning(NamedTuple):
    source: Source
    misses: int


def _due_warning(function: str, need: Need) -> _Warning | None:
    if not isinstance(need, NewTrace | NewPlan) or need.number < WARN_AT[level_of(need)]:
        return None
    source = need.source if isinstance(need, NewTrace) else source_of(need.record.graph)
    return None if (function, source) in _warned else _Warning(source, need.number)


def _began(began: MissBegan) -> None:
    miss, need = began
    builds = not (isinstance(need, NewVariant) and need.in_memory)
    if builds and (_forbidden_here.get() or _forbidden_everywhere):
        raise _refusal(_event(level_of(need), miss.function, explain(need))) from None
    if audience.wants_events() or _due_warning(miss.function, need):
        _explained[miss] = _Explained(explain(need), [])


def _ended(ended: MissEnded) -> None:
    miss, need, seconds = ended
    if miss not in _explained:
        return
    cause, asides = _explained.pop(miss)
    event = _event(level_of(need), miss.function, cause)
    complete(event, miss.outcome)
    event.time, event.seconds, event.stages = miss.time, seconds, miss.stages
    event.kernels_compiled, event.kernels_loaded = miss.kernels_compiled, miss.kernels_loaded
    event.kernels_reused = miss.kernels_reused
    if isinstance(need, NewPlan) and isinstance(miss.outcome, PlanBuilt):
        wanted = audience.wants_graphs()
        event.graphs = picture(need.record.graph, miss.outcome.lowered) if wanted else None
    audience.publish(event)
    worded = [(level, aside()) for level, aside in asides]
    # Equal layers leave the same op on the same line, and Dynamo may start a trace again.
    distinct = {(level, x.note, str(x.source or n)): x for n, (level, x) in enumerate(worded)}
    for (level, _, _), aside in distinct.items():
        audience.publish(_event(level, miss.function, aside))
    if warning := _due_warning(miss.function, need):
        _warned.add((miss.function, warning.source))
        message = (
            f"`{miss.function}` keeps recompiling: it has needed {warning.misses} "
            f"{event.level}s. FUSER_LOG=recompiles explains each. The latest:\n{event}"
        )
        warnings.warn_explicit(message, UserWarning, event.call_site.file, event.call_site.line)


def _aside(level: Level, cause: Callable[[], Cause], function: str = "kernel cache") -> None:
    """`function` is for when no miss is in progress."""
    miss = current_miss()
    if miss is None:
        if audience.wants_events():
            event = _event(level, function, cause())
            # It may happen on every call, and a log needs it once.
            identity = function, event.note
            audience.publish(event, logs=identity not in _logged_as_eager)
            if level is Level.EAGER:
                _logged_as_eager.add(identity)
    elif miss in _explained:
        _explained[miss].asides.append((level, cause))


def _note(level: Level, note: str) -> None:
    _aside(level, lambda: Cause(note=note))


def _at(source: Source, note: str, what_to_do: str) -> Callable[[], Cause]:
    return lambda: Cause(note=note, source=Place.of(source), advice=what_to_do)


def _graph_break(found: notices.GraphBreak) -> None:
    if found.skips_function:
        note = f"Dynamo cannot trace this line or resume after it: {found.reason}"
        _aside(Level.EAGER, _at(found.source, note, advice.SKIPPED))
    else:
        note = f"Dynamo cannot trace this line: {found.reason}"
        _aside(Level.GRAPH_BREAK, _at(found.source, note, advice.GRAPH_BREAK))


def _still_in_eager(still: notices.StillInEager) -> None:
    note = f"Dynamo gave up on it in an earlier call: {still.reason}"
    what_to_do = advice.SKIPPED if still.limit is None else advice.LIMIT.format(still.limit)
    _aside(Level.EAGER, _at(still.source, note, what_to_do), still.function)


def _left_to_aten(left: notices.LeftToATen) -> None:
    note = f"`{left.op}` is not fused, since {left.reason}"
    _aside(Level.LEFT_TO_ATEN, _at(left.source, note, advice.LEFT_TO_ATEN), left.function)


def _ran_in_eager(ran: notices.RanInEager) -> None:
    _aside(Level.EAGER, _at(ran.source, ran.reason, ""), ran.function)


def _reset(reset: notices.Reset) -> None:
    _warned.clear()
    _logged_as_eager.clear()


def _disk_hit(hit: notices.DiskHit) -> None:
    _note(Level.DISK_HIT, f"{hit.kernel} was loaded from the disk cache")


def _kernel_evicted(evicted: notices.KernelEvicted) -> None:
    _note(Level.EVICTION, f"the kernel {evicted.kernel} left the memory cache, which is full")


def _plan_evicted(evicted: notices.PlanEvicted) -> None:
    _note(Level.EVICTION, f"its oldest plan was dropped, since {evicted.kept} are kept")


def _trace_evicted(evicted: notices.TraceEvicted) -> None:
    _note(Level.EVICTION, f"its oldest trace was dropped, since {evicted.kept} are kept")


def _kernel_built(built: notices.KernelBuilt) -> None:
    if "kernels" in audience.topics():
        kernel = built.kernel
        audience.log("kernels", f"{kernel.name}, for {kernel.target.name}\n{kernel.source}")


subscribe(MissBegan, _began)
subscribe(MissEnded, _ended)
subscribe(notices.DiskHit, _disk_hit)
subscribe(notices.KernelEvicted, _kernel_evicted)
subscribe(notices.PlanEvicted, _plan_evicted)
subscribe(notices.TraceEvicted, _trace_evicted)
subscribe(notices.KernelBuilt, _kernel_built)
subscribe(notices.Reset, _reset)
subscribe(notices.GraphBreak, _graph_break)
subscribe(notices.StillInEager, _still_in_eager)
subscribe(notices.LeftToATen, _left_to_aten)
subscribe(notices.RanInEager, _ran_in_eager)
