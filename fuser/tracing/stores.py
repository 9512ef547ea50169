"""The places that a function can read and write: the entries of a dict, a list or a set, and the
slots of an object.

A read of what was there before the call becomes a link. A write is noted, so that it can be taken
back when the trace ends and then made again by every call that the trace serves.
"""

import contextlib
import operator
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, MemberDescriptorType
from typing import Any, NamedTuple

from fuser.tracing.numbers import hint, is_decided
from fuser.tracing.state import Effect, Link, State, Via
from fuser.tracing.values import ABSENT, alike, is_value, items_of

Operation = tuple[Callable[[Any, Any], Any], Any]
"""An operator and its right operand."""


class Updated(NamedTuple):
    """A number that was only ever updated, as by `+= 1`, so that the trace needs only its type."""

    old: Link
    operations: tuple[Operation, ...]


def fill(container: Any, items: list[object]) -> None:
    """The inverse of `items_of`."""
    bases = (OrderedDict, dict, list, deque, set)
    base: Any = next(base for base in bases if isinstance(container, base))
    base.clear(container)
    put_all(container, base, items)


def put_all(container: Any, base: Any, items: list[object]) -> None:
    """With the methods of `base`, its class of C."""
    if issubclass(base, dict):
        for key, item in zip(items, items[len(items) // 2 :]):
            base.__setitem__(container, key, item)
    else:
        (set.update if base is set else base.extend)(container, items)


def differ(before: list[object], after: list[object]) -> bool:
    return len(before) != len(after) or not all(map(operator.is_, before, after))


def _holds(container: object, values: list[object]) -> bool:
    items = items_of(container)
    return not differ(values, items) or alike(items, values)


class Store:
    """One object's entries. Subclasses say how to get at them."""

    put: Callable[[Any, Any, Any], None]
    """Sets an entry, or removes it if given `ABSENT`."""

    def __init__(self, state: State, link: Link) -> None:
        self.state, self.link, self.target = state, link, link.value
        self.prefix: str | None = None
        """If its entries are attributes or globals, what their names start with."""
        self.read: dict[Any, Link] = {}
        self.asked: set[Any] = set()
        """The keys whose presence is checked, and not their values."""
        self.written: dict[Any, Any] = {}
        """With what each was before the call."""
        self.is_complete = False
        """Whether all that it held is checked."""
        self.is_measured = False
        """Whether its length is checked, or that it is not empty."""
        self._removed: set[Any] = set()
        self._updates: dict[Any, tuple[Operation, ...]] = {}
        self._expected: set[Any] = set()
        self._loose: set[Any] = set()
        """The numbers of which only the type is checked."""
        self._symbols: dict[Any, Any] = {}
        """The stand-ins that the function was given for some of those."""

    def peek(self, key: object) -> object:
        raise NotImplementedError

    def _fetch(self, key: str) -> str:
        raise NotImplementedError

    def _lacks(self, key: str) -> str:
        return f"{self._probe(key)} is ABSENT"

    def _probe(self, key: str) -> str:
        """As `_fetch`, but gives `ABSENT` where that would raise."""
        return self._fetch(key)

    def _placed(self, link: Link, key: object) -> Link:
        """Says where in memory the link of this key is decided."""
        if is_value(key):
            link.via, link.key = Via.ENTRY, key
        return link

    def name_of(self, key: object) -> str:
        if self.prefix is not None:
            return f"{self.prefix}{key}"
        link = None if is_value(key) else self.state.link_of(key)
        return f"{self.link.name}[{link.name if link else repr(key)}]"

    @property
    def is_changed(self) -> bool:
        return bool(self.written)

    def get(self, key: object, to_update: bool = False) -> object:
        """Notes a read. With `to_update`, the value goes only into `update` and back, or the
        function gets a `symbolic` one."""
        item = self.peek(key)
        if key in self._loose and not (to_update or (key in self._symbols and key in self.written)):
            self._pin(key)
        if self.is_complete or key in self.written or key in self.read:
            return item
        state, code, name = self.state, self.state.code_of(key) or "", self.name_of(key)
        if item is ABSENT:
            link = state.demand(self.link, self._lacks(code), name, "absent", self._probe(code))
        else:
            link = state.add(self.link, self._fetch(code), name, item)
            link.probe = self._probe(code)
        self.read[key] = self._placed(link, key)
        if to_update and type(item) in (int, float):
            link.check, link.kind = f"type({link.variable}) is {type(item).__name__}", "routine"
            link.fact = type(item).__name__
            self._loose.add(key)
        return item

    def symbolic(self, key: object, make: Callable[[Link], Any]) -> object:
        """The stand-in for a number that has just been read. None if the real one will do."""
        if key not in self._loose or key in self.written:
            return None
        if key not in self._symbols:
            self.read[key].kind = "number"
            self._symbols[key] = make(self.read[key])
        return self._symbols[key]

    def _pin(self, key: object) -> None:
        link = self.read[key]
        link.check, link.kind = self.state.same_value(link.variable, link.value), "value"
        link.fact = repr(link.value)
        self._loose.discard(key)
        self._updates.pop(key, None)

    def ask(self, key: object) -> None:
        """Notes a test of whether it is there."""
        if self.peek(key) is ABSENT:
            self.get(key)
        elif not (self.is_complete or key in self.written or key in self.read or key in self.asked):
            self.asked.add(key)
            lacks = self._lacks(self.state.code_of(key) or "")
            link = self.state.demand(self.link, f"not {lacks}", self.name_of(key), "present")
            self._placed(link, key)

    def update(self, key: object, operation: Operation) -> None:
        """The next `set` of this key stores the result of this operation."""
        if key in self._loose and (key in self._updates or key not in self.written):
            self._updates[key] = (*self._updates.get(key, ()), operation)
            self._expected.add(key)

    def set(self, key: object, removes: bool = False) -> None:
        """Notes a write that is about to happen."""
        now = self.peek(key)
        before = self.written.get(key, now)
        if now is ABSENT:  # it will be the last entry
            self.written.pop(key, None)
        self.written[key] = before
        if removes:
            self._removed.add(key)
        if key not in self._expected:
            self._updates.pop(key, None)
        self._expected.discard(key)

    def counters(self) -> Iterator[object]:
        """The keys of the numbers that the function has changed, and has needed the values of."""
        for key, before in self.written.items():
            is_open = key in self._loose and not is_decided(self._symbols.get(key))
            now = self.peek(key)
            are_numbers = type(before) in (int, float) and isinstance(now, int | float)
            if key in self.read and not is_open and are_numbers and not alike(before, hint(now)):
                yield key

    def effects(self) -> Iterator[Effect]:
        for key, before in self.written.items():
            now, name = self.peek(key), self.name_of(key)
            if key in self._updates:
                now = Updated(self.read[key], self._updates[key])
            elif key in self._removed and now is not ABSENT and self.prefix is None:
                yield Effect(name, self.put, self.link, (key, ABSENT))  # which moves it to the end
            elif key in self.read and key not in self._loose and _is_same(before, now):
                continue
            yield Effect(name, self.put, self.link, (key, now))

    def undo(self) -> None:
        for key, before in self.written.items():
            self.put(self.target, key, before)


def _is_same(a: object, b: object) -> bool:
    return a is b or (is_value(a) and is_value(b) and alike(a, b))


class Slots(Store):
    """What descriptors of C give, such as `__slots__` or the contents of a cell."""

    def peek(self, key: object) -> object:
        return _slot(self.target, key)

    def _fetch(self, key: str) -> str:
        return f"{key}.__get__({self.link.variable})"

    def _probe(self, key: str) -> str:
        return f"{self.state.constant(_slot)}({self.link.variable}, {key})"

    def _placed(self, link: Link, key: object) -> Link:
        kind = type(self.target)
        if kind is CodeType:
            link.via = Via.FIXED
        elif link.code and (type(key) is MemberDescriptorType or kind in (CellType, FunctionType)):
            link.via = Via.FIELD
        return link

    def name_of(self, key: Any) -> str:
        is_cell = key.__name__ == "cell_contents"
        return self.link.name if is_cell else f"{self.link.name}.{key.__name__}"

    def admit(self, descriptor: Any) -> object:
        """Makes it a key."""
        self.state.root(descriptor, descriptor.__name__)
        return descriptor

    @staticmethod
    def put(target: object, descriptor: Any, item: object) -> None:
        if item is not ABSENT:
            if _slot(target, descriptor) is not item:  # or else it may be read-only
                descriptor.__set__(target, item)
        elif _slot(target, descriptor) is not ABSENT:
            descriptor.__delete__(target)


def _slot(target: object, descriptor: Any) -> object:
    try:
        return descriptor.__get__(target)
    except (AttributeError, ValueError):
        return ABSENT


class Container(Store):
    """Once it has been read as a whole, it is written as a whole too."""

    def __init__(self, state: State, link: Link) -> None:
        super().__init__(state, link)
        self.is_flat = False
        """Whether it was read as a whole, and held only values."""
        self._before: list[Any] | None = None
        self._may_differ = self._was_cleared = self._has_length = False

    @property
    def is_changed(self) -> bool:
        return bool(self.written) or self._may_differ

    @property
    def is_taken_whole(self) -> bool:
        """Whether a write to any entry would bear on what the function did with it."""
        return self.is_complete or self.is_measured

    def _may_be_resized(self) -> bool:
        return self.is_changed

    def _remember(self) -> list[object]:
        if self._before is None:
            self._before = items_of(self.target)
        return self._before

    def _size(self) -> str:
        kind, v = type(self.target), self.link.variable
        if kind in (dict, OrderedDict, list, deque, set):
            return v
        return f"{self.state.constant(items_of)}({v})"

    def set(self, key: object, removes: bool = False) -> None:
        self._remember()
        super().set(key, removes)

    def test(self) -> None:
        """Notes a test of whether it is empty."""
        if self._may_be_resized():
            self.get_all()
        elif not (self.is_complete or self.is_measured):
            self.is_measured, is_empty = True, not items_of(self.target)
            check, fact = ("not ", "empty") if is_empty else ("", "not empty")
            self.state.demand(self.link, check + self._size(), self.link.name, fact, via=Via.SIZE)

    def measure(self) -> None:
        if self._may_be_resized():
            self.get_all()
        elif not (self.is_complete or self._has_length):
            self.is_measured = self._has_length = True
            sized = self.target if self._size() == self.link.variable else items_of(self.target)
            code, name = f"len({self._size()})", f"len({self.link.name})"
            self.state.add(self.link, code, name, len(sized), Via.SIZE)

    def get_all(self, may_change: bool = False) -> None:
        """With `may_change`, it is given to code that could do anything to it."""
        self._may_differ |= may_change
        if self.is_complete:
            return
        state, link, items = self.state, self.link, self._remember()
        self.is_complete, self.is_flat = True, all(map(is_value, items))
        for key in [*self._loose]:
            self._pin(key)
        if self.is_flat:
            check = f"{state.constant(_holds)}({link.variable}, {state.constant(items)})"
            fact = f"unchanged, of {self._count(items)}"
            state.demand(link, check, link.name, fact, via=Via.CONTENTS)
            return
        whole = state.add(link, f"{state.constant(items_of)}({link.variable})", link.name, [])
        whole.check, whole.kind = f"len({whole.variable}) == {len(items)}", "routine"
        whole.fact, whole.via = f"of {self._count(items)}", Via.CONTENTS
        for position, (name, item) in enumerate(zip(self._names(items), items)):
            state.add(whole, f"{whole.variable}[{position}]", name, item, Via.ITSELF)

    def _count(self, items: list[object]) -> int:
        return len(items)

    def _names(self, items: list[object]) -> list[str]:
        return [f"{self.link.name}[{position}]" for position in range(len(items))]

    def clear(self) -> None:
        """What it held no longer matters."""
        self._remember()
        self._was_cleared |= not self.is_complete
        self.is_complete = self._may_differ = True

    def effects(self) -> Iterator[Effect]:
        if not self.is_complete:
            yield from super().effects()
        elif self.is_changed:
            now = items_of(self.target)
            if self._was_cleared or differ(self._remember(), now):
                yield Effect(self.link.name, fill, self.link, (now,))

    def undo(self) -> None:
        if not (self._may_differ or self._removed):
            super().undo()
        elif differ(self._remember(), items_of(self.target)):
            fill(self.target, self._remember())


class Entries(Container):
    """Those of a dict."""

    def peek(self, key: object) -> object:
        return dict.get(self.target, key, ABSENT)

    def _is_plain(self) -> bool:
        return type(self.target) in (dict, OrderedDict)

    def _fetch(self, key: str) -> str:
        return f"{self.link.variable}[{key}]" if self._is_plain() else self._probe(key)

    def _probe(self, key: str) -> str:
        return f"dict.get({self.link.variable}, {key}, ABSENT)"

    def _lacks(self, key: str) -> str:
        return f"{key} not in {self.link.variable}" if self._is_plain() else super()._lacks(key)

    def _count(self, items: list[object]) -> int:
        return len(items) // 2

    def _names(self, items: list[object]) -> list[str]:
        keys = items[: len(items) // 2]
        return [f"list({self.link.name})[{n}]" for n in range(len(keys))] + [
            self.name_of(key) if is_value(key) else f"list({self.link.name}.values())[{n}]"
            for n, key in enumerate(keys)
        ]

    @staticmethod
    def put(target: Any, key: object, item: object) -> None:
        base: Any = OrderedDict if isinstance(target, OrderedDict) else dict
        if item is not ABSENT:
            base.__setitem__(target, key, item)
        elif dict.__contains__(target, key):
            base.__delitem__(target, key)


class ClassEntries(Entries):
    """A class's own attributes. It caches them, so they are written through the class."""

    def __init__(self, state: State, link: Link, owner: Link) -> None:
        super().__init__(state, link)
        self._owner, self.prefix = owner, f"{owner.value.__name__}."

    def effects(self) -> Iterator[Effect]:
        for effect in Store.effects(self):
            yield effect._replace(function=_put_in_class, holder=self._owner)

    def undo(self) -> None:
        for key, before in self.written.items():
            _put_in_class(self._owner.value, key, before)


def _put_in_class(kind: type, name: str, item: object) -> None:
    if item is not ABSENT:
        type.__setattr__(kind, name, item)
    elif name in vars(kind):
        type.__delattr__(kind, name)


class Members(Container):
    """Those of a set, as entries that are True."""

    def peek(self, key: object) -> object:
        return set.__contains__(self.target, key) or ABSENT

    def _fetch(self, key: str) -> str:
        return f"(set.__contains__({self.link.variable}, {key}) or ABSENT)"

    @staticmethod
    def put(target: Any, key: object, item: object) -> None:
        (set.discard if item is ABSENT else set.add)(target, key)


class Items(Container):
    """Those of a list or a deque. Adding to its end does not read it."""

    def __init__(self, state: State, link: Link) -> None:
        super().__init__(state, link)
        self._base: Any = list if isinstance(self.target, list) else deque
        self._added: list[Any] = []

    @property
    def is_changed(self) -> bool:
        return super().is_changed or bool(self._added)

    @property
    def is_taken_whole(self) -> bool:
        return True  # it has two names for each item, from the start and from the end

    def _may_be_resized(self) -> bool:
        return self._may_differ or bool(self._added)

    def peek(self, key: object) -> object:
        is_there = key < self._base.__len__(self.target)
        return self._base.__getitem__(self.target, key) if is_there else ABSENT

    def _fetch(self, key: str) -> str:
        v, base = self.link.variable, self.state.constant(self._base)
        return (
            f"{v}[{key}]" if type(self.target) is self._base else f"{base}.__getitem__({v}, {key})"
        )

    def key_for(self, index: object, writes: bool) -> int | None:
        """None if there is no one place for it, and then all of them have been read."""
        length = self._base.__len__(self.target)
        if type(index) is not int or not -length <= index < length or self._added:
            self.get_all(may_change=writes)
            return None
        if index < 0 or (writes and index not in self.read and index not in self.written):
            if index < 0 and not writes and not self.written:
                return index  # the last of a list that grows between calls
            self.measure()
        return int(index % length)

    def add(self, items: list[object]) -> None:
        if self.written or self.is_complete:
            self.get_all(may_change=True)
        self._remember()
        self._added += items

    def get_all(self, may_change: bool = False) -> None:
        super().get_all(may_change or bool(self._added))

    def effects(self) -> Iterator[Effect]:
        yield from super().effects()
        if self._added and not self.is_complete:
            yield Effect(self.link.name, self._base.extend, self.link, (self._added[:],))

    def undo(self) -> None:
        if self._added and self._base is list and not self._may_differ:
            self._take_back_added()
            self._may_differ = True  # were it undone again, the items would be others
        else:
            self._may_differ |= bool(self._added)
            super().undo()

    def _take_back_added(self) -> None:
        """Leaves what other threads have added meanwhile."""
        start, tail = len(self._remember()), items_of(self.target)[len(self._remember()) :]
        for item in self._added:
            with contextlib.suppress(StopIteration):
                position = next(n for n, other in enumerate(tail) if other is item)
                del tail[position]
                list.__delitem__(self.target, start + position)

    @staticmethod
    def put(target: Any, key: Any, item: object) -> None:
        (list if isinstance(target, list) else deque).__setitem__(target, key, item)
