"""Asks Dynamo about the frame that it is tracing, and changes how it traces slices."""

import logging
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch._dynamo import pgo, symbolic_convert
from torch._subclasses import fake_impls
from torch.fx import GraphModule, Node

from fuser.backend.private.slice_length import teach_slice_length

log = logging.getLogger("fuser.backend")


def _translator() -> Any:
    return getattr(symbolic_convert.tls, "current_tx", None)


def _is_tracing_for(backend: Callable[..., Any]) -> bool:
    compiler = getattr(getattr(_translator(), "output", None), "compiler_fn", None)
    return wraps_backend(compiler, backend)


def wraps_backend(compiler: Any, backend: Callable[..., Any]) -> bool:
    wrappers = ("_torchdynamo_orig_backend", "compiler_fn", "backend_compile_fn", "backend")
    pending, seen = [compiler], set()
    while pending:
        compiler = pending.pop()
        if compiler is backend or (isinstance(compiler, str) and compiler == "fuser"):
            return True
        if compiler is not None and id(compiler) not in seen:
            seen.add(id(compiler))
            inner = [getattr(compiler, name, None) for name in wrappers]
            pending += [*inner, getattr(compiler, "__self__", None)]
    return False


def override_shape_rules(
    rules: Mapping[Any, Callable[..., Any]], backend: Callable[..., Any]
) -> None:
    """Fake tensors ask these rules first, while this thread is tracing for `backend`. A rule gives
    `NotImplemented` to defer to the stock one."""
    checks = getattr(fake_impls, "op_implementations_checks", None)
    if checks is None or not hasattr(symbolic_convert, "tls") or not teach_slice_length():
        log.warning("This torch has no hook for shape rules, so slices will be traced more often.")
        return

    def run(mode: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_tracing_for(backend):
            return NotImplemented
        with mode:
            return rules[op](*args, **kwargs)

    checks.insert(0, (rules.__contains__, run))


def frame_name() -> str:
    """The name of the function that Dynamo is compiling."""
    code = getattr(_translator(), "f_code", None)
    return "graph" if code is None else str(code.co_qualname.rpartition("<locals>.")[2])


_SOURCE_SYNTAX = re.compile(r"^[LG]\['(\w+)'\]|(\.)_(?:modules|parameters|buffers)\['(\w+)'\]")


def input_names(module: GraphModule) -> list[str]:
    """What the user calls each input of Dynamo's graph: `x`, or `self.norm.weight`."""
    inputs = module.graph.find_nodes(op="placeholder")
    return [_SOURCE_SYNTAX.sub(r"\1\2\3", _source_name(node)) for node in inputs]


def _source_name(node: Node) -> str:
    name = getattr(getattr(node, "_dynamo_source", None), "name", node.name)
    return str(name() if callable(name) else name)


def expect_changes(integers: Collection[int], tensors: Collection[Node]) -> None:
    """If this frame is traced again, these inputs' sizes, and the int inputs that have these
    values now, will all be symbolic at once."""
    translator = _translator()
    if translator is None or not torch._dynamo.config.automatic_dynamic_shapes:
        return
    try:
        code, states = translator.f_code, pgo.get_code_state()
        place = (code.co_filename, code.co_firstlineno, code.co_name)
        frames = [v for k, v in states.items() if (k.filename, k.firstlineno, k.name) == place]
        for entries in (frame.automatic_dynamic for frame in frames):
            bounds = [e for e in entries.values() if type(e.scalar) is int and e.scalar in integers]
            for entry in bounds:
                entry.scalar = pgo.auto_dynamic
            for name in map(_source_name, tensors if bounds else ()):
                if name in entries and isinstance(sizes := entries[name].size, tuple):
                    entries[name].size = (pgo.auto_dynamic,) * len(sizes)
    except AttributeError as error:
        log.info("Bounds of slices will become symbolic one at a time in this torch: %s", error)
