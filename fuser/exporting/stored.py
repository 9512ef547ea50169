"""Runs a fusion through the plans and kernels in an archive. Each is read when a call needs it, and
the graph only for a call that none of them serves."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch

from codegen.host.host import HostFunction
from codegen.kernel.ir import Kernel
from codegen.pipeline import link
from codegen.plan.tuning import Tuned
from codegen.target import CompiledKernel, Loaded, Target, TargetFor, Variant
from concretize.collector import collector_paused
from fuser.exporting.expressions import decode_expressions, evaluator
from fuser.exporting.frozen import renamed_device
from fuser.service.building import Request
from fuser.service.parts import Plans, plans_for
from fuser.service.runtime import torch_runtime
from fuser.service.service import SERVICE
from fuser.service.turns import turn
from fuser.storage import entries
from fuser.storage.archives import Archive, Section
from fuser.storage.plans import decode_plan


class Kernels(NamedTuple):
    """Those of one build."""

    archive: Archive
    sections: Mapping[str, Sequence[tuple[Sequence[int], Section]]]
    """Each variant and its entry, by `kernel_key`."""
    targets: TargetFor


def kernel_key(target: Target, kernel: Kernel) -> str:
    return entries.key_of(target, kernel, ())


class _Absent(Exception):
    """The call needs a variant that was not exported. Its plan has done nothing yet."""


class _Variants(dict[Variant, Loaded]):
    def __init__(self, kernels: Kernels, request: Request) -> None:
        self._archive, self._request = kernels.archive, request
        stored = kernels.sections.get(kernel_key(request.target, request.kernel), ())
        self.sections = {tuple(variant): section for variant, section in stored}

    def _read(self, variant: Variant) -> CompiledKernel | None:
        if variant not in self.sections:
            return None
        entry = entries.decode(self._archive.read(self.sections[variant]))
        return entry.compiled(self._request.target)

    def load(self, variant: Variant, inputs: Sequence[object] = ()) -> Loaded:
        request = self._request._replace(variant=tuple(map(int, variant)))
        built = SERVICE.kernels.adopt(request, partial(self._read, request.variant))
        if built is None:
            raise _Absent
        return self.setdefault(variant, built.loaded)


class StoredPlan:
    def __init__(
        self,
        kernels: Kernels,
        plan: Section,
        selector: Section,
        devices: tuple[torch.device, torch.device],
        name: str,
    ) -> None:
        """`selector` has those tests of its guard that the weights do not settle. `devices` are
        the one that it was built for and the one that it runs on."""
        self._kernels, self._plan, self._selector = kernels, plan, selector
        self._devices, self._name = devices, name
        self._tables: dict[tuple[Target, Kernel], _Variants] = {}
        self._run: HostFunction | None = None

    @cached_property
    def _select(self) -> Callable[[Sequence[object]], object]:
        stored = json.loads(self._kernels.archive.read(self._selector))
        return evaluator(decode_expressions(stored))

    def _find_kernels(self, tuned: Sequence[Tuned]) -> dict[tuple[Target, Kernel], _Variants]:
        for launch, target, _ in tuned:
            if (target, launch.kernel) not in self._tables:
                request = Request.of(target, launch)
                self._tables[target, launch.kernel] = _Variants(self._kernels, request)
        return self._tables

    @collector_paused()
    def _link(self) -> HostFunction:
        with turn(self):
            if self._run is None:
                text = renamed_device(self._kernels.archive.read(self._plan), *self._devices)
                plan, targets = decode_plan(text.decode()), self._kernels.targets
                self._run = link(plan, targets, self._find_kernels, torch_runtime(), self._name)
            return self._run

    def preload(self) -> None:
        self._link()
        for table in self._tables.values():
            for variant in table.sections:
                table.load(variant)

    def run(self, inputs: Sequence[object]) -> list[Any] | None:
        run = self._run
        if run is None:
            if type(self._select(inputs)) is int:
                return None
            run = self._link()
        try:
            outputs = run(inputs)
        except _Absent:
            return None
        return None if isinstance(outputs, int) else outputs


class StoredFusion:
    def __init__(self, document: bytes, device: torch.device, stored: Sequence[StoredPlan]) -> None:
        """`document` is the saved fusion."""
        self._document, self._device, self.stored = document, device, tuple(stored)
        self._plans: Plans | None = None

    @property
    def plans(self) -> Plans:
        """Those that are built from the graph."""
        if self._plans is None:
            from fuser.storage.fusions import decode_fusion

            with turn(self):
                if self._plans is None:
                    graph, name = decode_fusion(self._document)
                    self._plans = plans_for(graph, name, default_device=self._device)
        return self._plans

    def run(self, inputs: Sequence[object]) -> list[Any]:
        stored = self.stored
        for plan in stored:
            if (outputs := plan.run(inputs)) is not None:
                if plan is not stored[0]:
                    self.stored = (plan, *(other for other in stored if other is not plan))
                return outputs
        return self.plans.run(inputs)
