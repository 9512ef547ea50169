"""Who hears of a miss: the open watches, `logging` and the log file."""

import logging
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from concretize.errors import ArgumentError
from fuser.diagnostics import logfile
from fuser.diagnostics.events import Event, printable
from fuser.diagnostics.report import Report
from fuser.events.bus import emit
from fuser.events.notices import WatchBegan
from fuser.settings import settings

TOPICS = ("recompiles", "graphs", "kernels")


class _Watch(NamedTuple):
    report: Report
    limit: int
    graphs: bool


_watches: dict[object, _Watch] = {}
_unwritable: set[Path] = set()
_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


@contextmanager
def watch(*, limit: int = 1000, graphs: bool = False) -> Iterator[Report]:
    """Collects an event for each miss in the block, in any thread. Watches may nest.

    The report keeps the latest `limit` events. With `graphs`, a new plan's event also holds its
    graph before and after concretization.
    """
    if not isinstance(limit, int) or limit < 1:
        raise ArgumentError(f"`limit` must be a positive int, but is {limit!r}.")
    report, token = Report(), object()
    with _lock:
        _watches[token] = _Watch(report, limit, graphs)
    try:
        emit(WatchBegan())
        yield report
    finally:
        with _lock:
            del _watches[token]


def topics() -> set[str]:
    named = {topic.strip().lower() for topic in settings().log.split(",")} - {""}
    if unknown := named.difference(TOPICS):
        raise ArgumentError(f"FUSER_LOG has {min(unknown)!r}, but takes {', '.join(TOPICS)}.")
    return named


def wants_events() -> bool:
    return bool(topics() - {"kernels"} or _watches or settings().log_file)


def wants_graphs() -> bool:
    watching = any(watch.graphs for watch in list(_watches.values()))
    return watching or "graphs" in topics() or settings().log_file is not None


def log(topic: str, text: str) -> None:
    """FUSER_LOG decides what is logged, so no logger's level or handlers are changed."""
    logger = logging.getLogger(f"fuser.{topic}")
    record = logger.makeRecord(logger.name, logging.INFO, __file__, 0, printable(text), (), None)
    (logger if logger.hasHandlers() else logging.StreamHandler()).handle(record)


def publish(event: Event, logs: bool = True) -> None:
    """Without `logs`, only the watches get it."""
    brief = event.model_copy(update={"graphs": None}) if event.graphs else event
    with _lock:
        for report, limit, graphs in _watches.values():
            report.events.append(event if graphs else brief)
            if len(report.events) > limit:
                del report.events[0]
                report.dropped += 1
    if not logs:
        return
    if "recompiles" in topics():
        log("recompiles", str(event))
    if event.graphs and "graphs" in topics():
        log("graphs", f"{event.function} ({event.call_site.short})\n{event.graphs}")
    if path := settings().log_file:
        _save(path, event)


def _save(path: Path, event: Event) -> None:
    try:
        logfile.append(path, event)
    except OSError as error:  # a call must not fail for want of its log
        if path not in _unwritable:
            _unwritable.add(path)
            warnings.warn(f"fuser cannot write FUSER_LOG_FILE: {error}", stacklevel=1)
