"""Runs a module's source, to get its kernel as a Python object."""

import ast
import hashlib
import linecache
import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import TypeVar, cast

from codegen.triton.module import TritonModule

T = TypeVar("T")

_LINECACHE_LOCK = threading.Lock()


def define(
    module: TritonModule, jit: Callable[[Callable[..., None]], T], tl: object, libdevice: object
) -> T:
    """The kernel, with the given objects in place of what its source imports."""
    source = module.source
    file = f"<fuser kernel {hashlib.sha256(source.encode()).hexdigest()[:12]}>"
    tree = ast.parse(source, file)
    tree.body = [node for node in tree.body if isinstance(node, ast.FunctionDef)]
    names = {"triton": SimpleNamespace(jit=jit), "tl": tl, "libdevice": libdevice}
    namespace = {"__name__": "fuser_kernel", **names}
    with _LINECACHE_LOCK:
        # Triton reads a function's text through `inspect`, once, as it decorates it.
        linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
        try:
            exec(compile(tree, file, "exec"), namespace)
        finally:
            linecache.cache.pop(file, None)
    return cast(T, namespace[module.name])
