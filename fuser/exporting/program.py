"""What `load` gives: it finds the trace for a call, and runs that trace's fusion."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

from concretize.errors import InputError, located
from concretize.symbolic.overlap import overlaps_itself
from fuser.events.callers import call_site
from fuser.exporting.expressions import evaluator
from fuser.exporting.frozen import Frozen, FrozenTrace
from fuser.exporting.results import builder_of
from fuser.exporting.stored import StoredFusion
from fuser.torch_private import modes
from fuser.tracing.hazards import write_shows
from fuser.warmup.warmable import Warmable

if TYPE_CHECKING:
    from fuser.warmup.routes import FrontEnd


class _LoadedTrace:
    def __init__(self, trace: FrozenTrace, fusion: StoredFusion, names: Sequence[str]) -> None:
        self.trace, self.fusion, self._names = trace, fusion, names
        self.inputs = evaluator(trace.guards, trace.inputs)
        self.result = builder_of(trace.result)
        self._write_shows = write_shows([count for _, count in trace.hazards])

    def _name(self, position: int) -> str:
        return f"`{self._names[position]}`" if position < len(self._names) else "a weight"

    def unmet(self, given: Sequence[Any]) -> str | None:
        """What the trace demands of the memory of these tensors, if they fail it. `jit` would run
        such a call eagerly, or trace it again."""
        trace = self.trace
        for group in trace.distinct:
            if len({id(given[position]) for position in group}) < len(group):
                return f"{' and '.join(map(self._name, group))} are not the same tensor"
        for position in trace.written:
            x = given[position]
            if not x.is_contiguous() and overlaps_itself(x.shape, x.stride()):
                return f"{self._name(position)}, which it writes, repeats no element"
        if trace.hazards and self._write_shows([given[n] for n, _ in trace.hazards]):
            written = " or ".join(dict.fromkeys(map(self._name, trace.written)))
            return f"no other tensor shares memory with {written}, which it writes"
        return None


class LoadedProgram(Warmable):
    def __init__(
        self, frozen: Frozen, weights: Sequence[torch.Tensor], fusions: Sequence[StoredFusion]
    ) -> None:
        """`fusions` has one for each trace."""
        self.frozen, self.weights, self.fusions = frozen, list(weights), fusions
        self.__name__, self.__signature__ = frozen.name, frozen.interface.signature

    def __repr__(self) -> str:
        return f"<exported {self.__name__}{self.__signature__} on {self.frozen.device}>"

    @cached_property
    def _loaded_traces(self) -> list[_LoadedTrace]:
        names = self.frozen.interface.names
        return [_LoadedTrace(*pair, names) for pair in zip(self.frozen.traces, self.fusions)]

    def _refusal(self, demand: str, leaves: Sequence[object], advice: str) -> InputError:
        given = [
            f"`{name}` has shape {list(x.shape)}" if torch.is_tensor(x) else f"`{name}` is {x}"
            for name, x in zip(self.frozen.interface.names, leaves)
        ]
        message = f"`{self.__name__}` was exported for calls in which {demand}."
        return InputError(located(message, call_site(), f"Here {', '.join(given)}.", advice))

    def _refuse_gradients(self, leaves: Sequence[Any]) -> None:
        for name, leaf in zip(self.frozen.interface.names, leaves):
            if getattr(leaf, "requires_grad", False):
                message = f"`{name}` requires a gradient, but an exported program takes none."
                advice = "Call it under `torch.no_grad()`, or detach the tensor."
                raise InputError(located(message, call_site(), advice))

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        leaves = self.frozen.interface.leaves(args, kwargs)
        if torch.is_grad_enabled():
            self._refuse_gradients(leaves)
        given, furthest = leaves + self.weights, (-1, "")
        for entry in self._loaded_traces:
            inputs = entry.inputs(given)
            if isinstance(inputs, list):
                break
            meanings = (*entry.trace.meanings, "the sizes of its results can be worked out")
            furthest = max(furthest, (inputs, meanings[inputs]))
        else:
            advice = "Export it again, with ranges that include this call."
            raise self._refusal(furthest[1], leaves, advice)
        if demand := entry.unmet(given):
            raise self._refusal(demand, leaves, "Pass a copy.")
        run: Callable[[Sequence[object]], list[Any]] = entry.fusion.run
        if modes.autocast_active():  # the graph has the casts that it was exported with
            with modes.without_autocast():
                return entry.result(run(inputs), given)
        return entry.result(run(inputs), given)

    def front_end(self, args: Sequence[object], kwargs: Mapping[str, object]) -> "FrontEnd":
        from fuser.exporting.routes import FrozenFrontEnd

        for fusion in self.fusions:
            for plan in fusion.stored:
                plan.preload()
        plans = [fusion.plans for fusion in self.fusions]
        return FrozenFrontEnd(self.frozen, self.weights, plans, args, kwargs)
