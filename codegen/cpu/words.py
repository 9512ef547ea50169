"""A native loop over listed addresses. A model's weights push all else out of the processor's
caches, and only such a loop lets it wait for many objects at once."""

from array import array
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import Any

from codegen.cpu.binding import BINDING
from codegen.cpu.native import host_processor, load, translate

_COMPARE = f"""
declare ptr @PyBytes_AsString(ptr)
declare ptr @PyDict_GetItem(ptr, ptr)
declare ptr @PyTuple_New(i64)
declare i32 @PyTuple_SetItem(ptr, i64, ptr)
declare void @Py_IncRef(ptr)
declare void @Py_DecRef(ptr)
@_Py_NoneStruct = external global i8

define ptr @{BINDING}(ptr %self, ptr %objects, i64 %count) {{
start:
  %bytes = load ptr, ptr %objects
  %table = call ptr @PyBytes_AsString(ptr %bytes)
  %size = load i64, ptr %table
  ; It comes first, since an allocation may run the collector, and so any code.
  %result = call ptr @PyTuple_New(i64 %size)
  %first = getelementptr i64, ptr %table, i64 1
  %no_memory = icmp eq ptr %result, null
  br i1 %no_memory, label %done, label %next
next:
  %row = phi ptr [%first, %start], [%following, %compare]
  %address = load ptr, ptr %row
  %at_key = getelementptr i64, ptr %row, i64 1
  %at_expected = getelementptr i64, ptr %row, i64 2
  %following = getelementptr i64, ptr %row, i64 3
  %is_end = icmp eq ptr %address, null
  br i1 %is_end, label %give, label %choose
choose:
  %key = load ptr, ptr %at_key
  %is_word = icmp eq ptr %key, null
  br i1 %is_word, label %word, label %entry
word:
  %loaded = load ptr, ptr %address
  br label %compare
entry:
  %found = call ptr @PyDict_GetItem(ptr %address, ptr %key)
  br label %compare
compare:
  %actual = phi ptr [%loaded, %word], [%found, %entry]
  %expected = load ptr, ptr %at_expected
  %same = icmp eq ptr %actual, %expected
  br i1 %same, label %next, label %changed
changed:
  call void @Py_DecRef(ptr %result)
  call void @Py_IncRef(ptr @_Py_NoneStruct)
  ret ptr @_Py_NoneStruct
give:
  %position = phi i64 [0, %next], [%later, %put]
  %is_full = icmp eq i64 %position, %size
  br i1 %is_full, label %done, label %put
put:
  %slot = getelementptr i64, ptr %at_key, i64 %position
  %object = load ptr, ptr %slot
  call void @Py_IncRef(ptr %object)
  call i32 @PyTuple_SetItem(ptr %result, i64 %position, ptr %object)
  %later = add i64 %position, 1
  br label %give
done:
  ret ptr %result
}}
"""


@cache
def _compiled() -> Callable[[bytes], Any]:
    return load(translate(_COMPARE, host_processor()))


def comparer(
    rows: Iterable[tuple[int, int, int]], objects: Sequence[int]
) -> Callable[[], tuple[Any, ...] | None]:
    """Its result gives the objects at these addresses, or None at the first row that differs. It
    holds no reference, so the rows before each row must prove that its address is still valid.

    A row has the address of a word, 0 and the word. Or it has the addresses of a dict, a key and
    the key's value, which is 0 if that is absent."""
    words = [len(objects), *(word for row in rows for word in row), 0, *objects]
    return partial(_compiled(), array("Q", words).tobytes())
