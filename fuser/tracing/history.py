"""Emits each trace of a function as a miss, with how its call differs from the closest trace."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch

from concretize.symbolic.expr import parts
from fuser.events import needs
from fuser.events.bus import emit
from fuser.events.misses import Miss, stage
from fuser.events.notices import TraceEvicted
from fuser.tracing.signature import Signature, fetch_again, labels, signature_now
from fuser.tracing.state import Link, State
from fuser.tracing.subject import Subject
from fuser.tracing.trace import Trace

Numbers = dict[str, object]
"""A call's symbolic numbers and its tensors' shapes, by name."""


class _Call(NamedTuple):
    arguments: Sequence[object]
    state: State
    numbers: Numbers


def _label(link: Link) -> str:
    return f"{link.name}.shape" if link.kind == "tensor" else link.name


def _numbers(state: State) -> Numbers:
    given: Numbers = {_label(link): link.value for link in state.links if link.kind == "number"}
    return given | {
        _label(link): list(link.value.shape)
        for link in state.links
        if link.kind == "tensor" and link.value.layout is torch.strided
        if not link.value.is_nested
    }


def _differences(trace: Trace, new: Signature, call: _Call) -> list[needs.Difference]:
    """What only one call has is left out, where a change to what holds it can be shown."""
    old, read = trace.signature, fetch_again(trace.state, call.arguments)
    links = {label: link for link, label in labels(trace.state).items()}
    links |= {link.name: link for link in call.state.links}
    read |= {link: link.value for link in call.state.links}
    changed = [label for label in new if label in old and old[label] != new[label]]
    differences = []
    for label in changed or sorted(old.keys() ^ new.keys()):
        link = links.get(label)
        about = (link.name, link.kind, read.get(link)) if link else (None, None, None)
        differences.append(needs.Difference(label, old.get(label), new.get(label), *about))
    return differences


def _demands(trace: Trace) -> needs.Demands:
    routine = {label for link, label in labels(trace.state).items() if link.kind == "routine"}
    return needs.Demands(
        [(text, value) for text, value, *_ in trace.entry.guards.values()],
        {label: fact for label, fact in trace.signature.items() if label not in routine},
    )


class TraceHistory:
    def __init__(self, subject: Subject, capacity: int) -> None:
        self._name, self._source, self._capacity = subject.name, subject.source, capacity
        self._numbers: weakref.WeakKeyDictionary[Trace, Numbers] = weakref.WeakKeyDictionary()
        self.clear()

    def clear(self) -> None:
        self._made = 0
        self._last_dropped: str | None = None
        """Why the last trace was not kept, if it was not."""

    def retrace(
        self,
        arguments: Sequence[object],
        state: State,
        earlier: Sequence[Trace],
        make: Callable[[], Trace],
    ) -> Trace:
        """`earlier` has the most recently used first."""
        call = _Call(arguments, state, _numbers(state))
        with Miss(self._name) as miss:
            closest = partial(self._closest, call, earlier)
            miss.confirm(needs.NewTrace(self._source, self._made + 1, closest))
            with stage("trace"):
                trace = make()
            self._made += 1
            self._numbers[trace], self._last_dropped = call.numbers, trace.single_use
            if trace.reusable:
                miss.outcome = needs.TraceMade(partial(_demands, trace))
                if len(earlier) >= self._capacity:
                    emit(TraceEvicted(self._capacity))
        return trace

    def _closest(self, call: _Call, earlier: Sequence[Trace]) -> needs.Mismatch | None:
        if self._last_dropped:
            return needs.NotKept(self._last_dropped)
        if not earlier:
            return None
        now = {trace: signature_now(trace.state, call.state, call.arguments) for trace in earlier}
        old = min(earlier, key=lambda trace: len(trace.signature.items() ^ now[trace].items()))
        if old.signature != now[old]:
            return _differences(old, now[old], call)
        demand = old.mismatch(call.arguments) or ""
        if demand not in old.entry.guards:
            return needs.FailedDemand(demand)
        text, value, source, test = old.entry.guards[demand]
        variables = {part.attr for part in parts([test]) if part.op == "input"}
        used = [_label(link) for link in old.state.links if link.variable in variables]
        before, after = (
            {label: numbers[label] for label in used if label in numbers}
            for numbers in (self._numbers[old], call.numbers)
        )
        return needs.FailedBranch(text, value, source, before, after)
