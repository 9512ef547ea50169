"""Keeps the order of the writes in `torch._foreach_add_` and its like.

Functionalization reads all the operands before it writes any, where eager goes one item after
another. That shows if a written tensor shares memory with an operand of another item.
"""

from collections import defaultdict
from typing import Any

import torch
from torch.fx import GraphModule, Node


def _items_interact(node: Node) -> bool:
    count, items = len(_listed(node.args[0])), defaultdict[object, set[int]](set)
    for arg in node.args:
        for number, operand in enumerate(arg if isinstance(arg, list | tuple) else [arg] * count):
            items[_storage(operand)].add(number)
    written = map(_storage, _listed(node.args[0]))
    return any(len(items[storage]) > 1 for storage in written if storage is not None)


def _listed(arg: Any) -> list[Any]:
    return list(arg) if isinstance(arg, list | tuple) else []


def _example(operand: object) -> object:
    return operand.meta.get("example_value") if isinstance(operand, Node) else None


def _storage(operand: object) -> object:
    x = _example(operand)
    is_strided = isinstance(x, torch.Tensor) and x.layout is torch.strided
    return x.untyped_storage() if isinstance(x, torch.Tensor) and is_strided else None


def _item(node: Node, arg: Any, number: int) -> Any:
    if isinstance(arg, list | tuple):
        return list(arg[number : number + 1])
    if getattr(_example(arg), "ndim", 0):  # a factor for each item
        return node.graph.call_function(torch.narrow, (arg, 0, number, 1))
    return arg


def write_in_turns(module: GraphModule) -> None:
    changed = False
    for node in list(module.graph.nodes):
        name = getattr(node.target, "__name__", "") if node.op == "call_function" else ""
        if name.startswith("_foreach_") and name.endswith("_") and _items_interact(node):
            written, changed = _listed(node.args[0]), True
            with module.graph.inserting_before(node):
                for number in range(len(written)):
                    args = tuple(_item(node, arg, number) for arg in node.args)
                    turn = module.graph.call_function(node.target, args, node.kwargs)
                    turn.meta = {k: item for k, item in node.meta.items() if k != "example_value"}
            for pick in list(node.users):
                pick.replace_all_uses_with(written[pick.args[1]])
                module.graph.erase_node(pick)
            module.graph.erase_node(node)
    if changed:
        module.recompile()
