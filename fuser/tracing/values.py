"""What kind of thing a Python object is, as far as a trace's checks go. Nothing here runs the
object's own code, so it goes by `type` and never by `isinstance`."""

import array
import datetime
import enum
import io
import numbers
import pathlib
import threading
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from contextvars import ContextVar
from functools import lru_cache, partial
from typing import Any, cast

import numpy
import torch

from fuser.tracing.roles import Role, role_of_module


class _Absent:
    def __repr__(self) -> str:
        return "absent"


ABSENT: Any = _Absent()
"""The value of an attribute or an entry that is not there."""

VALUES = (
    *(type(None), type(Ellipsis), numbers.Number, str, bytes, range, enum.Enum, numpy.generic),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, numpy.dtype),
    *(datetime.date, datetime.time, datetime.timedelta, pathlib.PurePath),
)
CONTAINERS = (dict, list, deque, set)
BUFFERS = (numpy.ndarray, bytearray, array.array, memoryview)
WINDOWS: tuple[type, ...] = (
    types.MappingProxyType,
    *(type(view) for d in ({0: 0}, OrderedDict()) for view in (d.keys(), d.values(), d.items())),
)
"""They show a dict that is held elsewhere."""
NATIVE_METHODS = (types.BuiltinMethodType, types.MethodWrapperType)
"""Bound ones, and plain functions of C."""
UNBOUND_NATIVE_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType)

_IMMUTABLE_TYPE = 1 << 8
_TRANSPARENT = (
    *(object, *CONTAINERS, OrderedDict, defaultdict, *BUFFERS, *WINDOWS, partial, weakref.ref),
    *(types.SimpleNamespace, threading.local, types.CellType, tuple, frozenset),
)
"""The classes of C whose state can be followed."""
_STATEFUL = ("random", "_random", "numpy.random", "queue", "_queue", "mmap")
_CONCURRENT = ("concurrent", "asyncio", "_asyncio", "multiprocessing")


def _by_class(test: Callable[[type], bool]) -> Callable[[type], bool]:
    return cast("Callable[[type], bool]", lru_cache(1024)(test))


def is_value(item: Any) -> bool:
    """Whether it cannot change, so that a check compares it and follows it no further."""
    kind = type(item)
    if kind in (tuple, frozenset, torch.Size):
        return all(map(is_value, item))
    return _is_value_type(kind)


@_by_class
def _is_value_type(kind: type) -> bool:
    return issubclass(kind, VALUES) or "__entries" in vars(kind)  # an enum of pybind11


def has_attributes(item: object) -> bool:
    """Whether it is a value of the user's that also holds something, as an enum's member does."""
    kind = type(item)
    is_users = _is_value_type(kind) and role_of_module(kind.__module__) is Role.USER
    return is_users and bool(getattr(item, "__dict__", None))


def alike(a: Any, b: Any) -> bool:
    """Equality of values that tells 1 from 1.0 and 0.0 from -0.0, and takes NaN for itself."""
    kind = type(a)
    if a is b or kind is not type(b):
        return a is b
    if has_attributes(a) or has_attributes(b):
        return False
    if kind in (tuple, frozenset, torch.Size, list):
        return len(a) == len(b) and all(map(alike, a, b))
    return repr(a) == repr(b) if issubclass(kind, float | complex | numpy.inexact) else bool(a == b)


def is_plain_container(item: object) -> bool:
    named = issubclass(type(item), tuple) and hasattr(type(item), "_make")
    return named or type(item) in (list, tuple, dict, torch.Size, slice)


def is_immutable(kind: type) -> bool:
    """Whether nothing can be assigned to this class."""
    return bool(kind.__flags__ & _IMMUTABLE_TYPE)


def is_native(kind: type) -> bool:
    """Whether this very class is written in C."""
    makers = (vars(kind).get(name) for name in ("__new__", "__init__"))
    native = (*NATIVE_METHODS, *UNBOUND_NATIVE_METHODS)
    return is_immutable(kind) or any(type(maker) in native for maker in makers)


@_by_class
def is_opaque(kind: type) -> bool:
    """Whether its instances hold something that cannot be followed, so that no other will do."""
    hidden = role_of_module(kind.__module__) in (Role.OPAQUE, Role.SEALED)
    natives = (base for base in kind.__mro__ if is_native(base) and base not in _TRANSPARENT)
    return kind is object or (hidden and kind not in BUFFERS) or any(natives)


@_by_class
def is_stateful(kind: type) -> bool:
    """Whether what an instance hides may change between two calls, or with each use."""
    if issubclass(kind, (io.IOBase, ContextVar, torch.Tensor)):
        return False
    for base in kind.__mro__:
        module = str(base.__module__)
        if any(f"{module}.".startswith(f"{name}.") for name in (*_STATEFUL, *_CONCURRENT)):
            return True
        foreign = role_of_module(module) is Role.USER and "__call__" not in vars(base)
        if is_native(base) and ("__next__" in vars(base) or foreign):
            return True
    return kind in weakref.ProxyTypes


def receiver_of(callee: Any) -> Any:
    """What a method of C is bound to. None for a plain function, pybind11's included."""
    receiver = callee.__self__ if type(callee) in NATIVE_METHODS else None
    kind = type(receiver)
    is_record = kind.__name__ == "PyCapsule" or kind.__name__.startswith("pybind11_detail")
    is_home = type(callee) is types.BuiltinMethodType and issubclass(kind, type | types.ModuleType)
    return None if is_record or is_home else receiver


def class_attribute(kind: type, name: str) -> Any:
    """What an instance would find in its class, with no descriptor run."""
    for base in kind.__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return ABSENT


def is_python(kind: type, method: str) -> bool:
    """Whether this special method is there, and runs in a frame of its own."""
    found = class_attribute(kind, method)
    return found is not ABSENT and type(found) not in (*NATIVE_METHODS, *UNBOUND_NATIVE_METHODS)


def own_dict(item: object) -> Any:
    return object.__getattribute__(item, "__dict__")


def items_of(container: Any) -> list[Any]:
    """All that it holds, keys first, whatever a subclass would say."""
    kind = type(container)
    if issubclass(kind, dict):
        base: Any = OrderedDict if issubclass(kind, OrderedDict) else dict
        return [*base.keys(container), *base.values(container)]
    base = next(base for base in (list, tuple, deque, set, frozenset) if issubclass(kind, base))
    return list(base.__iter__(container))
