"""Lets warm-up see which trace a call enters, and the fusions that the trace holds."""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, ParamSpec

from fuser.service.parts import Plans
from fuser.torch_private.compiler.regions import Region, region_of

P = ParamSpec("P")
Runner = Callable[..., Any]
Fusions = list[tuple[Plans, Sequence[object]]]
"""Each with its inputs, as `regions.shaped` gives them."""


class DynamoTrace(NamedTuple):
    region: Region
    fusions: Fusions


Watcher = Callable[[DynamoTrace, Sequence[object]], None]

_WATCHERS: dict[int, Watcher] = {}
_LINKED: ContextVar[Fusions | None] = ContextVar("fusions", default=None)


def note_fusion(plans: Plans, inputs: Sequence[object]) -> None:
    if (fusions := _LINKED.get()) is not None:
        fusions.append((plans, inputs))


def watchable(compile_graph: Callable[P, Runner]) -> Callable[P, Runner]:
    @functools.wraps(compile_graph)
    def compile_and_note(*args: P.args, **kwargs: P.kwargs) -> Runner:
        fusions: Fusions = []
        token = _LINKED.set(fusions)
        try:
            run = compile_graph(*args, **kwargs)
        finally:
            _LINKED.reset(token)
        module: Any = args[0]
        region = region_of(module)
        if region is None:
            return run
        trace = DynamoTrace(region, fusions)

        def enter(*arguments: object) -> object:
            if _WATCHERS and (watcher := _WATCHERS.get(threading.get_ident())):
                watcher(trace, arguments)
            return run(*arguments)

        vars(enter).update(getattr(run, "__dict__", {}))
        return enter

    return compile_and_note


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    """Calls `watcher` before each graph that this thread runs."""
    _WATCHERS[threading.get_ident()] = watcher
    try:
        yield
    finally:
        del _WATCHERS[threading.get_ident()]
