"""Asks Dynamo about the frame that it is tracing, and changes how it traces slices."""

import logging
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from types import CodeType
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fuser.torch_private.compiler.optional import find
from fuser.torch_private.compiler.slice_length import MORE_TRACES, teach_slice_length

log = logging.getLogger("fuser.backend")


def translator() -> Any:
    """Dynamo's state for the frame that this thread is tracing, or None."""
    state = find("torch._dynamo.symbolic_convert:tls", f"{MORE_TRACES}, and warm-up sees no trace")
    return getattr(state, "current_tx", None)


def _is_tracing_for(backend: Callable[..., Any]) -> bool:
    compiler = getattr(getattr(translator(), "output", None), "compiler_fn", None)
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
    checks = find("torch._subclasses.fake_impls:op_implementations_checks", MORE_TRACES)
    if checks is None or not teach_slice_length():
        return

    def run(mode: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_tracing_for(backend):
            return NotImplemented
        with mode:
            return rules[op](*args, **kwargs)

    checks.insert(0, (rules.__contains__, run))


def guarding_hooks() -> AbstractContextManager[Any]:
    """By default a trace goes on serving a module that has since been given a hook."""
    settings: Any = torch._dynamo.config
    patched: AbstractContextManager[Any] = settings.patch(skip_nnmodule_hook_guards=False)
    return patched


def function_name(code: CodeType) -> str:
    return code.co_qualname.rpartition("<locals>.")[2]


def frame_name() -> str:
    """The name of the function that Dynamo is compiling."""
    code = getattr(translator(), "f_code", None)
    return "graph" if code is None else function_name(code)


_SOURCE_SYNTAX = re.compile(r"^[LG]\['(\w+)'\]|(\.)_(?:modules|parameters|buffers)\['(\w+)'\]")


def input_names(module: GraphModule) -> list[str]:
    """What the user calls each input of Dynamo's graph: `x`, or `self.norm.weight`."""
    inputs = module.graph.find_nodes(op="placeholder")
    return [_SOURCE_SYNTAX.sub(r"\1\2\3", _source_name(node)) for node in inputs]


def name_of(source: Any) -> str:
    """Where Dynamo found a value: `L['x']`."""
    return str(source.name() if callable(source.name) else source.name)


def _source_name(node: Node) -> str:
    return name_of(getattr(node, "_dynamo_source", None) or node)


def ends_frame(module: GraphModule) -> bool:
    """Whether no graph break follows this graph of Dynamo's."""
    return not getattr(getattr(module, "compile_subgraph_reason", None), "graph_break", True)


def expect_changes(integers: Collection[int], tensors: Collection[Node]) -> None:
    """If this frame is traced again, these inputs' sizes, and the int inputs that have these
    values now, will all be symbolic at once."""
    tracing, pgo = translator(), find("torch._dynamo:pgo", MORE_TRACES)
    if tracing is None or pgo is None or not torch._dynamo.config.automatic_dynamic_shapes:
        return
    try:
        code, states = tracing.f_code, pgo.get_code_state()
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
