"""A call on fake tensors, as tools make to learn sizes. It is concretized, and no more."""

from collections.abc import Sequence
from typing import Any

import torch

from concretize.concrete.ir import ConcreteGraph, Output
from concretize.concrete.layout import dense
from concretize.walk.walk import concretize
from fuser.service.plans import PlanCache
from fuser.torch_private.compiler.fakes import fake_mode_of, outside_fake_mode


class BackendPlans(PlanCache):
    def _run_new(self, inputs: Sequence[object]) -> list[Any]:
        mode = fake_mode_of(inputs)
        if mode is None:
            return super()._run_new(inputs)
        assert self.device is not None
        with outside_fake_mode():
            graph = concretize(self.graph, list(map(_on_meta, inputs)), self.device).graph
        roots: dict[int, torch.Tensor] = {}
        with mode, torch.no_grad():
            return [_result(graph, output, inputs, self.device, roots) for output in graph.outputs]


def _on_meta(x: object) -> object:
    if not isinstance(x, torch.Tensor):
        return x
    shape, strides = (list(map(int, numbers)) for numbers in (x.shape, x.stride()))
    return torch.empty_strided(shape, strides, dtype=x.dtype, device="meta")


def _result(
    graph: ConcreteGraph,
    output: Output,
    inputs: Sequence[object],
    own: torch.device,
    roots: dict[int, torch.Tensor],
) -> object:
    """`roots` holds the memory of the results so far, which later ones may view."""
    node, value = graph.nodes[output.root], graph.symbols.value
    if node.op == "scalar":
        return value(node.params[0])
    if node.op == "input":
        roots[output.root] = inputs[node.attrs.number].detach()
    elif output.root not in roots:
        strides = dense(node.shape, node.order, graph.symbols).strides
        device = node.device if isinstance(node.device, torch.device) else own
        geometry = (list(map(value, part)) for part in (node.shape, strides))
        roots[output.root] = torch.empty_strided(*geometry, dtype=node.dtype, device=device)
    root = roots[output.root]
    if output.view is None:
        return root
    assert output.dtype is None, "the backend leaves a view of another dtype to ATen"
    shape, (strides, offset) = output.view
    start = root.storage_offset() + value(offset)
    return root.as_strided(list(map(value, shape)), list(map(value, strides)), start)
