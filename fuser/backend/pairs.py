"""Cancels the views between a complex tensor and its pairs of reals, so that the pairs fuse."""

import torch
from torch.fx import Graph, Node

aten = torch.ops.aten


def cancel_complex_views(graph: Graph) -> None:
    outer_views = graph.find_nodes(op="call_function", target=aten.view_as_real.default)
    for outer in outer_views:
        inner = outer.args[0]
        if isinstance(inner, Node) and inner.target is aten.view_as_complex.default:
            outer.replace_all_uses_with(inner.all_input_nodes[0])
            graph.erase_node(outer)
            if not inner.users:
                graph.erase_node(inner)


def as_pairs(z: torch.Tensor) -> torch.Tensor:
    """`view_as_real`. Tracing takes the conjugate of a constant for a plain tensor."""
    return torch.view_as_real(z.resolve_conj())
