"""The backward fusion for a call in which some outputs get no gradient.

Eager then skips the formulas that only those outputs reach. Running them on zeros is not the same:
`0 * inf` is NaN, and an optimizer treats a gradient of zeros unlike None.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import Node as AutogradNode

from concretize.graph.builder import GraphBuilder
from concretize.graph.ir import DTYPES, Node
from fuser.service.parts import Plans, plans_for
from fuser.tracing.places import Family, Place
from fuser.tracing.tensor import Traced
from fuser.tracing.tracer import Tracer

Ties = dict[int, list[int]]
"""For a node, others that it counts as computed from."""
Edge = tuple[Any, int]
"""An autograd node, and a position among its `next_functions`."""


def _custom_nodes(
    results: Sequence[Traced], ends: Collection[AutogradNode]
) -> Iterator[AutogradNode]:
    seen, waiting = {None, *ends}, [result.grad_fn for result in results]
    while waiting:
        node = waiting.pop()
        if node not in seen and node is not None:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                yield node


@contextmanager
def tying_custom_functions(
    tracer: Tracer, results: Sequence[Traced], ends: Collection[AutogradNode]
) -> Iterator[tuple[Ties, set[Edge]]]:
    """A custom `backward` need not be linear. It runs whole if any of its outputs has a gradient,
    so all that it takes and gives is tied to all of those. `ends` are the nodes to stop at.
    Also gives the edges along which it sent None."""
    ties: Ties = {}
    silent: set[Edge] = set()

    def note_silent(node: object, grads: Sequence[object], given: Sequence[object]) -> None:
        silent.update((node, position) for position, grad in enumerate(grads) if grad is None)

    def tied(grads: Sequence[object], given: Sequence[object]) -> tuple[Any, ...]:
        sources = [tracer.value(x).position for x in given if isinstance(x, Traced)]

        def marked(x: object) -> object:
            if not isinstance(x, Traced) or x.dtype not in DTYPES:
                return x
            value = tracer.recorder.tensor("slice", [tracer.value(x)], ())
            ties[value.position] = sources
            return tracer.wrap(Place(value, Family()), x.device)

        return tuple(map(marked, grads))

    with ExitStack() as hooks:
        for node in _custom_nodes(results, ends) if len(results) > 1 else ():
            hooks.enter_context(node.register_prehook(lambda given: tied(given, given)))
            hooks.enter_context(node.register_hook(tied))
            hooks.enter_context(node.register_hook(partial(note_silent, node)))
        yield ties, silent


def dependence(nodes: Sequence[Node], tangents: Sequence[int], ties: Ties) -> list[int]:
    """For each node, a bit for each tangent whose values it depends on."""
    bits, masks = {node: 1 << number for number, node in enumerate(tangents)}, list[int]()
    for position, node in enumerate(nodes):
        mask = bits.get(position, 0)
        for source in () if node.op == "size" else (*node.args, *ties.get(position, ())):
            mask |= masks[source]
        masks.append(mask)
    return masks


def reaching(
    results: Sequence[Traced], ends: Collection[AutogradNode], silent: set[Edge]
) -> dict[AutogradNode, int]:
    """For each autograd node, a bit for each result whose gradient passes through it."""
    bits: dict[AutogradNode, int] = {}
    waiting = [(result.grad_fn, 1 << number) for number, result in enumerate(results)]
    while waiting:
        node, mask = waiting.pop()
        if node is not None and mask & ~bits.get(node, 0):
            bits[node] = mask = mask | bits.get(node, 0)
            following = () if node in ends else node.next_functions
            waiting += [
                (edge[0], mask) for n, edge in enumerate(following) if (node, n) not in silent
            ]
    return bits


def feeding(results: Sequence[Traced], through: Mapping[AutogradNode, int]) -> dict[int, int]:
    """For each result that others are computed from, a bit for each of those."""
    bits: dict[Edge, int] = {}
    for node, mask in through.items():
        for edge in node.next_functions:
            bits[edge] = bits.get(edge, 0) | mask
    edges = ((result.grad_fn, result.output_nr) for result in results)
    return {n: bits[edge] for n, edge in enumerate(edges) if edge[0] and edge in bits}


class Backward(NamedTuple):
    plans: Plans
    receivers: tuple[int, ...]
    """The input that each of its outputs is the gradient of."""
    device: torch.device


def _zeros_like(builder: GraphBuilder, position: int) -> int:
    node = builder.nodes[position]
    zero = builder.add("full", [builder.constant(0)], (node.dtype,), node.source, node.device)
    return builder.add("slice_scatter", [position, zero], ((),), node.source)


def restricted(
    whole: Backward, masks: Sequence[int], reached: Mapping[int, int], present: int
) -> Backward:
    """It takes the same inputs, but reads only the sizes of the tangents that are not `present`.
    `masks` has the `dependence` of each node, and `reached` the `reaching` of each receiver."""
    graph = whole.plans.graph
    builder, specs = GraphBuilder(), {spec.node: spec for spec in graph.inputs}
    skipped = [bool(mask) and not mask & present for mask in masks]
    new: list[int] = []
    for position, (op, args, attrs, dtype, _, source, device) in enumerate(graph.nodes):
        if op == "input":
            _, name, shape = specs[position]
            new.append(builder.input(name, dtype, shape, source, device))
            continue
        runs = masks[position] & present
        operands = [
            _zeros_like(builder, new[arg])
            if runs and skipped[arg] and graph.nodes[arg].dtype in DTYPES
            else new[arg]
            for arg in args
        ]
        new.append(builder.add(op, operands, attrs, source, device))
    # A tangent may reach an input only as zeros, as it does what `copy_` has overwritten.
    kept = {r: p for r, p in zip(whole.receivers, graph.outputs) if reached[r] & present}
    for position in kept.values():
        is_zero = skipped[position] and graph.nodes[position].dtype in DTYPES
        builder.output(_zeros_like(builder, new[position]) if is_zero else new[position])
    plans = plans_for(builder.finish(), whole.plans.name, default_device=whole.device)
    return Backward(plans, tuple(kept), whole.device)
