"""From a `jit` function to its fusions. Its traces' guards divide the ranges, as keys then do."""

import inspect
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial

import torch

from concretize.errors import TraceError, located
from concretize.symbolic.expr import Expr, all_of, constant
from fuser.tracing.differentiated import Differentiated
from fuser.tracing.function import Traces
from fuser.tracing.signature import fetch_again
from fuser.tracing.state import Link, State, Via
from fuser.tracing.trace import Trace
from fuser.tracing.values import own_dict
from fuser.warmup.arguments import Filled, by_parameter, named_leaves, realize
from fuser.warmup.inputs import Input, RangedTensor, dense_strides, input_of, substitution
from fuser.warmup.ranges import Point, Range, Varying, ranges_of
from fuser.warmup.routes import Failed, ReachedFusion, Route, reached
from fuser.warmup.space import SearchSpace, no_formula


def traces_of(subject: object) -> Traces | None:
    traces = getattr(subject, "_traces", None)
    return traces if isinstance(traces, Traces) else None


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


def _is_ignored(filled: Filled, values: Mapping[Link, object]) -> bool:
    """Whether it is an attribute that a trace neither fetches nor sees among all the others."""
    if not type(filled.holder).__dictoffset__ or isinstance(filled.holder, Collection):
        return False
    attributes = own_dict(filled.holder)
    links = (link for link in values if link.parent and values[link.parent] is attributes)
    is_own = attributes.get(filled.key) is filled.item
    return is_own and all(link.via is Via.ENTRY and link.key != filled.key for link in links)


def _likely_gradients(count: int) -> list[int]:
    """Which of so many outputs get one, as bits: all, or any single one."""
    return list(dict.fromkeys([(1 << count) - 1, *(1 << number for number in range(count))]))


def _backward_passes(
    gradients: Differentiated,
    device: torch.device,
    inputs: Sequence[Input],
    outputs: Sequence[Input],
) -> Iterator[ReachedFusion]:
    """A gradient is contiguous, or else spread from one number, as that of a sum is."""
    pool = [*inputs, *outputs]
    for is_spread in (False, True):
        for present in _likely_gradients(len(gradients.differentiable)):
            taken = [pool[position] for position in gradients.saved]
            for number, position in enumerate(gradients.differentiable):
                output = outputs[position]
                assert isinstance(output, RangedTensor)
                is_dense, sizes = present >> number & 1 and not is_spread, output.sizes
                strides = dense_strides(sizes) if is_dense else (constant(0),) * len(sizes)
                taken.append(RangedTensor(output.dtype, sizes, strides))
            yield from reached(gradients.backward_given(present).plans, device, taken)


class JitFrontEnd:
    def __init__(
        self,
        subject: Callable[..., object],
        traces: Traces,
        args: Sequence[object],
        kwargs: Mapping[str, object],
    ) -> None:
        if inspect.ismethod(subject):
            args, subject = (subject.__self__, *args), subject.__func__
        self._traces, self._arguments = traces, by_parameter(subject, args, kwargs)
        self._signature = inspect.signature(subject, follow_wrapped=False)
        self.leaves = named_leaves(self._arguments)
        self.traced: dict[Trace, tuple[dict[Link, object], dict[str, str]]] = {}
        """For each trace that was reached, what its links gave in one call, and the name of the
        leaf that each argument's variable is."""

    def route(self, space: SearchSpace, point: Point) -> Route | Failed:
        function, (real, filled) = self._traces.subject, realize(self._arguments, point)
        bound = inspect.BoundArguments(self._signature, real)
        bound.apply_defaults()
        arguments = list(bound.arguments.values())
        state = State(function.parameters, arguments)
        state.varying = frozenset((id(x.holder), x.key) for x in filled)
        names = _leaf_names(state.links)
        try:
            trace = self._traces.find(arguments, state)
        except Exception as error:  # noqa: BLE001  whatever the function raises for these inputs
            return Failed(error)
        if not trace.reusable:
            message = (
                f"`{function.name}` {trace.single_use}. So it is traced on every call, and "
                "cannot be warmed up."
            )
            raise TraceError(located(message, function.source))
        self._traces.pinned.add(trace)
        self.traced[trace] = fetch_again(trace.state, arguments), names
        read, unread = self._read(*self.traced[trace], filled)
        over_ranges = substitution(read)
        serves = all_of(over_ranges(trace.outline.guards))
        region = space.region(serves, point, no_formula(function.name), unread)
        inputs = [
            over_ranges([origin])[0] if isinstance(origin, Expr) else read[origin]
            for origin in trace.outline.origins
        ]
        return Route(region, self._fusions(trace, inputs))

    def _read(
        self, values: Mapping[Link, object], names: Mapping[str, str], filled: Sequence[Filled]
    ) -> tuple[dict[str, Input], list[Range]]:
        """The tensors and numbers that a trace reads, by variable; and the ranges that it fixes
        instead, as it does those in an OrderedDict. `names` has the arguments' variables."""
        specs = {id(x.item): x.placeholder for x in filled}
        attributes = {
            (id(own_dict(x.holder)), x.key): x.placeholder
            for x in filled
            if type(x.holder).__dictoffset__
        }
        unread = Counter(
            x.placeholder
            for x in filled
            if isinstance(x.placeholder, Varying) and not _is_ignored(x, values)
        )
        read: dict[str, Input] = {}
        for link, value in values.items():
            if link.kind == "tensor":
                value = specs.get(id(value), value)
            elif link.kind == "number" and link.is_argument:
                value = self.leaves.get(names[link.variable], value)
            elif link.kind == "number" and link.parent:
                value = attributes.get((id(values[link.parent]), link.key), value)
            elif type(value) not in (int, float):  # which may have had a symbol before it was fixed
                continue
            read[link.variable] = input_of(value)
            unread.subtract([value] if isinstance(value, Varying) else [])
        return read, ranges_of(leaf.expr for leaf in +unread)

    @staticmethod
    def _fusions(trace: Trace, inputs: Sequence[Input]) -> list[ReachedFusion]:
        device, gradients = trace.outline.device, trace.outline.gradients
        then = partial(_backward_passes, gradients, device, inputs) if gradients else None
        return reached(trace.plans, device, inputs, then)

    def close(self) -> None:
        """Tracing leaves nothing to undo."""
