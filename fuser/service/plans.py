"""One graph's plans, by key.

Each plan's host function tests its own guard, so it can never run on the wrong inputs, however it
was found. A call tries the most recent plan; the clause that fails leads to the plan that served
such a call before; and only when that trail ends are all plans tried, the newest first, since a
general plan serves the calls of the exact ones before it.
"""

import itertools
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from codegen.host.host import HostFunction
from codegen.host.inputs import WRONG_INPUTS
from concretize.concrete.concretization import Concretization
from concretize.concrete.key import Key, Question
from concretize.concrete.layout import writes_apart
from concretize.errors import CompileError, InputError
from concretize.graph.ir import CPU, Graph
from concretize.walk.inputs import plain_inputs
from concretize.walk.walk import concretize
from fuser.events.bus import emit
from fuser.events.misses import Miss, stage
from fuser.events.needs import NewPlan, PlanBuilt
from fuser.events.notices import PlanEvicted
from fuser.events.records import PlanRecord, remember
from fuser.service.generality import Generality
from fuser.service.products import Choices, ProductRule, plan_for
from fuser.service.service import SERVICE, Tables
from fuser.service.targets import targets_on
from fuser.service.trials import generated_wins
from fuser.service.turns import turn

MAX_PLANS = 256
_MAX_TRAIL = 8
_CLOCK = itertools.count()


@dataclass(eq=False)
class CachedPlan:
    run: HostFunction
    variants: Tables
    record: PlanRecord
    products: Choices
    writes_apart: bool = False
    """Whether no element that it writes can be any other element of an input."""
    alternatives: dict[int, "CachedPlan"] = field(default_factory=dict)
    """The plan that last served a call which failed each clause of this one's guard."""
    last_used: int = 0
    pinned: bool = False
    """Whether it was warmed up, and so is never evicted."""


def _no_plan(inputs: Sequence[object]) -> int:
    return WRONG_INPUTS


def resolved(device: torch.device) -> torch.device:
    """As a tensor that is made on it names it."""
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu") if device.type == "cpu" else device


def standing_for(device: torch.device) -> torch.device:
    return torch.get_default_device() if device.type == "meta" else device


class PlanCache:
    def __init__(
        self,
        graph: Graph,
        name: str,
        device: torch.device | None = None,
        owns_inputs: bool = False,
        autotune: bool = False,
        default_device: torch.device = CPU,
    ) -> None:
        """With `owns_inputs`, a call empties its list of inputs and frees each when it can."""
        self.graph, self.name, self.device = graph, name, device
        self.default_device = device or default_device
        """The fusion's own device, where no input lies on that."""
        self.owns_inputs, self.autotune = owns_inputs, autotune
        self.follows_read = False
        """Whether the graph is a part of another, and some of its inputs are read from tensors."""
        self.recent: HostFunction = _no_plan
        """Runs the most recently used plan, or gives an int if that does not serve the call."""
        self.recent_apart: HostFunction = _no_plan
        """The same, if that plan `writes_apart`. A front end then need not test for overlap."""
        self._latest: CachedPlan | None = None
        self._plans: dict[tuple[torch.device, Key], CachedPlan] = {}
        self._missed = 0
        """How many plans calls have built, which leaves out those of warm-up."""
        self._evicted: deque[int] = deque(maxlen=4 * MAX_PLANS)
        """The hashes of the latest keys to go."""
        self.generality = Generality()
        with SERVICE.lock:
            SERVICE.caches.add(self)

    def clear(self) -> None:
        for plan in self._plans.values():
            plan.alternatives.clear()
        self._forget_latest()
        self._plans = {}
        self._missed = 0
        self._evicted.clear()
        self.generality = Generality()

    def _forget_latest(self) -> None:
        self.recent, self.recent_apart, self._latest = _no_plan, _no_plan, None

    def _use(self, plan: CachedPlan) -> None:
        if self._latest is not None:
            self._latest.last_used = next(_CLOCK)
        self.recent, self._latest, plan.last_used = plan.run, plan, next(_CLOCK)
        self.recent_apart = plan.run if plan.writes_apart else _no_plan

    def run(self, inputs: Sequence[object]) -> list[Any]:
        outputs = self._run_known(inputs)
        if outputs is None:
            plain = plain_inputs(self.graph, inputs)
            if self.owns_inputs and isinstance(inputs, list):
                inputs.clear()
            outputs = self._run_known(plain)
        return self._run_new(plain) if outputs is None else outputs

    def _run_new(self, inputs: Sequence[object]) -> list[Any]:
        plan = self._plan_for(inputs)
        result = plan.run(inputs)
        if isinstance(result, int):
            raise CompileError(f"internal error: a plan refused its own call, at test {result}.")
        self._use(plan)
        return result

    def _run_known(self, inputs: Sequence[object]) -> list[Any] | None:
        plan, trail = self._latest, list[tuple[CachedPlan, int]]()
        while plan is not None and len(trail) < _MAX_TRAIL:
            result = plan.run(inputs)
            if not isinstance(result, int):
                self._use(plan)
                return result
            trail.append((plan, result))
            plan = plan.alternatives.get(result)
        for plan in list(self._plans.values())[::-1]:
            result = plan.run(inputs)
            if not isinstance(result, int):
                ends = [
                    (tried, clause) for tried, clause in trail if clause not in tried.alternatives
                ]
                for tried, clause in ends or trail[:1]:
                    tried.alternatives[clause] = plan
                self._use(plan)
                return result
        return None

    def warm(
        self, inputs: Sequence[object], device: torch.device, opened: frozenset[Question]
    ) -> CachedPlan:
        """Builds and pins the plan for inputs on `device` that are like these meta tensors."""
        plan = self._plan_for(inputs, device, opened)
        plan.pinned = True
        return plan

    def prefer_warmed(self) -> None:
        """Where plans are general, one that calls have built could take a call from one that was
        warmed up, and then lack its kernels. So those are dropped."""
        with SERVICE.lock:
            if any(key.left_open for _, key in self._plans):
                for plan in self._plans.values():
                    plan.alternatives = {}
                self._plans = {key: plan for key, plan in self._plans.items() if plan.pinned}
                self._forget_latest()

    def product_rule(self, device: torch.device) -> ProductRule:
        return ProductRule(device, generated_wins if self.autotune else None)

    def concretize(self, inputs: Sequence[object]) -> Concretization:
        """With every decision made. Meta tensors stand for those of torch's default device."""
        call = concretize(self.graph, inputs)
        return self.product_rule(standing_for(call.device or self.default_device)).decided(call)

    def device_of(self, call: Concretization, device: torch.device | None = None) -> torch.device:
        device = resolved(device or call.device or self.default_device)
        if self.device is not None and resolved(self.device) != device:
            raise InputError(f"`device` is {self.device}, but the inputs are on {device}.")
        return device

    def record_of(
        self, call: Concretization, inputs: Sequence[object], device: torch.device
    ) -> PlanRecord:
        return PlanRecord(
            self.name, self.graph, device, call.key, [remember(inputs)], self.follows_read
        )

    def find(self, record: PlanRecord) -> CachedPlan | None:
        return self._plans.get((record.device, record.key))

    def _recent_records(self) -> list[PlanRecord]:
        recent = sorted(self._plans.values(), key=lambda plan: -plan.last_used)[:MAX_PLANS]
        return [plan.record for plan in recent]

    def need_of(self, record: PlanRecord, number: int = 0) -> NewPlan:
        was_evicted = hash((record.device, record.key)) in self._evicted
        return NewPlan(record, number, self._recent_records, was_evicted)

    def _plan_for(
        self,
        inputs: Sequence[object],
        warming: torch.device | None = None,
        opened: frozenset[Question] = frozenset(),
    ) -> CachedPlan:
        walk = partial(concretize, self.graph, inputs, warming or self.device)
        with Miss(self.name) as miss:
            with (
                stage("concretize"),
                turn(miss),
            ):  # it may import SymPy, which no fork may interrupt
                call = walk(opened) if warming else self.generality.concretize(walk)
            rule = self.product_rule(self.device_of(call, warming))
            call = rule.decided(call)
            record = self.record_of(call, inputs, rule.own)
            with turn((self, record.device, call.key)):
                if plan := self.find(record):
                    return plan
                miss.confirm(self.need_of(record, 0 if warming else self._missed + 1))
                with stage("back end"):
                    targets = targets_on(record.device, self.autotune)
                with stage("segment"):
                    record.plan, lowered, products = plan_for(call, rule, self.owns_inputs)
                linked = SERVICE.link(record.plan, targets, inputs, record)
                plan = CachedPlan(*linked, record, products, writes_apart(call.graph))
                with SERVICE.lock:
                    SERVICE.concretizations += 1
                    self._make_room()
                    self._plans[record.device, call.key] = plan
                    self._missed += not warming
            miss.outcome = PlanBuilt(lowered)
        return plan

    def _make_room(self) -> None:
        evictable = [key for key, plan in self._plans.items() if not plan.pinned]
        if len(evictable) < MAX_PLANS:
            return
        oldest_key = min(evictable, key=lambda key: self._plans[key].last_used)
        oldest = self._plans.pop(oldest_key)
        self._evicted.append(hash(oldest_key))
        emit(PlanEvicted(MAX_PLANS))
        for plan in self._plans.values():
            plan.alternatives = {
                c: p for c, p in list(plan.alternatives.items()) if p is not oldest
            }
