"""From a `torch.compile` model to its fusions.

The model is called at a point, and stopped as it enters its graph. That trace's guards say which
other points it serves. A model with graph breaks has Python between its graphs that no guard
describes, so it is run, on zeros, at every point.
"""

import inspect
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import z3

from concretize.errors import ArgumentError, LimitError
from concretize.graph.ir import Graph
from fuser.backend.private import regions
from fuser.backend.watching import Trace, watching
from fuser.warmup.arguments import by_parameter, named_leaves, realize
from fuser.warmup.inputs import Geometry, Input, input_at, ranges_in
from fuser.warmup.quantities import Formula, Quantity, all_of
from fuser.warmup.ranges import Range, TensorSpec, Varying
from fuser.warmup.space import Point, Search
from fuser.warmup.survey import Survey
from fuser.warmup.symbols import DependsOnData, Symbols

MAX_TRACES = 256

log = logging.getLogger("fuser")


class _Entered(BaseException):
    """Stops a call before its graph runs. No handler of the model's own should catch it."""


def leaves_of(subject: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    function = regions.original(subject)
    if inspect.ismethod(subject):
        args = (subject.__self__, *args)
    return named_leaves(by_parameter(getattr(function, "forward", function), args, kwargs))


def _ranges(leaves: Mapping[str, Any]) -> frozenset[Range]:
    return frozenset(r for name, leaf in leaves.items() for r, _ in ranges_in(name, leaf))


def _fixed(argument: Any) -> Input:
    plain = isinstance(argument, torch.Tensor) and regions.shaped(argument) is not None
    return Geometry.of(argument) if plain else Quantity(argument)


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


class _Explorer:
    def __init__(
        self, subject: Any, args: Sequence[Any], kwargs: Mapping[str, Any], survey: Survey
    ) -> None:
        self._subject, self._args, self._kwargs = subject, args, kwargs
        self._survey, self._space = survey, survey.space
        self._leaves = leaves_of(subject, args, kwargs)
        self._entered: list[tuple[Trace, list[Input]]] = []
        """By the latest call, each with its graph's inputs."""
        self._effects = ExitStack()
        self._runs = False
        """Whether some call has had to run."""
        self._seen: set[int] = set()
        self._unknown: set[str] = set()

    def _watch(self, trace: Trace, arguments: Sequence[Any]) -> None:
        first = not self._entered
        self._entered.append((trace, list(map(_fixed, arguments))))
        if first and regions.is_whole_call(trace.region, self._call.__code__):
            raise _Entered
        if not self._runs:
            self._survey.check_held(self._space.names, "the model has a graph break")
            model = getattr(self._subject, "__self__", self._subject)
            buffers = model.buffers() if isinstance(model, torch.nn.Module) else ()
            given = [x for x in self._leaves.values() if isinstance(x, torch.Tensor)]
            self._effects.enter_context(_restoring([*given, *buffers]))
            self._runs = True

    def _call(self, point: Point) -> bool:
        """Gives whether one graph was the whole call."""
        args, kwargs = realize((self._args, self._kwargs), self._space, point)
        for name, real in leaves_of(self._subject, args, kwargs).items():
            if isinstance(spec := self._leaves[name], TensorSpec):
                real.untyped_storage().fill_(0)
                for axis, size in enumerate(spec.shape):
                    if isinstance(size, Varying):
                        regions.expect_any_size(real, axis)
        self._entered = []
        try:
            with watching(self._watch):
                self._subject(*args, **kwargs)
        except _Entered:
            return True
        return False

    def _symbols(
        self, trace: Trace, fixed: list[Input], leaves: Mapping[str, Any], point: Point
    ) -> Symbols:
        symbols = Symbols(trace.region)
        for name, leaf in leaves.items():
            symbols.bind(trace.region.sources[name], input_at(leaf, self._space, point))
        for traced, given in zip(trace.region.inputs, fixed):
            symbols.bind(traced, given)
        return symbols

    def _explore(
        self, trace: Trace, fixed: list[Input], leaves: Mapping[str, Any], region: Formula
    ) -> None:
        def reader(graph: Graph, inputs: Sequence[Any]) -> Callable[[Point], list[Input]]:
            return lambda point: self._symbols(trace, fixed, leaves, point).inputs(graph, inputs)

        for plans, inputs in trace.fusions:
            assert plans.device is not None
            try:
                self._survey.explore(plans, plans.device, region, reader(plans.graph, inputs))
            except DependsOnData:
                if plans.name not in self._unknown:
                    log.warning("`%s` is not warmed up: its sizes depend on data.", plans.name)
                    self._unknown.add(plans.name)
        self._survey.succeeded |= not trace.fusions

    def _serves(
        self, trace: Trace, fixed: list[Input], point: Point
    ) -> tuple[Quantity, dict[str, Any]]:
        """The condition for entering `trace`, and the varying arguments that it knows by name."""
        region, original = trace.region, regions.original(self._subject)
        args = (
            (self._subject.__self__, *self._args) if inspect.ismethod(self._subject) else self._args
        )
        is_method = inspect.ismethod(original) or isinstance(original, torch.nn.Module)
        named = named_leaves(regions.sources_of(region, is_method, args, self._kwargs))
        varying = {name: leaf for name, leaf in named.items() if _ranges({name: leaf})}
        known = {name: leaf for name, leaf in varying.items() if name in region.sources}
        symbols = self._symbols(trace, fixed, known, point)
        conditions = [
            symbols.matches(
                region.sources[name],
                input_at(leaf, self._space, point),
                strided=getattr(leaf, "strides", None) is not None,
            )
            for name, leaf in known.items()
        ]
        # Dynamo takes an int for a constant until it has seen it change, and lists no such int.
        held = _ranges({name: leaf for name, leaf in varying.items() if name not in known})
        held |= frozenset(self._space.names) - _ranges(known)
        serves = all_of([*conditions, *map(symbols.read, region.guards), Quantity(True, held=held)])
        if not serves.value:  # the frame's arguments are not those of the call
            return Quantity(True, held=frozenset(self._space.names)), {}
        return serves, known

    def _visit(self, point: Point) -> Formula:
        """Gives the points that this one settles."""
        space, survey = self._space, self._survey
        here = space.at(point, point)
        try:
            whole = self._call(point)
        except LimitError:
            raise
        except Exception as error:  # noqa: BLE001  whatever the model raises for these inputs
            survey.note_failed_trace(error, point)
            return here
        if not self._entered:
            message = 'the call ran no graph of backend="fuser", so there is nothing to warm up.'
            survey.note_failed_trace(ArgumentError(message), point)
        if not whole:
            for trace, fixed in self._entered:
                self._explore(trace, fixed, {}, here)
            return here
        ((trace, fixed),) = self._entered
        serves, known = self._serves(trace, fixed, point)
        if id(trace) in self._seen:  # a first visit may be to a trace whose ints are constants
            survey.check_held(serves.held, "Dynamo's guards on it have no formula")
        self._seen.add(id(trace))
        region = space.region(serves, point)
        self._explore(trace, fixed, known, z3.And(survey.possible, region))
        return region

    def run(self) -> None:
        search = Search(self._space, self._survey.possible)
        search.preferences = typical = self._space.typical()
        with regions.tracing_ahead(MAX_TRACES), self._effects:
            for point in search:
                search.exclude(self._visit(point))
                # Ints that change together become symbolic in one trace.
                changed = z3.And([z3.Not(self._space.at(point, [r])) for r in point])
                search.preferences = [z3.And(changed, typical[0]), *typical]


def explore(subject: Any, args: Sequence[Any], kwargs: Mapping[str, Any], survey: Survey) -> None:
    _Explorer(subject, args, kwargs, survey).run()
