"""Asks Dynamo about the frame that it is tracing, and changes how it traces slices."""

import inspect
import logging
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch.fx import GraphModule, Node

from concretize.errors import UNKNOWN_SOURCE, Source
from fuser.torch_private.compiler.optional import find
from fuser.torch_private.compiler.slice_length import MORE_TRACES, teach_slice_length

log = logging.getLogger("fuser.backend")


def translator() -> Any:
    """Dynamo's state for the frame that this thread is tracing, or None."""
    state = find("torch._dynamo.symbolic_convert:tls", f"{MORE_TRACES}, and warm-up sees no trace")
    return getattr(state, "current_tx", None)


def _is_tracing_for(backend: Callable[..., object]) -> bool:
    compiler = getattr(getattr(translator(), "output", None), "compiler_fn", None)
    return wraps_backend(compiler, backend)


def wraps_backend(compiler: object, backend: Callable[..., object]) -> bool:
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
    rules: Mapping[Any, Callable[..., Any]], backend: Callable[..., object]
) -> None:
    """Fake tensors ask these rules first, while this thread is tracing for `backend`. A rule gives
    `NotImplemented` to defer to the stock one."""
    checks = find("torch._subclasses.fake_impls:op_implementations_checks", MORE_TRACES)
    if checks is None or not teach_slice_length():
        return

    def run(mode: Any, op: object, *args: object, **kwargs: Any) -> object:
        if not _is_tracing_for(backend):
            return NotImplemented
        with mode:
            return rules[op](*args, **kwargs)

    checks.insert(0, (rules.__contains__, run))


def guarding_hooks() -> AbstractContextManager[object]:
    """By default a trace goes on serving a module that has since been given a hook."""
    settings: Any = torch._dynamo.config
    patched: AbstractContextManager[Any] = settings.patch(skip_nnmodule_hook_guards=False)
    return patched


_RESUMED = re.compile(r"torch_dynamo_resume_in_(\w+?)((?:_at_\d+)+)")


def _wrapped(code: CodeType, scope: Mapping[str, object]) -> object:
    """What a decorator's `wrapper(*args, **kwargs)` passes its call on to, or None."""
    held = [scope.get(name) for name in code.co_freevars]
    callees = [x for x in held if isinstance(x, FunctionType | MethodType | torch.nn.Module)]
    passes_all = code.co_flags & inspect.CO_VARARGS and code.co_flags & inspect.CO_VARKEYWORDS
    return inspect.unwrap(callees[0]) if passes_all and len(callees) == 1 else None


def function_name(code: CodeType, scope: Mapping[str, object]) -> str:
    """What the user calls the frame that has this code and these locals."""
    if resumed := _RESUMED.fullmatch(code.co_name):
        return f"{resumed[1]} (after line {resumed[2].rpartition('_')[2]})"
    wrapped = _wrapped(code, scope)
    if isinstance(wrapped, torch.nn.Module):
        return type(wrapped).__name__
    name: str = getattr(wrapped, "__qualname__", code.co_qualname)
    return name.rpartition("<locals>.")[2]


def frame_name() -> str:
    """The name of the function that Dynamo is compiling."""
    tracing = translator()
    code = getattr(tracing, "f_code", None)
    return "graph" if code is None else function_name(code, getattr(tracing, "f_locals", {}))


def frame_source() -> Source:
    """The file and first line of that function."""
    code = getattr(translator(), "f_code", None)
    return UNKNOWN_SOURCE if code is None else Source(code.co_filename, code.co_firstlineno)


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
