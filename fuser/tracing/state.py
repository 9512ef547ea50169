"""What a call has read: its arguments, and each global, attribute and entry that it fetched or
found missing.

Each is a link from another, with code that fetches it and a check that it is still alike. A trace
keeps that code and not the objects, so it sees their current values, serves every instance of a
class, and keeps no tensor alive.
"""

import enum
import functools
import gc
import types
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy
import torch

from concretize.errors import LimitError
from concretize.graph.ir import dtype_name
from fuser.torch_private import modes
from fuser.tracing.roles import Role, role_of_code
from fuser.tracing.values import (
    ABSENT,
    NATIVE_METHODS,
    WINDOWS,
    alike,
    is_opaque,
    is_plain_container,
    is_value,
    items_of,
    receiver_of,
)

MAX_LINKS = 100_000
_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    slice: ("start", "stop", "step"),
}
_PLAIN = (torch.Tensor, torch.nn.Parameter)


class Via(enum.Enum):
    """What of its parent's object decides a link, if nothing else does. See `footprints.py`."""

    ITSELF = enum.auto()
    """The link is a constant, or an item of the list that its parent made."""
    FIXED = enum.auto()
    """The parent cannot change, as code cannot."""
    ENTRY = enum.auto()
    CONTENTS = enum.auto()
    SIZE = enum.auto()
    FIELD = enum.auto()
    NAMESPACE = enum.auto()
    CELL = enum.auto()
    CODE = enum.auto()


@dataclass(eq=False)
class Link:
    variable: str
    code: str
    """Fetches it from its parent's variable. An argument, a constant and a bare check have none."""
    name: str
    """As the user would write it."""
    value: Any
    parent: "Link | None"
    is_argument: bool = False
    """Whether it is an argument or in a plain container that is. Numbers there are symbolic."""
    key: Any = None
    """Its place in that container, or in its parent if it is an `ENTRY`."""
    kind: str = "object"
    """Or "tensor", "number" (symbolic), "value" (fixed), "container" (of arguments), or "routine"
    for what a report need not list, such as a function or an absence."""
    check: str = ""
    fact: str = ""
    """What the check demands, in words."""
    probe: str = ""
    """For a bare check, code that gives what it is about."""
    via: Via | None = None
    compares: "Sequence[Link]" = ()
    """The earlier links, if its check asks only which objects are one."""


Followed = dict[int, tuple[object, bool]]
"""What each link gives in some call and whether that passes its check, by the link's position."""


class Effect(NamedTuple):
    """`function(holder, *operands)`, which a call does in place of running the Python."""

    name: str
    function: Callable[..., Any]
    holder: Link
    operands: tuple[Any, ...]


def shown_by(window: object) -> object:
    return gc.get_referents(window)[0]


def describe(item: Any) -> str:
    kind = type(item)
    if kind in _PLAIN:
        with modes.without_torch_function():
            return f"{dtype_name(item.dtype)} of rank {item.ndim} on {item.device}"
    if item is ABSENT or is_value(item):
        return repr(item)
    if issubclass(kind, (type, types.ModuleType, types.FunctionType, *NATIVE_METHODS)):
        return str(getattr(item, "__name__" if kind is types.ModuleType else "__qualname__", kind))
    return str(kind.__name__)


def describe_argument(item: Any) -> str:
    kind = type(item)
    if _is_symbolic(kind):
        return str(kind.__name__)
    if is_plain_container(item) and kind is not slice:
        return f"{kind.__name__} of {list(item) if kind is dict else len(item)}"
    return describe(item)


def _is_symbolic(kind: type) -> bool:
    is_number = issubclass(kind, int | float | numpy.integer | numpy.floating)
    return is_number and not issubclass(kind, bool | enum.Enum)


class FillsCache(BaseException):
    """Ends a trace before an `lru_cache` keeps a traced tensor. Later calls must find a real one
    there. It is no Exception, so that the function does not catch it."""

    def __init__(self, name: str, has_symbolic_key: bool, caller: types.FrameType | None) -> None:
        self.name, self.has_symbolic_key, self.caller = name, has_symbolic_key, caller
        self.fill: Callable[[], object] | None = None
        """Makes the same call, if that gives the same outside the traced function."""


class State:
    def __init__(self, names: Sequence[str], arguments: Sequence[object]) -> None:
        self.links: list[Link] = []
        """Parents come first."""
        self.constants: dict[str, Any] = {"alike": alike, "ABSENT": ABSENT}
        self.tensors: dict[int, Link] = {}
        """Those that are not arguments, by id."""
        self.objects: dict[int, Link] = {}
        """All that has an identity and was there before the call, tensors too, by id."""
        self.stand_ins: dict[int, Link] = {}
        """By the id of what the function was given in place of an argument."""
        self.made: dict[int, Any] = {}
        """The functions and classes that the call itself has made, by id."""
        self.tagged: dict[int, tuple[Any, set[str]]] = {}
        """The traced tensors on which it has set attributes, with their names, by id."""
        self.on_use: Callable[[Link], None] = lambda link: None
        """Is told of each tensor, other than an argument, that an op is about to take."""
        self.varying: frozenset[tuple[int, str]] = frozenset()
        """The attributes whose numbers the caller knows to vary, each with its object's id."""
        self.pinned: set[Link] = set()
        """Those whose `id` the function took."""
        self.distinct: list[list[Link]] = []
        """In each group, no two may be one object."""
        self.names: set[str] = set()
        """The attributes and globals that the user's code has asked for, of anything."""
        self.effects: list[Effect] = []
        self.orders_work = False
        """Whether the function uses streams, events or `synchronize`."""
        self.unrepeatable: str | None = None
        """Why a later call may differ from this one, though it passes every check."""
        self.owes_writes = False
        """Whether the function raised an error of its own after writes that were taken back."""
        self.filling: list[FillsCache] = []
        """For each call of an `lru_cache` that has not returned, what an op inside it raises."""
        self.is_real_call = False
        """Whether it could run eagerly instead, which a call made up for a warm-up cannot."""
        self.follower: Callable[..., Followed] | None = None
        """Follows the links from another call's arguments. It is written when first needed."""
        self._constant_names: dict[int, str] = {}
        self._waiting: deque[Link] = deque()
        self.roots = [
            self._new(None, "", name, item, is_argument=True)
            for name, item in zip(names, arguments)
        ]
        self._settle()

    def release(self) -> None:
        """A link's trace may linger until the next collection of cycles, but its value need not."""
        for link in self.links:
            link.value = None
        self.effects, self.made, self.tagged = [], {}, {}

    def source_of(self, tensor: torch.Tensor) -> Link | None:
        link = self.tensors.get(id(tensor))
        if link is not None:
            self.on_use(link)
        return link

    def constant(self, item: Any) -> str:
        if type(item) is str or item is None:
            return repr(item)
        if id(item) not in self._constant_names:
            name = self._constant_names[id(item)] = f"c{len(self.constants)}"
            self.constants[name] = item
        return self._constant_names[id(item)]

    def add(
        self, parent: Link | None, code: str, name: str, item: object, via: Via | None = None
    ) -> Link:
        link = self._new(parent, code, name, item, via=via)
        self._settle()
        return link

    def add_callee(self, function: object) -> None:
        """The function that is traced, or the method, module or other callable."""
        if type(function) is types.MethodType:
            self.add_callee(function.__self__)
            function = function.__func__
        if type(function) is types.FunctionType:
            self.root(function, function.__name__)
        else:
            self.add(None, self.constant(function), "self", function, Via.ITSELF)

    def demand(
        self,
        parent: Link | None,
        check: str,
        name: str,
        fact: str,
        probe: str = "",
        via: Via | None = None,
    ) -> Link:
        """A check that fetches nothing."""
        link = Link("", "", name, None, parent, kind="routine", check=check, fact=fact)
        link.probe, link.via = probe, via
        self.links.append(link)
        return link

    def root(self, item: object, name: str) -> Link:
        """The link of something that code is tied to, such as its globals or its class."""
        link = self.objects.get(id(item))
        if link is None:
            link = Link(self.constant(item), "", name, item, None, kind="routine", via=Via.ITSELF)
            self.objects[id(item)] = link
            self.links.append(link)
        elif link.kind == "object":  # which any other of its type could have been
            link.check, link.kind = f"{link.variable} is {self.constant(item)}", "routine"
        return link

    def link_of(self, item: object) -> Link | None:
        return self.objects.get(id(item)) or self.stand_ins.get(id(item))

    def code_of(self, item: object) -> str | None:
        """Code that gives it before the function has run, if there is any."""
        if is_value(item):
            return self.constant(item)
        if link := self.link_of(item):
            return link.variable
        if type(item) is tuple and None not in (parts := [self.code_of(part) for part in item]):
            return f"({''.join(f'{part}, ' for part in parts)})"
        return None

    def _new(self, parent: Link | None, code: str, name: str, item: object, **options: Any) -> Link:
        if len(self.links) >= MAX_LINKS:
            raise LimitError(
                f"jit checks what a function reads on every call, but with `{name}` this one reads "
                f"over {MAX_LINKS:,} objects. Pass it only what it needs."
            )
        link = Link(f"v{len(self.links)}", code, name, item, parent, **options)
        self.links.append(link)
        self._waiting.append(link)
        return link

    def _settle(self) -> None:
        while self._waiting:
            self._visit(self._waiting.popleft())

    def _visit(self, link: Link) -> None:
        item, v, kind = link.value, link.variable, type(link.value)
        link.check = f"type({v}) is {self.constant(kind)}"
        link.fact = describe_argument(item) if link.is_argument else describe(item)
        if link.is_argument and _is_symbolic(kind):
            link.kind = "number"
        elif link.is_argument and issubclass(kind, torch.Tensor):
            link.kind = "tensor"
            link.check = f"type({v}) in PLAIN_TENSORS" if kind in _PLAIN else link.check
        elif link.is_argument and is_plain_container(item):
            link.kind = "container"
            self._visit_parts(link)
        elif item is ABSENT or is_value(item):
            link.kind, link.check = "value", self.same_value(v, item)
        elif first := self.objects.get(id(item)):
            link.kind, link.check, link.compares = "routine", f"{v} is {first.variable}", [first]
            link.fact = link.fact if first.kind == "routine" else f"the same as `{first.name}`"
        elif issubclass(kind, (tuple, slice, types.MethodType)):  # whose identity says nothing
            self._visit_parts(link)
        else:
            self.objects[id(item)] = link
            self._visit_object(link)

    def same_value(self, code: str, item: object) -> str:
        name, kind = self.constant(item), type(item)
        if item is None or item is ABSENT or issubclass(kind, bool | enum.Enum):
            return f"{code} is {name}"
        if kind in (int, str) or (kind is float and item and item == item):
            return f"type({code}) is {kind.__name__} and {code} == {name}"
        return f"{code} is {name} or alike({code}, {name})"

    def _visit_object(self, link: Link) -> None:
        item, v, kind = link.value, link.variable, type(link.value)
        if issubclass(kind, torch.Tensor):
            link.kind, self.tensors[id(item)] = "tensor", link
        elif kind is types.FunctionType:
            self._visit_function(link)
        elif (receiver := receiver_of(item)) is not None:
            link.check += f" and {v}.__name__ == {item.__name__!r}"
            self._new(link, f"{v}.__self__", f"{link.name}.__self__", receiver)
        elif kind in WINDOWS:
            self._new(link, f"{self.constant(shown_by)}({v})", link.name, shown_by(item))
        elif issubclass(kind, functools.partial | staticmethod | classmethod):
            self._visit_parts(link)
        elif is_opaque(kind):
            same = "==" if kind in NATIVE_METHODS else "is"
            link.kind, link.check = "routine", f"{v} {same} {self.constant(item)}"

    def _visit_function(self, link: Link) -> None:
        """Another with the same code will do, since its closure and defaults are links too."""
        function, v = link.value, link.variable
        code, scope = function.__code__, function.__globals__
        role, link.kind = role_of_code(code, scope), "routine"
        if role in (Role.OPAQUE, Role.SEALED):
            link.check = f"{v} is {self.constant(function)}"
            return
        link.check += f" and {v}.__code__ is {self.constant(code)}"
        link.check += f" and {v}.__globals__ is {self.constant(scope)}"

    def _visit_parts(self, link: Link) -> None:
        item, v, kind = link.value, link.variable, type(link.value)
        is_argument = link.kind == "container"
        if base := next((base for base in _PARTS if issubclass(kind, base)), None):
            for name in _PARTS[base]:
                part = getattr(item, name)
                code, name = f"{v}.{name}", f"{link.name}.{name}"
                self._new(link, code, name, part, is_argument=is_argument, via=Via.FIELD)
            return
        if kind is dict:
            parts = list(item.items())
            keys = self.constant(list(item))
            are_names = all(type(key) is str for key in item)
            link.check += (
                f" and list({v}) == {keys}" if are_names else f" and alike([*{v}], {keys})"
            )
        else:
            parts = list(enumerate(items_of(item)))
            link.check += f" and len({v}) == {len(parts)}"
        form = "{}[{}]" if is_plain_container(item) else "tuple.__getitem__({}, {})"
        for key, part in parts:
            code, name = form.format(v, self.constant(key)), f"{link.name}[{key!r}]"
            self._new(link, code, name, part, is_argument=is_argument, key=key, via=Via.FIELD)
