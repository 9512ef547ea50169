"""Drives AOTAutograd, and steps around its run-time wrappers where they have nothing to do."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch._dynamo.utils import counters, flatten_graph_inputs
from torch._functorch.aot_autograd import aot_module_simplified
from torch._functorch.partitioners import default_partition, min_cut_rematerialization_partition
from torch._guards import TracingContext
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from fuser.torch_private.compiler.dynamo import ends_frame
from fuser.torch_private.compiler.floats import (
    drop_fixed_floats,
    fix_numbers_in_powers,
    floats_as_numbers,
    mark_float_reads,
)
from fuser.torch_private.compiler.optional import find
from fuser.torch_private.compiler.randomness import (
    allowing_checkpointed_draws,
    drawing_once,
    dropout_as_in_eager,
    keeping_unused_draws,
)
from fuser.torch_private.compiler.saving import saving_old_values
from fuser.torch_private.compiler.trace_cache import (
    Compiled,
    Linkable,
    cacheable,
    can_cache,
    trace_cache,
)
from fuser.torch_private.compiler.untraceable import (
    check_returned_views,
    check_shared_memory,
    refusing_wrong_traces,
)
from fuser.torch_private.schemas import is_view_op


@contextmanager
def _keeping_error_checks() -> Iterator[None]:
    """torch 2.11 drops linalg's check as dead code, since it returns nothing."""
    kept = find("torch.fx.node:_side_effectful_functions", "linalg's errors may be lost") or set()
    added = {torch.ops.aten._linalg_check_errors.default} - kept
    kept |= added
    try:
        yield
    finally:
        kept -= added


@contextmanager
def _tracing_as_eager_runs(module: GraphModule) -> Iterator[None]:
    with _keeping_error_checks(), keeping_unused_draws(), dropout_as_in_eager():
        with floats_as_numbers(), refusing_wrong_traces(), allowing_checkpointed_draws(module):
            yield


def _input_number(node: Node) -> int | None:
    origin = node.meta.get("desc")
    return getattr(origin, "idx", None) if type(origin).__name__ == "PlainAOTInput" else None


def is_whole_storage(node: Node) -> bool:
    """Whether this input stands in for several that overlap. No guard covers its size."""
    return type(node.meta.get("desc")).__name__ in ("SyntheticBaseAOTInput", "ViewBaseAOTInput")


def name_placeholders(module: GraphModule, names: Sequence[str]) -> dict[Node, str]:
    """Finds Dynamo's inputs among those of a graph that AOTAutograd made."""
    numbers = {node: _input_number(node) for node in module.graph.find_nodes(op="placeholder")}
    return {node: names[n] for node, n in numbers.items() if n is not None and n < len(names)}


def _metadata() -> Any:
    return getattr(TracingContext.try_get(), "fw_metadata", None)


def outputs_aliasing_inputs() -> set[int]:
    """The positions of those outputs of the forward graph that is being compiled."""
    metadata = _metadata()
    if metadata is None:
        return set()
    first = len(metadata.tokens) + metadata.num_mutated_inp_runtime_indices
    kinds = (output.output_type.name for output in metadata.output_info)
    return {n for n, kind in enumerate(kinds, first) if kind in ("is_input", "alias_of_input")}


def _view_written_inputs(module: GraphModule) -> None:
    """Where the wrappers write an input, they rebuild a view of it from the strides and offset of
    the graph's output. So that output must view the input, and not its dense new value."""
    metadata = _metadata()
    if metadata is None or not metadata.num_mutated_inp_runtime_indices:
        return
    graph, tokens = module.graph, len(metadata.tokens)
    output = graph.output_node()
    inputs = graph.find_nodes(op="placeholder")[tokens:]
    results: list[Any] = list(output.args[0])  # type: ignore[arg-type]
    new_values = dict(zip(metadata.mutated_inp_runtime_indices, results[tokens:]))
    for position, info in enumerate(metadata.output_info, tokens + len(new_values)):
        base = info.base_idx
        is_alias = info.output_type.name == "alias_of_input" and base in new_values
        if is_alias and not metadata.input_info[base].mutates_metadata:
            with graph.inserting_before(output):
                results[position] = _same_view(results[position], new_values[base], inputs[base])
    output.args = (results,)


def _same_view(view: Node, old: Node, new: Node) -> Node:
    """The view of `new` that `view` is of `old`. One that was taken of `new` stays as it is."""
    steps: list[Any] = [view]
    while steps[-1] is not old:
        if not (is_view_op(steps[-1].target) or steps[-1].target is operator.getitem):
            return view
        steps.append(steps[-1].args[0])
    for step in reversed(steps[:-1]):
        new = view.graph.call_function(step.target, (new, *step.args[1:]), step.kwargs)
        args, kwargs = map_arg((new.args, new.kwargs), lambda node: node.meta["val"])
        new.meta = {**step.meta, "val": step.target(*args, **kwargs)}
    return new


def _needs_no_wrappers(module: GraphModule, given: Sequence[object]) -> bool:
    """Whether this inference graph takes and returns just what Dynamo's does, and runs as well in
    the grad mode that Dynamo has guarded on."""
    metadata = _metadata()
    if metadata is None or torch._C._is_any_autocast_enabled():
        return False
    tensors = [x for x in given if isinstance(x, torch.Tensor)]
    numbers = [_input_number(node) for node in module.graph.find_nodes(op="placeholder")]
    tracked = any(x.requires_grad for x in tensors)
    return (
        numbers == list(range(len(given)))
        and len(module.graph.output_node().args[0]) == len(metadata.output_info)  # type: ignore[arg-type]
        and all(type(x) in (torch.Tensor, torch.nn.Parameter) for x in tensors)
        and not (tracked and (torch.is_grad_enabled() or metadata.num_outputs_aliased))
        and not (metadata.tokens or metadata.num_mutated_inp_runtime_indices)
        and metadata.grad_enabled_mutation is None
    )


def _written_inputs(module: GraphModule, count: int) -> frozenset[int] | None:
    """Which of Dynamo's `count` inputs are written, or None if some have been merged."""
    if any(map(is_whole_storage, module.graph.find_nodes(op="placeholder"))):
        return None
    inputs = getattr(_metadata(), "input_info", [])[-count:]  # any before them are parameters
    return frozenset(number for number, info in enumerate(inputs) if info.mutates_data)


Runner = Callable[..., Any]


class Wrapped(NamedTuple):
    run: Runner
    """Takes the inputs of Dynamo's graph."""
    written: frozenset[int] | None
    """The numbers of those that it writes, or None if some have been merged."""
    if_apart: Runner | None = None
    """The program's own, where that needs no wrappers. It takes a list."""


def with_flat_inputs(
    module: GraphModule,
    example_inputs: Sequence[object],
    compile_flat: Callable[[GraphModule, Sequence[object]], Runner],
) -> Runner:
    """For a graph that takes lists, as those of compiled autograd do."""
    flattened: Runner = flatten_graph_inputs(module, example_inputs, compile_flat)
    return flattened


def through_autograd(
    module: GraphModule,
    example_inputs: Sequence[object],
    *,
    build: Callable[[GraphModule, bool], Linkable],
    decompositions: dict[Any, Callable[..., Any]],
    recompute: bool,
    cache_tag: str | None,
) -> Wrapped:
    """`build` is given each graph of ATen ops, and whether it is a backward pass. `cache_tag` must
    cover all that it depends on besides the graph. With None, nothing is cached.

    Raises `Untraceable` for a graph that only eager runs right.
    """
    fix_numbers_in_powers(module)
    drop_fixed_floats(module)
    cache_tag = cache_tag if cache_tag and can_cache(module) else None

    def compiler(stage: str) -> Any:
        def compile_aten(aten_module: GraphModule, inputs: Sequence[object]) -> Compiled:
            # No saved tensor is overwritten, so a backward pass may run twice.
            if donated := getattr(_metadata(), "bw_donated_idxs", None):
                donated.clear()
            written = _written_inputs(aten_module, len(example_inputs))
            mark_float_reads(aten_module)
            if stage != "backward":
                check_shared_memory(_metadata(), example_inputs, written)
                check_returned_views(_metadata(), aten_module.graph)
                _view_written_inputs(aten_module)
            program = build(aten_module, stage == "backward")
            bare = stage == "inference" and _needs_no_wrappers(aten_module, example_inputs)
            return Compiled(program, stage == "backward", bare, written)

        return cacheable(compile_aten) if cache_tag else compile_aten

    # Dynamo cuts a DistributedDataParallel graph into pieces. If this count moves, it calls each
    # once on fake tensors, and the wrappers answer that call.
    counters["aot_autograd"]["total"] += 1
    is_piece = getattr(TracingContext.try_get(), "fakify_first_call", False)
    partition = min_cut_rematerialization_partition if recompute else default_partition
    with _tracing_as_eager_runs(module), trace_cache(cache_tag) as linked:
        wrapped = aot_module_simplified(
            module,
            example_inputs,
            fw_compiler=compiler("forward"),
            bw_compiler=compiler("backward"),
            inference_compiler=compiler("inference"),
            decompositions=decompositions,
            partition_fn=saving_old_values(drawing_once(partition)),
            keep_inference_input_mutations=True,
        )
    forward = next((compiled for compiled in linked if not compiled.backward), None)
    if forward is None or is_piece:
        return Wrapped(wrapped, frozenset())
    # After a graph break, the wrappers also tell the next graph which sizes are dynamic.
    if forward.bare and (ends_frame(module) or not module.graph.output_node().all_input_nodes):
        if_apart = getattr(forward.run, "if_apart", None)
        return Wrapped(_unboxed(forward.run), forward.written, if_apart)
    return Wrapped(wrapped, forward.written)


def _unboxed(run: Callable[[list[object]], object]) -> Callable[..., Any]:
    return lambda *arguments: run([*arguments])
