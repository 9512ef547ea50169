"""Makes a kernel a built-in Python function, which costs a fraction of a call through ctypes.

Only CPython's stable ABI is used, so a cached object file serves every Python version.
"""

import ctypes
from collections.abc import Callable

from codegen.cpu.llvm import Function, Register
from codegen.kernel.ir import Kernel

BINDING = "python_entry"
_FASTCALL = 0x80


def write_binding(f: Function, kernel: Kernel, entry: str) -> str:
    """Unpacks the pointers, sizes and scalars, and runs `entry` without the GIL."""
    integers = len(kernel.pointers) + kernel.sizes
    slots = f.stack(f"[{integers + len(kernel.scalars)} x i64]", "arguments")

    def unpack(slot: Register | int, is_float: bool) -> None:
        given = f.load(f.offset(Register("ptr", 0, "%objects"), "ptr", slot), "ptr")
        reader, type = ("PyFloat_AsDouble", "double") if is_float else ("PyLong_AsLongLong", "i64")
        f.store(f.offset(slots, "i64", slot), f.call(reader, type, 0, given))

    with f.loop(0, integers, hint="slot") as position:
        unpack(position, False)
    for slot, type in enumerate(kernel.scalars, integers):
        unpack(slot, type.is_float)
    error = f.call("PyErr_Occurred", "ptr", 0)
    with f.when(f.compare("ne", error, Register("ptr", 0, "null")), rarely=True):
        f.do("ret ptr null")
    thread = f.call("PyEval_SaveThread", "ptr", 0)
    status = f.emit("i32", 0, f"call i32 @{entry}({slots})", "status")
    f.call("PyEval_RestoreThread", "void", 0, thread)
    f.do(f"ret {f.call('PyLong_FromLongLong', 'ptr', 0, f.convert('sext', status, 'i64'))}")
    return f.text(f"ptr @{BINDING}(ptr %self, ptr %objects, i64 %count)")


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_new_builtin = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


def bind(address: int, owner: object) -> Callable[..., int]:
    """The function at `address`, which keeps `owner`, and so its code, alive."""
    definition = _MethodDefinition(b"kernel", address, _FASTCALL, None)
    function: Callable[..., int] = _new_builtin(
        ctypes.addressof(definition), (owner, definition), None
    )
    return function
