"""Reports each frame that Dynamo traces for this backend, or gives up on, as a miss.

The backend itself is called too late for that: after tracing, and never at the recompile limit.
"""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import islice

import torch
from torch.utils.weak import WeakIdKeyDictionary

from concretize.errors import FuserError, Source
from fuser.events.bus import emit, subscribe
from fuser.events.misses import Miss, stage
from fuser.events.needs import Arguments, FailedGuard, LimitReached, NewFrame
from fuser.events.notices import GraphBreak, StillInEager, WatchBegan
from fuser.torch_private.compiler.dynamo import function_name
from fuser.torch_private.compiler.frames import Break, FrameCompile, ask_again

_MAX_DESCRIBED = 256

_traced = WeakIdKeyDictionary()
"""For each code object, the arguments of each of its traces, by Dynamo's name for that."""
_given_up = WeakIdKeyDictionary()
"""For each code object that Dynamo has left to eager, how it did and what to say of it."""


def _spread(arguments: Mapping[str, object]) -> list[tuple[str, object]]:
    """With the first items of their containers too, such as `kwargs['input_ids']`."""
    found = list(arguments.items())
    for name, value in found:  # the list grows
        room = max(_MAX_DESCRIBED - len(found), 0)
        if type(value) is dict:
            items = islice(value.items(), room)
            found += [(f"{name}[{key!r}]", x) for key, x in items if type(key) in (str, int)]
        elif type(value) is tuple or type(value) is list:
            found += [(f"{name}[{position}]", x) for position, x in enumerate(value[:room])]
    return found


def _describe(arguments: Mapping[str, object]) -> Arguments:
    found = {}
    for name, value in _spread(arguments):
        if isinstance(value, bool | int | float | str | None):
            found[name] = repr(value)
        elif type(value) is torch.Tensor and value.layout is torch.strided and not value.is_nested:
            found |= {f"{name}.size({axis})": str(n) for axis, n in enumerate(value.shape)}
            found |= {f"{name}.stride()": str(value.stride()), f"{name}.dtype": str(value.dtype)}
    return found


def _distance(old: Arguments, new: Arguments) -> int:
    """Sizes and strides count for little, since Dynamo soon stops fixing them; but it always
    traces the sizes 0 and 1 apart."""
    names = {name for name, _ in old.items() ^ new.items()}
    return sum(
        1 if name.endswith(")") and {old.get(name), new.get(name)}.isdisjoint("01") else 8
        for name in names
    )


def _closest(frame: FrameCompile, arguments: Arguments) -> FailedGuard | None:
    known: dict[str, Arguments] = _traced.get(frame.code, {})
    ours = [name for name in frame.earlier() if name in known]
    if not ours:
        return None
    name = min(ours, key=lambda name: _distance(known[name], arguments))
    return FailedGuard(frame.failed_guard(name), known[name])


def _reporting_breaks(
    frame: FrameCompile, trace: Callable[[], object]
) -> tuple[object, Break | None]:
    """The result of tracing, or else the graph break at which Dynamo gave up on the frame."""
    result, fatal = None, None
    with stage("Dynamo"), frame.noting_breaks() as breaks:
        try:
            result = trace()
        except Exception as error:
            fatal = next((found for found in breaks if found.error is error), None)
            if fatal is None:
                raise
    for found in breaks:
        skips = fatal is not None and found.error is fatal.error
        emit(GraphBreak(found.reason, Source(found.file, found.line), skips))
    breaks.clear()  # an error holds its frames
    return result, fatal


def _remember(frame: FrameCompile, error: Exception, notice: StillInEager) -> None:
    if how := frame.given_up(error):
        _given_up[frame.code] = how, notice


def _repeat_refusal(frame: FrameCompile) -> object | None:
    """For a frame that comes here only because a watch has begun. Nothing is traced again."""
    how, notice = _given_up.get(frame.code, (None, None))
    answer = how and frame.give_up_again(how)
    if answer is None:
        _given_up.pop(frame.code, None)
    else:
        emit(notice)
    return answer


def _watch_began(began: WatchBegan) -> None:
    for code in list(_given_up):
        ask_again(code)


def report_frame(frame: FrameCompile, trace: Callable[[], object]) -> object:
    if (answer := _repeat_refusal(frame)) is not None:
        return answer
    code, arguments = frame.code, _describe(frame.locals)
    name, source = function_name(code, frame.locals), Source(code.co_filename, code.co_firstlineno)
    closest = partial(_closest, frame, arguments)
    need = NewFrame(source, frame.locals, frame.globals, arguments, frame.all_dynamic, closest)
    with Miss(name) as miss:
        try:
            miss.confirm(need)
        except FuserError:
            frame.uncount()
            raise
        if limit := frame.exceeded_limit():
            miss.outcome = LimitReached(*limit)
        else:
            _traced[code] = {**_traced.get(code, {}), frame.name: arguments}
            result, fatal = _reporting_breaks(frame, trace)
    # A miss that raises is not reported, so these raise only now.
    if limit:
        try:
            return trace()
        except Exception as error:
            reason = f"it stops at {limit[1]} traces, and none of them serves this call"
            _remember(frame, error, StillInEager(name, reason, source, limit[0]))
            raise
    if fatal:
        line = Source(fatal.file, fatal.line)
        _remember(frame, fatal.error, StillInEager(name, fatal.reason, line, None))
        raise fatal.error
    return result


subscribe(WatchBegan, _watch_began)
