"""The entry point: Dynamo's graph goes through AOTAutograd, and each of its graphs to a program."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from fuser.aten.corrections import SHAPE_RULES
from fuser.backend import aliasing, private, slices
from fuser.backend.checked import checkable
from fuser.backend.decompositions import decompositions
from fuser.backend.mutation import prepare_writes
from fuser.backend.nodes import source_of
from fuser.backend.options import Options
from fuser.backend.program import Program
from fuser.backend.splitter import build_program
from fuser.backend.watching import watchable
from fuser.events.misses import stage
from fuser.storage.version import code_version

_CODE = ("fuser/backend", "fuser/aten", "fuser/builder", "concretize/graph")
"""All the code that makes a program, and the classes that a saved one is made of."""


@stage("AOTAutograd")
@watchable
@checkable
def compile_graph(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    chosen = Options.parse(mode, options)
    name, input_names = private.frame_name(), private.input_names(module)

    def build(aten_module: GraphModule, backward: bool) -> Program:
        prepare_writes(aten_module.graph, () if backward else private.outputs_aliasing_inputs())
        names = private.name_placeholders(aten_module, input_names)
        title = f"{name} (backward)" if backward else name
        return build_program(aten_module, title, names, chosen.autotune)

    slices.expect_moving_bounds(module.graph)
    # The cache's own key leaves out shared memory, and the names and lines of a program's messages.
    lines, shared = [source_of(n) for n in module.graph.nodes], aliasing.sharing(example_inputs)
    tag = _digest(repr((code_version(*_CODE), chosen, name, input_names, lines, shared)).encode())
    return private.through_autograd(
        module,
        example_inputs,
        build=build,
        decompositions=decompositions(),
        recompute=chosen.recompute,
        cache_tag=tag if chosen.cache_traces else None,
    )


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


private.override_shape_rules(slices.RULES | SHAPE_RULES, backend=compile_graph)
private.report_frames(backend=compile_graph)
