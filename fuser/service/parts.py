"""Runs a graph that reads numbers from its tensors: its parts, and the reads between them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from concretize.concrete.concretization import Concretization
from concretize.graph.calls import Call
from concretize.graph.ir import Graph
from concretize.graph.parts import Part, Read, Unsized, cut, has_reads
from concretize.walk.inputs import check_inputs, plain_inputs
from concretize.walk.walk import concretize
from fuser.service.plans import PlanCache
from fuser.service.programs import FusionCall, Statement, write_source
from fuser.service.runtime import torch_runtime


def _variables(positions: Sequence[int]) -> tuple[str, ...]:
    return tuple(f"v{position}" for position in positions)


def _invoke(call: Call, *operands: object) -> Sequence[object]:
    with torch_runtime().library_mode():
        return call.run(operands)


def _picks(source: str, values: Sequence[int], positions: Sequence[int] | None) -> list[Statement]:
    picked = [source] * len(values) if positions is None else [f"{source}[{p}]" for p in positions]
    return [Statement(x, (source,), (name,), True) for x, name in zip(picked, _variables(values))]


class PartedPlans:
    """It is called as a `PlanCache` is. But only `run` checks all the inputs before anything
    runs, so a caller of `recent` must know their types."""

    def __init__(
        self, graph: Graph, name: str, kind: type[PlanCache], options: dict[str, Any]
    ) -> None:
        self.graph, self.name = graph, name
        self.device: torch.device | None = options.get("device")
        self.parts: list[PlanCache] = []
        self.first_inputs: list[int] | None = None
        """The numbers of the inputs that the first part takes, unless a read comes before it."""
        self._owns_inputs = bool(options.get("owns_inputs"))
        scope: dict[str, Any] = {}
        parts, steps = cut(graph), list[FusionCall | Statement]()
        for step in parts.steps:
            match step:
                case Part(part, takes, gives):
                    number = len(self.parts)
                    title = f"{name}, part {number + 1}" if number else name
                    self.parts.append(kind(part, title, **options))
                    self.parts[-1].follows_read = bool(steps)
                    scope[f"plans{number}"] = self.parts[-1]
                    steps.append(FusionCall(number, _variables(takes), _variables(gives)))
                case Read(tensor, items, positions):
                    code, numbers = f"v{tensor}.tolist()", f"numbers{tensor}"
                    steps.append(Statement(code, _variables([tensor]), (numbers,), False))
                    steps += _picks(numbers, items, positions)
                case Unsized(node, call, operands, results, positions):
                    scope[f"call{node}"], given = partial(_invoke, call), _variables(operands)
                    code = f"call{node}({', '.join(given)})"
                    steps.append(Statement(code, given, _variables([node]), False))
                    steps += _picks(f"v{node}", results, positions)
        if isinstance(first := parts.steps[0], Part):
            numbered = {spec.node: number for number, spec in enumerate(graph.inputs)}
            self.first_inputs = [numbered[position] for position in first.takes]
        outputs = _variables(parts.outputs)
        result = Statement(f"[{', '.join(outputs)}]", outputs, (), False)
        inputs = _variables([spec.node for spec in graph.inputs])
        self.source = write_source(inputs, steps, result, self._owns_inputs)
        exec(compile(self.source, f"<fuser parts of {name!r}>", "exec"), scope)
        self.recent: Callable[[Sequence[object]], list[Any]] = scope.pop("run")

    def concretize(self, inputs: Sequence[object]) -> Concretization:
        """The walk raises at the first read."""
        return concretize(self.graph, inputs)

    def run(self, inputs: Sequence[object]) -> list[Any]:
        plain = plain_inputs(self.graph, inputs)
        check_inputs(self.graph, plain)
        if self._owns_inputs and isinstance(inputs, list):
            inputs.clear()
        return self.recent(plain)


Plans = PlanCache | PartedPlans


def plans_for(graph: Graph, name: str, kind: type[PlanCache] = PlanCache, **options: Any) -> Plans:
    """`options` are those of a `PlanCache`."""
    if not has_reads(graph):
        return kind(graph, name, **options)
    return PartedPlans(graph, name, kind, options)
