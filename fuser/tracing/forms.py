"""The form of a nested value: its containers and fixed values, with a place for each leaf. It holds
none of the user's objects or classes, so it can be stored."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from fuser.tracing.structure import parts_of
from fuser.tracing.values import CONTAINERS, is_opaque, is_value, items_of

_SEQUENCES: dict[type, str] = {tuple: "tuple", list: "list", torch.Size: "size"}


class Form(NamedTuple):
    """
    kind                detail                      parts
    value               the value
    tuple, list, size                               the items
    dict                the keys                    the values
    object              its attributes' names       their values
    namedtuple          its name, then its fields   the items
    return_type         its name in torch           the items
    other               what it is, in words

    Any other kind is a leaf's.
    """

    kind: str
    detail: Any = None
    parts: tuple["Form", ...] = ()


def form_of(item: object, leaf: Callable[[object], Form | None]) -> Form:
    """`leaf` is asked first about each part."""
    known: dict[int, tuple[Form, object]] = {}

    def visit(part: object) -> Form:
        if (found := leaf(part)) is not None:
            return found
        if id(part) not in known:
            known[id(part)] = Form("other", f"a {type(part).__name__} that holds itself"), part
            known[id(part)] = _opened(part, visit), part
        return known[id(part)][0]

    return visit(item)


def _opened(item: Any, visit: Callable[[object], Form]) -> Form:
    kind = type(item)
    if issubclass(kind, dict):
        held = items_of(item)
        keys, values = held[: len(held) // 2], held[len(held) // 2 :]
        if all(map(is_value, keys)):
            return Form("dict", tuple(keys), tuple(map(visit, values)))
    elif issubclass(kind, tuple | list):
        parts = tuple(map(visit, items_of(item)))
        if kind.__module__ == "torch.return_types":
            return Form("return_type", kind.__name__, parts)
        if hasattr(kind, "_fields"):
            return Form("namedtuple", (kind.__name__, *item._fields), parts)
        return Form(
            _SEQUENCES.get(kind, "list" if issubclass(kind, list) else "tuple"), None, parts
        )
    elif is_value(item):
        return Form("value", item)
    elif not (is_opaque(kind) or issubclass(kind, (*CONTAINERS, frozenset))):
        held = parts_of(item)
        names = tuple(path.removeprefix(".") for path, _ in held)
        return Form("object", names, tuple(visit(part) for _, part in held))
    return Form("other", f"a {kind.__name__}")
