"""From a concretized call to a function that serves every call with its key.

Each stage takes a value and returns a value. Nothing is cached here: that is the service's job.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from codegen.fuse.attention import nest_attention
from codegen.fuse.grouping import segment
from codegen.fuse.lowered import Lowered, lower_all
from codegen.fuse.products import Candidate, Generates, generate_products
from codegen.host.host import HostFunction, VariantTable, write_host
from codegen.host.runtime import Runtime
from codegen.kernel.ir import Kernel
from codegen.plan.assemble import assemble
from codegen.plan.ir import Plan
from codegen.plan.memory import plan_memory
from codegen.plan.pooling import pool_tiny_buffers
from codegen.plan.sharing import share_launches
from codegen.plan.tuning import Tuned, tune
from codegen.plan.verify import verify
from codegen.target import Target, TargetFor
from concretize.collector import collector_paused
from concretize.concrete.concretization import Concretization
from concretize.concrete.ir import ConcreteGraph
from concretize.normalize.normalize import normalize


class Planned(NamedTuple):
    plan: Plan
    lowered: Lowered
    """Which nodes each step covers, and why. Only diagnostics need it."""


def _never(candidate: Candidate) -> bool:
    return False


@collector_paused()
def lower_graph(
    concrete: ConcreteGraph, device: torch.device | None = None, generates: Generates = _never
) -> Lowered:
    """These stages define symbols, so they get a table of their own."""
    own = replace(concrete, symbols=concrete.symbols.copy())
    graph = nest_attention(generate_products(normalize(own), generates))
    return lower_all(segment(graph), device)


@collector_paused()
def build_plan(
    call: Concretization,
    device: torch.device,
    owns_inputs: bool = False,
    generates: Generates = _never,
) -> Planned:
    """`device` is the fusion's own. No back end is involved yet."""
    lowered = lower_graph(call.graph, device, generates)
    plan = assemble(call, lowered, device, owns_inputs)
    plan = plan_memory(pool_tiny_buffers(plan))
    return Planned(verify(plan if call.graph.overlapping else share_launches(plan)), lowered)


def link(
    plan: Plan,
    target_for: TargetFor,
    find_kernels: Callable[[Sequence[Tuned]], Mapping[tuple[Target, Kernel], VariantTable]],
    runtime: Runtime,
    name: str,
) -> HostFunction:
    """`find_kernels` gives a table for each kernel. It may compile them now, or as calls ask."""
    tuned = tune(plan, target_for)
    host = write_host(plan, tuned, runtime)
    return host.link(find_kernels(tuned), name)
