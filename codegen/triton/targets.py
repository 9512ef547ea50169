"""The Triton targets: a GPU by name, a GPU that is present, and the interpreter."""

import base64
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

import torch

from codegen.kernel.ir import Kernel
from codegen.kernel.products import as_sums
from codegen.kernel.verify import verify
from codegen.target import (
    Arguments,
    CompiledKernel,
    Description,
    Fact,
    Loaded,
    Target,
    Variant,
)
from codegen.triton.autotune import Tuner, tunable
from codegen.triton.dots.family import DotFamily, fewer_registers, lighter, other_tilings
from codegen.triton.dots.tiles import Tiling
from codegen.triton.dots.tilings import dot_family
from codegen.triton.facts import SweepChoice, facts
from codegen.triton.module import TritonModule, emit
from codegen.triton.resources import local_bytes
from codegen.triton.schedule import Device, Schedule, SweepFamily, alternatives
from concretize.errors import CompileError
from concretize.symbolic.expr import Expr

_PROCESSORS = {80: 108, 86: 84, 89: 142, 90: 132, 100: 148, "gfx90a": 104, "gfx942": 304}
"""Of each architecture's largest common part, for a target that is known only by name."""


@lru_cache(maxsize=256)
def _family(kernel: Kernel, device: Device) -> SweepFamily | DotFamily:
    return dot_family(kernel, device) or SweepFamily(as_sums(kernel), device)


class _TritonTarget:
    """What the targets share: everything down to the source."""

    def __init__(self, name: str, device: Device) -> None:
        self.name = name
        self.device = device

    @property
    def fingerprint(self) -> str:
        import triton

        return f"{self.name} {self.device.processors} processors, triton {triton.__version__}"

    def facts(self, kernel: Kernel, arguments: Arguments[Expr]) -> tuple[Fact, ...]:
        family = _family(kernel, self.device)
        return (
            family.facts(arguments) if isinstance(family, DotFamily) else facts(family, arguments)
        )

    def general(self, kernel: Kernel) -> Variant:
        family = _family(kernel, self.device)
        if isinstance(family, DotFamily):
            return family.general
        return tuple(SweepChoice(family.buckets[-1].label, alignment=0, wide=1))

    def launch(self, kernel: Kernel, loaded: str, arguments: Arguments[str]) -> str:
        listed = ", ".join(["stream", *arguments.pointers, *arguments.sizes, *arguments.scalars])
        return f"{loaded}({listed})"

    def launch_many(
        self, kernel: Kernel, loaded: str, launches: Sequence[Arguments[str]], in_any_order: bool
    ) -> str:
        return " or ".join(self.launch(kernel, loaded, arguments) for arguments in launches)

    def schedule(self, kernel: Kernel, variant: Variant) -> Schedule | Tiling:
        family = _family(kernel, self.device)
        return (
            family.schedule(variant)
            if isinstance(family, DotFamily)
            else family.schedule(SweepChoice(*variant).bucket)
        )

    def _emit(
        self, kernel: Kernel, variant: Variant, schedule: Schedule | Tiling, about: Description
    ) -> TritonModule:
        family = _family(verify(kernel), self.device)
        if isinstance(family, DotFamily):
            assert isinstance(schedule, Tiling)
            return family.emit(variant, schedule, about)
        assert isinstance(schedule, Schedule)
        choice = SweepChoice(*variant)
        alignment = family.alignments[choice.alignment]
        return emit(family, schedule, alignment, bool(choice.wide), self.device, about)


def _stored(module: TritonModule) -> dict[str, Any]:
    """A module without what `CompiledKernel` has fields for."""
    stored = {k: v for k, v in module._asdict().items() if k not in ("name", "source")}
    # As pairs, since their order matters and a JSON writer may sort keys.
    return stored | {"signature": [list(pair) for pair in module.signature.items()]}


def module_of(compiled: CompiledKernel) -> TritonModule:
    stored = dict(compiled.metadata["module"])
    stored["signature"] = dict(stored["signature"])
    return TritonModule(compiled.name, compiled.source, **stored)


class InterpreterTarget(_TritonTarget):
    def compile(self, kernel: Kernel, variant: Variant, about: Description) -> CompiledKernel:
        module = self._emit(kernel, variant, self.schedule(kernel, variant), about)
        return CompiledKernel(module.name, module.source, b"", self, {"module": _stored(module)})

    def assembly(self, compiled: CompiledKernel) -> str:
        return ""

    def load(self, kernel: Kernel, compiled: CompiledKernel) -> Loaded:
        from codegen.triton import interpreter

        return interpreter.load(module_of(compiled))

    def prologue(self, device_index: int | None) -> tuple[list[str], dict[str, object]]:
        return [], {"stream": None}


class GpuTarget(_TritonTarget):
    def __init__(self, device: Device, index: int | None = None) -> None:
        super().__init__(device.name, device)
        self._index = index

    @property
    def index(self) -> int:
        """The GPU to run on."""
        if self._index is None:
            raise CompileError(f"{self.name} was named as a target, so it has no device to run on")
        return self._index

    def compile(self, kernel: Kernel, variant: Variant, about: Description) -> CompiledKernel:
        """Only the compiler knows whether the tiles of a `tl.dot` leave registers for what is
        fused with it. Where they spill, smaller ones are tried."""
        schedule = self.schedule(kernel, variant)
        best = self._fitted(kernel, variant, schedule, about)
        if isinstance(schedule, Tiling):
            spilled = local_bytes(best)
            for tiling in fewer_registers(schedule):
                if not spilled:
                    break
                other = self._fitted(kernel, variant, tiling, about)
                if (less := local_bytes(other)) < spilled:
                    best, spilled = other, less
        return best

    def _fitted(
        self, kernel: Kernel, variant: Variant, schedule: Schedule | Tiling, about: Description
    ) -> CompiledKernel:
        """Only the compiler knows how much shared memory the tiles of a `tl.dot` take."""
        if isinstance(schedule, Schedule):
            return self._build(self._emit(kernel, variant, schedule, about))
        for tiling in lighter(schedule):
            compiled = self._build(self._emit(kernel, variant, tiling, about))
            if compiled.metadata["triton"]["shared"] <= self.device.shared_bytes:
                return compiled
        raise CompileError(f"even its smallest tiles need more shared memory than {self.name} has")

    def _build(self, module: TritonModule) -> CompiledKernel:
        from codegen.triton import compiler

        binary = compiler.build(module, self.device)
        metadata = {
            "module": _stored(module),
            "assembly": binary.assembly,
            "triton": binary.metadata,
        }
        return CompiledKernel(module.name, module.source, binary.code, self, metadata)

    def assembly(self, compiled: CompiledKernel) -> str:
        return str(compiled.metadata["assembly"])

    def load(self, kernel: Kernel, compiled: CompiledKernel) -> Loaded:
        from codegen.triton import launcher

        module, metadata = module_of(compiled), compiled.metadata["triton"]
        return launcher.load(module, compiled.binary, metadata, self.device, self.index)

    def prologue(self, device_index: int | None) -> tuple[list[str], dict[str, object]]:
        index = self.index if device_index is None else device_index
        return [f"stream = current_stream({index})"], {}


class AutotuningTarget(GpuTarget):
    """Compiles a few schedules for each variant. The first launch times them."""

    @property
    def fingerprint(self) -> str:
        return f"{super().fingerprint}, autotuned"

    def compile(self, kernel: Kernel, variant: Variant, about: Description) -> CompiledKernel:
        first = super().compile(kernel, variant, about)
        usual = self.schedule(kernel, variant)
        schedules = other_tilings(usual) if isinstance(usual, Tiling) else alternatives(usual)
        others = [self._fitted(kernel, variant, s, about) for s in schedules if tunable(kernel)]
        stored = [[c.source, base64.b64encode(c.binary).decode(), c.metadata] for c in others]
        return replace(first, metadata={**first.metadata, "alternatives": stored})

    def load(self, kernel: Kernel, compiled: CompiledKernel) -> Loaded:
        candidates = [compiled] + [
            CompiledKernel(compiled.name, source, base64.b64decode(binary), self, metadata)
            for source, binary, metadata in compiled.metadata["alternatives"]
        ]
        launches = [GpuTarget.load(self, kernel, candidate) for candidate in candidates]
        if len(launches) == 1:
            return launches[0]
        identity = [self.fingerprint, *(c.metadata["triton"]["hash"] for c in candidates)]
        return Tuner(kernel, launches, " ".join(identity), torch.device("cuda", self.index))


def _named_device(name: str) -> Device:
    if cuda := re.fullmatch(r"cuda:sm_([89]\d|1[0-2]\d|7[05])", name):
        return Device("cuda", int(cuda[1]), 32, _PROCESSORS.get(int(cuda[1]), 128))
    if hip := re.fullmatch(r"hip:(gfx(9|1[0-2])[0-9a-f]{2})", name):
        return Device("hip", hip[1], 64 if hip[2] == "9" else 32, _PROCESSORS.get(hip[1], 128))
    raise ValueError(f"unknown target {name!r}: GPUs are named like 'cuda:sm_90' or 'hip:gfx942'")


@cache
def interpreter_target() -> Target:
    """Runs, on CPU tensors, the very source that `cuda:sm_90` compiles."""
    return InterpreterTarget("interpreter", _named_device("cuda:sm_90"))


@cache
def named_target(name: str, index: int | None = None) -> Target:
    """Compiles for a GPU that need not be present. `index` is one of that kind to launch on."""
    return GpuTarget(_named_device(name), index)


def device_target(device: torch.device, autotune: bool = False) -> Target:
    """Compiles for a GPU, and launches on it."""
    index = torch.cuda.current_device() if device.index is None else device.index
    return _device_target(index, autotune)


@cache
def _device_target(index: int, autotune: bool) -> Target:
    properties = torch.cuda.get_device_properties(index)
    processors = properties.multi_processor_count
    if torch.version.hip:
        arch = properties.gcnArchName.partition(":")[0]
        device = Device("hip", arch, properties.warp_size, processors)
    else:
        device = Device("cuda", 10 * properties.major + properties.minor, 32, processors)
    return (AutotuningTarget if autotune else GpuTarget)(device, index)
