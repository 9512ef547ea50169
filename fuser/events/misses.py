"""A miss in progress. It is always timed, and its subscribers' own time is left out."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple, Self

from fuser.events.bus import emit
from fuser.events.needs import Need, Outcome
from fuser.torch_private.host import profiled

_current: ContextVar["Miss | None"] = ContextVar("fuser miss", default=None)


class Miss:
    """Surrounds work that may turn out to be a miss. It is one once `confirm` is called."""

    def __init__(self, function: str) -> None:
        self.function = function
        self.outcome: Outcome | None = None
        self.kernels_compiled = self.kernels_loaded = self.kernels_reused = 0
        self.stages: dict[str, float] = {}
        """The seconds in each, less those in the stages inside it."""
        self._need: Need | None = None

    def __enter__(self) -> Self:
        self.time, self._clock = time.time(), time.perf_counter()
        self._token = _current.set(self)
        return self

    def __exit__(self, kind: type[BaseException] | None, *unused: object) -> None:
        _current.reset(self._token)
        if kind is None and self._need is not None:
            emit(MissEnded(self, self._need, time.perf_counter() - self._clock))

    def confirm(self, need: Need) -> None:
        """Call it before changing anything, since a subscriber may refuse the miss by raising."""
        start = time.perf_counter()
        emit(MissBegan(self, need))
        self._need = need
        self._clock += time.perf_counter() - start


class MissBegan(NamedTuple):
    miss: Miss
    need: Need


class MissEnded(NamedTuple):
    """A miss that raises has no such event."""

    miss: Miss
    need: Need
    seconds: float


def current_miss() -> Miss | None:
    """The innermost in this thread or task."""
    return _current.get()


@contextmanager
def stage(name: str) -> Iterator[None]:
    """Names some work in the profiler, and charges it to the miss in progress."""
    miss, start = current_miss(), time.perf_counter()
    stages = miss.stages if miss else {}
    before = sum(stages.values())
    with profiled(f"fuser: {name}"):
        yield
    inner = sum(stages.values()) - before
    stages[name] = stages.get(name, 0.0) + max(time.perf_counter() - start - inner, 0.0)


def count_kernels(compiled: int = 0, loaded: int = 0, reused: int = 0) -> None:
    """Charges them to the miss in progress."""
    if miss := current_miss():
        miss.kernels_compiled += compiled
        miss.kernels_loaded += loaded
        miss.kernels_reused += reused
