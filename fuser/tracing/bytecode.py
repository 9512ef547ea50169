"""The names that a function's code can reach, read from its bytecode."""

import dis
import os
import sys
from collections import Counter
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

_LIBRARIES = frozenset((*sys.stdlib_module_names, "torch", "numpy", "fuser", "concretize"))
_INSTALLED = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")
_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_STORES = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")
_REFLECTION = frozenset(
    ("getattr", "vars", "__dict__", "attrgetter", "get_submodule", "get_parameter", "get_buffer")
) | {
    f"{prefix}{what}"
    for prefix in ("", "_", "named_")
    for what in ("parameters", "buffers", "modules", "children")
}


class Usage(NamedTuple):
    globals: tuple[str, ...]
    attributes: frozenset[str]
    """Its strings are among them, since `getattr` takes those."""
    reads: Counter[str]
    """Loads less stores, by name, so that `count += 1` alone is no read."""
    reflects: bool
    """Whether it may reach attributes that it does not name."""


@lru_cache(4096)
def usage_of(code: CodeType) -> Usage:
    names: dict[str, None] = {}
    attributes: set[str] = set()
    reads: Counter[str] = Counter()
    waiting = [code]
    while waiting:
        current = waiting.pop()
        waiting += (item for item in current.co_consts if isinstance(item, CodeType))
        attributes.update(item for item in current.co_consts if isinstance(item, str))
        for step in dis.get_instructions(current):
            if step.opname in _LOADS or step.opname in _STORES:
                reads[step.argval] += 1 if step.opname in _LOADS else -1
                if step.opname.endswith("GLOBAL"):
                    names[step.argval] = None
                elif not step.opname.endswith("DEREF"):
                    attributes.add(step.argval)
    reflects = not _REFLECTION.isdisjoint(reads)
    return Usage(tuple(names), frozenset(attributes), reads, reflects)


def is_library(module: str | None) -> bool:
    """Whether this module's own state cannot matter to a trace."""
    return (module or "").partition(".")[0] in _LIBRARIES


def is_installed(file: str | None) -> bool:
    return file is None or any(folder in file for folder in _INSTALLED)
