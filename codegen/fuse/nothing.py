"""What a segment computes in the calls where an open extent leaves it nothing to reduce.

A kernel's extents are at least 1, so that is a kernel of its own: each reduction is its identity,
and only the stages that run once for each row are left.
"""

from collections.abc import Container
from dataclasses import replace

from codegen.fuse.finish import Bound, finish
from codegen.fuse.memory import Memory
from codegen.fuse.space import Space
from codegen.fuse.stages import StageLowering
from concretize.normalize.verify import REDUCE


def lower_over_nothing(memory: Memory, space: Space, kept: Container[int]) -> Bound | None:
    """None if the inner loops always run, or if nothing is stored without them."""
    graph = memory.graph
    if not any(graph.symbols.may_be_empty(space.loops[loop]) for loop in space.inner):
        return None
    lowering = StageLowering(memory, space, {})
    for stage in space.stages:
        if graph.nodes[stage].op in REDUCE:
            lowering.produce_identity(stage, stage in kept)
        elif stage in space.outer_stages:
            lowering.produce(stage, stage in kept)
    rows = {loop: extent for loop, extent in space.loops.items() if loop not in space.inner}
    bound = finish(lowering.draft, replace(space, loops=rows, inner=frozenset()))
    return bound if bound.kernel.stores else None
