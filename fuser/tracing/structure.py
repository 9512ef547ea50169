"""Nested arguments, and the code that builds a call's result and makes its writes."""

import copyreg
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any

from concretize.errors import Source, TraceError, located
from fuser.torch_private import pytree
from fuser.tracing.numbers import SYMBOLIC
from fuser.tracing.state import Effect, Link, State
from fuser.tracing.stores import Entries, Updated, differ, fill, put_all
from fuser.tracing.tensor import Traced
from fuser.tracing.values import ABSENT, CONTAINERS, is_native, is_opaque, is_value, items_of


class Arguments:
    """A call's arguments, with a traced value for each tensor and number in them."""

    def __init__(self, state: State, traced: Callable[[Link], object], joins_twins: bool) -> None:
        """With `joins_twins`, a tensor that is passed twice has one stand-in."""
        self._state, self._traced, self._joins_twins = state, traced, joins_twins
        self._first: dict[int, tuple[Link, Any]] = {}
        self._children: dict[Link | None, list[Link]] = defaultdict(list)
        for link in state.links:
            if link.is_argument:
                self._children[link.parent].append(link)
        self._mutable: list[tuple[Link, Any, list[Any]]] = []
        self._kept: list[Any] = []
        """So that no other object takes the id of a stand-in."""
        self.values = [self._substituted(root) for root in state.roots]

    def _substituted(self, link: Link) -> object:
        if link.kind == "number":
            return self._traced(link)
        if link.kind == "tensor":
            return self._tensor(link)
        if link.kind != "container":
            return link.value
        items, kind = [self._substituted(child) for child in self._children[link]], type(link.value)
        if kind is slice or hasattr(kind, "_make"):
            return slice(*items) if kind is slice else tuple.__new__(kind, items)
        if kind is not dict and kind is not list:
            return kind(items)
        rebuilt = dict(zip(link.value, items)) if kind is dict else items
        self._mutable.append((link, rebuilt, items_of(rebuilt)))
        return self._standing_for(link, rebuilt)

    def _tensor(self, link: Link) -> object:
        own = self._standing_for(link, self._traced(link))
        first, shared = self._first.setdefault(id(link.value), (link, own))
        if first is link or not self._joins_twins:
            return own
        name = f"{link.name} is {first.name}"
        self._state.demand(None, f"{link.variable} is {first.variable}", name, "True")
        return shared

    def _standing_for(self, link: Link, item: object) -> object:
        self._state.stand_ins[id(item)] = link
        self._kept.append(item)
        return item

    def effects(self) -> list[Effect]:
        """On the lists and dicts among them, and on the attributes of the tensors."""
        state = self._state
        tags = [
            Effect(link.name, _tag, link, (_tags_of(traced, state),))
            for traced, _ in state.tagged.values()
            if (link := state.stand_ins.get(id(traced)))
        ]
        return tags + [
            Effect(link.name, fill, link, (items_of(container),))
            for link, container, before in self._mutable
            if differ(before, items_of(container))
        ]


def slots_of(item: Any) -> dict[str, object]:
    names = copyreg._slotnames(type(item))  # type: ignore[attr-defined]
    return {name: getattr(item, name) for name in names if hasattr(item, name)}


def attributes_of(item: Any) -> dict[str, object]:
    has_dict = type(item).__dictoffset__ != 0
    return dict(object.__getattribute__(item, "__dict__")) if has_dict else {}


def parts_of(item: Any) -> list[tuple[str, object]]:
    """What a container or a plain object holds, each with the Python that leads to it."""
    kind, parts = type(item), []
    if issubclass(kind, dict):
        parts = [(f"[{key!r}]", part) for key, part in dict.items(item)]
    elif issubclass(kind, (*CONTAINERS, tuple, frozenset)):
        parts = [(f"[{position}]", part) for position, part in enumerate(items_of(item))]
    elif not is_opaque(kind):
        parts = [(f".{n}", part) for n, part in (attributes_of(item) | slots_of(item)).items()]
    return parts


def holds_traced(items: Iterable[Any], state: State) -> bool:
    """Whether these, or the new objects in them, hold a traced tensor or number."""
    waiting, seen = list(items), {}
    while waiting:
        item = waiting.pop()
        kind = type(item)
        if issubclass(kind, (Traced, *SYMBOLIC)):
            return True
        if id(item) in seen or id(item) in state.objects or is_value(item):
            continue
        seen[id(item)] = item
        if issubclass(kind, (*CONTAINERS, tuple, frozenset)):
            waiting += items_of(item)
        elif kind is types.FunctionType:
            cells = (cell for cell in item.__closure__ or () if cell != types.CellType())
            waiting += (cell.cell_contents for cell in cells)
        elif not is_opaque(kind):
            waiting += [*attributes_of(item).values(), *slots_of(item).values()]
    return False


def _instance(
    kind: Any, base: Any, items: Any, attributes: dict[str, object], slots: dict[str, Any]
) -> object:
    """Makes one as pickle would, running none of its own code."""
    made = tuple.__new__(kind, items) if base is tuple else base.__new__(kind)
    if items and base is not tuple:
        put_all(made, base, items)
    if attributes:
        object.__getattribute__(made, "__dict__").update(attributes)
    for name, item in slots.items():
        object.__setattr__(made, name, item)
    return made


_REMADE = (OrderedDict, defaultdict, dict, list, set, tuple, types.SimpleNamespace, object)


def _tags_of(traced: Traced, state: State) -> dict[str, object]:
    return {name: vars(traced).get(name, ABSENT) for name in sorted(state.tagged[id(traced)][1])}


def _tag(tensor: object, tags: dict[str, object]) -> object:
    for name, item in tags.items():
        Entries.put(vars(tensor), name, item)
    return tensor


class _CannotBuild(Exception):
    def __init__(self, item: object) -> None:
        self.kind = type(item)


class _Builder:
    """Gives expressions that make anew what the function made, with the same sharing."""

    def __init__(self, leaf: Callable[[object], str | None], state: State) -> None:
        self._leaf, self._state = leaf, state
        self.built: dict[int, tuple[str | None, Any]] = {}
        """The variable of each, or None while its parts are being built."""
        self.is_result = True

    def listed(self, items: Iterable[Any]) -> str:
        return "".join(f"{self.code(item)}, " for item in items)

    def _keyed(self, entries: dict[Any, Any]) -> str:
        return "{" + "".join(f"{self.code(k)}: {self.code(v)}, " for k, v in entries.items()) + "}"

    def code(self, item: Any) -> str:
        state, kind = self._state, type(item)
        link = state.link_of(item)
        if link and not (self.is_result and link.kind == "tensor"):
            return link.variable
        if (found := self._leaf(item)) is not None:
            if link or id(item) not in state.tagged:
                return found
            return f"{state.constant(_tag)}({found}, {self._keyed(_tags_of(item, state))})"
        if item is ABSENT or is_value(item) or self._is_lasting(item):
            return state.constant(item)
        if kind is Updated:
            code = item.old.variable
            for function, operand in item.operations:
                code = f"{state.constant(function)}({code}, {self.code(operand)})"
            return str(code)
        if id(item) in self.built:
            if (variable := self.built[id(item)][0]) is None:  # it holds itself
                raise _CannotBuild(item)
            return variable
        variable = f"r{len(self.built)}"
        self.built[id(item)] = None, item
        code = self._anew(item)
        self.built[id(item)] = variable, item
        return f"({variable} := {code})"

    def _is_lasting(self, item: Any) -> bool:
        lasting = (type, types.ModuleType, types.FunctionType)
        return issubclass(type(item), lasting) and id(item) not in self._state.made

    def _anew(self, item: Any) -> str:
        kind, constant = type(item), self._state.constant
        if kind is tuple or kind is list:
            return f"({self.listed(item)})" if kind is tuple else f"[{self.listed(item)}]"
        if kind is dict:
            return self._keyed(item)
        if kind is slice:
            return f"slice({self.listed((item.start, item.stop, item.step))})"
        if kind is deque:
            return f"{constant(deque)}([{self.listed(item)}], {item.maxlen})"
        if kind is weakref.ref and (self._state.link_of(item()) or self._is_lasting(item())):
            return f"{constant(kind)}({self.listed((item(), item.__callback__))})"
        if kind is types.MethodType:
            return f"{constant(kind)}({self.listed((item.__func__, item.__self__))})"
        if issubclass(kind, tuple | frozenset) and is_native(kind):  # such as a torch.Size
            return f"{constant(kind)}(({self.listed(item)}))"
        if is_opaque(kind) or any(is_native(b) and b not in _REMADE for b in kind.__mro__):
            children, structure = pytree.tree_flatten(item, is_leaf=lambda part: part is not item)
            if structure.is_leaf():
                raise _CannotBuild(item)
            return f"{constant(structure.unflatten)}([{self.listed(children)}])"
        items = self.listed(items_of(item)) if issubclass(kind, (*CONTAINERS, tuple)) else ""
        attributes, slots = self._keyed(attributes_of(item)), slots_of(item)
        if issubclass(kind, defaultdict):
            slots["default_factory"] = item.default_factory
        base = next(b for b in kind.__mro__ if b in _REMADE)
        parts = f"{constant(kind)}, {constant(base)}, [{items}], {attributes}, {self._keyed(slots)}"
        return f"{constant(_instance)}({parts})"


def result_code(
    result: object, leaf: Callable[[object], str | None], state: State, where: Source
) -> str:
    """An expression that makes the writes in `state.effects`, and gives `result` built anew.
    `leaf` gives the code of a traced value."""
    builder = _Builder(leaf, state)
    try:
        code = builder.code(result)
    except _CannotBuild as failure:
        message = (
            f"jit cannot return a {failure.kind.__name__}. Return tensors and numbers, in tuples, "
            "lists, dicts or plain objects."
        )
        raise TraceError(located(message, where)) from None
    builder.is_result = False
    writes = [_write_code(builder, effect, state, where) for effect in state.effects]
    return f"({code}, {', '.join(writes)})[0]" if writes else code


def _write_code(builder: _Builder, effect: Effect, state: State, where: Source) -> str:
    operands = []
    for operand in effect.operands:
        built = dict(builder.built)
        try:
            operands.append(builder.code(operand))
        except _CannotBuild as failure:
            what = f"assigns a new {failure.kind.__name__} to `{effect.name}`"
            if holds_traced([operand], state):
                message = (
                    f"jit cannot trace a function that {what}, since later calls could not make "
                    "it anew. Keep tensors in lists, dicts or plain objects."
                )
                raise TraceError(located(message, where)) from None
            builder.built, state.unrepeatable = built, state.unrepeatable or what
            operands.append(state.constant(operand))
    return f"{state.constant(effect.function)}({effect.holder.variable}, {', '.join(operands)})"
