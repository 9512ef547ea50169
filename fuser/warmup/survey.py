"""Finds the keys that fusions reach, then their kernels' variants, and only then compiles."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
import z3
from rich.progress import Progress

from codegen.host.placement import Placement
from codegen.program import build_program
from concretize.concrete.concretization import Concretization
from concretize.concrete.key import Key
from concretize.errors import FuserError, LimitError
from concretize.graph.ir import Graph
from concretize.walk.inputs import check_inputs, plain_inputs
from concretize.walk.state import Walk
from concretize.walk.walk import run_walk
from fuser.service.building import Request
from fuser.service.plans import PlanCache
from fuser.service.service import SERVICE
from fuser.service.targets import target_for
from fuser.warmup.inputs import Geometry, Input, exists, on_meta
from fuser.warmup.quantities import Formula, Quantity, all_of, apply, opaque
from fuser.warmup.ranges import Range
from fuser.warmup.regions import Reader
from fuser.warmup.space import Point, Search, Space

MAX_POINTS = 16_384
"""The most points that are tried one by one, where the solver cannot follow the program."""
MAX_FAILED_TRACES = 32

InputsAt = Callable[[Point], Sequence[Input]]


class Reach(NamedTuple):
    """Points that have one key."""

    call: Concretization
    region: Formula
    inputs_at: InputsAt


@dataclass
class _Plan:
    call: Concretization
    example: list[Any]
    causes: list[tuple[Any, frozenset[Range]]]
    """Each decision of the key, with the ranges that it depends on."""
    reaches: list[Reach] = field(default_factory=list)


def _fits(graph: Graph, inputs: Sequence[Input]) -> Quantity:
    """That the inputs exist, and have the sizes that the definition fixes."""
    fixed = (
        apply("eq", size, wanted)
        for spec, given in zip(graph.inputs, inputs)
        if isinstance(given, Geometry)
        for size, wanted in zip(given.sizes, spec.shape or ())
        if wanted >= 0
    )
    return all_of([*map(exists, inputs), *fixed])


def _identity(fact: Quantity) -> Any:
    """z3 shares equal formulas."""
    return (fact.value,) if fact.formula is None else fact.formula.get_id()


class Survey:
    def __init__(self, space: Space, possible: Formula, max_plans: int, progress: Progress) -> None:
        self.space, self._max_plans, self._progress = space, max_plans, progress
        self.possible = possible
        """The points at which no size is negative."""
        self._task = progress.add_task("Finding plans", total=None)
        self._plans: dict[tuple[PlanCache, torch.device, Key], _Plan] = {}
        self.failure: Exception | None = None
        """What the first call that fails raises."""
        self.succeeded = False
        self.untraced = ""
        """The first point at which tracing raised, and what."""
        self._failed_traces = 0

    def __len__(self) -> int:
        return len(self._plans)

    def note_failure(self, error: Exception, point: Point) -> None:
        if self.failure is None:
            error.add_note(f"warm_up tried {self.space.describe(point) or 'these inputs'}.")
            self.failure = error

    def note_failed_trace(self, error: Exception, point: Point) -> None:
        """Nothing says which other points fail alike, so only a few are passed over."""
        self.note_failure(error, point)
        self._failed_traces += 1
        if self._failed_traces > MAX_FAILED_TRACES:
            error.add_note(
                f"warm_up could not trace {self._failed_traces} calls in these ranges, the last "
                f"with {self.space.describe(point)}. Narrow them to the calls that succeed."
            )
            raise error
        self.untraced = self.untraced or f"{self.space.describe(point)}: {error!r:.200}"

    def check_held(self, held: Iterable[Range], why: str) -> None:
        """Refuses to try too many points one by one."""
        ranges = set(held)
        if (count := self.space.size(ranges)) > MAX_POINTS:
            listed = " and ".join(f"`{n}`" for r, n in self.space.names.items() if r in ranges)
            raise LimitError(
                f"warm_up must try each value of {listed}, since {why}. That is {count:,} calls, "
                f"and the limit is {MAX_POINTS:,}. Narrow these ranges."
            )

    def region(self, condition: Quantity, point: Point, name: str) -> Formula:
        self.check_held(condition.held, f"`{name}` computes with it in a way that has no formula")
        return self.space.region(condition, point)

    def explore(
        self, plans: PlanCache, device: torch.device, within: Formula, inputs_at: InputsAt
    ) -> list[Reach]:
        """Covers `within` with the regions of keys, and those of errors."""
        graph, reaches, search = plans.graph, [], Search(self.space, within)
        for point in search:
            inputs = inputs_at(point)
            fits = _fits(graph, inputs)
            if not fits.value:
                if all(exists(x).value for x in inputs):
                    self._note_misfit(graph, inputs, point)
                search.exclude(self.region(apply("logical_not", fits), point, plans.name))
                continue
            example = plain_inputs(graph, on_meta(inputs))
            check_inputs(graph, example)
            walk = Walk(graph, example)
            reader = Reader(walk.symbols, inputs)
            try:
                call = run_walk(walk, device)
            except FuserError as error:
                self.note_failure(error, point)
                denied = [apply("logical_not", reader.condition(c)) for c in walk.refuted()]
                unusable = opaque(True, map(reader.poly, walk.unusable))
                failing = all_of([reader.condition(walk.key().guard), *denied, unusable])
                search.exclude(self.region(failing, point, plans.name))
                continue
            self.succeeded = True
            serves = all_of([fits, reader.condition(call.key.guard)])
            assert serves.value, "a guard must hold for the call that made it"
            region = self.region(serves, point, plans.name)
            search.exclude(region)
            reaches.append(Reach(call, z3.And(within, region), inputs_at))
            self._plan(plans, device, call, example, reader).reaches.append(reaches[-1])
        return reaches

    def _note_misfit(self, graph: Graph, inputs: Sequence[Input], point: Point) -> None:
        try:
            check_inputs(graph, plain_inputs(graph, on_meta(inputs)))
        except FuserError as error:
            self.note_failure(error, point)

    def _plan(
        self,
        plans: PlanCache,
        device: torch.device,
        call: Concretization,
        example: list[Any],
        reader: Reader,
    ) -> _Plan:
        identity = plans, device, call.key
        if identity not in self._plans:
            causes = [
                (
                    (plans.name, f.source, f.op, f.node, f.subject, f.outcome),
                    reader.condition(f.condition).ranges,
                )
                for f in call.key.fields
            ]
            self._plans[identity] = _Plan(call, example, causes)
            self._progress.advance(self._task)
            if len(self._plans) > self._max_plans:
                raise self._too_many()
        return self._plans[identity]

    def _too_many(self) -> LimitError:
        outcomes: dict[Range, dict[Any, set[str]]] = defaultdict(lambda: defaultdict(set))
        for plan in self._plans.values():
            for (*place, outcome), ranges in plan.causes:
                for varying in ranges:
                    outcomes[varying][tuple(place)].add(outcome)
        lines = []
        for varying, name in self.space.names.items():
            forks = {place: len(seen) for place, seen in outcomes[varying].items() if len(seen) > 1}
            if forks:
                (_, source, op, _, subject), ways = max(forks.items(), key=lambda fork: fork[1])
                text = (
                    f"`{name}`, {varying}: {len(forks)} of the decisions, such as {op}'s "
                    f"{subject}, with {ways} outcomes ({source.place})"
                )
                lines.append((sum(forks.values()), text))
        return LimitError(
            "\n  ".join(
                [
                    f"these ranges reach more than {self._max_plans:,} plans, so warm_up stopped "
                    "before compiling. These inputs multiply the count:",
                    *(text for _, text in sorted(lines, key=lambda line: -line[0])),
                    "Narrow a range, as by keeping a bound to one sign, or raise `max_plans`.",
                ]
            )
        )

    def _variants(
        self, facts: list[Quantity], region: Formula, known: set[tuple[int, ...]]
    ) -> None:
        """Adds to `known` the values that the facts take in `region`."""
        if all(fact.formula is None for fact in facts):
            known.add(tuple(int(fact.value) for fact in facts))
            return
        search, formulas = Search(self.space, region), [fact.number for fact in facts]
        for variant in known:
            search.exclude(z3.And([f == n for f, n in zip(formulas, variant)]))
        for _ in search:
            variant = tuple(map(search.value, formulas))
            search.exclude(z3.And([f == n for f, n in zip(formulas, variant)]))
            known.add(variant)

    def _requests(
        self, plan: _Plan, name: str, placement: Placement, found: dict[Any, set[tuple[int, ...]]]
    ) -> list[Request]:
        program = build_program(plan.call.graph)
        launches = {(x.bound.kernel, x.bound.sizes, x.bound.pointers): x for x in program.launches}
        targets = [placement.target(program, launch) for launch in launches.values()]
        placed = list(zip(targets, launches.values()))
        for reach in plan.reaches:
            search = Search(self.space, reach.region)
            for point in search:  # once, unless some range must be held
                reader = Reader(program.graph.symbols, reach.inputs_at(point))
                facts = [reader.facts(program, launch, target) for target, launch in placed]
                held = frozenset[Range]().union(*(f.held for listed in facts for f in listed))
                here = self.region(Quantity(True, held=held), point, name)
                search.exclude(here)
                distinct = {
                    (target, launch.bound.kernel, *map(_identity, listed)): listed
                    for (target, launch), listed in zip(placed, facts)
                }
                for (target, kernel, *_), listed in distinct.items():
                    known = found.setdefault((target, kernel), set())
                    self._variants(listed, z3.And(reach.region, here), known)
        return [
            Request.of(target, launch, variant)
            for target, launch in placed
            for variant in sorted(found[target, launch.bound.kernel])
        ]

    def compile(self) -> int:
        """Builds and pins all that was found. Gives the number of kernel variants."""
        progress, task, count = self._progress, self._task, len(self._plans)
        progress.reset(task, total=count, description="Finding kernels")
        requests: dict[tuple[Any, ...], Request] = {}
        found: dict[Any, set[tuple[int, ...]]] = {}
        for (plans, device, _), plan in self._plans.items():
            placement = Placement(device, partial(target_for, autotune=plans.autotune))
            for request in self._requests(plan, plans.name, placement, found):
                requests.setdefault(request[:3], request)
            progress.advance(task)
        progress.reset(task, total=len(requests), description="Compiling kernels")
        SERVICE.kernels.pin(requests, lambda: progress.advance(task))
        progress.reset(task, total=count, description="Linking plans")
        for (plans, device, _), plan in self._plans.items():
            plans.warm(plan.example, device)
            progress.advance(task)
        return len(requests)
