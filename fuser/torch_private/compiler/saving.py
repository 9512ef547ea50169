"""Keeps a write to an input from changing what the backward pass is given."""

import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fuser.torch_private.compiler.randomness import Partition

aten = torch.ops.aten


def _written(module: GraphModule) -> set[str]:
    """The names of the inputs that it writes, which are the same in both passes."""
    copies = module.graph.find_nodes(op="call_function", target=aten.copy_.default)
    return {copy.args[0].name for copy in copies}


def _base(node: Any) -> Node:
    while node.target is operator.getitem or getattr(node.target, "is_view", False):
        node = node.args[0]
    base: Node = node
    return base


def saving_old_values(partition: Partition) -> Partition:
    """The partitioner takes an input to be free to save and to recompute from, even one that the
    forward pass overwrites. Such an input is saved as a copy."""

    def split(joint: GraphModule, *args: object, **kwargs: Any) -> tuple[GraphModule, GraphModule]:
        forward, backward = partition(joint, *args, **kwargs)
        written = _written(forward) - _written(backward)
        if not written:
            return forward, backward
        graph = forward.graph
        output = graph.output_node()
        results: list[Any] = list(output.args[0])  # type: ignore[arg-type]
        last_input = graph.find_nodes(op="placeholder")[-1]
        for position in range(kwargs["num_fwd_outputs"], len(results)):
            saved = results[position]
            if isinstance(saved.meta.get("val"), torch.Tensor) and _base(saved).name in written:
                with graph.inserting_after(last_input if saved.op == "placeholder" else saved):
                    results[position] = copy = graph.call_function(aten.clone.default, (saved,))
                copy.meta = {**saved.meta, "val": saved.meta["val"].clone()}
        output.args = (tuple(results),)
        forward.recompile()
        return forward, backward

    return split
