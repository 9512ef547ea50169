"""The one service behind every front end: it links plans, and owns the kernels and the counts."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch

from codegen.host.host import HostFunction
from codegen.kernel.ir import Kernel
from codegen.pipeline import link
from codegen.plan.ir import Plan
from codegen.plan.tuning import Tuned, tune
from codegen.target import CompiledKernel, Target, TargetFor
from concretize.concrete.concretization import Concretization
from concretize.walk.inputs import plain_inputs
from fuser.events.bus import emit, subscribe
from fuser.events.misses import stage
from fuser.events.notices import LeftToATen, RanInEager, Reset
from fuser.events.records import PlanRecord
from fuser.service.building import Identity, Request, requests_for
from fuser.service.kernels import KernelCache, Variants
from fuser.service.products import ProductRule, plan_for
from fuser.service.runtime import torch_runtime
from fuser.service.targets import targets_named, targets_on
from fuser.service.turns import LOCK


@dataclass(frozen=True)
class Stats:
    """Counts since the start of the process, or since `reset`."""

    concretizations: int
    """Plans built: one for each new key."""
    kernels_compiled: int
    disk_hits: int
    """Kernels that were loaded rather than compiled."""
    fallback_ops: int
    """Ops that were left to ATen when a graph was traced. Library calls do not count."""


Tables = dict[tuple[Target, Kernel], Variants]


class Linked(NamedTuple):
    run: HostFunction
    variants: Tables


class Cache(Protocol):
    def clear(self) -> None: ...


class Service:
    def __init__(self) -> None:
        self.lock = LOCK
        self.kernels = KernelCache()
        self.caches: weakref.WeakSet[Cache] = weakref.WeakSet()
        """What `reset` clears."""
        self.concretizations = 0
        self.fallback_ops = 0

    def count_fallback(self, event: LeftToATen | RanInEager) -> None:
        with self.lock:
            self.fallback_ops += 1

    def link(
        self, plan: Plan, targets: TargetFor, inputs: Sequence[object], record: PlanRecord
    ) -> Linked:
        """Gets the kernels that `inputs` need. The others come when a call asks for them."""
        tables: Tables = {}

        def find_kernels(tuned: Sequence[Tuned]) -> Tables:
            distinct: dict[Identity, Request] = {}
            for request in map(self.kernels.serving, requests_for(tuned, inputs)):
                distinct.setdefault(request.identity, request)
            kernels = self.kernels.get(distinct.values())
            with stage("link"):
                for request, built in zip(distinct.values(), kernels):
                    key = request.target, request.kernel
                    if key not in tables:
                        tables[key] = Variants(self.kernels, request, record)
                    tables[key][request.variant] = built.loaded
            return tables

        with stage("host code"):
            run = link(plan, targets, find_kernels, torch_runtime(), record.function)
        return Linked(run, tables)

    def compile_only(
        self, call: Concretization, inputs: Sequence[object], target_name: str | None
    ) -> list[CompiledKernel]:
        if target_name is None:
            given = call.device
            device = given if given and given.type != "meta" else torch.device("cpu")
            targets = targets_on(device)
        else:
            targets = targets_named(target_name)
            device = torch.device("cpu" if str(target_name) == "cpu" else "meta")
        rule = ProductRule(device)
        tuned = tune(plan_for(rule.decided(call), rule).plan, targets)
        requests = requests_for(tuned, plain_inputs(call.dynamic, inputs))
        return [built.compiled for built in self.kernels.get(requests)]


SERVICE = Service()
subscribe(LeftToATen, SERVICE.count_fallback)
subscribe(RanInEager, SERVICE.count_fallback)


def stats() -> Stats:
    kernels = SERVICE.kernels
    return Stats(SERVICE.concretizations, kernels.compiled, kernels.disk_hits, SERVICE.fallback_ops)


def reset() -> None:
    """Forgets the plans and kernels in memory, and the counts."""
    with SERVICE.lock:
        for cache in list(SERVICE.caches):
            cache.clear()
        SERVICE.kernels.clear()
        emit(Reset())
        SERVICE.concretizations = SERVICE.fallback_ops = 0
