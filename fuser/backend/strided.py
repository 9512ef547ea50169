"""Ops that name strides, and views that only strides can describe. They fuse where tracing shows
how the memory they mean is laid out, which the shared table of lowerings cannot know."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from fuser.aten import Unsupported
from fuser.backend.fusion import Fusion
from fuser.backend.nodes import dense_order, example, viewed
from fuser.builder.values import Tensor
from fuser.torch_private.compiler import symbols
from fuser.torch_private.schemas import OpOverload

aten = torch.ops.aten


def _order_if_dense(tensor: torch.Tensor) -> tuple[int, ...]:
    order, expected = dense_order(tensor), 1
    for axis in reversed(order):
        size, stride = symbols.hint(tensor.shape[axis]), symbols.hint(tensor.stride(axis))
        if size is None or (size != 1 and stride != expected):
            raise Unsupported("the memory that it means is not dense")
        expected *= size
    if symbols.literal(tensor.storage_offset()) != 0:
        raise Unsupported("the memory that it means has an offset")
    return order


def _positions(fusion: Fusion, x: Node, geometry: Any) -> Tensor:
    ops = fusion.ops
    given: Any = map_arg((*geometry, None)[:3], fusion.value)
    sizes, strides, offset = given
    offset = symbols.literal(example(x).storage_offset()) if offset is None else offset
    if offset is None:
        raise Unsupported("its offset is not given")
    positions = ops.full(sizes, offset, torch.int64)
    for axis, (size, stride) in enumerate(zip(sizes, strides)):
        positions = positions + ops.broadcast_in_dim(ops.iota(size, 0, stride), sizes, [axis])
    return positions


def _read(fusion: Fusion, node: Node, escaping: Collection[Node]) -> Tensor:
    root = x = node.all_input_nodes[0]
    while (base := viewed(root)) is not None:
        root = base
    if node in escaping or root not in fusion.defined or node.kwargs:
        raise Unsupported("it must be a view")
    ops = fusion.ops
    memory = ops.reshape(ops.permute(fusion.value(root), _order_if_dense(example(root))), [-1])
    return _as_traced(fusion, node, ops.index(memory, [_positions(fusion, x, node.args[1:])]))


def _copy_of_view(
    copying: OpOverload, fusion: Fusion, node: Node, escaping: Collection[Node]
) -> Tensor:
    if node in escaping or node.args[0] not in fusion.defined:
        raise Unsupported("it must be a view")
    return _as_traced(fusion, node, fusion.lowered(node, copying))


def _as_traced(fusion: Fusion, node: Node, copy: Tensor) -> Tensor:
    """A copy that stands for a view passes that view's order of axes on to its readers."""
    return fusion.ops.recorder.tensor("set", [copy], dense_order(example(node)), False)


def _write(fusion: Fusion, node: Node, escaping: Collection[Node]) -> Tensor:
    x: Any = node.args[0]
    if viewed(x) is not None or x.op == "placeholder" or node.kwargs:
        raise Unsupported("its operand may be part of a larger tensor")
    ops, order = fusion.ops, _order_if_dense(example(x))
    as_stored = ops.permute(fusion.value(x), order)
    positions, values = _positions(fusion, x, node.args[2:]), map_arg(node.args[1], fusion.value)
    memory = ops.index_put(ops.reshape(as_stored, [-1]), [positions], values)  # type: ignore[arg-type]
    inverse = [order.index(axis) for axis in range(len(order))]
    return ops.permute(ops.reshape(memory, as_stored.shape), inverse)


def _empty(fusion: Fusion, node: Node, escaping: Collection[Node]) -> Tensor:
    model = example(node)
    zeros = fusion.ops.full([fusion.extent(size) for size in model.shape], 0, model.dtype)
    return fusion.ops.recorder.tensor("set", [zeros], _order_if_dense(model), False)


def retyped(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`x.view(dtype)`, which tests even the strides that reach no element. Tracing has tested
    eager's, but a fusion's result may have others there."""
    if x.ndim and dtype.itemsize != x.itemsize and min(x.shape) < 2:
        empty = not x.numel()
        strides = [0 if empty or n == 1 else step for n, step in zip(x.shape, x.stride())]
        strides[-1] = strides[-1] if x.size(-1) > 1 and not empty else 1
        x = x.as_strided(x.shape, strides, 0 if empty else x.storage_offset())
    return x.view(dtype)


STRIDED: dict[object, Callable[[Fusion, Node, Collection[Node]], Tensor]] = {
    aten.as_strided.default: _read,
    aten.as_strided_scatter.default: _write,
    aten.diagonal.default: partial(_copy_of_view, aten.diagonal_copy.default),
    aten.unfold.default: partial(_copy_of_view, aten.unfold_copy.default),
    aten.empty_strided.default: _empty,
    aten.new_empty_strided.default: _empty,
    aten.empty_permuted.default: _empty,
}
