"""Keeps an int symbolic where it is one of several indices, as in `cache[:, position]`.

Torch's C++ takes such an int by value, so Dynamo would trace each value apart. It applies the ints
first, each as a `select`, which takes a symbolic int. So that is done here instead: when Dynamo
works out the result, and again in its graph, before AOTAutograd runs that.
"""

import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from fuser.torch_private.compiler.optional import replaced

_SUBSCRIPTS = (operator.getitem, operator.setitem)


def _axes_taken(item: object) -> int | None:
    """None if that is not plain to see."""
    if item is None or item is Ellipsis or isinstance(item, bool):
        return 0
    if isinstance(item, torch.Tensor):
        return item.ndim if item.dtype in (torch.bool, torch.uint8) else 1
    is_positions = isinstance(item, list) and all(type(x) is int for x in item)
    return 1 if is_positions or isinstance(item, int | torch.SymInt | slice) else None


def _symbolic_axes(x: object, index: object) -> dict[int, int]:
    """The axis of `x` that each symbolic int selects from, by its place in `index`, last first."""
    if not (isinstance(x, torch.Tensor) and isinstance(index, tuple)) or x.is_nested:
        return {}
    taken = [count for count in map(_axes_taken, index) if count is not None]
    if len(taken) < len(index) or sum(taken) > x.ndim or sum(i is Ellipsis for i in index) > 1:
        return {}
    found, axis = {}, 0
    for place, (item, count) in enumerate(zip(index, taken)):
        if isinstance(item, torch.SymInt):
            found[place] = axis
        axis += x.ndim - sum(taken) if item is Ellipsis else count
    return dict(reversed(found.items()))


def _selected(
    args: Sequence[Any], axes: dict[int, int], select: Callable[..., Any]
) -> tuple[Any, ...]:
    """The arguments of an equal subscript, which lacks those ints."""
    x, index, *value = args
    for place, axis in axes.items():
        x = select(x, axis, index[place])
    return x, tuple(item for place, item in enumerate(index) if place not in axes), *value


def keeping_indices_symbolic() -> AbstractContextManager[object]:
    def selecting(stock: Callable[..., object]) -> Callable[..., object]:
        def run_node(tracer: object, node: Node, args: Sequence[Any], *rest: object) -> object:
            if node.target in _SUBSCRIPTS and (axes := _symbolic_axes(*args[:2])):

                def select(*operands: object) -> object:  # so that Dynamo words its errors
                    step = Node(node.graph, "select", "call_function", torch.select, (), {})
                    return stock(tracer, step, operands, {}, None)

                args = _selected(args, axes, select)
            return stock(tracer, node, args, *rest)

        return run_node

    loss = "an int among several indices is traced once for each value"
    return replaced("torch._dynamo.utils:run_node", selecting, loss)


def select_first(module: GraphModule) -> None:
    for part in module.modules():
        if isinstance(part, GraphModule):
            rewritten = [_select_first(node) for node in list(part.graph.nodes)]
            if any(rewritten):
                part.recompile()


def _select_first(node: Node) -> bool:
    if node.target not in _SUBSCRIPTS:
        return False
    axes = _symbolic_axes(*map_arg(node.args[:2], lambda arg: arg.meta.get("example_value")))

    def select(*operands: Any) -> Node:
        step = node.graph.call_function(torch.select, operands)
        step.meta = {key: item for key, item in node.meta.items() if key != "example_value"}
        return step

    if axes:
        with node.graph.inserting_before(node):
            node.args = _selected(node.args, axes, select)
    return bool(axes)
