"""Steps in before Dynamo traces a frame."""

import functools
import inspect
import logging
from collections.abc import Callable, Mapping
from types import CodeType
from typing import Any

import torch

from fuser.torch_private.compiler.dynamo import guarding_hooks, wraps_backend
from fuser.torch_private.compiler.optional import find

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


class FrameCompile:
    """A frame that Dynamo is about to trace."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self._given = given
        self.code: CodeType = given["code"]
        self.locals: dict[str, object] = given["locals"]
        self.globals: dict[str, object] = given["globals"]
        self.name = str(given["compile_id"])
        """Dynamo's name for the trace."""

    def _entries(self) -> dict[str, Any]:
        entries = torch._dynamo.eval_frame._debug_get_cache_entry_list(self.code)
        return {str(entry.compile_id): entry for entry in entries}

    def earlier(self) -> list[str]:
        """The names of the traces that its code has already."""
        return list(self._entries())

    def failed_guard(self, name: str) -> str:
        """Why that trace does not serve this call."""
        entry, eval_frame = self._entries()[name], torch._dynamo.eval_frame
        if dropped := getattr(entry.guard_manager, "invalidation_reason", None):
            return str(dropped)
        explain = torch._dynamo.guards.get_guard_fail_reason_helper
        innermost = getattr(eval_frame, "innermost_backend", eval_frame.innermost_fn)
        takes_backend = "backend" in inspect.signature(explain).parameters
        backend = [innermost(self._given["compiler_fn"])] * takes_backend
        return explain(entry.guard_manager, self.locals, entry.compile_id, *backend)

    def uncount(self) -> None:
        """Keeps a trace that is not made from counting towards Dynamo's limit."""
        torch._dynamo.convert_frame.FRAME_COMPILE_COUNTER[self._given["compile_id"].frame_id] -= 1

    def exceeded_limit(self) -> tuple[str, int] | None:
        """The name and value of the setting that forbids another trace."""
        exceeds = torch._dynamo.cache_size.exceeds_recompile_limit
        exceeded, setting = exceeds(self._given["cache_size"], self._given["compile_id"])
        return (setting, getattr(torch._dynamo.config, setting)) if exceeded else None


def intercept_frames(
    backend: Callable[..., Any], around: Callable[[FrameCompile, Callable[[], object]], object]
) -> None:
    """For each frame of this backend's, `around` is given the function that traces it."""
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
            return around(
                FrameCompile(given), functools.partial(stock, *bound.args, **bound.kwargs)
            )

    torch._dynamo.convert_frame._compile = compile_frame
