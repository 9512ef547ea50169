"""From a subject to a `Frozen`. Whatever is no leaf of a call is fixed as it is now."""

import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch

from concretize.errors import ArgumentError, FormatError, InputError, Source, located
from concretize.graph.ir import CPU
from concretize.symbolic.expr import Expr, constant, given, parts, substitute
from concretize.walk.inputs import PLAIN_TENSORS
from fuser.definition.fusion import FusionDefinition, described, plans_of
from fuser.exporting.expressions import encode_expressions
from fuser.exporting.frozen import Frozen, FrozenTrace
from fuser.exporting.interface import Interface, with_leaves
from fuser.exporting.program import LoadedProgram
from fuser.exporting.results import frozen_form
from fuser.storage.fusions import encode_fusion
from fuser.tracing.forms import Form
from fuser.tracing.function import Traces
from fuser.tracing.state import Link
from fuser.tracing.trace import Trace
from fuser.warmup.inputs import device_of
from fuser.warmup.ranges import Point, TensorSpec
from fuser.warmup.routes import Failed, Route
from fuser.warmup.space import SearchSpace
from fuser.warmup.steps import surveyed
from fuser.warmup.traced import JitFrontEnd, traces_of

Parameter = inspect.Parameter
Call = tuple[Sequence[object], Mapping[str, object]]
Subject = tuple[Frozen, Sequence[torch.Tensor], Call]
"""The program, its weights, and the call with specs as that program takes it."""


class _TracesOnly(JitFrontEnd):
    def route(self, space: SearchSpace, point: Point) -> Route | Failed:
        route = super().route(space, point)
        return route if isinstance(route, Failed) else route._replace(fusions=())


class _Ordinal:
    """Stands for a leaf, to learn what the front end calls it."""

    __slots__ = ("number",)

    def __init__(self, number: int) -> None:
        self.number = number


class _Weights:
    def __init__(self, leaves: int) -> None:
        self.leaves = leaves
        """How many there are."""
        self.tensors: list[torch.Tensor] = []
        self._positions: dict[int, int] = {}
        self._kept: list[torch.Tensor] = []

    def position(self, tensor: torch.Tensor, name: str) -> int:
        if (
            type(tensor) not in PLAIN_TENSORS
            or tensor.layout is not torch.strided
            or tensor.is_meta
        ):
            raise FormatError(f"`{name}` is no plain, dense tensor")
        if id(tensor) not in self._positions:
            self._positions[id(tensor)] = self.leaves + len(self.tensors)
            self._kept.append(tensor)
            self.tensors.append(tensor.detach().resolve_conj().resolve_neg())
        return self._positions[id(tensor)]


def _check_assignments(traces: Sequence[Trace]) -> None:
    """What no call reads can be dropped, since a new process has no such object."""
    read = {(x.parent.name, x.name) for trace in traces for x in trace.state.links if x.parent}
    holders = {holder for holder, _ in read}
    for name, holder in (assigned for trace in traces for assigned in trace.outline.assigned):
        if holder.is_argument:
            raise FormatError(f"it changes its argument `{name}`. Return the new value instead")
        if (holder.name, name) in read or (name == holder.name and name in holders):
            raise FormatError(
                f"it reads `{name}` and assigns to it, but an export fixes Python's state. Keep "
                "state in a tensor that is written in place, or pass it in and return it. If only "
                "a first call assigns it, make that call before exporting"
            )


def _check_attributes(traces: Sequence[Trace], attributes: set[str]) -> None:
    """`attributes` are those that the example tensors were given in Python."""
    if read := [name for trace in traces for name in trace.state.names & attributes]:
        raise FormatError(
            f"it reads `{min(read)}`, which an example tensor has as a Python attribute, but an "
            "export takes only a tensor's elements. Pass that value as an argument"
        )


def _frozen_trace(
    trace: Trace, values: Mapping[Link, Any], leaves: Mapping[str, int], weights: _Weights
) -> FrozenTrace:
    """`leaves` has the number of each variable that is one."""
    outline, positions = trace.outline, dict(leaves)
    if outline.gradients:
        raise FormatError("it turns gradients on, but an export takes none")
    if outline.eager_because:
        raise FormatError(outline.eager_because)
    origins = [given(x) if isinstance(x, str) else x for x in outline.origins]
    used = {part.attr for part in parts([*origins, *outline.guards]) if part.op == "input"}
    renamed = {}
    for link, value in values.items():
        if link.variable in used and link.variable not in positions:
            if link.kind == "tensor":
                positions[link.variable] = weights.position(value, link.name)
            else:
                renamed[given(link.variable)] = constant(value)
    renamed |= {given(variable): given(position) for variable, position in positions.items()}
    meanings = {test: meaning for meaning, (*_, test) in trace.entry.guards.items()}
    guards = {
        test: meanings.get(traced, "its sizes are as they were")
        for traced, test in zip(outline.guards, substitute(outline.guards, renamed))
        if any(part.op == "input" and part.attr < weights.leaves for part in parts([test]))
    }
    inputs = tuple(substitute(origins, renamed))
    encode_expressions([*guards, *inputs])  # so that it fails before anything is compiled
    groups = [[leaves[x.variable] for x in g if x.variable in leaves] for g in trace.state.distinct]
    return FrozenTrace(
        encode_fusion(trace.plans.graph, trace.plans.name),
        tuple(guards),
        tuple(guards.values()),
        inputs,
        frozen_form(outline.result, positions),
        tuple(tuple(group) for group in groups if len(group) > 1),
        tuple(positions[variable] for variable in outline.written),
        tuple((positions[variable], count) for variable, count in outline.hazards),
    )


def _interface(subject: Callable[..., object], name: str, call: Call) -> Interface:
    """The parameters are those of the innermost function that takes the call, so that each can be
    given by position or by name."""
    inner = getattr(subject, "__wrapped__", subject)
    inner = inner.forward if isinstance(inner, torch.nn.Module) else subject
    with suppress(TypeError, ValueError):
        (signature := inspect.signature(inner)).bind(*call[0], **call[1])
        return Interface.of(name, signature, *call)
    return Interface.of(name, inspect.signature(subject, follow_wrapped=False), *call)


def _with_numbers(subject: Callable[..., object], call: Call) -> Call:
    """`jit` leaves a default that is a number symbolic, so it is passed like any other."""
    args, kwargs = call
    signature = inspect.signature(subject, follow_wrapped=False)
    try:
        passed = signature.bind(*args, **kwargs).arguments
    except TypeError as error:
        names = ", ".join(signature.parameters)
        raise InputError(f"export takes the arguments of a call ({names}): {error}.") from None
    defaults = {
        name: parameter.default
        for name, parameter in signature.parameters.items()
        if name not in passed
        and type(parameter.default) in (int, float)
        and parameter.kind is not Parameter.POSITIONAL_ONLY
    }
    return args, {**kwargs, **defaults}


def _freeze_jit(
    subject: Callable[..., object], traces: Traces, call: Call, max_plans: int
) -> Subject:
    name, source = traces.subject.name, traces.subject.source
    interface = _interface(subject, name, call := _with_numbers(subject, call))
    examples = (x for x in interface.picked(*call) if isinstance(x, torch.Tensor))
    attributes = {attribute for x in examples for attribute in vars(x)}
    call = with_leaves(call, lambda x: x.detach() if isinstance(x, torch.Tensor) else x)
    front_end = _TracesOnly(subject, traces, *call)
    with torch.no_grad(), surveyed(front_end, max_plans):
        pass
    counter = itertools.count()
    marked = with_leaves(call, lambda leaf: _Ordinal(next(counter)))
    order = {x.number: n for n, x in enumerate(interface.picked(*marked))}
    numbers = {
        leaf: order[x.number]
        for leaf, x in JitFrontEnd(subject, traces, *marked).leaves.items()
        if isinstance(x, _Ordinal)
    }
    weights, frozen = _Weights(len(order)), []
    try:
        _check_assignments(list(front_end.traced))
        _check_attributes(list(front_end.traced), attributes)
        for trace, (values, names) in front_end.traced.items():
            leaves = {
                variable: numbers[leaf] for variable, leaf in names.items() if leaf in numbers
            }
            frozen.append(_frozen_trace(trace, values, leaves, weights))
    except FormatError as error:
        raise _refusal(name, error, source) from None
    device = next(iter(front_end.traced)).outline.device
    return Frozen(name, device, interface, tuple(frozen)), weights.tensors, call


def _refusal(name: str, error: FormatError, source: Source) -> FormatError:
    if "\n" in str(error):  # it has a line of its own
        return FormatError(f"cannot export `{name}`: {error}")
    return FormatError(located(f"cannot export `{name}`: {str(error).rstrip('.')}.", source))


def _freeze_definition(definition: FusionDefinition, call: Call) -> Subject:
    """It takes its inputs as they were given, in a list or one by one, and returns a list."""
    args, kwargs = call
    if kwargs:
        raise ArgumentError(f"a definition takes its inputs in order, not by name: {[*kwargs]}.")
    signature = inspect.Signature([Parameter("inputs", Parameter.VAR_POSITIONAL)])
    interface, graph = (
        Interface.of(definition.name, signature, args, {}),
        plans_of(definition).graph,
    )
    inputs, counter, waiting = list[Expr](), itertools.count(), [*interface.forms]
    while waiting:
        form = waiting.pop()
        waiting += form.parts[::-1]
        if form.kind in ("tensor", "int", "float", "value"):
            inputs.append(constant(form.detail) if form.kind == "value" else given(next(counter)))
    result = Form("list", None, tuple(Form("output", n) for n in range(len(graph.outputs))))
    trace = FrozenTrace(encode_fusion(graph, definition.name), (), (), tuple(inputs), result)
    tensors = [x for x in interface.picked(args, {}) if isinstance(x, TensorSpec | torch.Tensor)]
    device = next(map(device_of, tensors), CPU)
    return Frozen(definition.name, device, interface, (trace,)), (), call


def freeze(subject: object, call: Call, max_plans: int) -> Subject:
    if isinstance(subject, LoadedProgram):
        return subject.frozen, subject.weights, call
    if isinstance(subject, FusionDefinition):
        return _freeze_definition(subject, call)
    if callable(subject) and (traces := traces_of(subject)):
        return _freeze_jit(subject, traces, call, max_plans)
    raise ArgumentError(
        "export takes a jit function or module, a FusionDefinition or a loaded program, not "
        f"{described(subject)}. Wrap a function or a model in `fuser.jit`."
    )
