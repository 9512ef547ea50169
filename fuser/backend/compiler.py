"""The entry point: Dynamo's graph goes through AOTAutograd, and each of its graphs to a program."""

import hashlib
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from fuser.aten.complexes import COMPLEX
from fuser.aten.corrections import SHAPE_RULES
from fuser.aten.decompositions import decompositions
from fuser.aten.draws import DRAWS
from fuser.aten.interpolation import RESIZES, resized
from fuser.backend import aliasing, slices
from fuser.backend.checked import checkable
from fuser.backend.frames import report_frame
from fuser.backend.mutation import prepare_writes
from fuser.backend.nodes import source_of
from fuser.backend.options import Options
from fuser.backend.pairs import cancel_complex_views
from fuser.backend.program import SplitGraph
from fuser.backend.splitter import build_program
from fuser.backend.watching import watchable
from fuser.events.bus import emit
from fuser.events.misses import stage
from fuser.events.notices import RanInEager
from fuser.storage.version import code_version
from fuser.torch_private.compiler import aot, dynamo
from fuser.torch_private.compiler.eager import eager_forward
from fuser.torch_private.compiler.foreach import write_in_turns
from fuser.torch_private.compiler.frames import intercept_frames
from fuser.torch_private.compiler.resizing import resizing_whole
from fuser.torch_private.compiler.subscripts import select_first
from fuser.torch_private.compiler.untraceable import Untraceable

log = logging.getLogger("fuser.backend")

_CODE = (
    "fuser/backend",
    "fuser/aten",
    "fuser/builder",
    "fuser/torch_private",
    "fuser/events",
    "concretize/graph",
)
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
    name, input_names = dynamo.frame_name(), dynamo.input_names(module)

    def build(aten_module: GraphModule, backward: bool) -> SplitGraph:
        cancel_complex_views(aten_module.graph)
        prepare_writes(aten_module.graph, () if backward else aot.outputs_aliasing_inputs())
        names = aot.name_placeholders(aten_module, input_names)
        title = f"{name} (backward)" if backward else name
        return build_program(aten_module, title, names, chosen.autotune)

    definition = dynamo.frame_source()
    overlapping = RanInEager(name, "its inputs share memory otherwise than when traced", definition)
    slices.expect_moving_bounds(module.graph)
    select_first(module)
    write_in_turns(module)
    # The cache's own key leaves out shared memory, and the names and lines of a program's messages.
    lines, shared = [source_of(n) for n in module.graph.nodes], aliasing.sharing(example_inputs)
    tag = _digest(repr((code_version(*_CODE), chosen, name, input_names, lines, shared)).encode())

    def compile_flat(
        module: GraphModule, inputs: Sequence[Any], tag: str | None = None
    ) -> aot.Runner:
        try:
            with resizing_whole(RESIZES, resized):
                run, written, if_apart = aot.through_autograd(
                    module,
                    inputs,
                    build=build,
                    decompositions=decompositions()
                    | COMPLEX
                    | (DRAWS if chosen.fuse_random else {}),
                    recompute=chosen.recompute,
                    cache_tag=tag,
                )
        except Untraceable as refusal:
            log.info("The graph of %s runs in eager, since %s.", name, refusal.reason)
            emit(RanInEager(name, refusal.reason, definition))
            return eager_forward(module)
        return aliasing.checked(run, if_apart, eager_forward(module), inputs, written, overlapping)

    if any(isinstance(x, list | tuple | dict) for x in example_inputs):
        return aot.with_flat_inputs(module, example_inputs, compile_flat)
    return compile_flat(module, example_inputs, tag if chosen.cache_traces else None)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


dynamo.override_shape_rules(slices.RULES | SHAPE_RULES, backend=compile_graph)
intercept_frames(compile_graph, report_frame)
