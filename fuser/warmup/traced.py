"""From a `jit` function to its fusions. Its traces' guards divide the ranges, as keys then do."""

import inspect
import itertools
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import z3

from concretize.errors import TraceError, located
from fuser.tracing.function import Traces
from fuser.tracing.gradients import Differentiated
from fuser.tracing.signature import fetch_again
from fuser.tracing.state import Link, State
from fuser.tracing.terms import Term, needed_for
from fuser.tracing.trace import Trace
from fuser.warmup.arguments import by_parameter, inputs_at, named_leaves, realize
from fuser.warmup.inputs import Geometry, Input, dense_strides, ranges_in
from fuser.warmup.quantities import Quantity, all_of, apply, opaque
from fuser.warmup.ranges import TensorSpec, Varying
from fuser.warmup.regions import Reader
from fuser.warmup.space import Point, Search, Space
from fuser.warmup.survey import Reach, Survey


def _arguments(subject: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    if inspect.ismethod(subject):
        subject, args = subject.__func__, (subject.__self__, *args)
    return by_parameter(subject, args, kwargs)


def leaves_of(subject: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return named_leaves(_arguments(subject, args, kwargs))


class _Terms:
    """Reads a trace's terms at one point."""

    def __init__(self, inputs: Mapping[str, Input]) -> None:
        self._known: dict[Term, Any] = {}
        self._leaves: dict[str, Any] = {}
        """By their code. A shape is a list of quantities."""
        for variable, given in inputs.items():
            if isinstance(given, Geometry):
                self._leaves[f"{variable}.shape"] = list(given.sizes)
                self._leaves[f"{variable}.stride()"] = list(given.strides)
                self._leaves[f"{variable}.is_contiguous()"] = given.is_contiguous
            else:
                self._leaves[variable] = given
                for kind in (int, float) if isinstance(given.value, int | float) else ():
                    self._leaves[f"{kind.__name__}({variable})"] = given

    def _whole(self, term: Term) -> Quantity:
        found = self._known[term]
        if isinstance(found, list):
            return opaque(tuple(item.value for item in found), found)
        whole: Quantity = found
        return whole

    def _compute(self, term: Term) -> Any:
        if term.op == "constant":
            return Quantity(term.value)
        if term.op == "leaf":
            return self._leaves[term.payload]
        if term.op == "item":
            items, position = self._known[term.operands[0]], term.operands[1].value
            return (
                items[position]
                if isinstance(items, list)
                else opaque(items.value[position], [items])
            )
        operands = [self._whole(operand) for operand in term.operands]
        if term.op == "python":
            return opaque(term.payload(*(x.value for x in operands)), operands)
        return apply(term.op, *operands)

    def read(self, term: Term) -> Quantity:
        for step in needed_for(term, self._known.__contains__):
            self._known[step] = self._compute(step)
        return self._whole(term)

    def unchanged(self, term: Term) -> Quantity:
        """That it is as it was when traced."""
        now = self.read(term)
        return now if term.value is True else apply("eq", now, Quantity(term.value))


def _leaf_names(links: Sequence[Link]) -> dict[str, str]:
    """By variable, as `named_leaves` names them: it has `p.x` where jit has `p[0]`."""
    names: dict[Link, str] = {}
    for link in filter(lambda link: link.is_argument, links):  # parents come first
        if link.parent is None:
            names[link] = link.name
        elif hasattr(link.parent.value, "_fields"):
            names[link] = f"{names[link.parent]}.{link.parent.value._fields[link.key]}"
        else:
            names[link] = names[link.parent] + link.name.removeprefix(link.parent.name)
    return {link.variable: name for link, name in names.items()}


class _Call:
    """What a trace reads, with the arguments that vary left open."""

    def __init__(
        self,
        read: Mapping[Link, Any],
        numbers: Mapping[str, str],
        leaves: Mapping[str, Any],
        real: Mapping[str, Any],
        space: Space,
    ) -> None:
        """`numbers` names the variables of the arguments. `real` has what stood for each of
        `leaves` in the call."""
        self._leaves, self._space = leaves, space
        links = {link: x for link, x in read.items() if link.kind in ("tensor", "number")}
        tensors = {id(x): name for name, x in real.items() if isinstance(leaves[name], TensorSpec)}
        self._names = {
            link.variable: tensors.get(id(x), "")
            if link.kind == "tensor"
            else numbers[link.variable]
            for link, x in links.items()
        }
        """Of the leaf behind each variable."""
        self.held = frozenset(
            varying
            for name, leaf in leaves.items()
            if isinstance(leaf, Varying) and name not in self._names.values()
            for varying, _ in ranges_in(name, leaf)
        )
        """The ranges behind ints that jit fixes, as it does those in an OrderedDict."""
        self._fixed: dict[str, Input] = {
            link.variable: Geometry.of(x)
            if link.kind == "tensor"
            else Quantity(float(x) if isinstance(x, float) else int(x))
            for link, x in links.items()
        }

    def at(self, point: Point) -> dict[str, Input]:
        varying = inputs_at(self._leaves, self._space, point)
        return self._fixed | {
            v: varying[name] for v, name in self._names.items() if name in varying
        }

    def inputs(self, trace: Trace, point: Point) -> list[Input]:
        inputs = self.at(point)
        terms = _Terms(inputs)
        return [terms.read(x) if isinstance(x, Term) else inputs[x] for x in trace.outline.origins]


def _likely_gradients(count: int) -> list[int]:
    """Which of so many outputs get one, as bits: all, or any single one."""
    return list(dict.fromkeys([(1 << count) - 1, *(1 << number for number in range(count))]))


def _backward_inputs(
    program: Differentiated, reach: Reach, spread: bool, present: int, point: Point
) -> list[Input]:
    """A gradient is contiguous, or else `spread` from one number, as that of a sum is."""
    inputs, graph = reach.inputs_at(point), reach.call.graph
    reader = Reader(graph.symbols, inputs)
    outputs: list[Any] = [reader.output(graph, output) for output in graph.outputs]
    pool = [*inputs, *outputs]
    given = [pool[position] for position in program.saved]
    for number, position in enumerate(program.differentiable):
        dtype, sizes, *_ = outputs[position]
        is_dense = present >> number & 1 and not spread
        strides = dense_strides(sizes) if is_dense else (Quantity(0),) * len(sizes)
        given.append(Geometry(dtype, sizes, strides))
    return given


def explore(subject: Any, args: Sequence[Any], kwargs: Mapping[str, Any], survey: Survey) -> None:
    traces: Traces = subject._traces
    function, space, leaves = traces.subject, survey.space, leaves_of(subject, args, kwargs)
    bound = inspect.signature(getattr(subject, "__func__", subject), follow_wrapped=False)
    search = Search(space, survey.possible)
    search.preferences = space.typical()
    for point in search:
        real = realize(_arguments(subject, args, kwargs), space, point)
        given = inspect.BoundArguments(bound, real)
        given.apply_defaults()
        arguments = list(given.arguments.values())
        state = State(function.parameters, arguments)
        names = _leaf_names(state.links)
        try:
            trace = traces.find(arguments, state)
        except Exception as error:  # noqa: BLE001  whatever the function raises for these inputs
            survey.note_failed_trace(error, point)
            search.exclude(space.at(point, point))
            continue
        if not trace.reusable:
            message = (
                f"`{function.name}` {trace.single_use}. So it is traced on every call, and "
                "cannot be warmed up."
            )
            raise TraceError(located(message, function.source))
        traces.pinned.add(trace)
        call = _Call(fetch_again(trace.state, arguments), names, leaves, named_leaves(real), space)
        outline, plans = trace.outline, trace.plans
        terms = _Terms(call.at(point))
        serves = all_of([*map(terms.unchanged, outline.guards), Quantity(True, held=call.held)])
        region = survey.region(serves, point, function.name)
        search.exclude(region)
        inputs = partial(call.inputs, trace)
        reaches = survey.explore(plans, outline.device, z3.And(survey.possible, region), inputs)
        if outline.gradients:
            program = outline.gradients
            for reach, spread, present in itertools.product(
                reaches, (False, True), _likely_gradients(len(program.differentiable))
            ):
                inputs = partial(_backward_inputs, program, reach, spread, present)
                backward = program.backward_given(present).plans
                survey.explore(backward, outline.device, reach.region, inputs)
