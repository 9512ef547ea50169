"""Nested arguments and results."""

import copy
import dataclasses
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from concretize.errors import Source, TraceError, located
from fuser.tracing.private import pytree
from fuser.tracing.state import VALUES, Link, State, is_plain_container


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


class Arguments:
    """A call's arguments, with a traced value for each tensor and number in them."""

    def __init__(self, state: State, traced: Callable[[Link], Any]) -> None:
        self._traced = traced
        self._children: dict[Link | None, list[Link]] = defaultdict(list)
        for link in state.links:
            self._children[link.parent].append(link)
        self._mutable: list[tuple[Link, Any, list[Any]]] = []
        self.values = [self._substituted(root) for root in state.roots]

    def _substituted(self, link: Link) -> Any:
        if link.kind != "container":
            return self._traced(link) if link.kind in ("tensor", "number") else link.value
        items, kind = [self._substituted(child) for child in self._children[link]], type(link.value)
        if kind is slice or hasattr(kind, "_make"):
            return kind(*items)
        rebuilt = dict(zip(link.value, items)) if kind is dict else kind(items)
        self._mutable.append((link, rebuilt, _items(rebuilt)))
        return rebuilt

    def changed(self) -> Link | None:
        """A container to which the function has added, or whose items it has replaced."""
        for link, container, before in self._mutable:
            if list(map(id, _items(container))) != list(map(id, before)):
                return link
        return None


def _filler(example: Any, names: list[str]) -> Callable[..., Any]:
    blank = copy.copy(example)
    for name in names:
        object.__setattr__(blank, name, None)

    def fill(*values: Any) -> Any:
        result = copy.copy(blank)
        for name, value in zip(names, values):
            object.__setattr__(result, name, value)
        return result

    return fill


def result_code(result: Any, leaf: Callable[[Any], str | None], state: State, where: Source) -> str:
    """An expression that builds `result` anew. `leaf` gives the code of a traced value."""

    def listed(items: Any) -> str:
        return "".join(f"{code(item)}, " for item in items)

    def code(item: Any) -> str:
        kind = type(item)
        if (found := leaf(item)) is not None:
            return found
        if id(item) in state.objects:
            return state.objects[id(item)].variable
        if issubclass(kind, VALUES):
            return state.constant(item)
        if kind is tuple or kind is list:
            return f"({listed(item)})" if kind is tuple else f"[{listed(item)}]"
        if kind is dict:
            return (
                "{" + "".join(f"{code(key)}: {code(value)}, " for key, value in item.items()) + "}"
            )
        if isinstance(item, tuple):
            maker = getattr(kind, "_make", kind) if is_plain_container(item) else kind
            return f"{state.constant(maker)}(({listed(item)}))"
        children, structure = pytree.tree_flatten(item, is_leaf=lambda part: part is not item)
        if not structure.is_leaf():
            return f"{state.constant(structure.unflatten)}([{listed(children)}])"
        if dataclasses.is_dataclass(item):
            names = [field.name for field in dataclasses.fields(item)]
            values = listed(getattr(item, name) for name in names)
            return f"{state.constant(_filler(item, names))}({values})"
        message = (
            f"jit cannot return a {kind.__name__}. Return tensors and numbers, in tuples, lists, "
            "dicts or dataclasses."
        )
        raise TraceError(located(message, where))

    return code(result)
