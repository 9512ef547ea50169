"""Reads the schemas of ops, and finds their decompositions."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._ops import OpOverload
from torch.fx import Node

from fuser.backend.private.optional import find


def is_op(target: Any) -> bool:
    return isinstance(target, OpOverload)


def is_view(target: Any) -> bool:
    return is_op(target) and target.is_view


def is_lazy(tensor: torch.Tensor) -> bool:
    """Whether its memory does not hold its values."""
    return tensor.is_neg() or tensor._is_zerotensor()


def can_be_call(op: Any) -> bool:
    """Whether it leaves its operands alone, and returns fresh tensors."""
    schema = op._schema
    aliases = any(item.alias_info is not None for item in (*schema.arguments, *schema.returns))
    return not aliases and "c10d" not in op.namespace and op.namespace != "profiler"


def has_effects(node: Node) -> bool:
    """Whether it must run even if its results are unused, and keep its place among its like."""
    op: Any = node.target
    if not is_op(op):
        return isinstance(op, torch._ops.OperatorBase) or node.is_impure()
    if op.namespace not in ("aten", "prims") or op._schema.is_mutable or not op._schema.returns:
        return True
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    names = [argument.name for argument in op._schema.arguments]
    given = {**dict(zip(names, node.args)), **node.kwargs}
    return "dropout_p" not in names or bool(given.get("dropout_p"))


def fastest(value: Any) -> Any:
    """An op without its wrapper in Python. Anything else is returned as it is."""
    return value._op if type(value) is OpOverload else value


def core_decompositions(more: Iterable[str]) -> dict[Any, Callable[..., Any]]:
    """Those that give core ATen, and those of the ops named."""
    extra = get_decompositions([getattr(torch.ops.aten, name) for name in more])
    core = find("torch._decomp:_core_aten_decompositions_post_autograd", "tracing will be slower")
    return {**(core or core_aten_decompositions)(), **extra}
