"""What warm-up needs of Dynamo: the calls that a trace serves, and control over the next trace."""

import inspect
import logging
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from types import CellType, CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import GraphModule

from fuser.torch_private.compiler.assumptions import values_of_symbols
from fuser.torch_private.compiler.dynamo import ends_frame, name_of, translator
from fuser.torch_private.compiler.optional import find
from fuser.torch_private.compiler.symbols import expression

log = logging.getLogger("fuser.backend")

_PLUMBING = (
    os.path.dirname(torch._dynamo.__file__) + os.sep,
    torch.nn.modules.module.__file__,
)
"""Files whose frames only pass a call on."""


class Shaped(NamedTuple):
    """A tensor, in SymPy expressions over a trace's symbols."""

    dtype: torch.dtype
    sizes: tuple[Any, ...]
    strides: tuple[Any, ...]
    offset: Any


def shaped(model: object) -> Any:
    """A `Shaped` for a strided tensor, an expression for a number, and otherwise None."""
    if isinstance(model, int | float | torch.SymInt | torch.SymFloat | torch.SymBool):
        return expression(model)
    if not isinstance(model, torch.Tensor) or model.layout is not torch.strided or model.is_nested:
        return None
    sizes, strides = (tuple(map(expression, part)) for part in (model.shape, model.stride()))
    return Shaped(model.dtype, sizes, strides, expression(model.storage_offset()))


class Region(NamedTuple):
    """The calls that one trace of one frame serves."""

    code: CodeType
    ends_frame: bool
    """Whether no graph break follows it."""
    sources: Mapping[str, Any]
    """What `shaped` gives for each value that the frame read, by its name: `L['x']`."""
    inputs: Sequence[Any]
    """And for each input of its graph."""
    guards: Sequence[Any]
    replacements: Mapping[Any, Any]
    """For symbols that turned out to equal something."""
    hints: Mapping[Any, Any]


def region_of(module: GraphModule) -> Region | None:
    """Of the graph that has just been compiled, if Dynamo made it."""
    tracing = translator()
    try:
        return None if tracing is None else _region(tracing.output, module)
    except AttributeError as error:
        log.info("Warm-up cannot see the traces of this torch: %s", error)
        return None


def _region(output: Any, module: GraphModule) -> Region:
    env = output.shape_env
    hints = dict(values_of_symbols(env))
    guards = [guard.expr for guard in env.guards]
    for symbol, bounds in env.var_to_range.items():
        if symbol in hints:
            ends = (sympy.Ge, bounds.lower), (sympy.Le, bounds.upper)
            guards += [test(symbol, end, evaluate=False) for test, end in ends if end.is_Integer]
    inputs = module.graph.find_nodes(op="placeholder")
    return Region(
        output.root_tx.f_code,
        ends_frame(module),
        {
            name_of(tracked.source): shaped(tracked.fake)
            for tracked in output.tracked_fakes
            if not isinstance(tracked.fake, torch.nn.Parameter)
        },
        [shaped(node.meta.get("example_value")) for node in inputs],
        guards,
        {symbol: env.replace(symbol) for symbol in list(env.replacements)},
        hints,
    )


def is_whole_call(region: Region, caller: CodeType) -> bool:
    """Whether the graph about to run is all that the call which `caller` has made does."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not frame.f_code.co_filename.startswith(_PLUMBING):
        frame = frame.f_back  # fuser's own
    others = []
    while frame is not None and frame.f_code is not caller:
        code = frame.f_code
        if not code.co_filename.startswith(_PLUMBING):
            others.append((code.co_filename, code.co_name))
        frame = frame.f_back
    own = region.code.co_filename, region.code.co_name
    return region.ends_frame and others in ([], [own])


def sources_of(
    region: Region, is_method: bool, args: Sequence[object], kwargs: Mapping[str, object]
) -> dict[str, object]:
    """A call's arguments, by the names that the traced frame has for them."""
    code = region.code
    cells = tuple(CellType() for _ in code.co_freevars)
    signature = inspect.signature(FunctionType(code, {}, closure=cells))
    given = (None, *args) if is_method and code.co_argcount else args
    try:
        return {
            f"L[{k!r}]": x for k, x in signature.bind_partial(*given, **kwargs).arguments.items()
        }
    except TypeError:
        return {}


def original(subject: object) -> Any:
    """What `torch.compile` was given, or None if `subject` is not its result."""
    if isinstance(subject, torch.nn.Module):
        in_place = subject._compiled_call_impl is not None
        return subject if in_place else getattr(subject, "_orig_mod", None)
    return getattr(subject, "_torchdynamo_orig_callable", None)


def expect_any_size(tensor: torch.Tensor, axis: int) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, axis)


@contextmanager
def tracing_ahead(traces: int) -> Iterator[None]:
    """Allows this many traces of a frame, takes no two sizes for one because they happen to be
    equal, and builds backward passes at once."""
    wanted = [
        ("torch._dynamo.config", "recompile_limit", traces),
        ("torch._dynamo.config", "accumulated_recompile_limit", traces),
        ("torch.fx.experimental._config", "use_duck_shape", False),
        ("torch._functorch.config", "force_non_lazy_backward_lowering", True),
    ]
    with ExitStack() as stack:
        for module, name, value in wanted:
            if find(f"{module}:{name}", "warm-up may leave some calls cold") is not None:
                stack.enter_context(sys.modules[module].patch({name: value}))
        yield
