"""Has a trace draw the random numbers that eager draws: each op once, even if nothing reads it."""

import operator
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, cast
from unittest.mock import patch

import torch
from torch._functorch import config as autograd_config
from torch._inductor import config as inductor_config
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import guard_or_false

from fuser.torch_private.compiler.optional import replaced

Partition = Callable[..., tuple[GraphModule, GraphModule]]


def keeping_unused_draws() -> AbstractContextManager[object]:
    """FX asks this setting of Inductor's whether an unused random op is dead code."""
    settings: Any = inductor_config
    patched: AbstractContextManager[Any] = settings.patch(fallback_random=True)
    return patched


def allowing_checkpointed_draws(module: GraphModule) -> AbstractContextManager[object]:
    """A pass for graphs that hold their own backward pass refuses a random op under `checkpoint`,
    even in a graph that has none."""
    name, settings = "remat_using_tags_for_fwd_loss_bwd_graph", cast("Any", autograd_config)
    has_backward = any(node.target is torch.autograd.grad for node in module.graph.nodes)
    patched: AbstractContextManager[Any] = settings.patch(
        {name: False} if hasattr(settings, name) and not has_backward else {}
    )
    return patched


def _dropout(stock: Callable[..., object], x: torch.Tensor, p: float, train: bool) -> object:
    """Where eager draws nothing. torch's formula would copy `x`, which eager returns itself."""
    if not 0 <= p <= 1:
        raise RuntimeError(f"dropout probability has to be between 0 and 1, but got {p}")
    if not train or p == 0 or guard_or_false(x.numel() == 0):
        return x
    return x * x.new_zeros(()) if p == 1 else stock(x, p, train)


@contextmanager
def dropout_as_in_eager() -> Iterator[None]:
    op = torch.ops.aten.dropout.default
    ours = {key: partial(_dropout, stock) for key, stock in op.py_kernels.items()}
    with patch.dict(op.py_kernels, ours), patch.dict(op._dispatch_cache, clear=True):
        yield


def _draws(module: GraphModule) -> list[Any]:
    seeded = torch.Tag.nondeterministic_seeded
    return [node for node in module.graph.nodes if seeded in getattr(node.target, "tags", ())]


def _is_backward(node: Node) -> bool:
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def drawing_once(partition: Partition) -> Partition:
    """torch merges equal calls of the random ops that it does not list, such as `randn_like`.
    And it copies an op that is never dead code into both passes."""

    def split(
        joint: GraphModule, *args: object, **kwargs: object
    ) -> tuple[GraphModule, GraphModule]:
        for node in _draws(joint):
            if not node.users and isinstance(results := node.meta.get("val"), tuple | list):
                with joint.graph.inserting_after(node):  # the default partition expects a pick
                    pick = joint.graph.call_function(operator.getitem, (node, 0))
                pick.meta = {**node.meta, "val": results[0]}
        ops = [node.target.overloadpacket for node in _draws(joint)]
        name, loss = "torch._functorch.compile_utils:rand_ops", "equal random ops may be merged"
        with replaced(name, lambda listed: [*listed, *ops], loss):
            passes = partition(joint, *args, **kwargs)
        for module, backward in zip(passes, (False, True)):
            if strays := {node for node in _draws(module) if _is_backward(node) != backward}:
                _drop_unused(module, strays)
        return passes

    return split


def _drop_unused(module: GraphModule, strays: set[Node]) -> None:
    module.graph.eliminate_dead_code(lambda node: node not in strays and node.is_impure())
    module.recompile()
