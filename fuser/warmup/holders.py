"""The containers and other objects in which a call's arguments hold ranges and specs."""

import copy
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from fuser.tracing.structure import attributes_of, slots_of
from fuser.tracing.values import is_opaque, is_value, own_dict
from fuser.warmup.ranges import TensorSpec, Varying

_PLAIN = (list, tuple, dict, deque, OrderedDict, defaultdict)


class Part(NamedTuple):
    step: str
    """The Python that leads to it, such as `[0]` or `.keys`."""
    key: Any
    item: object
    put: Callable[[Any, Any, Any], None] | None
    """None if its holder is immutable."""


def is_placeholder(leaf: object) -> bool:
    return isinstance(leaf, TensorSpec | Varying)


def _put_attribute(holder: object, name: str, item: object) -> None:
    own_dict(holder)[name] = item


def _parts(item: Any) -> list[Part]:
    kind, parts = type(item), list[Part]()
    if is_placeholder(item) or (is_value(item) and kind is not tuple):
        return []
    if kind is slice:
        return [Part(f".{n}", n, getattr(item, n), None) for n in ("start", "stop", "step")]
    if issubclass(kind, tuple):
        names = getattr(kind, "_fields", None)
        return [Part(f".{names[n]}" if names else f"[{n}]", n, x, None) for n, x in enumerate(item)]
    if issubclass(kind, dict):
        parts = [Part(f"[{key!r}]", key, x, dict.__setitem__) for key, x in dict.items(item)]
    elif base := next((base for base in (list, deque) if issubclass(kind, base)), None):
        parts = [Part(f"[{n}]", n, x, base.__setitem__) for n, x in enumerate(item)]
    if kind in _PLAIN or is_opaque(kind):
        return parts
    parts += [Part(f".{n}", n, x, _put_attribute) for n, x in attributes_of(item).items()]
    return parts + [Part(f".{n}", n, x, object.__setattr__) for n, x in slots_of(item).items()]


class Holders:
    """The objects from which a range or a spec can be reached."""

    def __init__(self, arguments: Iterable[object]) -> None:
        self._parts: dict[int, list[Part]] = {}
        self._ids: set[int] = set()
        holders: dict[int, list[int]] = defaultdict(list)
        waiting, found = list(arguments), list[int]()
        while waiting:
            if id(item := waiting.pop()) not in self._parts:
                self._parts[id(item)] = _parts(item)
                found += [id(item)] * is_placeholder(item)
                for part in self._parts[id(item)]:
                    holders[id(part.item)].append(id(item))
                    waiting.append(part.item)
        while found:
            new = set(holders[found.pop()]) - self._ids
            self._ids |= new
            found += new

    def leaves(self, name: str, argument: object) -> Iterator[tuple[str, object]]:
        """Each by the Python that reaches it. An object that holds no placeholder is one leaf."""
        waiting: list[tuple[str, object, tuple[int, ...]]] = [(name, argument, ())]
        while waiting:
            name, item, above = waiting.pop()
            is_plain = type(item) in _PLAIN or hasattr(type(item), "_make")
            if id(item) in above or not (is_plain or id(item) in self._ids):
                yield name, item
            else:
                parts = reversed(self._parts[id(item)])
                waiting += [(name + part.step, part.item, (*above, id(item))) for part in parts]

    def filled(self, argument: Any, fill: Callable[[Any, object, Any], object]) -> Any:
        """A copy of the holders alone. `fill` takes a placeholder, its new holder and its key."""
        copies: dict[int, object] = {}

        def visit(item: Any, holder: object, key: object) -> object:
            if is_placeholder(item):
                return fill(item, holder, key)
            if id(item) in copies or id(item) not in self._ids:
                return copies.get(id(item), item)
            kind, parts = type(item), self._parts[id(item)]
            if issubclass(kind, tuple | slice):
                items = [visit(part.item, None, None) for part in parts]
                return slice(*items) if kind is slice else tuple.__new__(kind, items)
            made = copies[id(item)] = copy.copy(item)
            for _, name, part, put in parts:
                assert put is not None
                put(made, name, visit(part, made, name))
            return made

        return visit(argument, None, None)
