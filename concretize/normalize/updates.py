"""Gives every update memory that it may overwrite.

Afterwards an `update` always writes into the memory of its first operand. That is an input which
the graph writes, or a stored copy that nothing else reads. Its other operands are `copy` nodes,
which code generation stores first if they read what the update overwrites.
"""

import torch

from concretize.concrete.attributes import Regrouped, Updated
from concretize.concrete.ir import ConcreteGraph, Node
from concretize.concrete.layout import Layout, fold_view, row_major, same_layout
from concretize.concrete.rewriter import Rewriter
from concretize.graph.attributes import OfType
from concretize.symbolic.poly import ONE, ZERO

_KEEP_EVERY_ELEMENT = ("update", "copy", "reshape", "permute")


def _chain(graph: ConcreteGraph, target: int, value: int) -> list[int] | None:
    """The updates and views that lead from an input to its new value, if they can run in place."""
    nodes, chain = graph.nodes, []
    while nodes[value].op in _KEEP_EVERY_ELEMENT:
        chain.append(value)
        value = nodes[value].args[0]
    if value != target:
        return None
    original = Layout(nodes[target].params)
    layout: Layout | None = original
    for node in (nodes[position] for position in reversed(chain)):
        if layout is not None and node.op in ("reshape", "permute"):
            layout = fold_view(node, nodes[node.args[0]].shape, layout, graph.symbols)
    returns = layout is not None and same_layout(
        nodes[target].shape, layout, original, graph.symbols
    )
    return chain if returns else None


def _in_place(out: Rewriter, node: Node, base: int) -> int:
    operands = [out.copy_of(arg) for arg in node.args[1:]]
    return out.add(node._replace(args=(base, *operands)))


def _overwrite(out: Rewriter, target: int, value: int) -> int:
    like = out.nodes[target]
    rank = len(like.shape)
    update = like._replace(
        op="update",
        args=(target, value),
        attrs=Updated.block(rank),
        params=(*(ZERO,) * rank, *(ONE,) * rank, *like.shape),
        source=out.nodes[value].source,
    )
    return _in_place(out, update, target)


def _as_where(out: Rewriter, node: Node) -> int:
    """An update of a block, as pointwise ops that fuse with its neighbours."""
    base, values = node.args
    picks, rank = node.attrs.picks, len(node.shape)

    def add(op: str, args: tuple[int, ...], like: Node, **changes: object) -> int:
        return out.add(like._replace(op=op, args=args, attrs=(), params=())._replace(**changes))  # type: ignore[arg-type]

    extents = out.nodes[values].shape
    shape = tuple(extents[pick.which] if pick.kind == "axis" else ONE for pick in picks)
    groups = tuple(((pick.which,), (a,)) for a, pick in enumerate(picks) if pick.kind == "axis")
    block = node._replace(shape=shape, order=row_major(rank))
    number = node._replace(shape=(), order=(), dtype=torch.int64)
    zero, one = (add("scalar", (), number, params=(value,)) for value in (ZERO, ONE))
    aligned = add("reshape", (values,), block, attrs=Regrouped(True, groups))
    inside = add("full", (one,), block, dtype=torch.bool)
    mask = add("pad", (inside, zero), node, dtype=torch.bool, params=node.params[:rank])
    padded = add("pad", (aligned, zero), node, params=node.params[:rank])
    return add("where", (mask, padded, base), node, attrs=OfType(node.dtype))


def place_updates(graph: ConcreteGraph) -> ConcreteGraph:
    nodes, users, out = graph.nodes, graph.users(), Rewriter(graph)
    returned = {output.root for output in graph.outputs} | {value for _, value in graph.writes}
    chains = {target: _chain(graph, target, value) for target, value in graph.writes}
    target_of = {position: target for target, chain in chains.items() for position in chain or ()}
    memory: dict[int, int] = {}
    """The new node that stands for an old one in an input's own memory."""

    def out_of_place(position: int, node: Node) -> int:
        if node.op != "update":
            return out.add(node)
        base = nodes[position].args[0]
        chained = nodes[base].op in ("update", "empty")
        owned = chained and out.nodes[node.args[0]].op != "where" and base not in target_of
        if (
            owned
            and len(users[base]) == 1
            and base not in returned
            and nodes[base].order == node.order
        ):
            return _in_place(out, node, node.args[0])
        continued = any(
            nodes[u].op == "update" and nodes[u].args[0] == position for u in users[position]
        )
        is_block = len(node.args) == 2 and all(step == ONE for _, step, _ in node.params_by_axis())
        if is_block and not chained and not continued:
            return _as_where(out, node)
        return _in_place(out, node, out.copy_of(node.args[0], node, stored=True))

    for position, old in enumerate(nodes):
        node = out.remapped(old)
        if node.op == "input":
            memory[position] = out.new[position] = out.add(node)
            if node.attrs.number in graph.overlapping:
                out.new[position] = out.copy_of(memory[position], stored=True)
        elif position in target_of:
            base = memory[old.args[0]]
            if node.op == "update":
                base = _in_place(out, node, base)
            elif node.op != "copy":
                base = out.add(node._replace(args=(base,)))
            memory[position] = base
            # Another input's write may change shared memory, so readers use the snapshot.
            shared = nodes[target_of[position]].attrs.number in graph.overlapping
            out.new[position] = out_of_place(position, node) if shared else base
        else:
            out.new[position] = out_of_place(position, node)
    writes = tuple(
        (memory[target], memory[value])
        if chains[target] is not None
        else (
            memory[target],
            memory[target]
            if nodes[target].is_empty
            else _overwrite(out, memory[target], out.new[value]),
        )
        for target, value in graph.writes
    )
    for root in dict.fromkeys(output.root for output in graph.outputs):
        if nodes[root].op == "input":
            out.new[root] = memory[root]
        elif root in target_of:
            out.new[root] = out.copy_of(out.new[root], nodes[root])
    return out.finish(writes=writes)
