"""`jit`: the wrapper that a user calls, and its traces."""

import functools
import inspect
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, Protocol, TypeVar, overload

import torch

from concretize.errors import (
    UNKNOWN_SOURCE,
    ArgumentError,
    DefinitionError,
    Source,
    TraceError,
    located,
)
from concretize.walk.inputs import PLAIN_TENSORS
from fuser.definition.fusion import FusionDefinition
from fuser.service.service import SERVICE
from fuser.settings import settings
from fuser.torch_private import modes
from fuser.tracing.effects import warn
from fuser.tracing.entry import MISS, define
from fuser.tracing.history import TraceHistory
from fuser.tracing.module import JitCallable, JitModule, jit_module
from fuser.tracing.state import State
from fuser.tracing.subject import Subject
from fuser.tracing.trace import NeedsFirstCall, Trace, make_trace

MAX_TRACES = 64
"""For each function. The one that was used longest ago is dropped first."""

P = ParamSpec("P")
R = TypeVar("R", covariant=True)
Parameter = inspect.Parameter

_DECORATES = object()
"""In place of the function, as in `@jit(fuse_random=True)`."""
_ANY_ARGUMENTS = inspect.Signature(
    [Parameter("args", Parameter.VAR_POSITIONAL), Parameter("kwargs", Parameter.VAR_KEYWORD)]
)
_PASSED_AS: dict[Any, str] = {
    Parameter.VAR_POSITIONAL: "*{0}",
    Parameter.KEYWORD_ONLY: "{0}={0}",
    Parameter.VAR_KEYWORD: "**{0}",
}
# Under another tracer or transform, jit's own included, the function is inlined into it.
_WRAPPER = """\
def wrapper{signature}:
    if (
        _jit_in_dynamo()
        or _jit_dispatch_modes()
        or _jit_transforms_active()
        or _jit_forward_ad.{level} >= 0
    ):
        return _jit_function({passed})
    _jit_result = _jit_traces.enter({names})
    return _jit_traces.miss(({names})) if _jit_result is _jit_miss else _jit_result

def call({names}):
    return _jit_function({passed})

def bind{signature}:
    return ({names})
"""


class Jitted(Protocol[P, R]):
    __wrapped__: Callable[..., Any]

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...

    def __get__(self, instance: object, owner: type | None = None) -> Any: ...

    def definition(self, *args: P.args, **kwargs: P.kwargs) -> FusionDefinition:
        """The fusion that this call would run, without gradients. Meta tensors will do."""


def _no_trace(*arguments: object) -> object:
    return MISS


class Traces:
    """The traces of one function, the most recently used first."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.enter: Callable[..., Any] = _no_trace
        self._traces: tuple[Trace, ...] = ()
        self.pinned: set[Trace] = set()
        """Those that were warmed up, and so are never dropped."""
        self._history = TraceHistory(subject, MAX_TRACES)
        self._lock = threading.RLock()
        with SERVICE.lock:
            SERVICE.caches.add(self)

    def clear(self) -> None:
        self._traces, self.enter = (), _no_trace
        self.pinned.clear()
        self._history.clear()

    def _promote(self, trace: Trace) -> None:
        with self._lock:
            others = (other for other in self._traces if other is not trace)
            ordered = (trace, *others)
            warmed = (other for other in ordered[MAX_TRACES:] if other in self.pinned)
            self._traces, self.enter = (*ordered[:MAX_TRACES], *warmed), trace.enter

    def miss(self, arguments: Sequence[object]) -> object:
        """Serves a call that the most recent trace turned down."""
        for trace in self._traces:
            result = trace.enter(*arguments)
            if result is not MISS:
                self._promote(trace)
                return result
        subject = self.subject
        state = State(subject.parameters, arguments)
        state.is_real_call = True
        for link in state.links:
            if link.kind == "tensor" and link.is_argument and not _is_plain(link.value):
                if link.value.is_meta:
                    return subject.call(*arguments)
                return subject.call_eagerly(f"`{link.name}` is no plain, dense tensor", *arguments)
        try:
            trace = self.find(arguments, state)
        except NeedsFirstCall:
            failure = None
        except Exception as error:
            if not state.owes_writes:
                raise
            failure = repr(error)
        else:
            return self._enter_new(trace, arguments)
        if failure is None:
            return subject.call_eagerly("this call fills a `functools` cache", *arguments)
        # It should write, and then raise the same.
        result = subject.call_eagerly(f"tracing it raised {failure}", *arguments)
        warn(f"`{subject.name}` ran eagerly, since tracing it raised {failure}.", subject.source)
        return result

    def _enter_new(self, trace: Trace, arguments: Sequence[object]) -> object:
        subject, result = self.subject, trace.enter(*arguments)
        if result is MISS:
            message = f"something changed `{subject.name}`'s inputs while it was being traced"
            demand = f"The trace needs that {trace.mismatch(arguments)}."
            raise TraceError(located(f"{message}. {demand}", subject.source))
        return result

    def find(self, arguments: Sequence[object], state: State | None = None) -> Trace:
        """The trace for this call. Of threads that miss together, one makes it."""
        subject = self.subject
        with self._lock:
            trace = next((t for t in self._traces if t.mismatch(arguments) is None), None)
            if trace is None:
                state = state or State(subject.parameters, arguments)
                trace = self._retrace(arguments, state, self._traces)
            if trace.reusable:
                self._promote(trace)
            return trace

    def _retrace(
        self, arguments: Sequence[object], state: State, earlier: Sequence[Trace]
    ) -> Trace:
        """Every trace is made here. `state` has this call's arguments alone."""
        checks = settings().check

        def make() -> Trace:
            trace = make_trace(self.subject, arguments, state)
            if not checks:
                return trace
            from fuser.tracing.checked import with_check

            return with_check(self.subject, trace)

        return self._history.retrace(arguments, state, earlier, make)


def _unlock_traces() -> None:
    """A thread that was tracing at a fork does not exist in the child."""
    for cache in SERVICE.caches:
        if isinstance(cache, Traces):
            cache._lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_traces)


def _is_plain(tensor: torch.Tensor) -> bool:
    if type(tensor) not in PLAIN_TENSORS:
        return False
    return tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_nested)


def _source_of(function: Any) -> Source:
    code = getattr(inspect.unwrap(getattr(function, "forward", function)), "__code__", None)
    return Source(code.co_filename, code.co_firstlineno) if code else UNKNOWN_SOURCE


@overload
def jit(function: Callable[P, R], *, fuse_random: bool = False) -> Jitted[P, R]: ...


@overload
def jit(*, fuse_random: bool = False) -> Callable[[Callable[P, R]], Jitted[P, R]]: ...


def jit(function: Any = _DECORATES, *, fuse_random: bool = False) -> Any:
    """Compiles a function of tensors. It is traced once for each rank and dtype; sizes, ints and
    floats stay symbolic, so a new shape or slice bound does not trace it again.

    Given a module, it gives a module that shares all its state. With `fuse_random`, kernels draw
    random numbers themselves, and those are not eager's."""
    if not isinstance(fuse_random, bool):
        raise ArgumentError(f"`fuse_random` must be True or False, not {fuse_random!r}.")
    again = functools.partial(jit, fuse_random=True) if fuse_random else jit
    if function is _DECORATES:
        return again
    if not callable(function):
        raise DefinitionError(f"jit takes a function, not {type(function).__name__}.")
    if isinstance(function, JitModule):
        if not fuse_random:
            return function
        function = function.__wrapped__
    wrap = functools.partial(_wrap, fuses_random=fuse_random)
    if isinstance(function, torch.nn.Module):
        return jit_module(function, wrap, again)
    wrapper = wrap(function)
    is_bound = inspect.ismethod(function) or isinstance(function, functools.partial)
    if is_bound or not hasattr(type(function), "__get__"):
        bound = JitCallable(wrapper)
        functools.update_wrapper(bound, wrapper)
        bound.__wrapped__, bound.jit_again = function, again
        wrapper = bound
    return wrapper


def _wrap(function: Callable[..., Any], fuses_random: bool) -> Any:
    is_python = inspect.isfunction(function) or inspect.ismethod(function)
    signature = inspect.signature(function, follow_wrapped=False) if is_python else _ANY_ARGUMENTS
    parameters = list(signature.parameters.values())
    bare = [p.replace(default=Parameter.empty, annotation=Parameter.empty) for p in parameters]
    text = _WRAPPER.format(
        level=modes.FORWARD_AD_LEVEL,
        signature=inspect.Signature(bare),
        names="".join(f"{p.name}, " for p in parameters),
        passed=", ".join(_PASSED_AS.get(p.kind, "{0}").format(p.name) for p in parameters),
    )
    namespace: dict[str, Any] = {
        "_jit_function": function,
        "_jit_in_dynamo": torch.compiler.is_dynamo_compiling,
        "_jit_dispatch_modes": modes.dispatch_modes,
        "_jit_transforms_active": modes.transforms_active,
        "_jit_forward_ad": modes.forward_ad,
        "_jit_miss": MISS,
    }
    wrapper: Any = define("wrapper", [text], namespace)
    bind = namespace["bind"]
    optional = [p for p in parameters if p.default is not Parameter.empty]
    for generated in (wrapper, bind):
        generated.__defaults__ = tuple(p.default for p in optional if p.kind != p.KEYWORD_ONLY)
        generated.__kwdefaults__ = {p.name: p.default for p in optional if p.kind == p.KEYWORD_ONLY}
    name = getattr(function, "__name__", type(function).__name__)
    names = tuple(signature.parameters)
    source = _source_of(function)
    traces = Traces(Subject(function, name, source, names, namespace["call"], fuses_random))
    namespace["_jit_traces"] = traces

    def definition(*args: object, **kwargs: object) -> FusionDefinition:
        with torch.no_grad():
            return traces.find(bind(*args, **kwargs)).definition

    functools.update_wrapper(wrapper, function, updated=("__dict__",) if is_python else ())
    wrapper.definition, wrapper._traces = definition, traces
    return wrapper
