"""Gradients. Autograd itself runs on the traced tensors, so the formulas are eager's, and sizes
stay symbolic. The joint graph is then cut into a forward and a backward fusion."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from concretize.errors import TraceError
from concretize.graph.ir import CPU, Node
from concretize.graph.ops import OPS
from fuser.definition.fusion import FusionDefinition
from fuser.definition.values import Tensor, Value
from fuser.tracing import private
from fuser.tracing.places import Family, Place
from fuser.tracing.tensor import Traced
from fuser.tracing.tracer import Tracer

_COSTLY = ("matmul", "result", "reduction", "index_put", "scatter")
"""The families that the forward fusion saves. The backward one recomputes the others."""


@dataclass(frozen=True)
class Program:
    forward: FusionDefinition
    backward: FusionDefinition
    """Takes what is saved, then the gradients of the `differentiable` outputs."""
    visible: int
    """How many of the forward outputs are the function's own."""
    differentiable: tuple[int, ...]
    views_inputs: frozenset[int]
    saved: tuple[int, ...]
    """Positions among the forward inputs followed by the forward outputs."""
    receivers: tuple[int, ...]
    """The input that each backward output is the gradient of."""

    @cached_property
    def constant(self) -> tuple[int, ...]:
        """The function's own outputs that have no gradient."""
        return tuple(i for i in range(self.visible) if i not in self.differentiable)

    def run(self, inputs: Sequence[Any]) -> Any:
        return _apply(self, *inputs)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, program: Program, *inputs: Any) -> tuple[Any, ...]:
        outputs = program.forward.execute(inputs)
        for position in program.differentiable:
            # Autograd forbids writing to a view that a Function returns.
            if private.is_view(outputs[position]) and position not in program.views_inputs:
                outputs[position] = outputs[position].detach()
        pool = [*inputs, *outputs]
        tensors, numbers = [], []
        for slot, position in enumerate(program.saved):
            item = pool[position]
            if not isinstance(item, torch.Tensor):
                numbers.append((slot, item))
            else:
                tensors.append(item)
        ctx.state = program, len(inputs), numbers
        ctx.save_for_backward(*tensors)
        if program.constant:
            constant = [outputs[position] for position in program.constant]
            ctx.mark_non_differentiable(*[x for x in constant if isinstance(x, torch.Tensor)])
        return tuple(outputs[: program.visible])

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        program, count, numbers = ctx.state
        if torch.is_grad_enabled():
            raise TraceError(
                f"`{program.forward.name}` is a jit function, whose gradient cannot be "
                "differentiated again. With `create_graph=True`, call its `__wrapped__`."
            )
        inputs = list(ctx.saved_tensors)
        for slot, number in numbers:
            inputs.insert(slot, number)
        inputs += [grads[position] for position in program.differentiable]
        results: list[Any] = [None] * (count + 1)
        for receiver, grad in zip(program.receivers, program.backward.execute(inputs)):
            results[receiver + 1] = grad
        return tuple(results)


_apply = private.direct_apply(_Fused)


def _trace_backward(tracer: Tracer, results: list[Traced]) -> tuple[list[int], dict[int, int]]:
    """The nodes of the results' gradients, and of each input node's."""
    tangents = []
    for number, result in enumerate(results):
        value = tracer.define_tensor(f"grad{number}", result.ndim, result.dtype, result.device)
        tracer.sizes.declare(value, result.sizes)
        tangents.append(tracer.wrap(Place(value, Family()), result.device))
    targets: list[tuple[Traced, Any]] = [(leaf, leaf) for leaf in tracer.leaves.values()]
    # A custom Function is handed the real tensor that it closes over, with no chance to swap it.
    targets += [
        (leaf, get_gradient_edge(link.value))
        for link, leaf in tracer.leaves.items()
        if not link.is_argument
    ]
    tracer.layouts.in_backward = True
    with tracer.active(), private.without_autocast():
        edges = [edge for _, edge in targets]
        grads = torch.autograd.grad(results, edges, tangents, allow_unused=True) if results else ()
    totals: dict[Any, Tensor] = {}
    for (leaf, _), grad in zip(targets, grads):
        if grad is not None:
            node, value = leaf.place.family.input, tracer.value(grad)
            totals[node] = totals[node] + value if node in totals else value
    incoming = [tangent.place.value._position for tangent in tangents]
    return incoming, {node: value._position for node, value in totals.items()}


class _Copier:
    """Copies nodes of the joint graph into a definition of their own."""

    def __init__(self, name: str, nodes: Sequence[Node]) -> None:
        self.definition, self._nodes = FusionDefinition(name=name), nodes
        self.builder = self.definition.ops._builder
        self.new: dict[int, int] = {}

    def take_as_input(self, position: int, name: str) -> None:
        node = self._nodes[position]
        shape = None if node.rank is None else (-1,) * node.rank
        self.new[position] = self.builder.input(name, node.dtype, shape, node.source, node.device)

    def copy(self, position: int) -> None:
        node = self._nodes[position]
        args = [self.new[arg] for arg in node.args]
        self.new[position] = self.builder.add(node.op, args, node.attrs, node.source, node.device)


def _reached(nodes: Sequence[Node], starts: Iterable[int], stops: set[int]) -> set[int]:
    found: set[int] = set()
    waiting = list(starts)
    while waiting:
        position = waiting.pop()
        if position not in found:
            found.add(position)
            waiting += () if position in stops else nodes[position].args
    return found


def _is_sent(nodes: Sequence[Node], node: Node) -> bool:
    """Whether it is copied between devices, and not just passed to kernels as an argument."""
    return node.op == "transfer" and bool(node.rank or nodes[node.args[0]].device != CPU)


def _cut(
    nodes: Sequence[Node], boundary: int, tangents: list[int], grads: Iterable[int], ready: set[int]
) -> tuple[list[int], list[int]]:
    """The nodes that the backward fusion is given, and those that it computes."""
    late = set(tangents)
    for position, node in enumerate(nodes[boundary:], boundary):
        if not late.isdisjoint(node.args) or (node.op == "call" and not node.attrs[0].pure):
            late.add(position)
    # Eager also keeps an output that a formula reads, so the caller cannot have changed it.
    read = {arg for node in nodes[boundary:] if node.op != "size" for arg in node.args}
    stops = {p for p in read & ready if nodes[p].rank is not None}
    stops |= {p for p, node in enumerate(nodes[:boundary]) if OPS[node.op].family in _COSTLY}
    stops |= {p for p, node in enumerate(nodes[:boundary]) if _is_sent(nodes, node)}
    stops |= {p for p, node in enumerate(nodes) if node.op == "input"}
    sizes = {p for p, node in enumerate(nodes) if node.op == "size" and p not in late}
    needed = _reached(nodes, grads, stops | sizes)
    stops |= {p for p in sizes if nodes[p].args[0] not in needed}
    return sorted((needed & stops) - late), sorted(needed - stops)


def differentiate(
    tracer: Tracer, results: list[Any], outputs: list[Value], writes: dict[Tensor, Tensor]
) -> Program:
    """`outputs` are the values of `results`, and `writes` the new values of inputs."""
    joint, name = tracer.ops._builder, tracer.definition.name
    nodes, boundary = joint.nodes, len(joint.nodes)
    tensors = {i: result for i, result in enumerate(results) if isinstance(result, Traced)}
    differentiable = [i for i, result in tensors.items() if result.requires_grad]
    tangents, grads = _trace_backward(tracer, [results[i] for i in differentiable])
    returned = [output._position for output in outputs]
    given, computed = _cut(nodes, boundary, tangents, grads.values(), set(returned))
    names = {spec.node: spec.name for spec in joint.inputs}
    inputs = [node for node in names if node not in tangents]
    families = [traced.place.family for traced in tracer.inputs.values()]
    overwritten = {family.input for family in families if family.clock}

    forward = _Copier(name, nodes)
    with forward.definition:
        for position in sorted({*range(boundary), *inputs, *_reached(nodes, given, set())}):
            if position in names:
                forward.take_as_input(position, names[position])
            else:
                forward.copy(position)
        pool = [forward.new[position] for position in (*inputs, *returned)]
        saved = []
        for position in given:
            kept = forward.new[position]
            if _viewed_by(nodes, position) in overwritten:
                kept = forward.builder.add("set", [kept], (None, True), nodes[position].source)
            if kept not in pool:
                pool.append(kept)
            saved.append(pool.index(kept))
        for output in pool[len(inputs) :]:
            forward.builder.output(output)
        for before, after in writes.items():
            target, value = forward.new[before._position], forward.new[after._position]
            forward.builder.write(target, value, after._node.source)

    backward = _Copier(f"{name} (backward)", nodes)
    with backward.definition:
        for position in (*given, *tangents):
            backward.take_as_input(position, names.get(position, f"saved{position}"))
        for position in computed:
            backward.copy(position)
        for position in grads.values():
            backward.builder.output(backward.new[position])

    backward.definition._plans.default_device = tracer.device
    views = frozenset(i for i, x in tensors.items() if x.place.family.input is not None)
    return Program(
        *(forward.definition, backward.definition, len(outputs), tuple(differentiable), views),
        *(tuple(saved), tuple(map(inputs.index, grads))),
    )


def _viewed_by(nodes: Sequence[Node], position: int) -> int:
    views = ("slice", "select", "reshape", "permute", "squeeze", "unsqueeze", "expand", "set")
    while nodes[position].op in views:
        position = nodes[position].args[0]
    return position
