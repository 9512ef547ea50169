"""Python's rules for attributes and containers, told as reads and writes of stores.

Only what C does needs telling. Where a rule runs Python, such as a property or `__getattr__`, that
frame is watched like any other.
"""

import types
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy
import torch
from torch.utils.hooks import RemovableHandle

from fuser.torch_private.names import MEMBER_GROUPS
from fuser.tracing.numbers import SYMBOLIC, decided
from fuser.tracing.roles import Role, role_of_module
from fuser.tracing.state import Link, State, Via, describe, shown_by
from fuser.tracing.stores import ClassEntries, Container, Entries, Items, Members, Slots, Store
from fuser.tracing.tensor import Traced
from fuser.tracing.values import (
    ABSENT,
    BUFFERS,
    CONTAINERS,
    NATIVE_METHODS,
    UNBOUND_NATIVE_METHODS,
    WINDOWS,
    class_attribute,
    has_attributes,
    is_immutable,
    is_python,
    is_stateful,
    is_value,
    items_of,
    own_dict,
    receiver_of,
)

_SLOTS = (types.MemberDescriptorType, types.GetSetDescriptorType)
_HOLDERS = (*CONTAINERS, tuple, frozenset)
_GEOMETRY = ("shape", "ndim", "size", "dtype")
_IS_PARAMETER = "_is_param"
"""What `isinstance(x, Parameter)` looks for in a tensor of another class."""
_BY_FUNCTION = ("forward", "backward", "setup_context")
"""What autograd looks up from C in a custom Function."""


class StoreEntry(NamedTuple):
    store: Store
    key: Any


def contents(buffer: Any) -> tuple[object, ...]:
    view = buffer if isinstance(buffer, numpy.ndarray) else numpy.asarray(memoryview(buffer))
    return view.dtype, view.shape, view.tobytes()


def plain_key(key: object) -> object:
    """Hashing a symbolic number fixes it anyway."""
    if type(key) is tuple:
        return tuple(map(plain_key, key))
    return decided(key) if issubclass(type(key), SYMBOLIC) else key


class Accesses:
    def __init__(self, state: State) -> None:
        self.state = state
        self.stores: dict[tuple[int, bool], Store] = {}
        self.identified: dict[Link, None] = {}
        """Objects that were told apart, so that they must not be one in a later call."""
        self.buffers: dict[Link, tuple[Any, ...]] = {}
        """With their contents before the call."""
        self._namespaces: dict[int, Entries | None] = {}

    def container(self, item: object) -> Container | None:
        """None unless it is a container that was there before the call."""
        if type(item) is types.MappingProxyType:
            item = shown_by(item)
        link = self.state.objects.get(id(item))
        if link is None or not issubclass(type(item), CONTAINERS):
            return None
        if (id(item), False) not in self.stores:
            kinds = {dict: Entries, set: Members}
            make = next((kinds[base] for base in kinds if issubclass(type(item), base)), Items)
            store = self.stores[id(item), False] = make(self.state, link)
            holder, _, group = link.name.rpartition(".")
            if group in MEMBER_GROUPS:
                store.prefix = f"{holder}."
        found = self.stores[id(item), False]
        assert isinstance(found, Container)
        return found

    def slot(self, link: Link, descriptor: object) -> StoreEntry:
        if (id(link.value), True) not in self.stores:
            self.stores[id(link.value), True] = Slots(self.state, link)
        store = self.stores[id(link.value), True]
        assert isinstance(store, Slots)
        return StoreEntry(store, store.admit(descriptor))

    def scope(self, scope: dict[str, object], prefix: str = "") -> Entries:
        """A module's globals."""
        self.state.root(scope, str(scope.get("__name__")))
        store = self.container(scope)
        assert isinstance(store, Entries)
        store.prefix = prefix
        return store

    def namespace(self, link: Link) -> Entries | None:
        """An object's `__dict__`."""
        item, kind = link.value, type(link.value)
        if issubclass(kind, types.ModuleType):
            return self.scope(own_dict(item), f"{link.name}.")
        if id(item) not in self._namespaces:
            self._namespaces[id(item)] = self._new_namespace(link)
        return self._namespaces[id(item)]

    def _new_namespace(self, link: Link) -> Entries | None:
        state, item, kind = self.state, link.value, type(link.value)
        if issubclass(kind, type):
            own = shown_by(type.__dict__["__dict__"].__get__(item))
            store = ClassEntries(state, state.root(own, item.__name__), link)
            self.stores[id(own), False] = store
            return store
        is_hooked = is_python(kind, "__getattribute__")
        has_dict = kind.__dictoffset__ or any(base.__name__ == "_local" for base in kind.__mro__)
        if not has_dict:
            return None
        own = own_dict(item) if is_hooked else item.__dict__
        v = link.variable
        code = f"{state.constant(own_dict)}({v})" if is_hooked else f"{v}.__dict__"
        added = state.add(link, code, f"vars({link.name})", own, Via.NAMESPACE)
        if added.kind == "object":
            added.check = added.fact = ""
        entries = self.container(own)
        assert isinstance(entries, Entries)
        entries.prefix = entries.prefix or f"{link.name}."
        return entries

    def _class_entries(self, kind: type) -> Entries | None:
        if is_immutable(kind) or id(kind) in self.state.made or kind is RemovableHandle:
            return None
        return self.namespace(self.state.root(kind, kind.__name__))

    def inherited(
        self, classes: Iterable[type], name: str, to_update: bool = False
    ) -> StoreEntry | None:
        """Reads `name` in each class up to the one that has it."""
        for base in classes:
            entries = self._class_entries(base)
            if name in base.__dict__:
                return self._read(entries, name, to_update) if entries else None
            if entries:
                entries.get(name)
        return None

    def _read(self, store: Store, key: object, to_update: bool = False) -> StoreEntry:
        store.get(key, to_update)
        return StoreEntry(store, key)

    def holder(self, item: Any, is_user: bool) -> Link | None:
        """Modules, classes and enums are taken to have been there, however they were reached."""
        link, kind = self.state.objects.get(id(item)), type(item)
        if item is RemovableHandle:  # it counts handles, and any count will do
            return None
        if link is None and has_attributes(item):
            return self.state.root(item, describe(item))
        if link is None and is_user and issubclass(kind, types.ModuleType):
            return self.state.root(item, str(own_dict(item).get("__name__")))
        if link is None and issubclass(kind, type) and self.is_users(item):
            return self.state.root(item, item.__name__)
        return link

    def is_users(self, kind: type) -> bool:
        if is_immutable(kind) or id(kind) in self.state.made:
            return False
        return role_of_module(kind.__module__) is Role.USER

    def load(
        self, item: Any, name: str, is_user: bool, to_update: bool = False, hooked: bool = True
    ) -> StoreEntry | None:
        """`item.name`. Gives the place that it comes from, if an assignment would go there too."""
        kind = type(item)
        if kind is super:
            self.load_inherited(item.__thisclass__, item.__self__, name)
        elif kind is Traced:
            self._lend_attribute(item, name)
        if issubclass(kind, torch.Tensor) and _is_users_function(vars(torch.Tensor).get(name)):
            self.inherited([torch.Tensor], name)
        link = self.holder(item, is_user)
        if link is None:
            if self.is_users(kind):
                self.inherited(kind.__mro__, name)
            return None
        if hooked and is_python(kind, "__getattribute__"):
            return None
        found, is_tensor = class_attribute(kind, name), link.kind == "tensor"
        if is_tensor and found is not ABSENT:  # the tracer answers these
            return None
        if is_stateful(kind) or (issubclass(kind, BUFFERS) and name not in _GEOMETRY):
            self.use(item)
            return None
        if not is_tensor:
            self.inherited(kind.__mro__, name)
        if name == "__dict__":
            self.namespace(link)
        elif type(found) in _SLOTS:
            return None if name == "__class__" else self._read(*self.slot(link, found), to_update)
        elif type(found) is property and type(found.fget) is not types.FunctionType:
            self.use(item, attributes=True)  # such as an `attrgetter`
        elif not hasattr(type(found), "__set__"):
            if found is ABSENT and (entries := self._as_attributes(item, "__getattr__")):
                entries.get(name)
            return self._load_own(link, name, to_update)
        return None

    def _as_attributes(self, item: object, hook: str) -> Container | None:
        """Its entries, if its class says something like `__getattr__ = dict.get`."""
        method = class_attribute(type(item), hook)
        is_dicts = type(method) in UNBOUND_NATIVE_METHODS and method.__name__ != hook
        return self.container(item) if is_dicts else None

    def _lend_attribute(self, traced: Traced, name: str) -> None:
        """Gives the stand-in of an argument an attribute of the real tensor, as it is asked for."""
        link = self.state.stand_ins.get(id(traced))
        if link is None or name in vars(traced) or class_attribute(Traced, name) is not ABSENT:
            return
        entries = self.namespace(link)
        assert entries is not None
        found = entries.get(name)
        if name == _IS_PARAMETER:
            kind = type(link.value)
            link.check = f"type({link.variable}) is {self.state.constant(kind)}"
            found = kind is torch.nn.Parameter or found
        if found is not ABSENT:
            vars(traced)[name] = found

    def _load_own(self, link: Link, name: str, to_update: bool) -> StoreEntry | None:
        item, kind = link.value, type(link.value)
        # Any other `__setattr__` might do more with the new value than store it.
        stores = class_attribute(kind, "__setattr__") is torch.nn.Module.__setattr__
        to_update &= stores or not is_python(kind, "__setattr__")
        if issubclass(kind, type):
            if name == "apply" and issubclass(item, torch.autograd.Function):
                for method in _BY_FUNCTION:
                    self.inherited(item.__mro__, method)
            return self.inherited(item.__mro__, name, to_update and name in item.__dict__)
        entries = self.namespace(link)
        return self._read(entries, name, to_update) if entries else None

    def load_inherited(self, start: type, item: Any, name: str) -> None:
        """`super(start, item).name`."""
        kind = item if issubclass(type(item), type) and start in item.__mro__ else type(item)
        if start in kind.__mro__ and (id(item) in self.state.objects or self.is_users(kind)):
            self.inherited(kind.__mro__[kind.__mro__.index(start) + 1 :], name)

    def store(
        self, item: object, name: str, is_user: bool, removes: bool, hooked: bool = True
    ) -> None:
        """`item.name = ...`, or `del item.name`."""
        link, kind = self.holder(item, is_user), type(item)
        if kind is Traced and is_user and class_attribute(kind, name) is ABSENT:
            self.state.tagged.setdefault(id(item), (item, set()))[1].add(name)
        if link is None or (
            hooked and is_python(kind, "__delattr__" if removes else "__setattr__")
        ):
            return
        found = class_attribute(kind, name)
        if name in ("__dict__", "__class__") or is_stateful(kind) or issubclass(kind, BUFFERS):
            self.cannot_repeat(f"assigns to `{link.name}.{name}`")
        elif items := self._as_attributes(item, "__delattr__" if removes else "__setattr__"):
            self._write(items, name, removes)
        elif type(found) in _SLOTS and link.kind != "tensor":
            self._write(*self.slot(link, found), removes)
        elif not hasattr(type(found), "__set__") and (entries := self.namespace(link)):
            self._write(entries, name, removes)

    def _write(self, store: Store, key: object, removes: bool) -> None:
        if removes:
            store.ask(key)
        store.set(key, removes)

    def entry(self, store: Container, key: object, writes: bool = False) -> StoreEntry | None:
        """None if no later call could name this entry. Then all of them have been read."""
        key = plain_key(key)
        if isinstance(store, Items):
            index = store.key_for(key, writes)
            return None if index is None else StoreEntry(store, index)
        self.use(key)
        if self.state.code_of(key) is None or not _is_hashable(key):
            store.get_all(may_change=writes)
            return None
        return StoreEntry(store, key)

    def load_item(
        self, store: Container, key: object, to_update: bool = False
    ) -> StoreEntry | None:
        place = self.entry(store, key, writes=to_update)
        fills = isinstance(store.target, defaultdict)
        if fills and (place is None or store.peek(place.key) is ABSENT):
            self.load(store.target, "default_factory", is_user=False)
            if place is None:
                store.get_all(may_change=True)
            else:
                store.get(place.key)
                store.set(place.key)
        return place and self._read(*place, to_update)

    def identify(self, item: object) -> None:
        link = self.state.objects.get(id(item))
        if link and (link.kind != "routine" or type(item) is types.FunctionType):
            self.identified[link] = None

    def cannot_repeat(self, reason: str) -> None:
        self.state.unrepeatable = self.state.unrepeatable or reason

    def use(self, *items: object, attributes: bool = False, may_change: bool = False) -> None:
        """C code is given these, and may read all that the containers among them hold.

        Of an instance it reads nothing but through Python's methods, unless `attributes` is set.
        """
        waiting, seen = list(items), {}
        while waiting:
            item = waiting.pop()
            kind = type(item)
            if id(item) in seen or is_value(item):
                continue
            seen[id(item)] = item
            link = self.state.objects.get(id(item))
            if issubclass(kind, _HOLDERS):
                store = self.container(item)
                if store:
                    store.get_all(may_change)
                if not (store and store.is_flat and not store.is_changed):
                    waiting += items_of(item)
            elif kind in WINDOWS:
                waiting.append(shown_by(item))
            elif kind in NATIVE_METHODS:
                waiting.append(receiver_of(item))
            elif link:
                self._use_object(link)
            if link and (attributes or kind is types.SimpleNamespace):
                waiting += self.attributes_of(link)

    def _use_object(self, link: Link) -> None:
        item, kind, state = link.value, type(link.value), self.state
        if issubclass(kind, BUFFERS):
            if link not in self.buffers:
                before = self.buffers[link] = contents(item)
                check = f"{state.constant(contents)}({link.variable}) == {state.constant(before)}"
                state.demand(link, check, link.name, "unchanged")
        elif is_stateful(kind):
            self.cannot_repeat(f"uses `{link.name}`, a {kind.__name__} whose state jit cannot see")
        else:
            self.identify(item)

    def attributes_of(self, link: Link) -> list[object]:
        """Reads them all, with those of its classes' that are data."""
        kind = type(link.value)
        if link.kind != "object":
            return []
        members = [m for base in kind.__mro__[:-1] for m in vars(base).values()]
        places = [self.slot(link, m) for m in members if type(m) is types.MemberDescriptorType]
        found = [store.get(key) for store, key in places if key.__name__ != "__dict__"]
        if entries := self.namespace(link):
            entries.get_all()
            found += items_of(entries.target)
        for base in filter(self.is_users, kind.__mro__):
            names = [name for name, member in vars(base).items() if _is_data(name, member)]
            if names and (shared := self._class_entries(base)):
                found += map(shared.get, names)
        return found


def _is_users_function(item: object) -> bool:
    return type(item) is types.FunctionType and role_of_module(item.__module__) is Role.USER


def _is_data(name: str, member: object) -> bool:
    return not (name.startswith("__") or hasattr(type(member), "__get__"))


def _is_hashable(key: object) -> bool:
    return all(map(_is_hashable, key)) if type(key) is tuple else type(key).__hash__ is not None
