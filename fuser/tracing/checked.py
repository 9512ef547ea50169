"""`FUSER_CHECK` for `jit`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from concretize.walk.inputs import PLAIN_TENSORS
from fuser.checking.compare import Checked, Ran, check
from fuser.checking.copies import Copies, is_ordinary
from fuser.tracing import effects
from fuser.tracing.entry import MISS
from fuser.tracing.observer import Observer
from fuser.tracing.signature import fetch_again
from fuser.tracing.state import Link, State
from fuser.tracing.stores import Container, Store
from fuser.tracing.structure import Arguments, parts_of
from fuser.tracing.subject import Subject
from fuser.tracing.trace import Trace
from fuser.tracing.values import is_value


def _leaves(name: str, item: object, known: dict[int, Link]) -> Iterator[tuple[str, object]]:
    """The tensors and values in it, short of the objects that were there before the call."""
    waiting, seen = [(name, item)], set()
    while waiting:
        name, item = waiting.pop()
        if isinstance(item, torch.Tensor) or (is_value(item) and not isinstance(item, tuple)):
            yield name, item
        elif id(item) not in seen and id(item) not in known:
            seen.add(id(item))
            waiting += [(name + step, part) for step, part in reversed(parts_of(item))]


def _stored(store: Store) -> Iterator[tuple[str, object]]:
    if isinstance(store, Container) and store.prefix is None:
        for step, part in parts_of(store.target):
            yield store.link.name + step, part
    else:
        yield from ((store.name_of(key), store.peek(key)) for key in store.written)


class _Trial:
    """Eager runs first, and shows what there is to take back after either."""

    def __init__(self, subject: Subject, trace: Trace, arguments: Sequence[object]) -> None:
        self._subject, self._trace, self._arguments = subject, trace, arguments
        self._observer: Observer

    def run(self, copies: Copies, eagerly: bool) -> Ran:
        subject = self._subject
        state = State(subject.parameters, self._arguments)
        given = Arguments(state, lambda link: copies.of(link.value), joins_twins=False).values
        if eagerly:
            self._observer = Observer(state)
            state.add_callee(subject.function)
        try:
            if eagerly:
                result = self._observer.run(subject.call, *given)
            else:
                result = self._trace.enter(*given)
            return self._ran(result, given)
        finally:
            effects.take_back(self._observer)

    def _ran(self, result: object, given: list[object]) -> Ran:
        known, stores = self._observer.state.objects, self._observer.accesses.stores.values()
        places = [*zip(self._subject.parameters, given)]
        places += [place for store in stores if store.is_changed for place in _stored(store)]
        written = {
            f"`{name}` after the call": leaf
            for place in places
            for name, leaf in _leaves(*place, known)
            if isinstance(leaf, torch.Tensor)  # a number may have come from a clock
        }
        return Ran({f"`{name}`": leaf for name, leaf in _leaves("output", result, known)}, written)


def with_check(subject: Subject, trace: Trace) -> Trace:
    """A function that cannot be run twice is left alone. It was traced for this very call."""
    if trace.state.unrepeatable:
        return trace

    def enter(*arguments: object) -> object:
        if trace.mismatch(arguments) is not None:
            return MISS
        read = fetch_again(trace.state, arguments)
        if any(
            type(x) in PLAIN_TENSORS and (x.is_meta or not is_ordinary(x)) for x in read.values()
        ):
            return trace.enter(*arguments)
        leaves = ("tensor", "number", "value")
        given = {
            link.name: x for link, x in read.items() if link.is_argument and link.kind in leaves
        }
        held = {link.name: x for link, x in read.items() if not link.is_argument and is_ordinary(x)}
        # The trace is tied to these very tensors, and would turn their copies down.
        held |= {
            link.name: x
            for link, x in read.items()
            if link in trace.state.pinned and is_ordinary(x)
        }
        generators = [x for x in read.values() if type(x) is torch.Generator]
        run = _Trial(subject, trace, arguments).run
        check(
            Checked(
                subject.name, subject.source, given, held, generators, run, subject.fuses_random
            )
        )
        return trace.enter(*arguments)

    return replace(trace, enter=enter)
