"""`max-autotune` on a GPU: times a generated product beside the library's.

Both run alone, on stand-ins with the operands' sizes and order of axes. So a trial has no effect on
the call, and a kernel gets no credit for what would be fused into it.
"""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch

from codegen.fuse.products import Candidate
from codegen.pipeline import build_plan
from concretize.graph.ir import dtype_name
from concretize.symbolic.expr import Expr, evaluate
from concretize.walk.walk import concretize
from fuser.builder.ops import Ops
from fuser.events.records import PlanRecord, remember
from fuser.service.service import SERVICE
from fuser.service.targets import target_for, targets_on

log = logging.getLogger("fuser")


class _TrialOperand(NamedTuple):
    shape: tuple[int, ...]
    order: tuple[int, ...]


def _runners(operands: Sequence[torch.Tensor], device: torch.device) -> list[Callable[[], object]]:
    """The library's product, then the generated one."""
    ops = Ops()
    a, b = (ops.recorder.tensor_input(None, x.dtype, [-1] * x.ndim) for x in operands)
    ops.recorder.output(ops.matmul(a, b))
    call = concretize(ops.recorder.finish(), operands)

    def runner(generated: bool) -> Callable[[], object]:
        record = PlanRecord("matmul trial", call.dynamic, device, call.key, [remember(operands)])
        record.plan = build_plan(call, device, generates=lambda _: generated).plan
        linked = SERVICE.link(record.plan, targets_on(device, autotune=True), operands, record)
        return partial(linked.run, operands)

    return [runner(False), runner(True)]


def generated_wins(candidate: Candidate, device: torch.device) -> bool | None:
    """None if it cannot be timed now."""
    from codegen.triton.autotune import Contest
    from codegen.triton.targets import AutotuningTarget
    from fuser.storage.version import code_version

    target, graph, node = target_for(device, autotune=True), candidate.graph, candidate.node
    if not isinstance(target, AutotuningTarget) or torch.are_deterministic_algorithms_enabled():
        return None
    stand_ins = [
        _TrialOperand(tuple(map(graph.symbols.value, operand.shape)), operand.order)
        for operand in (graph.nodes[arg] for arg in node.args[:2])
    ]
    if any(0 in shape for shape, _ in stand_ins):  # as in a general plan's first call
        return None
    tools = target.fingerprint, str(torch.__version__), code_version("codegen")
    contest = Contest(repr((tools, node.dtype, stand_ins, evaluate([Expr("tf32")], ()))), 2)

    def prepare() -> list[Callable[[], object]]:
        made = (torch.empty_permuted(*x, dtype=node.dtype, device=device) for x in stand_ins)
        return _runners([x.zero_() for x in made], device)

    if contest.winner is None:
        with torch.cuda.device(device):
            if contest.hold(prepare) is None:
                return None
        shapes = " by ".join(str(list(shape)) for shape, _ in stand_ins)
        faster = "a kernel" if contest.winner else "the library"
        log.info("%s %s: %s is faster\n  %s", dtype_name(node.dtype), shapes, faster, node.source)
    return bool(contest.winner)
