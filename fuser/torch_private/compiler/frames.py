"""Steps in before Dynamo traces a frame."""

import functools
import inspect
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import CodeType
from typing import Any, NamedTuple

import torch

from concretize.errors import TORCH_FILES
from fuser.torch_private.compiler.dynamo import guarding_hooks, wraps_backend
from fuser.torch_private.compiler.optional import find, replaced
from fuser.torch_private.compiler.randomness import dropout_as_in_eager
from fuser.torch_private.compiler.rewrites import rewrites_as_in_eager
from fuser.torch_private.compiler.subscripts import keeping_indices_symbolic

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
_UNSEEN = "a watch does not see the functions that were left in eager before it"
_STRATEGIES = ("torch._dynamo.eval_frame:set_code_exec_strategy", "torch._dynamo:types")
_PARAMETERS = {"code", "globals", "locals", "compiler_fn", "cache_size", "compile_id", "skip"}
_PARAMETERS |= {"frame_state", "one_graph"}
_LOGS_BREAKS = "torch._dynamo.symbolic_convert:InstructionTranslatorBase.log_graph_break"


class Break(NamedTuple):
    error: Exception
    """If it is also what ends the tracing, Dynamo runs the whole frame in eager."""
    reason: str
    file: str
    line: int


def _break_of(error: Exception, code: CodeType) -> Break:
    """Where one break leads to another, as in a loop, the message starts with the first."""
    reason = str(getattr(error, "msg", error)).strip().partition("\n")[0]
    stack = [(at.filename, at.lineno) for at in getattr(error, "real_stack", None) or ()]
    users = [place for place in stack if not place[0].startswith(TORCH_FILES)]
    return Break(error, reason, *(users or stack or [(code.co_filename, code.co_firstlineno)])[-1])


class GivenUp(NamedTuple):
    """How Dynamo runs a code object that it will trace no more. It then calls no hook for it."""

    state: object
    """Dynamo's own for that code, which `torch.compiler.reset` replaces."""
    strategy: object | None
    """None to skip the frame."""


def ask_again(code: CodeType) -> None:
    """The next call of this code that no trace serves is handed to `intercept_frames` once more."""
    set_strategy, types = (find(name, _UNSEEN) for name in _STRATEGIES)
    if set_strategy and types:
        usual = types.FrameAction.DEFAULT
        set_strategy(code, types.FrameExecStrategy(usual, usual))


class FrameCompile:
    """A frame that Dynamo is about to trace."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self._given = given
        self.code: CodeType = given["code"]
        self.locals: dict[str, object] = given["locals"]
        self.globals: dict[str, object] = given["globals"]
        self.name = str(given["compile_id"])
        """Dynamo's name for the trace."""

    @property
    def all_dynamic(self) -> bool:
        """Whether `dynamic=True` was given."""
        return not torch._dynamo.config.assume_static_by_default

    @contextmanager
    def noting_breaks(self) -> Iterator[list[Break]]:
        """Gives a list that receives the graph breaks of the tracing inside."""
        breaks: list[Break] = []

        def noting(stock: Callable[..., None]) -> Callable[..., None]:
            def log_graph_break(*args: object, **kwargs: object) -> None:
                errors = [x for x in (*args, *kwargs.values()) if isinstance(x, Exception)]
                breaks.extend(_break_of(error, self.code) for error in errors)
                stock(*args, **kwargs)

            return log_graph_break

        with replaced(_LOGS_BREAKS, noting, "graph breaks are not reported"):
            yield breaks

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

    def given_up(self, error: Exception) -> GivenUp | None:
        """What follows from the error that ended its tracing, unless that reaches the caller."""
        is_soft = isinstance(error, torch._dynamo.exc.Unsupported | torch._dynamo.exc.UserError)
        if self._given["one_graph"] or not is_soft:
            return None
        return GivenUp(self._given["frame_state"], getattr(error, "frame_exec_strategy", None))

    def give_up_again(self, earlier: GivenUp) -> object | None:
        """What to answer Dynamo instead of tracing, unless it has been reset since."""
        if self._given["frame_state"] is not earlier.state or self._given["one_graph"]:
            return None
        self.uncount()
        strategy = [] if earlier.strategy is None else [earlier.strategy]
        return torch._dynamo.types.ConvertFrameReturn(*strategy)  # type: ignore[arg-type]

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
        # Dynamo itself answers questions about the strides of what `dropout` gives.
        with (
            guarding_hooks(),
            dropout_as_in_eager(),
            keeping_indices_symbolic(),
            rewrites_as_in_eager(),
        ):
            return around(
                FrameCompile(given), functools.partial(stock, *bound.args, **bound.kwargs)
            )

    torch._dynamo.convert_frame._compile = compile_frame
