"""Where each operating system keeps the functions that kernels call."""

import ctypes
import logging
import os
import sys
from collections.abc import Iterable
from functools import cache

import torch

from codegen.cpu.math import LIBM_SYMBOLS
from codegen.cpu.openmp import GNU_FUNCTIONS, INTEL_FUNCTIONS

_TORCH_LIBRARIES = os.path.join(os.path.dirname(torch.__file__), "lib")
_WINDOWS_NAMES = {"lgamma_r": "lgamma", "lgammaf_r": "lgammaf", "hypotf": "_hypotf"}
"""Windows' `lgamma` writes no global, and ignores the place for the sign that it is given."""


def _addresses(library: ctypes.CDLL, names: Iterable[str]) -> dict[str, int]:
    return {name: ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in names}


def _of_torch(file: str) -> ctypes.CDLL:
    return ctypes.CDLL(os.path.join(_TORCH_LIBRARIES, file))


def _find_thread_functions() -> dict[str, int]:
    if sys.platform == "win32":
        library, count = _of_torch("torch_cpu.dll"), "?get_num_threads@at@@YAHXZ"
        # torch has loaded it, though not from its own folder if conda installed it.
        found = _addresses(ctypes.CDLL("libiomp5md.dll"), INTEL_FUNCTIONS)
    else:
        suffix = "dylib" if sys.platform == "darwin" else "so"
        library, count = _of_torch(f"libtorch_cpu.{suffix}"), "_ZN2at15get_num_threadsEv"
        # On Linux, torch's calls go to a preloaded runtime rather than to the one that it ships.
        process = ctypes.CDLL(None)
        is_global = sys.platform == "linux" and all(hasattr(process, f) for f in GNU_FUNCTIONS)
        found = _addresses(process if is_global else library, GNU_FUNCTIONS)
    return found | {"torch_threads": _addresses(library, [count])[count]}


@cache
def thread_functions() -> dict[str, int]:
    """Those of the OpenMP runtime that torch uses, so that there is one pool of threads."""
    try:
        return _find_thread_functions()
    except (OSError, AttributeError) as error:
        logging.getLogger("fuser").warning("CPU kernels will use one thread: %s", error)
        return {}


@cache
def c_functions() -> dict[str, int]:
    """Those that a search of the process would miss. Windows also has several C libraries, and
    memory must go back to the one that it came from."""
    if sys.platform != "win32":
        return {}
    names = {name: _WINDOWS_NAMES.get(name, name) for name in (*LIBM_SYMBOLS, "malloc", "free")}
    found = _addresses(ctypes.CDLL("ucrtbase.dll"), names.values())
    return {name: found[there] for name, there in names.items()}
