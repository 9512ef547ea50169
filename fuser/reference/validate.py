"""Compares a compiled fusion with the reference, on copies of the inputs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch

from concretize.errors import UNKNOWN_SOURCE, InputError, MismatchError, Source, located
from concretize.graph.ir import Graph, dtype_name
from concretize.walk.inputs import check_inputs, plain_inputs
from fuser.reference.evaluate import device_of, evaluate, results
from fuser.reference.memory import copy_inputs, long_strides, sharing, tensors_among, unrepeated
from fuser.reference.numerics import NUDGED_RUNS, Judgement, identical, like_eager, nudge

Execute = Callable[[Sequence[object]], Sequence[object]]


def _form(x: object) -> str:
    if isinstance(x, torch.Tensor):
        return f"{dtype_name(x.dtype)}{list(x.shape)}"
    return f"the {type(x).__name__} {x!r}"


def _same_draws(inputs: Sequence[object]) -> AbstractContextManager[object]:
    """Each run starts from the same random state."""
    gpus = {x.device.index for x in tensors_among(inputs).values() if x.is_cuda}
    forked: AbstractContextManager[object] = torch.random.fork_rng(devices=gpus)
    return forked


def _settle(graph: Graph, inputs: Sequence[object], doubts: dict[int, Judgement]) -> None:
    """Leaves those that break the rule. They are numbered with the writes after the outputs."""
    coins = torch.Generator().manual_seed(0)
    for change in (None, *[nudge] * NUDGED_RUNS, *[like_eager] * NUDGED_RUNS):
        hook = partial(change, coins) if change else None
        for number in [number for number, doubt in doubts.items() if not doubt.in_doubt]:
            del doubts[number]
        if not doubts:
            return
        with _same_draws(inputs):
            references: list[Any] = [x for part in results(graph, inputs, True, hook) for x in part]
        for number, doubt in doubts.items():
            doubt.consider(references[number], change is like_eager)
        del references


def _differences(
    graph: Graph, inputs: Sequence[object], execute: Execute
) -> Iterator[tuple[str, Source]]:
    ours, theirs = copy_inputs(inputs), copy_inputs(inputs) if graph.writes else inputs
    with _same_draws(inputs):
        actual = execute(ours)
    try:
        with _same_draws(inputs):
            expected = evaluate(graph, theirs)
    except (RuntimeError, IndexError) as error:
        raise MismatchError(f"the fusion ran, but eager raises: {error}") from error
    names = [(f"output {n}", graph.nodes[node].source) for n, node in enumerate(graph.outputs)]
    doubts: dict[int, Judgement] = {}
    places = zip(sharing(ours, actual), sharing(theirs, expected))
    for number, (a, b, (place, eager_place)) in enumerate(zip(actual, expected, places)):
        name, source = names[number]
        if _form(a) != _form(b):
            yield f"{name} is {_form(a)}, but eager gives {_form(b)}.", source
        elif isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
            if long_strides(a) != long_strides(b):
                yield f"{name} has strides {a.stride()}, but eager gives {b.stride()}.", source
            if place != eager_place:
                yield f"{name} {place}, but in eager it {eager_place}.", source
            if "input" not in place:  # a view of an input is checked with that input
                doubts[number] = Judgement(a, b)
    our_tensors, their_tensors = tensors_among(ours), tensors_among(theirs)
    for write in graph.writes:
        a, b = our_tensors[write.input], their_tensors[write.input]
        doubts[len(names)] = Judgement(a, b.clone())
        names.append((f"input {write.input} (`{graph.inputs[write.input].name}`)", write.source))
        # An input that shares this memory must show the write, whose rounding may differ.
        b.copy_(a)
    for number, a in our_tensors.items():
        if not identical(unrepeated(a), unrepeated(their_tensors[number])):
            yield f"input {number} (`{graph.inputs[number].name}`) was changed.", UNKNOWN_SOURCE
    del ours, our_tensors  # the references need the room
    _settle(graph, inputs, doubts)
    for number, doubt in doubts.items():
        if doubt.in_doubt:
            name, source = names[number]
            yield f"{name} {doubt.fault()}", source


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
