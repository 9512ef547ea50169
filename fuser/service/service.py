"""The one service behind every front end: it builds plans, and owns the kernels and the counts."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from codegen.host.host import HostFunction, write_host
from codegen.host.placement import Placement
from codegen.host.variants import variant_for
from codegen.kernel.ir import Kernel
from codegen.program import Program, build_program
from codegen.target import CompiledKernel, Target
from concretize.concrete.concretization import Concretization
from concretize.walk.inputs import plain_inputs
from fuser.events.bus import emit
from fuser.events.misses import stage
from fuser.events.notices import Reset
from fuser.events.records import PlanRecord
from fuser.service.building import Request
from fuser.service.kernels import KernelCache, Variants
from fuser.service.targets import placement_named, placement_on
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


class Linked(NamedTuple):
    run: HostFunction
    variants: dict[tuple[Target, Kernel], Variants]
    program: Program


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

    def count_fallbacks(self, count: int) -> None:
        with self.lock:
            self.fallback_ops += count

    def requests(
        self, program: Program, inputs: Sequence[Any], placement: Placement
    ) -> list[Request]:
        targets = [placement.target(program, launch) for launch in program.launches]
        return [
            Request.of(target, launch, variant_for(program, launch, inputs, target))
            for target, launch in zip(targets, program.launches)
        ]

    def build_plan(
        self,
        call: Concretization,
        inputs: Sequence[Any],
        record: PlanRecord,
        owns_inputs: bool,
        autotune: bool,
    ) -> Linked:
        with stage("back end"):
            placement = placement_on(record.device, autotune)
        with stage("segment"):
            program = build_program(call.graph)
        with stage("host code"):
            host = write_host(call, program, placement, owns_inputs)
        requests = list(map(self.kernels.serving, self.requests(program, inputs, placement)))
        variants = {
            (request.target, request.kernel): Variants(self.kernels, request, record)
            for request in reversed(requests)
        }
        distinct = dict.fromkeys(request[:3] for request in requests)
        kernels = self.kernels.get(requests)
        with stage("link"):
            for (target, kernel, variant), built in zip(distinct, kernels):
                variants[target, kernel][variant] = built.loaded
            function = host.link(variants, record.function)
        with self.lock:
            self.concretizations += 1
        return Linked(function, variants, program)

    def compile_only(
        self, call: Concretization, inputs: Sequence[Any], target_name: str | None
    ) -> list[CompiledKernel]:
        device = call.device if call.device and call.device.type != "meta" else torch.device("cpu")
        placement = placement_on(device) if target_name is None else placement_named(target_name)
        requests = self.requests(
            build_program(call.graph), plain_inputs(call.dynamic, inputs), placement
        )
        return [built.compiled for built in self.kernels.get(requests)]


SERVICE = Service()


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
