"""An archive's index, and `load`.

The index has the frozen program, which every later release must read, and a *build* for each
target: plans and kernels, which only the same fuser on the same kind of processor uses.
"""

import inspect
import logging
import os
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from codegen.target import Target, TargetFor
from concretize.errors import ArgumentError, FormatError
from concretize.graph.ir import CPU
from fuser.exporting.expressions import decode_expressions, encode_expressions
from fuser.exporting.frozen import Frozen, FrozenTrace, moved
from fuser.exporting.interface import LEFT_OUT, Interface
from fuser.exporting.literals import decode_form, decode_value, encode_form, encode_value
from fuser.exporting.program import LoadedProgram
from fuser.exporting.stored import Kernels, StoredFusion, StoredPlan
from fuser.exporting.weights import Placed, joined
from fuser.service.plans import resolved
from fuser.service.targets import target_for
from fuser.settings import settings
from fuser.storage.archives import Archive, ArchiveWriter
from fuser.storage.entries import maker_of
from fuser.storage.version import code_version

log = logging.getLogger("fuser")

Parameter = inspect.Parameter
_DEFAULTS = {"required": Parameter.empty, "left out": LEFT_OUT}


def build_tag(target: Target) -> str:
    return f"{maker_of(target)}, plans of {code_version()}, FUSER_MATMUL={settings().matmul}"


def targets_for(name: str, index: int | None = None) -> TargetFor:
    """A GPU is tuned for by its name alone, so that all of one architecture share a build."""

    @cache
    def target_of(device: torch.device) -> Target:
        if device.type == "cpu":
            return target_for(device)
        from codegen.triton import named_target

        return named_target(name, None if index is None else device.index)

    return target_of


def _encode_parameter(parameter: Parameter) -> list[object]:
    default = next((n for n, x in _DEFAULTS.items() if x is parameter.default), None)
    return [parameter.name, parameter.kind.name, default or [encode_value(parameter.default)]]


def _decode_parameter(name: str, kind: str, default: Any) -> Parameter:
    value = _DEFAULTS[default] if isinstance(default, str) else decode_value(default[0])
    return Parameter(name, getattr(Parameter, kind), default=value)


def _encode_trace(trace: FrozenTrace, archive: ArchiveWriter) -> dict[str, object]:
    return {
        "fusion": archive.add(trace.fusion),
        "guards_and_inputs": encode_expressions([*trace.guards, *trace.inputs]),
        "meanings": trace.meanings,
        "result": encode_form(trace.result),
        **{name: getattr(trace, name) for name in ("distinct", "written", "hazards")},
    }


def _decode_trace(stored: dict[str, Any], archive: Archive) -> FrozenTrace:
    roots, meanings = decode_expressions(stored["guards_and_inputs"]), tuple(stored["meanings"])
    return FrozenTrace(
        archive.read(stored["fusion"]),
        tuple(roots[: len(meanings)]),
        meanings,
        tuple(roots[len(meanings) :]),
        decode_form(stored["result"]),
        tuple(map(tuple, stored["distinct"])),
        tuple(stored["written"]),
        tuple(map(tuple, stored["hazards"])),
    )


def encode_frozen(
    frozen: Frozen, blocks: Sequence[memoryview], placed: Sequence[Placed], archive: ArchiveWriter
) -> dict[str, object]:
    return {
        "name": frozen.name,
        "device": str(frozen.device),
        "parameters": [*map(_encode_parameter, frozen.interface.signature.parameters.values())],
        "forms": [*map(encode_form, frozen.interface.forms)],
        "blocks": [*map(archive.add, blocks)],
        "weights": [[*map(encode_value, each)] for each in placed],
        "traces": [_encode_trace(trace, archive) for trace in frozen.traces],
    }


def _decode_frozen(archive: Archive) -> Frozen:
    index = archive.index
    signature = inspect.Signature([_decode_parameter(*each) for each in index["parameters"]])
    interface = Interface(index["name"], signature, [*map(decode_form, index["forms"])])
    traces = tuple(_decode_trace(trace, archive) for trace in index["traces"])
    return Frozen(index["name"], torch.device(index["device"]), interface, traces)


def _usable(given: torch.device | str | int) -> torch.device:
    try:
        device = torch.device("cuda", given) if isinstance(given, int) else torch.device(given)
    except (RuntimeError, TypeError):
        raise ArgumentError(f"`device` must be a device, but is {given!r}.") from None
    is_gpu = device.type == "cuda" and (device.index or 0) < torch.cuda.device_count()
    if device.type != "cpu" and not is_gpu:
        raise ArgumentError(f'the program cannot run on {device} here. Pass `device="cpu"`.')
    return resolved(device)


def _stored_plans(archive: Archive, frozen: Frozen) -> list[list[StoredPlan]] | None:
    """Those of each trace, if there is a build for this machine."""
    device = frozen.device
    targets = targets_for("cpu" if device == CPU else target_for(device).name, device.index)
    tag = build_tag(targets(device))
    for build in archive.index["builds"]:
        if build["tag"] == tag:
            kernels = Kernels(archive, build["kernels"], targets)
            devices = torch.device(build["device"]), device
            return [
                [StoredPlan(kernels, plan, tests, devices, frozen.name) for plan, tests in plans]
                for plans in build["plans"]
            ]
    return None


def read_program(
    path: str | os.PathLike[str], device: torch.device | str | int | None
) -> LoadedProgram:
    try:
        archive = Archive(path)
        exported = _decode_frozen(archive)
    except FormatError as error:
        raise FormatError(f"cannot load {os.fspath(path)}: {error}") from None
    frozen = moved(exported, _usable(exported.device if device is None else device))
    placed = [Placed(*map(decode_value, each)) for each in archive.index["weights"]]
    own = exported.device
    placed = [x._replace(device=frozen.device) if x.device == own else x for x in placed]
    weights = joined([*map(archive.view, archive.index["blocks"])], placed)
    stored = _stored_plans(archive, frozen)
    if stored is None:
        log.warning(
            "%s was built for another processor, or by another version or setting of fuser. Its "
            "first calls will compile, unless `fuser.warm_up` comes first.",
            os.fspath(path),
        )
        stored = [[] for _ in frozen.traces]
    fusions = [StoredFusion(t.fusion, frozen.device, x) for t, x in zip(frozen.traces, stored)]
    return LoadedProgram(frozen, weights, fusions)
