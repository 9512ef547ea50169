"""Everything that a call can read: its arguments, and what its function reaches through globals,
closures and attributes.

Each thing is a link from another, with code that fetches it and a check that it is still alike.
A trace keeps that code and not the objects, so it sees their current values, serves every
instance of a class, and keeps no tensor alive.
"""

import array
import copy
import enum
import functools
import numbers
import threading
import types
import weakref
from collections import ChainMap, Counter, deque
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from concretize.errors import LimitError
from concretize.graph.ir import dtype_name
from fuser.tracing.bytecode import is_installed, is_library, usage_of
from fuser.tracing.private import GLOBAL_HOOKS, HOOKS

MAX_LINKS = 100_000
VALUES = (
    *(type(None), type(Ellipsis), numbers.Number, str, bytes, range, frozenset, enum.Enum),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, numpy.generic),
)
_WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    slice: ("start", "stop", "step"),
}
_CONTAINERS = (list, tuple, deque, dict)
_RECORDS = (list, tuple, dict, ChainMap, threading.local)
_WINDOWS: dict[type, Callable[[Any], Any]] = {
    weakref.ref: lambda reference: reference(),
    ContextVar: lambda variable: (id(variable), variable.get(...)),
    types.MappingProxyType: dict,
    type({}.keys()): list,
    type({}.values()): list,
    type({}.items()): list,
}
"""Types that show something held elsewhere, and how to read it."""
_LAYERS = ("torch.nn.modules", "torch.nn.utils")
"""Library code that reads the attributes of the user's modules."""
_MEMBERS = ("_parameters", "_buffers", "_modules")
_MODULE_INTERNALS = frozenset(vars(torch.nn.Module()))
_NOT_RUN_ON_INSTANCES = ("__init__", "__post_init__", "__new__", "__setstate__", "__repr__")


@dataclass(eq=False)
class Link:
    variable: str
    code: str
    """Fetches it from its parent's variable."""
    name: str
    """As the user would write it."""
    value: Any
    parent: "Link | None"
    is_argument: bool
    """Whether it is an argument or in a plain container that is. Numbers there are symbolic."""
    key: str = ""
    """The global or attribute that it is, if any."""
    slot: tuple[Any, Any] | None = None
    """The dict or list that holds it, and its key there."""
    kind: str = "object"
    """Or "tensor", "number" (symbolic), "value" (fixed) or "container" (of arguments)."""
    check: str = ""
    fact: str = ""
    """What the check demands, in words."""


def is_plain_container(value: Any) -> bool:
    named = isinstance(value, tuple) and hasattr(value, "_make")
    return named or type(value) in (list, tuple, dict, torch.Size, slice)


class State:
    def __init__(self, function: Any, names: Sequence[str], arguments: Sequence[Any]) -> None:
        self.attributes: set[str] = {"forward", "data"}
        self.reflects = False
        while True:  # code found late may name attributes of objects that were passed early
            known = len(self.attributes), self.reflects
            self._walk(function, names, arguments)
            if known == (len(self.attributes), self.reflects):
                return

    def _walk(self, function: Any, names: Sequence[str], arguments: Sequence[Any]) -> None:
        self.links: list[Link] = []
        self.constants: dict[str, Any] = {}
        self.tensors: dict[int, Link] = {}
        """Those that are not arguments, by id."""
        self.objects: dict[int, Link] = {}
        self.reads: Counter[str] = Counter()
        self._fixed: set[Any] = set()
        self._waiting: deque[Callable[[], None]] = deque()
        for name, value in zip(names, arguments):
            self._add(None, "", name, value, is_argument=True)
        self.roots = list(self.links)
        if isinstance(function, types.FunctionType):
            self._follow_fixed(function)
        else:
            self._add(None, self.constant(function), "self", function)
        while self._waiting:
            self._waiting.popleft()()

    def release(self) -> None:
        """A link's trace may linger until the next collection of cycles, but its value need not."""
        for link in self.links:
            link.value = link.slot = None

    def constant(self, value: Any) -> str:
        name = f"k{len(self.constants)}"
        self.constants[name] = value
        return name

    def _add(self, parent: Link | None, code: str, name: str, value: Any, **options: Any) -> None:
        if len(self.links) >= MAX_LINKS:
            raise LimitError(
                f"jit checks what a function reads on every call, but through `{name}` this one "
                f"reaches over {MAX_LINKS:,} objects. Pass it only what it needs."
            )
        options.setdefault("is_argument", False)
        link = Link(f"v{len(self.links)}", code, name, value, parent, **options)
        self.links.append(link)
        self._waiting.append(functools.partial(self._visit, link))

    def _attribute(self, link: Link, name: str, is_argument: bool = False) -> None:
        code, value = f"getattr({link.variable}, {name!r})", getattr(link.value, name)
        self._add(link, code, f"{link.name}.{name}", value, is_argument=is_argument, key=name)

    def _visit(self, link: Link) -> None:
        value, v, kind = link.value, link.variable, type(link.value)
        if link.is_argument and issubclass(kind, int | float | numpy.integer | numpy.floating):
            link.kind = "object" if issubclass(kind, bool | enum.Enum) else "number"
        link.check, link.fact = f"type({v}) is {self.constant(kind)}", kind.__name__
        if issubclass(kind, torch.Tensor):
            self._visit_tensor(link)
        elif link.kind == "number":
            return
        elif issubclass(kind, VALUES):
            self._visit_value(link)
        elif link.is_argument and is_plain_container(value):
            link.kind = "container"
            self._visit_contents(link)
        elif id(value) in self.objects:
            link.check = f"{v} is {self.objects[id(value)].variable}"
        else:
            if not issubclass(kind, tuple | types.MethodType):  # whose identity says nothing
                self.objects[id(value)] = link
            self._visit_contents(link)

    def _visit_tensor(self, link: Link) -> None:
        tensor, link.kind = link.value, "tensor"
        first = link if link.is_argument else self.tensors.setdefault(id(tensor), link)
        plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
        if first is not link:
            link.check = f"{link.variable} is {first.variable}"
        elif plain:
            link.check = f"type({link.variable}) in PLAIN_TENSORS"
        if plain:
            link.fact = f"{dtype_name(tensor.dtype)} of rank {tensor.ndim} on {tensor.device}"
            if not link.is_argument:
                self._follow_entries(link, vars(tensor), self.attributes)

    def _visit_value(self, link: Link) -> None:
        value, v = link.value, link.variable
        link.kind, link.fact = "value", repr(value)
        if value is None or isinstance(value, bool | enum.Enum):
            link.check = f"{v} is {self.constant(value)}"
        elif isinstance(value, float) and (not value or value != value):
            link.check += f" and repr({v}) == {link.fact!r}"
        else:
            link.check += f" and {v} == {self.constant(value)}"

    def _visit_contents(self, link: Link) -> None:
        value, v = link.value, link.variable
        inner = link.kind == "container"
        if isinstance(value, type | types.ModuleType):
            link.check, link.fact = f"{v} is {self.constant(value)}", value.__name__
            if isinstance(value, type):
                self._follow_class(value, instantiated=True)
            elif not is_library(value.__name__):
                self._follow_entries(link, vars(value), self.attributes)
        elif isinstance(value, types.FunctionType):
            link.check += f" and {v}.__code__ is {self.constant(value.__code__)}"
            link.fact = value.__qualname__
            self._follow_function(value, link)
            self._follow_entries(link, vars(value), self.attributes)
        elif type(value) in _WRAPPERS:
            for name in _WRAPPERS[type(value)]:
                self._attribute(link, name, is_argument=inner)
        elif isinstance(value, numpy.ndarray):
            contents = self.constant((value.dtype, value.shape, value.tobytes()))
            link.check += f" and ({v}.dtype, {v}.shape, {v}.tobytes()) == {contents}"
        elif isinstance(value, set | bytearray | array.array):
            link.check += f" and {v} == {self.constant(copy.copy(value))}"
            link.fact += f" of {len(value)}"
        elif read := next((r for kind, r in _WINDOWS.items() if isinstance(value, kind)), None):
            self._add(link, f"{self.constant(read)}({v})", link.name, read(value))
        else:
            if isinstance(value, _CONTAINERS):
                self._visit_items(link, inner)
            if not inner and type(value) not in _CONTAINERS:
                self._visit_instance(link)

    def _visit_items(self, link: Link, is_argument: bool) -> None:
        value, v = link.value, link.variable
        keys = list(value) if isinstance(value, dict) else range(len(value))
        link.fact += f" of {keys if isinstance(value, dict) else len(value)}"
        if isinstance(value, dict):
            link.check += f" and list({v}) == {self.constant(keys)}"
        else:
            link.check += f" and len({v}) == {len(value)}"
        # A subclass's own `__getitem__` could do anything.
        base: Any = next(kind for kind in _CONTAINERS if isinstance(value, kind))
        form = "{}[{}]" if type(value) is base else self.constant(base.__getitem__) + "({}, {})"
        for key in keys:
            code, item = form.format(v, self.constant(key)), base.__getitem__(value, key)
            name = f"{link.name}[{key!r}]"
            self._add(link, code, name, item, is_argument=is_argument, slot=(value, key))

    def _visit_instance(self, link: Link) -> None:
        value, v, kind = link.value, link.variable, type(link.value)
        own = getattr(value, "__dict__", None)
        slots = [
            name
            for base in kind.__mro__
            if not is_library(base.__module__)
            for name, member in vars(base).items()
            if isinstance(member, types.MemberDescriptorType) and hasattr(value, name)
        ]
        is_module = isinstance(value, torch.nn.Module)
        is_record = isinstance(value, _RECORDS) or kind.__name__.endswith("Namespace")
        is_opaque = is_library(kind.__module__) or (own is None and not slots)
        if is_opaque and not (is_module or is_record):
            # Such as a built-in function or a generator of random numbers.
            link.check = f"{v} == {self.constant(value)}"
            link.fact = getattr(value, "__name__", link.fact)
            self._follow_entries(link, own or {}, self.attributes | {"__wrapped__"})
            if kind is types.BuiltinMethodType and isinstance(value.__self__, (*_CONTAINERS, set)):
                self._attribute(link, "__self__")
            return
        self._follow_class(kind, instantiated=False)
        for name in slots:
            self._attribute(link, name)
        if own is None:
            return
        link.check += f" and len({v}.__dict__) == {len(own)}"
        link.fact += f" with {len(own)} attributes"
        hidden = _MODULE_INTERNALS if is_module else ()
        everything = self.reflects or hasattr(kind, "__iter__")
        everything |= hasattr(kind, "__getattr__") and not is_module
        wanted = {name for name in own if everything or name in self.attributes} - set(hidden)
        self._follow_entries(link, own, wanted | {"training"} & self.attributes)
        if is_module:
            self._follow_entries(link, own, HOOKS)
            self._follow_global_hooks()
            for group in _MEMBERS:
                if everything:
                    link.check += f" and len({v}.{group}) == {len(own[group])}"
                names = own[group] if everything else self.attributes
                self._follow_entries(link, own[group], names, group)

    def _follow_global_hooks(self) -> None:
        for name, hooks in GLOBAL_HOOKS.items():
            if name not in self._fixed:
                self._fixed.add(name)
                self._add(None, self.constant(hooks), name, hooks)

    def _follow_entries(
        self, link: Link, entries: Any, names: Iterable[str], through: str = "__dict__"
    ) -> None:
        for name, value in list(entries.items()):
            if name in names and not _is_fixed_module(value):
                code = f"{link.variable}.{through}[{name!r}]"
                self._add(link, code, f"{link.name}.{name}", value, key=name, slot=(entries, name))

    def _follow_class(self, kind: type, instantiated: bool) -> None:
        """Methods are taken as fixed, but what they read is not. Nor are a class's variables."""
        for base in kind.__mro__:
            is_layer = base.__module__.startswith("torch.nn.") and base is not torch.nn.Module
            if (base, instantiated) in self._fixed or (
                is_library(base.__module__) and not is_layer
            ):
                continue
            self._fixed.add((base, instantiated))
            for name, member in vars(base).items():
                special = name.startswith("__") and (
                    instantiated or name not in _NOT_RUN_ON_INSTANCES
                )
                if not (special or name in self.attributes):
                    continue
                holders = ("__func__", "fget", "func")
                function = next((getattr(member, h) for h in holders if hasattr(member, h)), member)
                if isinstance(function, types.FunctionType):
                    self._follow_fixed(function)
                elif not (is_layer or name.startswith("__") or hasattr(member, "__get__")):
                    code = f"{self.constant(base)}.__dict__[{name!r}]"
                    self._add(None, code, f"{base.__name__}.{name}", member, key=name)

    def _follow_fixed(self, function: types.FunctionType) -> None:
        if function not in self._fixed:
            self._fixed.add(function)
            self._follow_function(function, None)

    def _follow_function(self, function: types.FunctionType, link: Link | None) -> None:
        holder = link.variable if link else self.constant(function)
        module = function.__globals__.get("__name__") or ""
        if "__wrapped__" in vars(function):
            wrapped = vars(function)["__wrapped__"]
            self._add(link, f"{holder}.__wrapped__", function.__name__, wrapped)
        is_jit = "_jit_function" in function.__globals__
        if is_jit or (is_library(module) and not module.startswith(_LAYERS)):
            return
        usage = usage_of(function.__code__)
        self.attributes |= usage.attributes
        if is_library(module):
            return
        self.reads.update(usage.reads)
        self.reflects |= usage.reflects
        for position, name in enumerate(function.__code__.co_freevars):
            cell = (function.__closure__ or ())[position]
            if cell != types.CellType() and not _is_fixed_module(cell.cell_contents):
                code = f"{holder}.__closure__[{position}].cell_contents"
                self._add(link, code, name, cell.cell_contents, key=name)
        installed = is_installed(function.__code__.co_filename)
        for name in () if installed else ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                label = f"{function.__name__}.{name}"
                self._add(link, f"{holder}.{name}", label, getattr(function, name))
        for name in usage.globals:
            self._follow_global(function.__globals__, name, installed)

    def _follow_global(self, scope: dict[str, Any], name: str, installed: bool) -> None:
        if name not in scope or (id(scope), name) in self._fixed or _is_fixed_module(scope[name]):
            return
        self._fixed.add((id(scope), name))
        value = scope[name]
        if not installed or issubclass(
            type(value), (torch.Tensor, torch.nn.Module, numbers.Number)
        ):
            code = f"{self.constant(scope)}[{name!r}]"
            self._add(None, code, name, value, key=name, slot=(scope, name))
        elif isinstance(value, types.FunctionType):  # a package's registries lead everywhere
            self._waiting.append(functools.partial(self._follow_fixed, value))


def _is_fixed_module(value: Any) -> bool:
    """Nobody rebinds `torch` or `F`, so a hit need not look."""
    if not isinstance(value, types.ModuleType):
        return False
    return is_library(value.__name__) or is_installed(vars(value).get("__file__"))
