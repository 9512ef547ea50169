"""Why `jit` traces a function again: how the call differs from the closest earlier trace."""

import numbers
import re
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from concretize.errors import Source
from fuser.diagnostics import advice, misses
from fuser.diagnostics.events import Cause, Change, Level, Place, Reuse, Value
from fuser.tracing.signature import Signature, fetch_again, labels, signature_now

if TYPE_CHECKING:
    from fuser.tracing.state import Link, State
    from fuser.tracing.subject import Subject
    from fuser.tracing.trace import Trace

_MAX_CHANGES = 8
_LONGEST_VALUE = 80
_ABSENT = "absent"

Numbers = dict[str, Any]
"""A call's symbolic numbers and its tensors' shapes, by name."""


def shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_VALUE else text[: _LONGEST_VALUE - 3] + "..."


def mentions(text: str, name: str) -> bool:
    return name in text and bool(re.search(rf"(?<![\w.]){re.escape(name)}(?!\w)", text))


def _advice(link: "Link | None", value: Any, old: str, new: str) -> str:
    if link is None:
        return ""
    if link.kind == "tensor":
        differs_in_type = old.partition(",")[0] != new.partition(",")[0] and " of rank " in old
        return advice.TENSOR_TYPE.format(link.name) if differs_in_type else ""
    if link.kind == "number":
        return advice.NUMBER_TYPE.format(link.name) if old in ("int", "float") else ""
    if isinstance(value, str):
        return advice.STRING.format(link.name)
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return advice.CAPTURED_NUMBER.format(link.name) if is_number else ""


class _Call(NamedTuple):
    arguments: Sequence[Any]
    state: "State"
    numbers: Numbers


class TraceHistory:
    """Times and explains the traces of one function."""

    def __init__(self, subject: "Subject", capacity: int) -> None:
        self._name, self._source, self._capacity = subject.name, subject.source, capacity
        self._numbers: weakref.WeakKeyDictionary[Trace, Numbers] = weakref.WeakKeyDictionary()
        self.clear()

    def clear(self) -> None:
        self._tally = misses.Tally(self._source)
        self._last_dropped: str | None = None
        """Why the last trace was not kept, if it was not."""

    def retrace(
        self,
        arguments: Sequence[Any],
        state: "State",
        earlier: Sequence["Trace"],
        make: Callable[[], "Trace"],
    ) -> "Trace":
        """`earlier` has the most recently used first."""
        given = {link.name: link.value for link in state.links if link.kind == "number"}
        given |= {
            f"{link.name}.shape": list(link.value.shape)
            for link in state.links
            if link.kind == "tensor" and link.value.layout is torch.strided
            if not link.value.is_nested
        }
        call = _Call(arguments, state, given)
        with misses.Miss(Level.JIT_TRACE, self._name) as miss:
            miss.confirm(lambda: self._explain(call, earlier), self._tally)
            with misses.stage("trace"):
                trace = make()
            self._numbers[trace], self._last_dropped = given, trace.single_use
            if miss.cause and trace.reusable:
                miss.cause.reuse = _reuse(trace)
            if trace.reusable and len(earlier) >= self._capacity:
                note = f"its oldest trace was dropped, since {self._capacity} are kept"
                misses.aside(Level.EVICTION, note)
        return trace

    def _explain(self, call: _Call, earlier: Sequence["Trace"]) -> Cause:
        if self._last_dropped:
            return Cause(note=f"it {self._last_dropped}, so its last trace was not kept")
        if not earlier:
            return Cause(note="first call")
        now = {trace: signature_now(trace.state, call.state, call.arguments) for trace in earlier}
        old = min(earlier, key=lambda trace: len(trace.signature.items() ^ now[trace].items()))
        if old.signature != now[old]:
            return Cause(changes=_signature_changes(old, now[old], call, self._source))
        demand = old.mismatch(call.arguments) or ""
        if demand not in old.entry.guards:
            return Cause(note=f"the closest trace needs that {demand}, and the very same one")
        return Cause(changes=[self._guard_change(old, demand, call)])

    def _guard_change(self, old: "Trace", demand: str, call: _Call) -> Change:
        text, value, source = old.entry.guards[demand]
        before = self._numbers[old]
        used = [name for name in call.numbers if mentions(text, name.removesuffix(".shape"))]
        values = [
            Value(name=name, old=repr(before[name]), new=repr(call.numbers[name]))
            for name in used
            if name in before and before[name] != call.numbers[name]
        ]
        if isinstance(value, bool):
            new = str(not value)
        else:
            new = repr(call.numbers[text]) if text in call.numbers else "another value"
        return Change(
            subject=f"`{text}`",
            old=str(value),
            new=new,
            source=Place.of(source),
            values=values,
            advice=advice.BRANCH.format(text) if values else "",
        )


def _signature_changes(trace: "Trace", new: Signature, call: _Call, source: Source) -> list[Change]:
    """What only one call has is left out, where a change to what holds it can be shown."""
    old, read = trace.signature, fetch_again(trace.state, call.arguments)
    links = {label: link for link, label in labels(trace.state).items()}
    links |= {link.name: link for link in call.state.links}
    read |= {link: link.value for link in call.state.links}
    names = [name for name in new if name in old and old[name] != new[name]]
    changes = []
    for name in (names or sorted(old.keys() ^ new.keys()))[:_MAX_CHANGES]:
        before, after = (shortened(side.get(name, _ABSENT)) for side in (old, new))
        link = links.get(name)
        change = Change(
            subject=f"`{name}`" if link or after == _ABSENT else name,
            old=before,
            new=after,
            source=Place.of(source),
            values=[Value(name=name, old=before, new=after)],
            advice=_advice(link, read.get(link) if link else None, before, after),
        )
        changes.append(change)
    return changes


def _reuse(trace: "Trace") -> Reuse:
    """The branches that it took come first, since they say the most."""
    guards = [f"`{text}` is {value}" for text, value, _ in trace.entry.guards.values()]
    routine = {label for link, label in labels(trace.state).items() if link.kind == "routine"}
    facts = [f"`{k}` is {shortened(v)}" for k, v in trace.signature.items() if k not in routine]
    return Reuse(clauses=guards + facts)
