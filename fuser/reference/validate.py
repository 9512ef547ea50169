"""Compares a compiled fusion with the reference, on copies of the inputs."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch

from concretize.errors import UNKNOWN_SOURCE, InputError, MismatchError, Source, located
from concretize.graph.ir import Graph, dtype_name
from concretize.walk.inputs import check_inputs, plain_inputs
from fuser.reference.evaluate import device_of, evaluate, results
from fuser.reference.memory import copy_inputs, long_strides, sharing, tensors_among
from fuser.reference.numerics import NUDGED_RUNS, inaccuracy, nudge, same

Execute = Callable[[Sequence[object]], Sequence[object]]


def _form(x: object) -> str:
    if isinstance(x, torch.Tensor):
        return f"{dtype_name(x.dtype)}{list(x.shape)}"
    return f"the {type(x).__name__} {x!r}"


def _differences(
    graph: Graph, inputs: Sequence[object], execute: Execute
) -> Iterator[tuple[str, Source]]:
    ours, theirs = copy_inputs(inputs), copy_inputs(inputs)
    actual = execute(ours)
    try:
        expected = evaluate(graph, theirs)
    except (RuntimeError, IndexError) as error:
        raise MismatchError(f"the fusion ran, but eager raises: {error}") from error
    hooks = [None, *[partial(nudge, torch.Generator().manual_seed(0))] * NUDGED_RUNS]
    wide_outputs, wide_writes = zip(*(results(graph, inputs, True, hook) for hook in hooks))
    places = zip(sharing(ours, actual), sharing(theirs, expected))
    for number, (a, b, (place, eager_place)) in enumerate(zip(actual, expected, places)):
        name, source = f"output {number}", graph.nodes[graph.outputs[number]].source
        if _form(a) != _form(b):
            yield f"{name} is {_form(a)}, but eager gives {_form(b)}.", source
        elif isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
            if long_strides(a) != long_strides(b):
                yield f"{name} has strides {a.stride()}, but eager gives {b.stride()}.", source
            if place != eager_place:
                yield f"{name} {place}, but in eager it {eager_place}.", source
            # A view of an input is checked with that input, after the writes.
            wide = [outputs[number] for outputs in wide_outputs]
            if "input" not in place and (problem := inaccuracy(a, b, *wide)):
                yield f"{name} {problem}", source
    our_tensors, their_tensors = tensors_among(ours), tensors_among(theirs)
    for write, *references in zip(graph.writes, *wide_writes):
        a, b = our_tensors[write.input], their_tensors[write.input]
        if problem := inaccuracy(a, b, *references):
            yield (
                f"input {write.input} (`{graph.inputs[write.input].name}`) {problem}",
                write.source,
            )
        # An input that shares this memory must show the write, whose rounding may differ.
        b.copy_(a)
    for number, a in our_tensors.items():
        if not same(a, their_tensors[number]).all():
            yield f"input {number} (`{graph.inputs[number].name}`) was changed.", UNKNOWN_SOURCE


def validate(graph: Graph, inputs: Sequence[object], execute: Execute) -> None:
    plain = plain_inputs(graph, inputs)
    check_inputs(graph, plain)
    if device_of(graph, plain).type == "meta":
        raise InputError("`validate` compares values, and meta tensors have none.")
    lines = [
        message if source == UNKNOWN_SOURCE else located(message, source)
        for message, source in _differences(graph, plain, execute)
    ]
    if lines:
        advice = "`repro_script(inputs)` gives a script to report this with."
        raise MismatchError("\n".join(["the fusion differs from eager.", *lines, advice]))
