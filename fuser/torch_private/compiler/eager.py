"""Runs Dynamo's graph as the code that it was captured from would run."""

from collections.abc import Callable
from typing import Any

from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import checkpoint


def _is_checkpoint(node: Node) -> bool:
    return getattr(node.target, "__name__", None) == "tag_activation_checkpoint"


def _checkpointed(body: GraphModule, *args: object, **options: Any) -> object:
    options["use_reentrant"] = False
    return checkpoint(body, *args, **options)


def _with_real_checkpoints(module: GraphModule) -> GraphModule:
    if not any(map(_is_checkpoint, module.graph.nodes)):
        return module
    graph = Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    bodies = []
    for node in filter(_is_checkpoint, graph.nodes):
        node.target = _checkpointed
        bodies.append(node.args[0].target)
    copy = GraphModule(module, graph)
    for name in bodies:
        setattr(copy, name, _with_real_checkpoints(getattr(module, name)))
    return copy


def eager_forward(module: GraphModule) -> Callable[..., Any]:
    """Dynamo's op for `checkpoint` is meant to be traced. If it is run, it does not restore the
    random state, so its backward pass draws another mask than its forward pass did."""
    return _with_real_checkpoints(module).forward
