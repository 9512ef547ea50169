"""What can be told about a `matmul` from the graph around it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from concretize.concrete.ir import VIEWS, Node
from concretize.graph.pointwise import POINTWISE
from concretize.symbolic.poly import ONE, Poly, product

_CODES = (torch.int8, torch.uint8, torch.int16, torch.int32)
"""The types that hold quantized weights, one or several to an element."""
_INLINED = VIEWS | POINTWISE.keys() | {"cast", "set", "copy", "cat", "pad"}
_MOST_VISITED = 64


def _is_dequantized(nodes: Sequence[Node], operand: int) -> bool:
    """Whether it is computed element by element from narrow integers, and from no float tensor of
    its own size, as an activation times a mask is."""
    pending, elements, has_codes = [operand], product(nodes[operand].shape), False
    for position in pending:  # the list grows
        node = nodes[position]
        is_lookup = node.op == "gather" and len(nodes[node.args[0]].shape) == 1
        if (node.op in _INLINED or is_lookup) and len(pending) < _MOST_VISITED:
            pending += [arg for arg in dict.fromkeys(node.args) if arg not in pending]
        elif node.dtype.is_floating_point and product(node.shape) == elements:
            return False
        else:
            has_codes |= node.dtype in _CODES and len(node.shape) > 1
    return has_codes


def rows_of(nodes: Sequence[Node], matmul: Node, weights: int = 1) -> Poly:
    """How many vectors each matrix of one operand multiplies. `weights` is 0 for the left one."""
    matrices, other = (nodes[matmul.args[side]].shape for side in (weights, 1 - weights))
    if len(other) == 1:
        return ONE
    vectors = other[-2] if weights else other[-1]
    return vectors * product(other[:-2]) if len(matrices) <= 2 else vectors


class ProductSizes(NamedTuple):
    batch: Poly
    rows: Poly
    depth: Poly
    columns: Poly


def sizes_of(nodes: Sequence[Node], matmul: Node) -> ProductSizes:
    left, right = (nodes[arg].shape for arg in matmul.args[:2])
    batch = product(matmul.shape[: -1 - (len(left) > 1)]) if len(right) > 2 else ONE
    return ProductSizes(batch, rows_of(nodes, matmul), left[-1], right[-1] if right[1:] else ONE)


def dequantized_rows(nodes: Sequence[Node], matmul: Node) -> Poly | None:
    """The rows that its dequantized operand multiplies, or None if it has no such operand."""
    for side in (1, 0):
        if _is_dequantized(nodes, matmul.args[side]):
            return rows_of(nodes, matmul, side)
    return None


def has_weights_along_depth(nodes: Sequence[Node], matmul: Node) -> bool:
    """Whether its right operand is in memory already, and lies as `nn.Linear`'s weight does."""
    weights = root = nodes[matmul.args[1]]
    while root.op in VIEWS:
        root = nodes[root.args[0]]
    rank = len(weights.shape)
    return root.op == "input" and weights.order[-1:] == (max(rank - 2, 0),)
