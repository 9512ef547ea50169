"""Reports each frame that Dynamo traces for this backend, or gives up on, as a miss.

The backend itself is called too late for that: after tracing, and never at the recompile limit.
"""

import functools
import inspect
import logging
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from concretize.errors import FuserError, Source
from fuser.backend.private.dynamo import function_name, guarding_hooks, wraps_backend
from fuser.backend.private.optional import find
from fuser.events.misses import Miss, stage
from fuser.events.needs import Arguments, FailedGuard, LimitReached, NewFrame

log = logging.getLogger("fuser.backend")

_LOSS = "Dynamo's traces cannot be watched, or stopped by no_recompiles"
_USED = (
    "torch._dynamo.cache_size:exceeds_recompile_limit",
    "torch._dynamo.convert_frame:_compile",
    "torch._dynamo.convert_frame:FRAME_COMPILE_COUNTER",
    "torch._dynamo.eval_frame:_debug_get_cache_entry_list",
    "torch._dynamo.eval_frame:innermost_fn",
    "torch._dynamo.guards:get_guard_fail_reason_helper",
)
_PARAMETERS = {"code", "globals", "locals", "compiler_fn", "cache_size", "compile_id", "skip"}
_traced = WeakIdKeyDictionary()
"""For each code object, the arguments of each of its traces, by Dynamo's name for that."""


def _describe(arguments: Mapping[str, object]) -> Arguments:
    found = {}
    for name, value in arguments.items():
        if isinstance(value, bool | int | float | str | None):
            found[name] = repr(value)
        elif type(value) is torch.Tensor and value.layout is torch.strided and not value.is_nested:
            found |= {f"{name}.size({axis})": str(n) for axis, n in enumerate(value.shape)}
            found |= {f"{name}.stride()": str(value.stride()), f"{name}.dtype": str(value.dtype)}
    return found


def _distance(old: Arguments, new: Arguments) -> int:
    """Sizes and strides count for little, since Dynamo soon stops fixing them."""
    names = {name for name, _ in old.items() ^ new.items()}
    return sum(1 if name.endswith(")") else 8 for name in names)


def _failed_guard(entry: Any, scope: dict[str, object], compiler: Any) -> str:
    eval_frame = torch._dynamo.eval_frame
    explain = torch._dynamo.guards.get_guard_fail_reason_helper
    takes_backend = "backend" in inspect.signature(explain).parameters
    backend = [getattr(eval_frame, "innermost_backend", eval_frame.innermost_fn)(compiler)]
    if dropped := getattr(entry.guard_manager, "invalidation_reason", None):
        return str(dropped)
    return explain(entry.guard_manager, scope, entry.compile_id, *backend * takes_backend)


def _closest(given: Mapping[str, Any], arguments: Arguments) -> FailedGuard | None:
    known: dict[str, Arguments] = _traced.get(given["code"], {})
    entries = torch._dynamo.eval_frame._debug_get_cache_entry_list(given["code"])
    ours = [(known[str(e.compile_id)], e) for e in entries if str(e.compile_id) in known]
    if not ours:
        return None
    old, entry = min(ours, key=lambda pair: _distance(pair[0], arguments))
    return FailedGuard(_failed_guard(entry, given["locals"], given["compiler_fn"]), old)


def _trace(given: Mapping[str, Any], run: Callable[[], Any]) -> Any:
    code, compile_id = given["code"], given["compile_id"]
    source, arguments = Source(code.co_filename, code.co_firstlineno), _describe(given["locals"])
    closest = functools.partial(_closest, given, arguments)
    with Miss(function_name(code)) as miss:
        try:
            miss.confirm(NewFrame(source, given["locals"], given["globals"], arguments, closest))
        except FuserError:
            # A refused call must not count towards Dynamo's limit.
            torch._dynamo.convert_frame.FRAME_COMPILE_COUNTER[compile_id.frame_id] -= 1
            raise
        exceeds = torch._dynamo.cache_size.exceeds_recompile_limit
        exceeded, setting = exceeds(given["cache_size"], compile_id)
        if not exceeded:
            _traced[code] = {**_traced.get(code, {}), str(compile_id): arguments}
            with stage("Dynamo"):
                return run()
        miss.outcome = LimitReached(setting, getattr(torch._dynamo.config, setting))
    return run()  # which raises


def report_frames(backend: Callable[..., Any]) -> None:
    if any(find(name, _LOSS) is None for name in _USED):
        return
    stock = torch._dynamo.convert_frame._compile
    signature = inspect.signature(stock)
    if not signature.parameters.keys() >= _PARAMETERS:
        log.warning("This torch compiles a frame with other arguments, so %s.", _LOSS)
        return

    @functools.wraps(stock)
    def compile_frame(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        given = bound.arguments
        if not wraps_backend(given["compiler_fn"], backend):
            given["skip"] = given.get("skip", 0) + 1  # Dynamo's logs leave out its own frames
            return stock(*bound.args, **bound.kwargs)
        given["skip"] = given.get("skip", 0) + 2
        with guarding_hooks():
            return _trace(given, functools.partial(stock, *bound.args, **bound.kwargs))

    torch._dynamo.convert_frame._compile = compile_frame
