"""Replaces most of a model's checks by one comparison of memory.

A call checks thousands of attributes that hardly ever change. Once two calls in a row have passed
and have found the same words in memory, later calls compare just those words, natively. The links
that were seen to change stay in Python. A call that finds a word changed makes all the checks.
"""

import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

import torch

from fuser.tracing import footprints
from fuser.tracing.state import Link, Via
from fuser.tracing.values import NATIVE_METHODS

STALE = object()
"""What a quick entry returns, having done nothing, if the full one must decide."""
MANY_LINKS = 100
"""With fewer, the checks take a few microseconds."""
_PATIENCE = 2
"""The calls that pass before the first snapshot, which costs as much as fifty calls' checks."""
_FORGIVEN = 2
"""So many times, a change is taken for a single event, such as `eval()` or loading new weights."""
_MOST_SNAPSHOTS = 32
_COMPUTED = (Via.CONTENTS, Via.SIZE, Via.FIXED)
"""Their objects may be made by the call that fetches them."""

Compare = Callable[[], tuple[Any, ...] | None]


class Writer(Protocol):
    def __call__(
        self,
        settled: Collection[Link],
        anchors: Mapping[str, int],
        comparer: Callable[[Sequence[str]], Compare],
    ) -> Callable[..., object]:
        """Gives an entry without the steps of the `settled` links. `anchors` has the id that some
        arguments must have. `comparer` takes the variables that the other steps need."""


class _Print(NamedTuple):
    """What a snapshot has of one link."""

    address: int
    fetch: list[footprints.Row]
    check: list[footprints.Row]


Snapshot = dict[Link, _Print]


def _stale(*arguments: object) -> object:
    return STALE


class Shortcut:
    def __init__(self, links: Sequence[Link], constants: Mapping[str, object], write: Writer):
        self.enter: Callable[..., object] = _stale
        self.is_learning = True
        self._links, self._constants, self._write = links, constants, write
        self._lock, self._passes, self._opened = threading.Lock(), 0, 0
        self._last: Snapshot = {}
        self._changing: set[Link] = set()
        self._restless: set[Link] = set()
        """The dicts that change in entries which do not matter."""

    def learn(self, variables: Mapping[str, object]) -> None:
        """A call has passed every check, with these values in the entry's variables."""
        self._passes += 1
        if self._passes <= _PATIENCE or not self._lock.acquire(blocking=False):
            return
        try:
            self.enter = _stale
            self.is_learning = footprints.are_known() and self._passes < _MOST_SNAPSHOTS
            if self.is_learning:
                self._compare_with_last({**self._constants, **variables})
        finally:
            self._lock.release()

    def _compare_with_last(self, values: Mapping[str, object]) -> None:
        before, now = self._last, self._snapshot(values)
        if not before:
            self._last = now
        elif before != now:
            self._last = {}
            self._note_changes(before, now)
        else:
            self._open(now, values)
            self._opened += 1
            self._last = now if self._opened > _FORGIVEN else {}

    def _snapshot(self, values: Mapping[str, object]) -> Snapshot:
        prints: Snapshot = {}
        for link in self._links:
            parent, item = link.parent, values.get(link.variable)
            if link in self._changing or not all(other in prints for other in link.compares):
                continue
            if link.is_argument:  # any other object, such as a cache, is soon replaced
                if issubclass(type(item), torch.nn.Module):
                    prints[link] = _Print(id(item), [], footprints.of_check(item))
            elif link.via and (parent is None or parent in prints):
                holder = values[parent.variable] if parent else None
                is_held = bool(link.code) and link.via not in _COMPUTED
                is_checked = is_held and link.kind != "value" and not link.compares
                with suppress(footprints.Unknown):
                    prints[link] = _Print(
                        id(item) if is_held else 0,
                        footprints.of_fetch(link, holder, item, parent in self._restless),
                        footprints.of_check(item) if is_checked else [],
                    )
        return prints

    def _note_changes(self, before: Snapshot, after: Snapshot) -> None:
        restless = set()
        for link, now in after.items():
            old, parent = before.get(link, now), link.parent
            is_alike = (old.address, old.check) == (now.address, now.check)
            if old == now:
                continue
            if is_alike and link.via is Via.ENTRY and parent and parent not in self._restless:
                restless.add(parent)
            else:
                self._changing.add(link)
        self._restless |= restless

    def _open(self, prints: Snapshot, values: Mapping[str, object]) -> None:
        from codegen.cpu.words import comparer  # which loads LLVM

        rows = dict.fromkeys(row for _, fetch, check in prints.values() for row in (*fetch, *check))
        anchors = {link.variable: prints[link].address for link in prints if link.is_argument}
        needed = {link.parent for link in self._links if link not in prints}
        settled = {
            link
            for link in prints
            if not (link.is_argument or (link.via in _COMPUTED and link in needed))
        }
        enter: Any = self._write(
            settled, anchors, lambda names: comparer(rows, [id(values[name]) for name in names])
        )
        # Their checks ask for more than a type, so no other object may take the address of one.
        items = ((link.kind, values[link.variable]) for link in settled if link.code)
        enter.kept = [x for kind, x in items if kind == "value" or type(x) in NATIVE_METHODS]
        self.enter = enter
