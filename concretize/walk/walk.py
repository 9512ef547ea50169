"""The walk. Each op needs its producers concretized, so all kinds go in one topological order."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from concretize.collector import collector_paused
from concretize.concrete.concretization import Concretization
from concretize.concrete.ir import ConcreteGraph, Output
from concretize.concrete.key import Question
from concretize.concrete.rewriter import remove_dead_code
from concretize.errors import FuserError, ShapeError, located
from concretize.graph.ir import Graph, Write
from concretize.graph.ops import OPS
from concretize.symbolic.conditions import eq

# Importing these modules fills RULES.
from concretize.walk import (  # noqa: F401
    aliases,
    arithmetic,
    indexing,
    ragged,
    reductions,
    reshapes,
    resizes,
    slices,
    transfers,
    windows,
)
from concretize.walk.inputs import (
    bind_scalar,
    bind_tensor,
    check_inputs,
    decide_overlap,
    plain_inputs,
)
from concretize.walk.openings import MustDecide, Origin
from concretize.walk.state import NEED_EMPTINESS, RULES, Number, Tensor, Walk

Walked = Tensor | Number | None
_CAREFUL_RESTARTS = 4
"""After so many, a walk decides every extent that is 0, so that the time stays linear."""


@collector_paused()
def concretize(
    graph: Graph,
    inputs: Sequence[object],
    device: torch.device | None = None,
    opened: frozenset[Question] = frozenset(),
) -> Concretization:
    """`device` is the fusion's own, where the inputs do not tell. `opened` are the decisions to
    leave to the host, and with them go those that follow from them."""
    inputs = plain_inputs(graph, inputs)
    found = check_inputs(graph, inputs)
    tells = found is not None and found.type != "meta"
    return run_walk(graph, inputs, found if tells else device or found, opened)


def run_walk(
    graph: Graph,
    inputs: Sequence[object],
    device: torch.device | None,
    opened: frozenset[Question],
    on_failure: Callable[[Walk], object] = id,
) -> Concretization:
    """`on_failure` gets the walk that raises, which says which calls fail in the same way."""
    decided, restarts = frozenset[Origin](), 0
    while True:
        walk = Walk(graph, inputs, opened, decided)
        try:
            return _visit_all(walk, device)
        except MustDecide as needed:
            restarts += 1
            decided |= needed.origins.union(walk.empty_now if restarts > _CAREFUL_RESTARTS else ())
        except FuserError:
            on_failure(walk)
            raise


def _visit_all(walk: Walk, device: torch.device | None) -> Concretization:
    graph, walk.own_device = walk.dynamic, device
    numbers = {spec.node: number for number, spec in enumerate(graph.inputs)}
    values: list[Any] = []
    for walk.position, node in enumerate(graph.nodes):
        if node.op == "input":
            bind = bind_scalar if node.rank is None else bind_tensor
            values.append(bind(walk, numbers[walk.position]))
        else:
            operands = [_current(walk, values[arg]) for arg in node.args]
            family = OPS[node.op].family
            if family in NEED_EMPTINESS:
                walk.decide_emptiness(n for x in operands if isinstance(x, Tensor) for n in x.shape)
            values.append(RULES[family](walk, node, *operands))
    tensors = {n: values[node] for node, n in numbers.items() if isinstance(values[node], Tensor)}
    writes = tuple(_write(walk, w, tensors[w.input], values[w.node]) for w in graph.writes)
    overlapping = decide_overlap(walk, tensors)
    outputs = tuple(_output(walk, _current(walk, values[node])) for node in graph.outputs)
    # Later equalities may have unified the symbols of earlier nodes.
    nodes = tuple(
        node._replace(shape=walk.resolved(node.shape), params=walk.resolved(node.params))
        for node in walk.nodes
    )
    if walk.empty_now and any(new.is_empty != old.is_empty for new, old in zip(nodes, walk.nodes)):
        raise walk.must_decide(())
    if single := walk.single_reductions():
        raise MustDecide(single)
    concrete = ConcreteGraph(nodes, outputs, writes, overlapping, walk.symbols)
    return Concretization(walk.key(), remove_dead_code(concrete), graph, device)


def _current(walk: Walk, value: Walked) -> Any:
    if isinstance(value, Tensor):
        return walk.current(value)
    return value and Number(walk.resolve(value.poly), value.dtype)


def _write(walk: Walk, write: Write, target: Tensor, value: Tensor) -> tuple[int, int]:
    if not walk.requires(*(eq(a, b) for a, b in zip(target.shape, value.shape))):
        name = walk.dynamic.inputs[write.input].name
        message = (
            f"alias_input: input {write.input} (`{name}`) has shape {walk.sizes(target.shape)}, "
            f"but its new value has shape {walk.sizes(value.shape)}."
        )
        raise ShapeError(located(message, write.source))
    return target.node, value.node


def _output(walk: Walk, value: Tensor | Number) -> Output:
    if isinstance(value, Number):
        node = walk.scalar_node(value)
        return Output(node, node)
    view = None if value.node == value.root else (value.shape, walk.layout(value))
    retyped = value.dtype is not walk.nodes[value.root].dtype
    return Output(value.node, value.root, view, value.dtype if retyped else None)
