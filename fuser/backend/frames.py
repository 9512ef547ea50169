"""Reports each frame that Dynamo traces for this backend, or gives up on, as a miss.

The backend itself is called too late for that: after tracing, and never at the recompile limit.
"""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch.utils.weak import WeakIdKeyDictionary

from concretize.errors import FuserError, Source
from fuser.events.misses import Miss, stage
from fuser.events.needs import Arguments, FailedGuard, LimitReached, NewFrame
from fuser.torch_private.compiler.dynamo import function_name
from fuser.torch_private.compiler.frames import FrameCompile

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


def _closest(frame: FrameCompile, arguments: Arguments) -> FailedGuard | None:
    known: dict[str, Arguments] = _traced.get(frame.code, {})
    ours = [name for name in frame.earlier() if name in known]
    if not ours:
        return None
    name = min(ours, key=lambda name: _distance(known[name], arguments))
    return FailedGuard(frame.failed_guard(name), known[name])


def report_frame(frame: FrameCompile, trace: Callable[[], object]) -> object:
    code, arguments = frame.code, _describe(frame.locals)
    source, closest = (
        Source(code.co_filename, code.co_firstlineno),
        partial(_closest, frame, arguments),
    )
    with Miss(function_name(code)) as miss:
        try:
            miss.confirm(NewFrame(source, frame.locals, frame.globals, arguments, closest))
        except FuserError:
            frame.uncount()
            raise
        limit = frame.exceeded_limit()
        if limit is None:
            _traced[code] = {**_traced.get(code, {}), frame.name: arguments}
            with stage("Dynamo"):
                return trace()
        miss.outcome = LimitReached(*limit)
    return trace()  # which raises
