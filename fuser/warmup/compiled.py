"""From a `torch.compile` model to its fusions.

The model is called at a point, and stopped as it enters its graph. That trace's guards say which
other points it serves. A model with graph breaks has Python between its graphs that no guard
describes, so it is run, on zeros, at every point.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch

from concretize.errors import ArgumentError, LimitError
from concretize.symbolic.expr import TRUE, Expr, all_of, evaluate
from fuser.backend.expressions import UnknownSymbol
from fuser.backend.watching import DynamoTrace, watching
from fuser.torch_private.compiler import regions
from fuser.warmup.arguments import all_ranges, by_parameter, named_leaves, realize
from fuser.warmup.inputs import Input, input_of
from fuser.warmup.ranges import Point, Range, TensorSpec, Varying
from fuser.warmup.routes import Failed, ReachedFusion, Route, reached, warn_of_data
from fuser.warmup.space import SearchSpace
from fuser.warmup.symbols import TraceSymbols

MAX_TRACES = 256


class _Entered(BaseException):
    """Stops a call before its graph runs. No handler of the model's own should catch it."""


def is_compiled(subject: object) -> bool:
    return regions.original(subject) is not None


@contextmanager
def _restoring(tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    """Undoes what running a model does to these tensors, and to the random numbers."""
    saved = [tensor.detach().clone() for tensor in tensors]
    devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    try:
        with torch.random.fork_rng(devices):
            yield
    finally:
        for tensor, before in zip(tensors, saved):
            if not torch.equal(tensor, before):
                tensor.data.copy_(before)


class CompileFrontEnd:
    def __init__(
        self, subject: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
    ) -> None:
        self._subject, self._args, self._kwargs = subject, args, kwargs
        self._original = regions.original(subject)
        self._bound = (subject.__self__,) if inspect.ismethod(subject) else ()
        function = getattr(self._original, "forward", self._original)
        self.leaves = named_leaves(by_parameter(function, (*self._bound, *args), kwargs))
        self._entered: list[tuple[DynamoTrace, list[Input]]] = []
        """By the latest call, each with its graph's inputs."""
        self._effects: ExitStack | None = None
        """Once some call has had to run, what undoes that."""
        self._seen: set[int] = set()

    def _watch(self, space: SearchSpace, trace: DynamoTrace, arguments: Sequence[object]) -> None:
        first = not self._entered
        self._entered.append((trace, list(map(input_of, arguments))))
        if first and regions.is_whole_call(trace.region, self._call.__code__):
            raise _Entered
        if self._effects is None:
            space.limit_points(space.names, "the model has a graph break")
            model = getattr(self._subject, "__self__", self._subject)
            buffers = model.buffers() if isinstance(model, torch.nn.Module) else ()
            given = [x for x in self.leaves.values() if isinstance(x, torch.Tensor)]
            self._effects = ExitStack()
            self._effects.enter_context(_restoring([*given, *buffers]))

    def _call(self, space: SearchSpace, point: Point) -> bool:
        """Gives whether one graph was the whole call."""
        (args, kwargs), filled = realize((self._args, self._kwargs), point)
        for spec, real, *_ in filled:
            if isinstance(spec, TensorSpec) and isinstance(real, torch.Tensor):
                real.untyped_storage().fill_(0)  # type: ignore[attr-defined]
                for axis, size in enumerate(spec.shape):
                    if isinstance(size, Varying):
                        regions.expect_any_size(real, axis)
        self._entered = []
        try:
            with regions.tracing_ahead(MAX_TRACES), watching(partial(self._watch, space)):
                self._subject(*args, **kwargs)
        except _Entered:
            return True
        return False

    def _fusions(self, trace: DynamoTrace, symbols: TraceSymbols) -> Iterator[ReachedFusion]:
        for plans, inputs in trace.fusions:
            assert plans.device is not None
            try:
                yield from reached(plans, plans.device, symbols.inputs(plans.graph, inputs))
            except UnknownSymbol:
                warn_of_data(plans)

    def _serves(
        self, region: regions.Region, given: Sequence[Input], point: Point
    ) -> tuple[TraceSymbols, Expr, set[Range]]:
        """The trace's symbols, the condition for entering it, and the ranges that it fixes."""
        is_method = inspect.ismethod(self._original) or isinstance(self._original, torch.nn.Module)
        args = (*self._bound, *self._args)
        named = named_leaves(regions.sources_of(region, is_method, args, self._kwargs))
        varying = {name: leaf for name, leaf in named.items() if all_ranges({name: leaf})}
        known = {name: leaf for name, leaf in varying.items() if name in region.sources}
        symbols = TraceSymbols(region, known, given)
        serves = all_of([*map(symbols.matches, known.items()), *map(symbols.read, region.guards)])
        if not evaluate([serves], point)[0]:  # the frame's arguments are not those of the call
            return TraceSymbols(region, {}, given), TRUE, set(point)
        # Dynamo takes an int for a constant until it has seen it change, and lists no such int.
        unlisted = all_ranges({name: leaf for name, leaf in varying.items() if name not in known})
        return symbols, serves, unlisted | (set(point) - all_ranges(known))

    def route(self, space: SearchSpace, point: Point) -> Route | Failed:
        try:
            whole = self._call(space, point)
        except LimitError:
            raise
        except Exception as error:  # noqa: BLE001  whatever the model raises for these inputs
            return Failed(error)
        if not self._entered:
            message = 'the call ran no graph of backend="fuser", so there is nothing to warm up.'
            return Failed(ArgumentError(message))
        if not whole:
            fusions = [
                fusion
                for trace, given in self._entered
                for fusion in self._fusions(trace, TraceSymbols(trace.region, {}, given))
            ]
            return Route(space.at(point, point), fusions)
        ((trace, given),) = self._entered
        symbols, serves, held = self._serves(trace.region, given, point)
        # A first visit may be to a trace whose ints are constants, and the next trace's are not.
        why = "Dynamo's guards on it have no formula" if id(trace) in self._seen else None
        self._seen.add(id(trace))
        return Route(space.region(serves, point, why, held), list(self._fusions(trace, symbols)))

    def close(self) -> None:
        if self._effects is not None:
            self._effects.close()
