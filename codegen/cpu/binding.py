"""Makes a kernel a built-in Python function, which costs a fraction of a call through ctypes.

Only CPython's stable ABI is used, so a cached object file serves every Python version.
"""

import ctypes
from collections.abc import Callable

from codegen.cpu.llvm import NULL, Function, Register
from codegen.cpu.many import MANY, slot_count
from codegen.kernel.ir import Kernel

BINDING = "python_entry"
_FASTCALL = 0x80
_OBJECTS, _COUNT = Register("ptr", 0, "%objects"), Register("i64", 0, "%count")


def _unpack(f: Function, kernel: Kernel, objects: Register, slots: Register) -> None:
    """The pointers, sizes and scalars of one launch."""
    integers = len(kernel.pointers) + kernel.sizes

    def unpack(slot: Register | int, is_float: bool) -> None:
        given = f.load(f.offset(objects, "ptr", slot), "ptr")
        reader, type = ("PyFloat_AsDouble", "double") if is_float else ("PyLong_AsLongLong", "i64")
        f.store(f.offset(slots, "i64", slot), f.call(reader, type, 0, given))

    with f.loop(0, integers, hint="slot") as position:
        unpack(position, False)
    for slot, type in enumerate(kernel.scalars, integers):
        unpack(slot, type.is_float)


def _run(f: Function, call: str, block: Register | None = None) -> str:
    """Makes the call without the GIL, unless unpacking has failed, and frees `block`."""
    result = f.variable(NULL, "result")
    with f.when(f.compare("eq", f.call("PyErr_Occurred", "ptr", 0), NULL)):
        thread = f.call("PyEval_SaveThread", "ptr", 0)
        status = f.emit("i32", 0, f"call i32 {call}", "status")
        f.call("PyEval_RestoreThread", "void", 0, thread)
        result.set(f.call("PyLong_FromLongLong", "ptr", 0, f.convert("sext", status, "i64")))
    if block:
        f.call("PyMem_Free", "void", 0, block)
    f.do(f"ret {result.get()}")
    return f.text(f"ptr @{BINDING}(ptr %self, {_OBJECTS}, {_COUNT})")


def write_binding(f: Function, kernel: Kernel, entry: str) -> str:
    slots = f.stack(f"[{slot_count(kernel)} x i64]", "arguments")
    _unpack(f, kernel, _OBJECTS, slots)
    return _run(f, f"@{entry}({slots})")


def write_binding_of_many(f: Function, kernel: Kernel) -> str:
    """One argument more than the launches have says that they may run in any order."""
    each, block = slot_count(kernel), f.call("PyMem_Malloc", "ptr", 0, f.mul(_COUNT, 8))
    with f.when(f.compare("eq", block, NULL), rarely=True):
        f.do(f"ret {f.call('PyErr_NoMemory', 'ptr', 0)}")
    launches = f.binary("udiv", _COUNT, each)
    with f.loop(0, f.mul(launches, each), each, "launch") as first:
        _unpack(f, kernel, f.offset(_OBJECTS, "ptr", first), f.offset(block, "i64", first))
    in_any_order = f.compare("ne", f.mul(launches, each), _COUNT)
    return _run(f, f"@{MANY}({block}, {launches}, {in_any_order})", block)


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
