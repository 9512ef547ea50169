"""A miss in progress. It is always timed, and is explained only if someone will read that."""

import contextlib
import os
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType
from typing import Any, Self

from codegen.host.runtime import profiled
from concretize.errors import UNKNOWN_SOURCE, FuserError, Source
from fuser.diagnostics import audience
from fuser.diagnostics.events import Cause, Event, Graphs, Level, Place, printable

WARN_AT = {Level.JIT_TRACE: 8, Level.PLAN: 64}
"""Every branch of one slice together makes fewer plans than this."""

_OWN_FILES = (os.path.dirname(os.path.dirname(__file__)) + os.sep, "<fuser", contextlib.__file__)
_TORCH_FILES = os.sep + "torch" + os.sep

_current: ContextVar["Miss | None"] = ContextVar("fuser miss", default=None)
_forbidden_here = ContextVar("fuser no_recompiles", default=False)
_forbidden_everywhere: set[object] = set()
_warned: set[tuple[str, Source]] = set()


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


def is_forbidden() -> bool:
    return _forbidden_here.get() or bool(_forbidden_everywhere)


def forget_warnings() -> None:
    _warned.clear()


def call_site() -> Source:
    """The user's innermost line that is outside every compiled function."""
    found: Source | None = None
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if _TORCH_FILES in code.co_filename:
            found = None if code.co_name == "compile_wrapper" else found
        elif found is None and not code.co_filename.startswith(_OWN_FILES):
            found = Source(code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return found or UNKNOWN_SOURCE


@dataclass
class Tally:
    """How often one function has missed at one level."""

    source: Source
    count: int = 0


def _event(level: Level, function: str, cause: Cause, **fields: Any) -> Event:
    fields.setdefault("time", time.time())
    return Event(
        **dict(cause),
        **fields,
        level=level,
        function=function,
        call_site=Place.of(call_site()),
        process=os.getpid(),
        thread=threading.current_thread().name,
    )


class Miss:
    """Surrounds work that may turn out to be a miss. It is one once `confirm` is called."""

    def __init__(self, level: Level, function: str) -> None:
        self.level, self.function = level, function
        self.cause: Cause | None = None
        """None while nobody wants to know."""
        self.graphs: Graphs | None = None
        self.compiled = self.loaded = self.reused = 0
        self.stages: dict[str, float] = {}
        self.accounted = 0.0
        """The time in stages that have ended, so that an outer stage can leave it out."""
        self.asides: list[tuple[Level, str]] = []
        self._tally: Tally | None = None
        self._explaining = 0.0

    def __enter__(self) -> Self:
        self._began, self._clock = time.time(), time.perf_counter()
        self._token = _current.set(self)
        return self

    def __exit__(self, kind: type[BaseException] | None, *unused: object) -> None:
        _current.reset(self._token)
        if kind is None:
            self.finish()

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """An event reports what its miss would have cost with nobody watching."""
        start = time.perf_counter()
        yield
        self._explaining += time.perf_counter() - start

    def confirm(self, explain: Callable[[], Cause], tally: Tally | None = None) -> None:
        """Call it before changing anything: under `no_recompiles` it raises."""
        if is_forbidden():
            raise self.refusal(explain())
        self._tally = tally
        self.note(explain)

    def note(self, explain: Callable[[], Cause]) -> None:
        """As `confirm`, for a miss that may need nothing built."""
        if audience.wants_events() or self._warning_is_due():
            with self.explaining():
                self.cause = explain()

    def refusal(self, cause: Cause) -> RecompileError:
        event = _event(self.level, self.function, cause)
        headline = (
            f"{self.function} ({event.call_site.short}) needs a new {self.level}, "
            "but is under fuser.no_recompiles()."
        )
        error = RecompileError(printable("\n  ".join([headline, *event.lines()])))
        error.event = event
        return error

    def _warning_is_due(self) -> bool:
        tally = self._tally
        return (
            tally is not None
            and tally.count + 1 >= WARN_AT[self.level]
            and (self.function, tally.source) not in _warned
        )

    def finish(self) -> None:
        seconds = time.perf_counter() - self._clock - self._explaining
        warns = self._warning_is_due()
        if self._tally:
            self._tally.count += 1
        if self.cause is None:
            return
        event = _event(
            self.level,
            self.function,
            self.cause,
            time=self._began,
            seconds=seconds,
            stages=self.stages,
            kernels_compiled=self.compiled,
            kernels_loaded=self.loaded,
            kernels_reused=self.reused,
            graphs=self.graphs,
        )
        audience.publish(event)
        for level, note in self.asides:
            audience.publish(_event(level, self.function, Cause(note=note)))
        if warns and self._tally:
            _warned.add((self.function, self._tally.source))
            message = (
                f"`{self.function}` keeps recompiling: it has needed {self._tally.count} "
                f"{self.level}s. FUSER_LOG=recompiles explains each. The latest:\n{event}"
            )
            warnings.warn_explicit(message, UserWarning, event.call_site.file, event.call_site.line)


def current() -> Miss | None:
    return _current.get()


@contextmanager
def stage(name: str) -> Iterator[None]:
    """Names some work in the profiler, and charges it to the miss in progress."""
    miss, start = current(), time.perf_counter()
    before = miss.accounted if miss else 0.0
    with profiled(f"fuser: {name}"):
        yield
    if miss:
        own = max(time.perf_counter() - start - (miss.accounted - before), 0.0)
        miss.stages[name] = miss.stages.get(name, 0.0) + own
        miss.accounted += own


def aside(level: Level, note: str) -> None:
    """Reports a disk hit or an eviction, after the miss that led to it if there is one."""
    if miss := current():
        miss.asides.append((level, note))
    elif audience.wants_events():
        audience.publish(_event(level, "kernel cache", Cause(note=note)))
