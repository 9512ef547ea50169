"""Delivers each event to the subscribers of its class."""

from collections.abc import Callable
from typing import Any, TypeVar

E = TypeVar("E")

_subscribers: dict[type, tuple[Callable[[Any], None], ...]] = {}


def subscribe(kind: type[E], subscriber: Callable[[E], None]) -> None:
    _subscribers[kind] = (*_subscribers.get(kind, ()), subscriber)


def emit(event: object) -> None:
    """Subscribers run now, in this thread, and what one raises reaches the emitter."""
    for subscriber in _subscribers.get(type(event), ()):
        subscriber(event)
