"""What a call reads and writes where it has no frame to watch: in C, or in opaque code."""

import builtins
import functools
import io
import logging
import operator
import types
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

from fuser.tracing import ambient
from fuser.tracing.accesses import Accesses, plain_key
from fuser.tracing.roles import Role, role_of_code, role_of_module
from fuser.tracing.state import FillsCache, Link, shown_by
from fuser.tracing.stores import Container, Entries, Items, Members
from fuser.tracing.streams import orders_work
from fuser.tracing.structure import holds_traced
from fuser.tracing.values import (
    ABSENT,
    BUFFERS,
    CONTAINERS,
    NATIVE_METHODS,
    UNBOUND_NATIVE_METHODS,
    WINDOWS,
    class_attribute,
    is_python,
    is_value,
    receiver_of,
)

Sequel = Callable[[Any], None]
"""Takes a call's result."""

_CACHED = type(functools.lru_cache(len))
_BLIND = (print, isinstance, issubclass, type, callable, super, weakref.ref, functools.partial)
"""They read nothing of their arguments that bears on a result, beyond their types."""
_LOG_LEVELS = (logging.Logger.isEnabledFor, logging.Logger.getEffectiveLevel)
_READS_FILE = ("read", "readline", "readlines", "getvalue", "__next__")
_COPY = (list, tuple)
_ITERATE = (enumerate, zip, reversed, iter)
_REFLECTIVE = (operator.attrgetter, operator.methodcaller)
_REFLECTING = ("__reduce_ex__", "__reduce__", "__getstate__", "__dir__", "format", "format_map")
_MAY_WRITE = ("_heapq", "_bisect", "_operator", "_collections")
_VIEWS = ("keys", "values", "items", "__iter__")
_ONLY_READ = (
    *(*_VIEWS, "copy", "index", "count", "__reversed__", "__contains__", "__eq__", "__repr__"),
    *("union", "intersection", "difference", "issubset", "issuperset", "isdisjoint"),
)
_ONLY_HOLD = ("append", "appendleft", "insert", "setdefault", "get", "pop", "__setitem__")
"""Methods of a container that do not look into their last argument."""


class Call(NamedTuple):
    arguments: list[Any]
    keywords: dict[str, Any]
    is_user: bool
    looped: bool = False
    caller: types.FrameType | None = None


def _current(variable: ContextVar[object]) -> object:
    try:
        return variable.get()
    except LookupError:
        return ABSENT


def _is_partial(kind: type) -> bool:
    return issubclass(kind, functools.partial) and not is_python(kind, "__call__")


def _hashes_by_id(kind: type) -> bool:
    return class_attribute(kind, "__hash__") is class_attribute(object, "__hash__")


def _is_among(callee: object, functions: tuple[object, ...]) -> bool:
    return id(callee) in map(id, functions)


class Natives:
    def __init__(self, accesses: Accesses) -> None:
        self._accesses, self._state = accesses, accesses.state
        self.settings: dict[tuple[Any, ...], None] = {}
        """Each reader of a setting that was called, with its arguments."""
        self.at_start: dict[str, ambient.Setting] = {}
        """torch's settings, as the function found them."""
        self.variables: dict[ContextVar[Any], Any] = {}
        """With their values before the call."""
        self.spoiled: list[Any] = []
        """The `lru_cache`s that now hold a traced value, though they ran no op."""
        self._fetched: set[str] = set()

    def call(self, callee: Any, call: Call) -> Sequel | None:
        """Gives a sequel if it wants the result, or if C may be handed what Python returns."""
        kind = type(callee)
        while kind is types.MethodType or _is_partial(kind):
            if kind is types.MethodType:
                callee, first, keywords = callee.__func__, [callee.__self__], call.keywords
            else:
                if store := self._accesses.container(callee.keywords):
                    store.get_all()
                callee, first, keywords = callee.func, callee.args, callee.keywords | call.keywords
            call = call._replace(arguments=[*first, *call.arguments], keywords=keywords)
            kind = type(callee)
        self._state.orders_work |= call.is_user and orders_work(callee, call.arguments)
        if call.is_user and ambient.is_reader(callee) and is_value(given := (*call.arguments,)):
            return functools.partial(self._note_setting, callee, given, call)
        if call.is_user and _is_among(callee, _LOG_LEVELS) and is_value((*call.arguments[1:],)):
            reader = types.MethodType(callee, call.arguments[0])
            return functools.partial(self._note_setting, reader, (*call.arguments[1:],), call)
        if kind is types.FunctionType:
            is_opaque = role_of_code(callee.__code__, callee.__globals__) is Role.OPAQUE
            return self._unknown(callee, call) if is_opaque else None
        if kind is _CACHED:
            return self._cached(callee, call)
        if kind in UNBOUND_NATIVE_METHODS and call.arguments:
            receiver, *rest = call.arguments
            return self.method(receiver, callee.__name__, call._replace(arguments=rest))
        if (receiver := receiver_of(callee)) is not None:
            return self.method(receiver, callee.__name__, call)
        if issubclass(kind, weakref.ref) and (link := self._state.objects.get(id(callee))):
            self._fetch(link, f"{link.variable}()", f"{link.name}()", weakref.ref.__call__(callee))
            return None
        if _is_among(callee, _BLIND) or self._builtin(callee, call):
            return None
        if callee is builtins.__build_class__:
            return lambda made: self._state.made.__setitem__(id(made), made)
        owner = callee if issubclass(kind, type) else kind
        methods = ("__init__", "__new__") if owner is callee else ("__call__",)
        role = role_of_module(owner.__module__)
        if role is not Role.OPAQUE and any(is_python(owner, name) for name in methods):
            return None
        return self._unknown(callee, call)

    def _note_setting(
        self, reader: object, given: tuple[object, ...], call: Call, result: object
    ) -> None:
        if is_value(result) and not call.keywords:
            self.settings[reader, *given] = None

    def _fetch(self, parent: Link | None, code: str, name: str, item: object) -> None:
        if code not in self._fetched:
            self._fetched.add(code)
            self._state.add(parent, code, name, item)

    def _builtin(self, callee: object, call: Call) -> bool:
        """Whether it is one whose reads are known, which have now been noted."""
        accesses, arguments = self._accesses, call.arguments
        if not arguments:
            return False
        first, name = arguments[0], arguments[1] if len(arguments) > 1 else None
        if _is_among(callee, (getattr, hasattr)) and type(name) is str:
            if call.is_user:
                self._state.names.add(name)
            accesses.load(first, name, call.is_user)
        elif _is_among(callee, (setattr, delattr)) and type(name) is str:
            accesses.store(first, name, call.is_user, removes=callee is delattr)
        elif callee is vars:
            accesses.load(first, "__dict__", call.is_user)
        elif callee is len:
            self.operator(first, "__len__", [])
        elif callee is bool:
            self.test(first)
        elif callee is operator.getitem:
            self.operator(first, "__getitem__", arguments[1:])
        elif callee is id or (callee is hash and _hashes_by_id(type(first))):
            accesses.identify(first)
            if call.is_user and (link := self._state.link_of(first)):
                self._state.pinned.add(link)
                self._fetch(link, f"id({link.variable})", f"id({link.name})", id(link.value))
        elif _is_among(callee, _COPY) or (call.looped and _is_among(callee, _ITERATE)):
            for argument in arguments:
                self.iterate(argument)
        else:
            return False
        return True

    def _unknown(self, callee: object, call: Call, reflects: bool = False) -> Sequel:
        """Takes it to read all that it is given. For a method, `callee` is None."""
        given = [*call.arguments, *call.keywords.values()]
        is_named = type(callee) in (*NATIVE_METHODS, types.FunctionType, type)
        module = (callee if is_named else type(callee)).__module__
        is_foreign = module is not None and role_of_module(module) is Role.USER
        reflects |= (is_foreign and not isinstance(callee, type)) or any(
            _is_among(item, (getattr, hasattr, vars, dir)) or type(item) in _REFLECTIVE
            for item in (callee, *given)
        )
        starts_thread = module == "_thread" and getattr(callee, "__name__", "").startswith("start_")
        if starts_thread or str(module).startswith("concurrent."):
            self._accesses.cannot_repeat("hands work to another thread, which jit cannot watch")
        calls_back = any(type(item) in NATIVE_METHODS for item in given)
        may_change = (
            is_foreign or calls_back or module in _MAY_WRITE or callee is eval or callee is exec
        )
        self._accesses.use(callee, *given, attributes=reflects, may_change=may_change)
        return _ignore

    def _cached(self, function: Any, call: Call) -> Sequel:
        """A later call asks the same cache, whose answer need not be what the function gives."""
        state, misses = self._state, function.cache_info().misses
        given = [*call.arguments, *call.keywords.values()]
        self._accesses.use(*given)
        self._accesses.load(function, "__wrapped__", is_user=False)
        name, keeps = getattr(function, "__name__", "cached"), function.cache_info().maxsize != 0
        if keeps:
            filling = FillsCache(name, holds_traced(given, state), call.caller)
            is_lasting = id(function) in state.objects and not filling.has_symbolic_key
            if is_lasting and ambient.settings() == self.at_start:
                filling.fill = functools.partial(function, *call.arguments, **call.keywords)
            state.filling.append(filling)

        def sequel(result: Any) -> None:
            if function.cache_info().misses > misses and holds_traced([given, result], state):
                self.spoiled.append(function)
                return
            codes = [state.code_of(plain_key(item)) for item in given]
            is_kept = keeps and function not in self.spoiled
            if call.is_user and is_kept and result is not None and None not in codes:
                labels = [""] * len(call.arguments) + [f"{name}=" for name in call.keywords]
                passed = ", ".join(f"{label}{code}" for label, code in zip(labels, codes))
                self._fetch(None, f"{state.constant(function)}({passed})", f"{name}(...)", result)

        return sequel

    def operator(self, item: Any, name: str, arguments: list[object]) -> None:
        if not is_python(type(item), name):
            self.method(item, name, Call(arguments, {}, is_user=False))
        elif role_of_module(type(item).__module__) is Role.OPAQUE:
            self._accesses.use(item, *arguments)

    def test(self, item: object) -> None:
        kind, store = type(item), self._accesses.container(item)
        if store and not is_python(kind, "__bool__") and not is_python(kind, "__len__"):
            store.test()
        elif issubclass(kind, (*BUFFERS, *WINDOWS)):
            self._accesses.use(item)

    def iterate(self, item: object) -> None:
        """Its items go to Python or into a new container, so what is read of them will be seen."""
        kind = type(item)
        if kind in WINDOWS:
            self.iterate(shown_by(item))
        elif is_python(kind, "__iter__") and not issubclass(kind, dict):
            return
        elif store := self._accesses.container(item):
            store.get_all()
        elif not issubclass(kind, (*CONTAINERS, tuple)):
            self._accesses.use(item)

    def method(self, receiver: object, name: str, call: Call) -> Sequel | None:
        """One that is written in C."""
        accesses, arguments = self._accesses, call.arguments
        self._state.orders_work |= type(receiver) is not dict and orders_work(None, [receiver])
        attribute = arguments[0] if arguments and type(arguments[0]) is str else None
        if name == "__getattribute__" and attribute:
            accesses.load(receiver, attribute, call.is_user, hooked=False)
        elif name in ("__setattr__", "__delattr__") and attribute:
            accesses.store(receiver, attribute, call.is_user, name == "__delattr__", hooked=False)
        elif name in _READS_FILE and issubclass(type(receiver), io.IOBase):
            if link := self._state.objects.get(id(receiver)):
                accesses.cannot_repeat(f"reads from `{link.name}`, whose state jit cannot see")
        elif type(receiver) is ContextVar:
            self._variable(receiver)
        elif name not in _REFLECTING and (store := accesses.container(receiver)):
            if not self._on_one_entry(store, name, arguments) or call.keywords:
                store.get_all(may_change=name not in _ONLY_READ)
                if not (call.looped and name in _VIEWS):
                    accesses.use(receiver, *arguments, *call.keywords.values())
                return _ignore
        elif issubclass(type(receiver), (*CONTAINERS, tuple)) and name in _ONLY_HOLD:
            accesses.use(*arguments[: name not in ("append", "appendleft")])
        elif issubclass(type(receiver), (*CONTAINERS, tuple)) and name in (
            "__getitem__",
            "__len__",
        ):
            accesses.use(*arguments)
        elif not (call.looped and name in _VIEWS and issubclass(type(receiver), dict)):
            bound = call._replace(arguments=[receiver, *arguments])
            return self._unknown(None, bound, reflects=name in _REFLECTING)
        return None

    def _variable(self, variable: ContextVar[object]) -> None:
        link = self._state.objects.get(id(variable))
        if link and variable not in self.variables:
            now = self.variables[variable] = _current(variable)
            code = f"{self._state.constant(_current)}({link.variable})"
            self._state.add(link, code, f"{link.name}.get()", now)

    def changed_variables(self) -> list[ContextVar[Any]]:
        return [v for v, before in self.variables.items() if _current(v) is not before]

    def _on_one_entry(self, store: Container, name: str, arguments: list[Any]) -> bool:
        """Whether this method needs less than the whole container. If so, it has been noted."""
        accesses, key = self._accesses, arguments[0] if arguments else None
        if name == "__len__":
            store.measure()
        elif name == "clear":
            store.clear()
        elif not arguments:
            return False
        elif name == "__getitem__":
            accesses.load_item(store, key)
        elif isinstance(store, Items) and name != "__setitem__":
            adds = name in ("extend", "__iadd__") and type(key) in (list, tuple)
            if not (adds or name == "append"):
                return False
            if adds:
                self.iterate(key)
            store.add(list(arguments[0]) if adds else [key])
        elif isinstance(store, Entries) and name == "update" and type(key) is dict:
            self.iterate(key)
            for written in key:
                self._on_one_entry(store, "__setitem__", [written])
        elif name in (_SET_METHODS if isinstance(store, Members) else _DICT_METHODS):
            reads, writes = _METHODS[name]
            if place := accesses.entry(store, key, writes=bool(writes)):
                is_there = store.peek(place.key) is not ABSENT
                if reads:
                    getattr(store, reads)(place.key)
                if writes and not (name == "setdefault" and is_there):
                    store.set(place.key, removes=writes == "remove")
        else:
            return False
        return True


def _ignore(result: object) -> None:
    """The sequel of a call to C whose result does not matter."""


_DICT_METHODS = {
    "get": ("get", ""),
    "__contains__": ("ask", ""),
    "__setitem__": ("", "set"),
    "__delitem__": ("ask", "remove"),
    "pop": ("get", "remove"),
    "setdefault": ("get", "set"),
}
"""How each reads its key, and how it writes it."""
_SET_METHODS = {
    "__contains__": ("ask", ""),
    "add": ("", "set"),
    "discard": ("", "remove"),
    "remove": ("ask", "remove"),
}
_METHODS = _DICT_METHODS | _SET_METHODS
