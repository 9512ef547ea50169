"""The words of CPython's memory on which a link's fetch and check depend.

If the parent is the same object and these words are unchanged, the link gives the same object and
passes again. A dict has a version, which no two states of any dicts share, so one word stands for
all its entries. Python 3.13 stopped keeping it up.
"""

import ctypes
import sys
import types
from collections import OrderedDict
from functools import cache
from typing import Any

from fuser.tracing.state import Link, Via
from fuser.tracing.values import receiver_of

WORD = ctypes.sizeof(ctypes.c_size_t)
_TYPE, _SIZE, _VERSION, _ITEMS = WORD, 2 * WORD, 3 * WORD, 3 * WORD
"""Offsets in an object. The last two are a dict's and a list's."""
_word_at = ctypes.c_size_t.from_address
_dict_slot = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object)
Row = tuple[int, int, int]
"""As `codegen.cpu.words` takes it."""


class Unknown(Exception):
    """Something else than these words may decide the link."""


def _read(address: int) -> int:
    return _word_at(address).value


def _word(address: int) -> Row:
    return address, 0, _read(address)


@cache
def are_known() -> bool:
    """Whether this Python lays its objects out as is assumed here."""
    if sys.version_info >= (3, 13) or WORD != 8 or object.__basicsize__ != 2 * WORD:
        return False
    entries, items = {"a": 1, "b": 2}, [are_known]
    before = _read(id(entries) + _VERSION)
    entries["a"] = 3
    if before == _read(id(entries) + _VERSION) or _read(id(entries) + _SIZE) != len(entries):
        return False
    return _read(_read(id(items) + _ITEMS)) == id(are_known)


@cache
def _find_dict() -> Any:
    return _dict_slot(("_PyObject_GetDictPtr", ctypes.pythonapi))


def _fields(holder: Any, held: object) -> list[Row]:
    """The words of the object itself that point to `held`."""
    kind, address = type(holder), id(holder)
    if kind.__itemsize__ and not issubclass(kind, tuple):
        raise Unknown
    if held is None and not issubclass(kind, tuple | types.CellType):  # it may stand for no pointer
        raise Unknown
    end = kind.__basicsize__
    if issubclass(kind, tuple):
        end = tuple.__basicsize__ + WORD * tuple.__len__(holder)
    words = (ctypes.c_size_t * (end // WORD)).from_address(address)[:]
    rows = [(address + WORD * n, 0, word) for n, word in enumerate(words) if word == id(held)]
    if not rows:
        raise Unknown
    return rows


def _contents(container: Any, is_restless: bool) -> list[Row]:
    kind, address = type(container), id(container)
    if issubclass(kind, list):
        items = _read(address + _ITEMS)
        each = (_word(items + WORD * n) for n in range(list.__len__(container)))
        return [_word(address + _SIZE), _word(address + _ITEMS), *each]
    # An OrderedDict keeps its order apart from its entries.
    if not issubclass(kind, dict) or (
        issubclass(kind, OrderedDict) and dict.__len__(container) > 1
    ):
        raise Unknown
    if is_restless:
        raise Unknown
    return [_word(address + _VERSION)]


def _entry(entries: Any, key: object, is_restless: bool) -> list[Row]:
    if not is_restless:
        return [_word(id(entries) + _VERSION)]
    if type(key) not in (str, int):
        raise Unknown
    found = id(dict.get(entries, key)) if dict.__contains__(entries, key) else 0
    return [(id(entries), id(key), found)]


def of_fetch(link: Link, parent: Any, item: object, is_restless: bool) -> list[Row]:
    """A dict that `is_restless` has other entries that change, so its version is of no use."""
    match link.via:
        case Via.ITSELF | Via.FIXED:
            return []
        case Via.ENTRY if issubclass(type(parent), dict):
            return _entry(parent, link.key, is_restless)
        case Via.ENTRY | Via.CONTENTS:
            return _contents(parent, is_restless)
        case Via.SIZE if issubclass(type(parent), dict | list):
            return [_word(id(parent) + _SIZE)]
        case Via.FIELD:
            return _fields(parent, item)
        case Via.CODE:
            return _fields(parent, parent.__code__)
        case Via.CELL:
            cells = parent.__closure__
            return [*_fields(parent, cells), _word(id(cells) + _SIZE), *_fields(cells, item)]
        case Via.NAMESPACE if slot := _find_dict()(parent):
            if _read(slot) == id(item):
                return [_word(slot)]
    raise Unknown


def of_check(item: Any) -> list[Row]:
    """For the check that `State` makes of any object that is no value."""
    if receiver_of(item) is not None:
        raise Unknown
    rows = [_word(id(item) + _TYPE)]
    if type(item) is types.FunctionType:
        rows += _fields(item, item.__code__) + _fields(item, item.__globals__)
    return [*rows, _word(id(item) + _SIZE)] if issubclass(type(item), tuple) else rows
