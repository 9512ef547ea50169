"""`export`: freezes a program, and builds for each target what the ranges reach."""

import json
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

import torch

from codegen.plan.ir import Plan
from concretize.errors import ArgumentError
from concretize.graph.ir import CPU
from concretize.symbolic.expr import Expr, parts
from fuser.exporting.expressions import encode_expressions
from fuser.exporting.files import build_tag, encode_frozen, targets_for
from fuser.exporting.freezing import Call, freeze
from fuser.exporting.frozen import Frozen, FrozenTrace, moved
from fuser.exporting.routes import FrozenFrontEnd
from fuser.exporting.stored import kernel_key
from fuser.exporting.weights import joined, split
from fuser.service.parts import plans_for
from fuser.service.service import SERVICE
from fuser.service.targets import target_for, target_named
from fuser.storage import entries
from fuser.storage.archives import ArchiveWriter
from fuser.storage.files import replacing
from fuser.storage.fusions import decode_fusion
from fuser.storage.plans import encode_plan
from fuser.warmup.steps import surveyed
from fuser.warmup.variants import kernels_of
from fuser.warmup.warm_up import Warmed


def _checked_targets(targets: Sequence[str] | None) -> list[str]:
    if targets is None:
        return []
    if isinstance(targets, str) or not isinstance(targets, Sequence) or not targets:
        raise ArgumentError(f'`targets` must be a list such as ["cpu"], but is {targets!r}.')
    return list(dict.fromkeys(target_named(name).name for name in targets))


def _selector(plan: Plan, trace: FrozenTrace, leaves: int) -> list[Expr]:
    """The tests of the plan's guard that the weights do not settle."""

    def positions(root: Expr) -> list[int]:
        return [part.attr for part in parts([root]) if part.op == "input"]

    varying = [any(n < leaves for n in positions(origin)) for origin in trace.inputs]
    return [test for test in plan.guard if any(varying[n] for n in positions(test))]


def _write_build(
    archive: ArchiveWriter,
    frozen: Frozen,
    weights: Sequence[torch.Tensor],
    call: Call,
    target: str,
    max_plans: int,
) -> tuple[dict[str, object], Warmed]:
    on_gpu = frozen.device if frozen.device.type == "cuda" else torch.device("cuda", 0)
    frozen = moved(frozen, CPU if target == "cpu" else on_gpu)
    device, targets = frozen.device, targets_for(target)
    caches = [plans_for(*decode_fusion(t.fusion), default_device=device) for t in frozen.traces]
    front_end = FrozenFrontEnd(frozen, weights, caches, *call)
    with surveyed(front_end, max_plans) as (survey, progress, task):
        found, advance = survey.found.values(), partial(progress.advance, task)
        progress.reset(task, total=len(found), description="Finding kernels")
        requests = kernels_of(found, survey.space, advance, targets)
        progress.reset(task, total=len(requests), description=f"Compiling for {target}")
        built = SERVICE.kernels.get(requests.values(), advance)
    kernels = defaultdict(list)
    for (maker, kernel, variant), each in zip(requests, built):
        entry = entries.encode(entries.key_of(maker, kernel, variant), each.compiled)
        kernels[kernel_key(maker, kernel)].append((variant, archive.add(entry)))
    plans = []
    for trace, cache in zip(frozen.traces, caches):
        plans.append(stored := list[object]())
        for plan in (each.plan for each in found if each.plans is cache):
            selector = encode_expressions(_selector(plan, trace, len(frozen.interface.names)))
            stored.append(
                [archive.add(x.encode()) for x in (encode_plan(plan), json.dumps(selector))]
            )
    build = {"target": target, "tag": build_tag(targets(device)), "device": str(device)}
    return build | {"plans": plans, "kernels": kernels}, Warmed(len(found), len(requests))


def write_program(
    subject: object,
    path: str | os.PathLike[str],
    args: Sequence[object],
    kwargs: Mapping[str, object],
    targets: Sequence[str] | None,
    max_plans: int,
) -> Warmed:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"export takes a path after its subject, not {type(path).__name__}.")
    names = _checked_targets(targets)
    with replacing(path) as file:
        frozen, weights, call = freeze(subject, (args, kwargs), max_plans)
        archive, (blocks, placed) = ArchiveWriter(file), split(weights)
        index = encode_frozen(frozen, blocks, placed, archive)
        # They lie as they will after loading, which decides their alignment.
        weights = joined(blocks, [each._replace(device=CPU) for each in placed])
        own = "cpu" if frozen.device == CPU else target_for(frozen.device).name
        builds = [
            _write_build(archive, frozen, weights, call, n, max_plans) for n in names or [own]
        ]
        archive.finish(index | {"builds": [build for build, _ in builds]})
    return Warmed(sum(x.plans for _, x in builds), sum(x.kernels for _, x in builds))
