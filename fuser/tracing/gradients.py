"""Gradients. Autograd itself runs on the traced tensors, so the formulas are eager's, and sizes
stay symbolic. The joint graph is then cut into a forward and a backward fusion."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch.autograd.graph import get_gradient_edge

from concretize.concrete.ir import RAGGED
from concretize.graph.builder import GraphBuilder
from concretize.graph.ir import CPU, Node
from concretize.graph.ops import OPS
from concretize.graph.parts import READS
from fuser.builder.values import GraphValue, Tensor
from fuser.service.parts import plans_for
from fuser.torch_private import modes
from fuser.tracing.aliases import viewed_by
from fuser.tracing.differentiated import Differentiated
from fuser.tracing.places import VIEW_OPS, Family, Place
from fuser.tracing.state import State
from fuser.tracing.tensor import Traced, refusal
from fuser.tracing.tracer import Tracer
from fuser.tracing.unused import (
    Backward,
    Ties,
    dependence,
    feeding,
    reaching,
    tying_custom_functions,
)

_COSTLY = ("matmul", "result", "reduction", "index_put", "scatter", *READS, *RAGGED)
"""The families that the forward fusion saves. The backward one recomputes the others."""


def _grad(tracer: Tracer, results: list[Traced], edges: list[Any], tangents: list[Traced]) -> Any:
    try:
        return modes.gradients_in_modes(results, edges, tangents)
    except RuntimeError as error:
        if "derivative for" in str(error):  # an error only if the caller asks for this gradient
            tracer.lacks_derivative = True
            return ()
        if "returned an invalid gradient" in str(error):  # eager checks no size of an empty product
            raise refusal(f"jit cannot trace operands whose sizes disagree: {error}") from error
        if "use_reentrant" not in str(error):
            raise
        raise tracer.recorder.refuse("jit needs `checkpoint(..., use_reentrant=False)`") from error


class _Backward(NamedTuple):
    tangents: list[int]
    """The nodes of the results' gradients."""
    grads: dict[int, int]
    """The node of each input node's gradient."""
    ties: Ties
    reached: dict[int, int]
    """The results that reach each input node, as bits."""
    feeds: dict[int, int]
    """Likewise, those that reach each result."""


def _trace_backward(tracer: Tracer, results: list[Traced]) -> _Backward:
    tangents = []
    for number, result in enumerate(results):
        value = tracer.define_tensor(
            f"grad{number}", [-1] * result.ndim, result.dtype, result.device
        )
        tracer.sizes.declare(value, result.sizes)
        tracer.layouts.tangents.add(value.position)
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
    positions = {node: value.position for node, value in totals.items()}
    return _Backward(incoming, positions, ties, reached, feeding(results, through))


class _Copier:
    """Copies nodes of the joint graph into a graph of their own."""

    def __init__(self, joint: GraphBuilder) -> None:
        self.builder, self._nodes = GraphBuilder(), joint.nodes
        self._shapes = {spec.node: spec.shape for spec in joint.inputs}
        self.new: dict[int, int] = {}

    def take_as_input(self, position: int, name: str) -> None:
        node = self._nodes[position]
        shape = self._shapes.get(position, None if node.rank is None else (-1,) * node.rank)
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
    nodes: Sequence[Node],
    boundary: int,
    tangents: list[int],
    grads: Iterable[int],
    ready: set[int],
    assumed: set[int],
) -> tuple[list[int], list[int]]:
    """The nodes that the backward fusion is given, and those that it computes. `assumed` are the
    requirements that autograd's formulas make of sizes from data."""
    later = range(boundary, len(nodes))
    effects = {p for p in later if nodes[p].op == "call" and not nodes[p].attrs.call.pure}
    late = {*tangents, *effects}
    effects |= assumed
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
    wanted = [results[i] for i in differentiable]
    tangents, grads, ties, reached, feeds = _trace_backward(tracer, wanted)
    tracer.generators.finish(state)
    returned = [output.position for output in outputs]
    assumed = {position for position in tracer.sizes.assumed if position >= boundary}
    given, computed = _cut(nodes, boundary, tangents, grads.values(), set(returned), assumed)
    names = {spec.node: spec.name for spec in joint.inputs}
    inputs = [node for node in names if node not in tangents]
    families = [traced.place.family for traced in tracer.inputs.values()]
    overwritten = {family.input for family in families if family.clock}

    forward = _Copier(joint)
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

    backward = _Copier(joint)
    for position in (*given, *tangents):
        backward.take_as_input(position, names.get(position, f"saved{position}"))
    for position in computed:
        backward.copy(position)
    for position in grads.values():
        backward.builder.output(backward.new[position])

    plans = partial(plans_for, default_device=tracer.device)
    backward_plans = plans(backward.builder.finish(), f"{name} (backward)")
    views = frozenset(i for i, x in tensors.items() if x.place.family.input is not None)
    masks, joint_masks = [0] * len(backward.builder.nodes), dependence(nodes, tangents, ties)
    for old, new in backward.new.items():
        masks[new] = masks[new] if nodes[old].op == "aliased" else joint_masks[old]
    whole = Backward(backward_plans, tuple(map(inputs.index, grads)), tracer.device)
    return Differentiated(
        plans(forward.builder.finish(), name),
        whole,
        len(outputs),
        tuple(differentiable),
        views,
        tuple(saved),
        tuple(masks),
        {inputs.index(node): bits for node, bits in reached.items()},
        {differentiable[n]: bits for n, bits in feeds.items()},
    )


def _viewed_by(nodes: Sequence[Node], position: int) -> int:
    while nodes[position].op in VIEW_OPS:
        position = viewed_by(nodes[position])
    return position
