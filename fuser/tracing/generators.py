"""Traces `get_rng_state` and `set_rng_state`, on which `fork_rng` and checkpointing rest.

They become calls that keep their place among the random ops. Neither goes through the dispatcher,
so while any thread traces, those functions find stand-ins for the default generators.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import replace

import torch

from concretize.graph.attributes import Called
from concretize.graph.calls import PythonCall
from concretize.graph.ir import CPU
from fuser.builder.values import Scalar, Tensor
from fuser.torch_private import modes
from fuser.tracing.places import Family, Place
from fuser.tracing.recording import Recording
from fuser.tracing.state import State
from fuser.tracing.tensor import Traced, refusal

_current: ContextVar["Generators | None"] = ContextVar("fuser generators", default=None)


class Generators:
    def __init__(self, tracer: Recording) -> None:
        self._tracer = tracer
        self._calls: list[int] = []
        self._saved: set[int] = set()
        self._only_restores = True
        """Whether each state that the function sets is one that it saved."""

    def _call(self, name: str, function: Callable[..., object], *operands: Tensor) -> Scalar:
        call = self._tracer.recorder.scalar(
            "call", operands, PythonCall(name, function, pure=False)
        )
        self._calls.append(call.position)
        return call

    def get_state(self, generator: torch.Generator) -> Traced:
        tracer = self._tracer
        with modes.untraced():
            length = len(generator.get_state())
        call = self._call("get_rng_state", lambda: [generator.get_state()])
        with tracer.recorder.on(tracer.calls.in_graph(CPU)):
            value = tracer.recorder.tensor("result", [call, length], 0, torch.uint8, (0,))
        self._saved.add(value.position)
        return tracer.wrap(Place(value, Family()), CPU)

    def set_state(self, generator: torch.Generator, state: torch.Tensor) -> None:
        value = self._tracer.value(self._tracer.lifted(state))
        self._call("set_rng_state", generator.set_state, value)
        self._only_restores &= value.position in self._saved

    @contextmanager
    def followed(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            with _STAND_INS.installed():
                yield
        finally:
            _current.reset(token)

    def finish(self, state: State) -> None:
        """Call it when all ops are traced."""
        tracer = self._tracer
        if tracer.calls.seeds:
            at_hand = not state.names.isdisjoint(("default_generator", "default_generators"))
            at_hand |= any(type(link.value) is torch.Generator for link in state.links)
            if at_hand and "set_state" in state.names:
                raise tracer.recorder.refuse(
                    "jit cannot trace a generator's `set_state`. Use `torch.set_rng_state`, or "
                    "call it outside the function"
                )
        elif self._only_restores:  # nothing moves the state, so these calls can be dropped
            nodes = tracer.recorder.nodes
            for position in self._calls:
                call = replace(nodes[position].attrs.call, pure=True)
                nodes[position] = nodes[position]._replace(attrs=Called(call))


class _StandIn:
    """To a thread that is not tracing, it is the generator."""

    def __init__(self, generator: torch.Generator) -> None:
        self._generator = generator

    def __getattr__(self, name: str) -> object:
        generators = _current.get()
        if generators is not None and name in ("manual_seed", "seed"):
            raise refusal(f"jit cannot trace `{name}`. Call it outside the function")
        if generators is not None and name in ("get_state", "set_state"):
            return lambda *state: getattr(generators, name)(self._generator, *state)
        return getattr(self._generator, name)


class _StandIns:
    def __init__(self) -> None:
        self._lock, self._users, self._undo = threading.Lock(), 0, ExitStack()

    @contextmanager
    def installed(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._undo.enter_context(modes.default_generators_wrapped(_StandIn))
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._undo.close()


_STAND_INS = _StandIns()
