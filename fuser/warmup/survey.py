"""Finds the keys that the ranges reach, through any front end. Nothing is compiled."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch

from codegen.plan.ir import Plan
from concretize.concrete.concretization import Concretization
from concretize.concrete.key import Key, Question
from concretize.errors import FuserError, LimitError, Source
from concretize.graph.ir import Graph
from concretize.symbolic.expr import Expr, all_of, evaluate
from concretize.walk.inputs import check_inputs, plain_inputs
from concretize.walk.state import Walk
from concretize.walk.walk import run_walk
from fuser.service.generality import Generality
from fuser.service.plans import PlanCache
from fuser.service.products import plan_for
from fuser.warmup.inputs import Input, RangedTensor, Reader, exists, on_meta
from fuser.warmup.ranges import Point, Range, ranges_of
from fuser.warmup.routes import Failed, FrontEnd, ReachedFusion
from fuser.warmup.space import Search, SearchSpace, no_formula

MAX_FAILED_TRACES = 32
_MOST_SINGLE_FLOATS = 6


class Reach(NamedTuple):
    """Points of one route that have one key."""

    region: Expr
    point: Point
    """One of them."""
    reader: Reader


@dataclass
class Found:
    """A plan to build."""

    plans: PlanCache
    device: torch.device
    call: Concretization
    example: list[object]
    """Inputs that have its key, with meta tensors."""
    opened: frozenset[Question]
    reaches: list[Reach] = field(default_factory=list)

    @cached_property
    def plan(self) -> Plan:
        rule = self.plans.product_rule(self.device)
        return plan_for(self.call, rule, self.plans.owns_inputs).plan


class _Widened(Exception):
    """A fusion leaves more decisions open from now on, so what was found is out of date."""


class _Decision(NamedTuple):
    function: str
    source: Source
    op: str
    node: int
    subject: str


def _fits(graph: Graph, inputs: Sequence[Input]) -> Expr:
    """That the inputs have the sizes that the definition fixes."""
    return all_of(
        size.eq(wanted)
        for spec, given in zip(graph.inputs, inputs)
        if isinstance(given, RangedTensor)
        for size, wanted in zip(given.sizes, spec.shape or ())
        if wanted >= 0
    )


class Survey:
    def __init__(self, space: SearchSpace, max_plans: int, advance: Callable[[], object]) -> None:
        """`advance` is called for each new plan."""
        self.space, self._max_plans, self._advance = space, max_plans, advance
        self.found: dict[tuple[PlanCache, torch.device, Key], Found] = {}
        self.untraced = ""
        """The first point at which tracing raised, and what."""
        self._failure: Exception | None = None
        """What the first call that fails raises."""
        self._succeeded = False
        self._failed_traces = 0
        self._single_floats = defaultdict[Range, set[float]](set)
        self._entered: list[tuple[ReachedFusion, Expr]] = []
        """The fusions that routes lead to, each with the points at which it runs."""
        self._generality = defaultdict[PlanCache, Generality](lambda: Generality(True))

    def cover(self, front_end: FrontEnd, within: Expr) -> None:
        """Follows the route of each point of `within`. Raises if every call would."""
        space, search = self.space, Search(self.space, within)
        search.preferences = typical = space.typical()
        for point in search:
            route = front_end.route(space, point)
            if isinstance(route, Failed):
                self._note_failed_trace(route.error, point)
                search.exclude(space.at(point, point))
            else:
                search.exclude(route.region)
                self._count_single_floats(route.region, point)
                self._succeeded |= not route.fusions
                self._enter([(fusion, within & route.region) for fusion in route.fusions])
            # Under Dynamo, ints that change together become symbolic in one trace.
            changed = all_of(r.expr.ne(value) for r, value in point.items())
            search.preferences = [changed & typical[0], *typical]
        if self._failure is not None and not self._succeeded:
            raise self._failure

    def _count_single_floats(self, region: Expr, point: Point) -> None:
        """A branch on `t == 1.0` has a route for one float. `math.sqrt(t)` has one for each."""
        for r in (r for r in point if r.has_floats and r.low < r.high):
            rank, (low, high) = r.rank_of(point[r]), r.ranks
            beside = (r.value_at(n) for n in (rank - 1, rank + 1) if low <= n <= high)
            if not any(evaluate([region], {**point, r: value})[0] for value in beside):
                self._single_floats[r].add(point[r])
                if len(self._single_floats[r]) > _MOST_SINGLE_FLOATS:
                    self.space.limit_points([r], "the function is traced for each")

    def _enter(self, pending: list[tuple[ReachedFusion, Expr]]) -> None:
        self._entered += pending
        while True:
            try:
                for fusion, region in pending:  # the list grows
                    pending += self._explore(fusion, region)
            except _Widened:
                self.found.clear()
                pending = self._entered.copy()
            else:
                return

    def _note_failure(self, error: Exception, point: Point) -> None:
        if self._failure is None:
            error.add_note(f"warm_up tried {self.space.describe(point) or 'these inputs'}.")
            self._failure = error

    def _note_failed_trace(self, error: Exception, point: Point) -> None:
        """Nothing says which other points fail alike, so only a few are passed over."""
        self._note_failure(error, point)
        self._failed_traces += 1
        if self._failed_traces > MAX_FAILED_TRACES:
            error.add_note(
                f"warm_up could not trace {self._failed_traces} calls in these ranges, the last "
                f"with {self.space.describe(point)}. Narrow them to the calls that succeed."
            )
            raise error
        self.untraced = self.untraced or f"{self.space.describe(point)}: {error!r:.200}"

    def _explore(self, fusion: ReachedFusion, within: Expr) -> list[tuple[ReachedFusion, Expr]]:
        """Covers `within` with the regions of keys, and those of errors. Gives the fusions that
        follow, each with the points at which it does."""
        plans, device, inputs, then = fusion
        graph, space, why = plans.graph, self.space, no_formula(plans.name)
        exist, reader = all_of(map(exists, inputs)), Reader(graph, inputs)
        fits = exist & _fits(graph, inputs)
        search, followers = Search(space, within), []
        for point in search:
            if not evaluate([fits], point)[0]:
                if evaluate([exist], point)[0]:
                    self._note_misfit(graph, inputs, point)
                search.exclude(space.region(~fits, point, why))
                continue
            example = plain_inputs(graph, on_meta(inputs, point))
            check_inputs(graph, example)
            generality, failed = self._generality[plans], list[Walk]()
            try:
                call = run_walk(graph, example, device, generality.opened, failed.append)
            except FuserError as error:
                self._note_failure(error, point)
                search.exclude(self._failing_alike(failed[0], reader, point, why))
                continue
            self._succeeded = True
            if generality.widens(call.key):
                raise _Widened
            call = plans.product_rule(device).decided(call)
            reader.settle(call.key.symbols)
            serves = fits & reader.condition(call.key.symbols, call.key.guard)
            assert evaluate([serves], point)[0], "a guard must hold for the call that made it"
            region = space.region(serves, point, why)
            search.exclude(region)
            found = Found(plans, device, call, example, generality.opened)
            self._add(found, Reach(within & region, point, reader))
            if then is not None:
                outputs = reader.outputs(call.graph)
                followers += [(follower, within & region) for follower in then(outputs)]
        return followers

    def _failing_alike(self, walk: Walk, reader: Reader, point: Point, why: str) -> Expr:
        """The points whose walk decides as this one did, up to its error."""
        reader.settle(symbols := walk.symbols)
        decided = reader.condition(symbols, walk.key().guard)
        denied = [~reader.condition(symbols, condition) for condition in walk.refuted()]
        unusable = ranges_of(reader.read([symbols.expr(x) for x in walk.unusable]))
        return self.space.region(all_of([decided, *denied]), point, why, unusable)

    def _note_misfit(self, graph: Graph, inputs: Sequence[Input], point: Point) -> None:
        try:
            check_inputs(graph, plain_inputs(graph, on_meta(inputs, point)))
        except FuserError as error:
            self._note_failure(error, point)

    def _add(self, found: Found, reach: Reach) -> None:
        known = self.found.setdefault((found.plans, found.device, found.call.key), found)
        known.reaches.append(reach)
        if known is found:
            self._advance()
            if len(self.found) > self._max_plans:
                raise self._too_many()

    def _too_many(self) -> LimitError:
        outcomes: dict[Range, dict[_Decision, set[str]]] = defaultdict(lambda: defaultdict(set))
        for found in self.found.values():
            key, reader = found.call.key, found.reaches[0].reader
            for f in key.fields:
                decision = _Decision(found.plans.name, f.source, f.op, f.node, f.subject)
                for varying in ranges_of([reader.condition(key.symbols, f.condition)]):
                    outcomes[varying][decision].add(f.outcome)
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
                    "Narrow a range, as by keeping a step to one sign, or raise `max_plans`.",
                ]
            )
        )
