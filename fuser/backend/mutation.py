"""Prepares the writes to inputs, so that each changes only what the user's code changed.

Functionalization turns an update of part of an input into a whole new value, and a `copy_` of it
at the end of the graph. A fusion undoes that if it sees both, and the value is not an output.
"""

from collections.abc import Collection

import torch
from torch.fx import Graph, Node

from fuser.backend.nodes import viewed


def written(node: Node) -> tuple[Node, Node] | None:
    """The input and its new value, if this node writes one."""
    if node.target is not torch.ops.aten.copy_.default:
        return None
    target, value = node.args[:2]
    if isinstance(target, Node) and isinstance(value, Node) and target.op == "placeholder":
        return target, value
    return None


def prepare_writes(graph: Graph, aliasing_outputs: Collection[int]) -> None:
    """`aliasing_outputs` are the positions of the outputs that in eager share an input's memory."""
    writes = {node: pair for node in graph.nodes if (pair := written(node))}
    if not writes:
        return
    _hoist(graph, writes)
    _return_inputs(graph, writes, aliasing_outputs)
    for write, (_, value) in writes.items():
        write.replace_all_uses_with(value)


def _hoist(graph: Graph, writes: dict[Node, tuple[Node, Node]]) -> None:
    """Moves each write up to its value, or to the last read of the old one. An op that splits the
    graph then seldom comes between the two."""
    position = {node: number for number, node in enumerate(graph.nodes)}
    root: dict[Node, Node] = {}
    last_read: dict[Node, Node] = {}
    for node in graph.nodes:
        base = viewed(node)
        root[node] = node if base is None else root[base]
        if node.op != "output":
            for operand in node.all_input_nodes:
                if node not in writes or operand is not writes[node][0]:
                    last_read[root[operand]] = node
    for write, (target, value) in writes.items():
        after = max(value, last_read.get(target, value), key=position.__getitem__)
        if after.op != "placeholder" and after not in writes and position[after] < position[write]:
            after.append(write)


def _return_inputs(
    graph: Graph, writes: dict[Node, tuple[Node, Node]], aliasing_outputs: Collection[int]
) -> None:
    """An output that is, or views, an input's new value is made to view the input itself."""
    output = graph.output_node()
    results = list(output.args[0])  # type: ignore[arg-type]
    inputs = {value: target for target, value in writes.values()}
    for number, result in enumerate(results):
        if not isinstance(result, Node):
            continue
        chain = [result]
        while chain[-1] not in inputs and (base := viewed(chain[-1])) is not None:
            chain.append(base)
        old = chain.pop()
        if old in writes:
            new = writes[old][0]
        elif old in inputs and number in aliasing_outputs:
            new = inputs[old]
        else:
            continue
        with graph.inserting_before(output):
            for view in reversed(chain):
                copy = graph.node_copy(view)
                copy.replace_input_with(old, new)
                old, new = view, copy
        results[number] = new
    output.args = (results,)
    for node in reversed(graph.nodes):
        if not node.users and viewed(node) is not None:
            graph.erase_node(node)
