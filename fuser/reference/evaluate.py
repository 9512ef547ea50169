"""Runs a dynamic graph one op at a time."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from concretize.graph.ir import FLOATS, Graph, Node
from concretize.graph.ops import OPS
from fuser.reference.memory import tensors_among, unrepeated
from fuser.reference.rules import apply

Hook = Callable[[Node, Sequence[Any], object], object]
"""Takes a node, its operands and its value, and gives the value to go on with."""
_NEVER_ROUND = ("size", "slice", "select", "reshape", "expand", "permute", "squeeze", "unsqueeze")


def device_of(graph: Graph, inputs: Sequence[object]) -> torch.device:
    """The fusion's own."""
    own = (x for spec, x in zip(graph.inputs, inputs) if graph.nodes[spec.node].device is None)
    return next((x.device for x in own if isinstance(x, torch.Tensor)), torch.device("cpu"))


def _retyped(value: object, dtype: torch.dtype) -> object:
    if not isinstance(value, torch.Tensor) or value.dtype not in FLOATS or value.dtype is dtype:
        return value
    is_broadcast = dtype is torch.float64 and 0 in value.stride()
    return unrepeated(value).to(dtype).expand(value.shape) if is_broadcast else value.to(dtype)


def _in_float64(node: Node) -> Node:
    def wide(attr: object) -> object:
        return torch.float64 if attr in FLOATS else attr

    return node._replace(
        dtype=torch.float64 if node.dtype in FLOATS else node.dtype,
        attrs=node.attrs._make(map(wide, node.attrs)),
    )


def _value(graph: Graph, node: Node, operands: list[Any], own: torch.device, wide: bool) -> Any:
    family = OPS[node.op].family
    # Plain float64 sums are exact enough to judge narrower types by.
    accurate = wide and node.dtype is torch.float64
    if wide and node.op == "call":
        operands = [_retyped(x, graph.nodes[a].dtype) for x, a in zip(operands, node.args)]
    elif wide and family not in _NEVER_ROUND:
        is_between_floats = node.op == "cast" and {node.dtype, operands[0].dtype} <= {*FLOATS}
        if is_between_floats or node.op == "aliased":
            return operands[0]
        operands[:] = (_retyped(x, torch.float64) for x in operands)
        node = _in_float64(node)
    device = node.device if isinstance(node.device, torch.device) else own
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        return apply(family, node, operands, device, accurate)


def node_values(
    graph: Graph, inputs: Sequence[object], wide: bool = False, hook: Hook | None = None
) -> Iterator[Any]:
    """Each node's value, in order. With `wide`, all but library calls compute in float64. A value
    is widened only while an op reads it, since the inputs would take four times their memory."""
    given: dict[int, Any] = {spec.node: x for spec, x in zip(graph.inputs, inputs)}
    last_use = {arg: position for position, node in enumerate(graph.nodes) for arg in node.args}
    own, values = device_of(graph, inputs), dict[int, Any]()
    for position, node in enumerate(graph.nodes):
        operands = [values[arg] for arg in node.args]
        if node.op == "input":
            value = given[position]
            value = float(value) if node.rank is None and node.dtype is torch.float64 else value
        else:
            value = _value(graph, node, operands, own, wide)
        values[position] = value = hook(node, operands, value) if hook else value
        for arg in {position, *node.args}:
            if last_use.get(arg, position) == position:
                del values[arg]
        yield value


def results(
    graph: Graph, inputs: Sequence[object], wide: bool = False, hook: Hook | None = None
) -> tuple[list[object], list[torch.Tensor]]:
    """The outputs, and the value of each write. No input is changed."""
    wanted = {*graph.outputs, *(write.node for write in graph.writes)}
    values = {p: x for p, x in enumerate(node_values(graph, inputs, wide, hook)) if p in wanted}
    return [values[p] for p in graph.outputs], [values[w.node].clone() for w in graph.writes]


def evaluate(graph: Graph, inputs: Sequence[object]) -> list[object]:
    """What `execute` must do. Every op reads the old contents of the inputs, and the writes come
    last, so an output that views a written input shows the new ones."""
    outputs, written = results(graph, inputs)
    tensors = tensors_among(inputs)
    for write, value in zip(graph.writes, written):
        target = tensors[write.input]
        if target.shape != value.shape:
            raise RuntimeError(f"cannot write {list(value.shape)} into {list(target.shape)}")
        target.detach().copy_(value)
    return outputs
