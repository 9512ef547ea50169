"""Gradients. Autograd itself runs on the traced tensors, so the formulas are eager's, and sizes
stay symbolic. The joint graph is then cut into a forward and a backward fusion."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from concretize.errors import TraceError
from concretize.graph.builder import GraphBuilder
from concretize.graph.ir import CPU, Node
from concretize.graph.ops import OPS
from fuser.builder.values import GraphValue, Tensor
from fuser.service.plans import PlanCache
from fuser.torch_private import modes
from fuser.torch_private.tensors import base_of, direct_apply
from fuser.tracing.aliases import viewed_by
from fuser.tracing.places import VIEW_OPS, Family, Place
from fuser.tracing.state import State
from fuser.tracing.tensor import Traced
from fuser.tracing.tracer import Tracer
from fuser.tracing.unused import (
    Backward,
    Ties,
    dependence,
    reaching,
    restricted,
    tying_custom_functions,
)

_COSTLY = ("matmul", "result", "reduction", "index_put", "scatter")
"""The families that the forward fusion saves. The backward one recomputes the others."""


@dataclass(frozen=True)
class Differentiated:
    """A trace's forward and backward fusions, and what passes between them."""

    forward: PlanCache
    backward: Backward
    """Takes what is saved, then the gradients of the `differentiable` outputs."""
    visible: int
    """How many of the forward outputs are the function's own."""
    differentiable: tuple[int, ...]
    views_inputs: frozenset[int]
    saved: tuple[int, ...]
    """Positions among the forward inputs followed by the forward outputs."""
    masks: tuple[int, ...]
    """For each node of `backward`, a bit for each incoming gradient that it depends on."""
    reached: dict[int, int]
    """For each input, a bit for each incoming gradient that autograd passes on to it."""
    _restricted: dict[int, Backward] = field(default_factory=dict)

    def backward_given(self, present: int) -> Backward:
        """`present` has a bit for each of the `differentiable` outputs that has a gradient."""
        if present + 1 == 1 << len(self.differentiable):
            return self.backward
        if present not in self._restricted:
            self._restricted.setdefault(
                present, restricted(self.backward, self.masks, self.reached, present)
            )
        return self._restricted[present]

    @cached_property
    def constant(self) -> tuple[int, ...]:
        """The function's own outputs that have no gradient."""
        return tuple(i for i in range(self.visible) if i not in self.differentiable)

    def run(self, inputs: Sequence[Any]) -> Any:
        return _apply(self, *inputs)


def _execute(plans: PlanCache, inputs: Sequence[Any]) -> list[Any]:
    outputs = plans.recent(inputs)
    return outputs if type(outputs) is list else plans.run(inputs)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, program: Differentiated, *inputs: Any) -> tuple[Any, ...]:
        outputs = _execute(program.forward, inputs)
        for position in program.differentiable:
            # Autograd forbids writing to a view that a Function returns.
            if base_of(outputs[position]) is not None and position not in program.views_inputs:
                outputs[position] = outputs[position].detach()
        pool = [*inputs, *outputs]
        tensors, numbers = [], []
        for slot, position in enumerate(program.saved):
            item = pool[position]
            if not isinstance(item, torch.Tensor):
                numbers.append((slot, item))
            else:
                tensors.append(item)
        kinds = None
        if len(program.differentiable) > 1:  # then only some may get a gradient
            kinds = [
                (x.shape, x.dtype, x.device)
                for x in map(outputs.__getitem__, program.differentiable)
            ]
        ctx.state = program, len(inputs), numbers, kinds
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        if program.constant:
            constant = [outputs[position] for position in program.constant]
            ctx.mark_non_differentiable(*[x for x in constant if isinstance(x, torch.Tensor)])
        return tuple(outputs[: program.visible])

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        program, count, numbers, kinds = ctx.state
        if torch.is_grad_enabled():
            raise TraceError(
                f"`{program.forward.name}` is a jit function, whose gradient cannot be "
                "differentiated again. With `create_graph=True`, call its `__wrapped__`."
            )
        inputs = list(ctx.saved_tensors)
        for slot, number in numbers:
            inputs.insert(slot, number)
        results: list[Any] = [None] * (count + 1)
        present = 0
        for number, position in enumerate(program.differentiable):
            grad = grads[position]
            if grad is not None:
                present |= 1 << number
            elif kinds:
                shape, dtype, device = kinds[number]
                grad = torch.zeros((), dtype=dtype, device=device).expand(shape)
            inputs.append(grad)
        if not present:
            return tuple(results)
        plans, receivers = program.backward_given(present)
        for receiver, grad in zip(receivers, _execute(plans, inputs)):
            results[receiver + 1] = grad
        return tuple(results)


_apply = direct_apply(_Fused)


def _grad(tracer: Tracer, results: list[Traced], edges: list[Any], tangents: list[Traced]) -> Any:
    try:
        return torch.autograd.grad(results, edges, tangents, allow_unused=True)
    except RuntimeError as error:
        if "derivative for" in str(error):  # an error only if the caller asks for this gradient
            tracer.lacks_derivative = True
            return ()
        if "use_reentrant" not in str(error):
            raise
        raise tracer.recorder.refuse("jit needs `checkpoint(..., use_reentrant=False)`") from error


def _trace_backward(
    tracer: Tracer, results: list[Traced]
) -> tuple[list[int], dict[int, int], Ties, dict[int, int]]:
    """The nodes of the results' gradients, and of each input node's. Last comes which results
    reach each input node."""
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
    edges = [edge for _, edge in targets]
    ends = [edge.node for edge in edges if not isinstance(edge, Traced)]
    with tying_custom_functions(tracer, results, ends) as (ties, silent):
        with tracer.active(), modes.without_autocast():
            grads = _grad(tracer, results, edges, tangents) if results else ()
    through = reaching(results, ends, silent)
    by_leaf = {
        id(node.variable): bits for node, bits in through.items() if hasattr(node, "variable")
    }
    totals: dict[Any, Tensor] = {}
    reached: dict[Any, int] = {}
    for (leaf, edge), grad in zip(targets, grads):
        if grad is not None:
            node, value = leaf.place.family.input, tracer.value(grad)
            totals[node] = totals[node] + value if node in totals else value
            bits = by_leaf.get(id(leaf), -1) if edge is leaf else through[edge.node]
            reached[node] = reached.get(node, 0) | bits
    incoming = [tangent.place.value.position for tangent in tangents]
    return incoming, {node: value.position for node, value in totals.items()}, ties, reached


class _Copier:
    """Copies nodes of the joint graph into a graph of their own."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.builder, self._nodes = GraphBuilder(), nodes
        self.new: dict[int, int] = {}

    def take_as_input(self, position: int, name: str) -> None:
        node = self._nodes[position]
        shape = None if node.rank is None else (-1,) * node.rank
        self.new[position] = self.builder.input(name, node.dtype, shape, node.source, node.device)

    def copy(self, position: int, keeps_aliases: bool = False) -> None:
        """The backward pass needs only the values of what lay in another tensor's memory."""
        node = self._nodes[position]
        if node.op == "aliased" and not keeps_aliases:
            self.new[position] = self.new[node.args[0]]
            return
        args = [self.new[arg] for arg in node.args]
        self.new[position] = self.builder.add(node.op, args, node.attrs, node.source, node.device)


def _reached(nodes: Sequence[Node], starts: Iterable[int], stops: set[int]) -> set[int]:
    found: set[int] = set()
    waiting = list(starts)
    while waiting:
        position = waiting.pop()
        if position not in found:
            found.add(position)
            op, args, *_ = nodes[position]
            waiting += () if position in stops else args[:1] if op == "aliased" else args
    return found


def _is_sent(nodes: Sequence[Node], node: Node) -> bool:
    """Whether it is copied between devices, and not just passed to kernels as an argument."""
    return node.op == "transfer" and bool(node.rank or nodes[node.args[0]].device != CPU)


def _cut(
    nodes: Sequence[Node], boundary: int, tangents: list[int], grads: Iterable[int], ready: set[int]
) -> tuple[list[int], list[int]]:
    """The nodes that the backward fusion is given, and those that it computes."""
    later = range(boundary, len(nodes))
    effects = {p for p in later if nodes[p].op == "call" and not nodes[p].attrs[0].pure}
    late = {*tangents, *effects}
    for position in later:
        if not late.isdisjoint(nodes[position].args):
            late.add(position)
    # Eager also keeps an output that a formula reads, so the caller cannot have changed it.
    read = {arg for node in nodes[boundary:] if node.op != "size" for arg in node.args}
    stops = {p for p in read & ready if nodes[p].rank is not None}
    stops |= {p for p, node in enumerate(nodes[:boundary]) if OPS[node.op].family in _COSTLY}
    stops |= {p for p, node in enumerate(nodes[:boundary]) if _is_sent(nodes, node)}
    stops |= {p for p, node in enumerate(nodes) if node.op == "input"}
    sizes = {p for p, node in enumerate(nodes) if node.op == "size" and p not in late}
    needed = _reached(nodes, [*grads, *effects], stops | sizes)
    stops |= {p for p in sizes if nodes[p].args[0] not in needed}
    return sorted((needed & stops) - late), sorted(needed - stops)


def differentiate(
    tracer: Tracer,
    state: State,
    results: list[Any],
    outputs: list[GraphValue],
    writes: dict[Tensor, Tensor],
) -> Differentiated:
    """`outputs` are the values of `results`, and `writes` the new values of inputs."""
    joint, name = tracer.recorder.graph, tracer.name
    nodes, boundary = joint.nodes, len(joint.nodes)
    tensors = {i: result for i, result in enumerate(results) if isinstance(result, Traced)}
    differentiable = [i for i, result in tensors.items() if result.requires_grad]
    tangents, grads, ties, reached = _trace_backward(tracer, [results[i] for i in differentiable])
    tracer.generators.finish(state)
    returned = [output.position for output in outputs]
    given, computed = _cut(nodes, boundary, tangents, grads.values(), set(returned))
    names = {spec.node: spec.name for spec in joint.inputs}
    inputs = [node for node in names if node not in tangents]
    families = [traced.place.family for traced in tracer.inputs.values()]
    overwritten = {family.input for family in families if family.clock}

    forward = _Copier(nodes)
    for position in sorted({*range(boundary), *inputs, *_reached(nodes, given, set())}):
        if position in names:
            forward.take_as_input(position, names[position])
        else:
            forward.copy(position, keeps_aliases=position < boundary)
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
        target, value = forward.new[before.position], forward.new[after.position]
        forward.builder.write(target, value, after.node.source)

    backward = _Copier(nodes)
    for position in (*given, *tangents):
        backward.take_as_input(position, names.get(position, f"saved{position}"))
    for position in computed:
        backward.copy(position)
    for position in grads.values():
        backward.builder.output(backward.new[position])

    backward_plans = PlanCache(backward.builder.finish(), f"{name} (backward)")
    backward_plans.default_device = tracer.device
    views = frozenset(i for i, x in tensors.items() if x.place.family.input is not None)
    masks, joint_masks = [0] * len(backward.builder.nodes), dependence(nodes, tangents, ties)
    for old, new in backward.new.items():
        masks[new] = masks[new] if nodes[old].op == "aliased" else joint_masks[old]
    whole = Backward(backward_plans, tuple(map(inputs.index, grads)))
    return Differentiated(
        PlanCache(forward.builder.finish(), name),
        whole,
        len(outputs),
        tuple(differentiable),
        views,
        tuple(saved),
        tuple(masks),
        {inputs.index(node): bits for node, bits in reached.items()},
    )


def _viewed_by(nodes: Sequence[Node], position: int) -> int:
    while nodes[position].op in VIEW_OPS:
        position = viewed_by(nodes[position])
    return position
