"""What a function did to Python's state while it was traced. A later call would not do it."""

import warnings
from collections import Counter, deque
from contextlib import suppress
from typing import NamedTuple

from concretize.errors import Source, TraceError, located
from fuser.tracing.numbers import SYMBOLIC
from fuser.tracing.state import Link, State
from fuser.tracing.tensor import Traced

_Named = dict[tuple[str, int], Link]


class Effects(NamedTuple):
    gone: set[Link]
    """Links that the next call may be unable to follow."""
    changed: set[Link]
    reusable: bool
    """False if the function reads what it changes, so that its next call may differ."""


def _by_name(state: State) -> _Named:
    seen: Counter[str] = Counter()
    named = {}
    for link in state.links:
        named[link.name, seen[link.name]] = link
        seen[link.name] += 1
    return named


def _take_back(old: _Named, new: _Named) -> None:
    """Undoes the assignments of traced values, which would break the user's eager code too."""
    was = {link: old[key].value for key, link in new.items() if key in old}
    tainted: set[Link | None] = set()
    for link in reversed(new.values()):  # children before parents, and a list's last item first
        if link not in tainted and not isinstance(link.value, (Traced, *SYMBOLIC)):
            continue
        parent = link.parent
        if parent is not None and was.get(parent) is not parent.value:
            tainted.add(parent)
        elif link.slot and not isinstance(link.slot[0], tuple):
            holder, key = link.slot
            if link in was:
                holder[key] = was[link]
            else:
                with suppress(LookupError):  # two links may share a slot
                    del holder[key]


def find_effects(before: State, after: State, where: Source) -> Effects:
    old, new = _by_name(before), _by_name(after)
    for key, link in new.items():
        replaced = link.kind == "tensor" and key in old and old[key].value is not link.value
        if replaced or isinstance(link.value, (Traced, *SYMBOLIC)):
            _take_back(old, new)
            message = (
                f"jit cannot trace a function that assigns to `{link.name}`, since later calls do "
                "not run its Python. Return the value, or write it in place with `copy_`."
            )
            raise TraceError(located(message, where))
    gone: set[Link] = set()
    changed: set[Link] = set()
    reusable = True
    for key, link in old.items():
        parent = link.parent
        shifted = (
            parent is not None
            and parent in changed
            and isinstance(parent.value, list | deque | dict)
        )
        if key not in new or parent in gone or shifted:
            gone.add(link)
        elif new[key].fact != link.fact:
            changed.add(link)
            if link.kind == "value":
                reads = before.reads[link.key] > 0
                reusable &= not reads
                outcome = (
                    "it will be traced again" if reads else "that happens only when it is traced"
                )
                message = f"a jit function changes `{link.name}`, so {outcome}."
                warnings.warn_explicit(
                    message, UserWarning, where.file, where.line, registry=_WARNED
                )
    return Effects(gone, changed, reusable)


_WARNED: dict[str | tuple[str, type[Warning], int], int] = {}
