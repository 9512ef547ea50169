"""Stand-ins for the builtins that would ask a number from data for its value."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch

from fuser.tracing.numbers import SYMBOLIC, is_from_data, number, numpy_type
from fuser.tracing.subscripts import int_from
from fuser.tracing.tensor import Traced


def _as_number(op: str) -> Callable[[Any], Any]:
    def convert(item: Any) -> object:
        term = (int_from(item) if isinstance(item, Traced) else item).node
        whole = term.table("where", term, 1, 0) if term.is_bool() else term
        return number(term.table(op, whole))

    return convert


def _extreme(op: str) -> Callable[..., Any]:
    def pick(*items: Any) -> object:
        listed = items if len(items) > 1 else items[0]
        table = next(item.node.table for item in listed if is_from_data(item))
        terms = (item.node if isinstance(item, SYMBOLIC) else item for item in listed)
        return number(reduce(lambda a, b: table(op, a, b), terms))

    return pick


def _length(x: Traced) -> object:
    return x.size(0)


_CONVERSIONS = ((int, _as_number("trunc")), (float, _as_number("float")))
_EXTREMES = ((min, _extreme("minimum")), (max, _extreme("maximum")))


def builtin_for(callee: object, given: Sequence[Any]) -> Callable[..., object] | None:
    """What to call instead. C makes each of these give a real int, or compare its operands."""
    only = given[0] if len(given) == 1 else None
    if callee is len and type(only) is Traced:
        return _length if only.ndim and is_from_data(only.size(0)) else None
    for builtin, stand_in in _CONVERSIONS:
        if callee is builtin and (type(only) is Traced or is_from_data(only)):
            return stand_in
    for extreme, stand_in in _EXTREMES:
        if callee is extreme:
            listed: Any = only if type(only) in (list, tuple) else given if len(given) > 1 else ()
            if any(map(is_from_data, listed)) and all(map(_is_int, listed)):
                return stand_in
    return None


def _is_int(item: Any) -> bool:
    is_symbol = issubclass(type(item), torch.SymInt) and not numpy_type(item)
    return is_symbol or type(item) is int
