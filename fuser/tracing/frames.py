"""Reads and replaces the operands of a running frame, for which CPython has no public way.

A frame object points to a record whose last field is an array: locals, cells, then the stack.
The offsets in that record differ between releases, so they are found from a frame that we know.
"""

import sys
from _ctypes import PyObj_FromPtr
from ctypes import c_size_t, py_object, pythonapi, sizeof
from functools import cache
from types import FrameType, FunctionType
from typing import Any, NamedTuple

EMPTY: Any = object()
"""Stands for a slot that holds no object."""

_WORD = sizeof(c_size_t)
_RECORD = object.__basicsize__ + _WORD  # after the header and `f_back`
_UNTAGGED = ~3
_LONGEST_HEADER = 16
_word_at = c_size_t.from_address


class _Offsets(NamedTuple):
    function: int
    slots: int


def _probe(marker: object) -> _Offsets:
    record = _word_at(id(sys._getframe()) + _RECORD).value
    found: dict[int, int] = {}
    for offset in range(0, _LONGEST_HEADER * _WORD, _WORD):
        found.setdefault(_word_at(record + offset).value & _UNTAGGED, offset)
        if id(marker) in found:
            break
    return _Offsets(found[id(_probe)], found[id(marker)])


@cache
def _offsets() -> _Offsets:
    return _probe(object())


def _object_at(address: int) -> Any:
    pointer = _word_at(address).value & _UNTAGGED
    return PyObj_FromPtr(pointer) if pointer else EMPTY


def function_of(frame: FrameType) -> FunctionType:
    function: FunctionType = _object_at(_word_at(id(frame) + _RECORD).value + _offsets().function)
    return function


def slots_of(frame: FrameType, positions: range) -> list[Any]:
    """The frame must be stopped at an instruction at which these slots are in use."""
    start = _word_at(id(frame) + _RECORD).value + _offsets().slots
    if len(positions) == 1:
        return [_object_at(start + positions.start * _WORD)]
    return [_object_at(start + position * _WORD) for position in positions]


def replace_slot(frame: FrameType, position: int, new: object) -> None:
    """Puts `new` in a slot that holds a class, a function or a number. That is never freed, since
    its reference is not given back: on some releases the slot does not own it."""
    start = _word_at(id(frame) + _RECORD).value + _offsets().slots
    pythonapi.Py_IncRef(py_object(new))
    _word_at(start + position * _WORD).value = id(new)
