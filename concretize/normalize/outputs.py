"""Gives each fresh output a node of its own, and computes no more of it than the caller sees."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from concretize.concrete.attributes import Copied
from concretize.concrete.ir import RAGGED, VIEWS, ConcreteGraph, Output
from concretize.graph.ops import SCANS
from concretize.normalize.verify import REDUCE
from concretize.symbolic.poly import ZERO

_STORED = Copied(stored=True)
_STORED_ANYWAY = REDUCE | RAGGED | {"input", "matmul", "transfer", "result", "update", *SCANS}


def narrow_sliced_outputs(graph: ConcreteGraph) -> ConcreteGraph:
    """An output that is the only use of a slice of a fresh tensor becomes a copy of the slice,
    with the slice's strides. The elements in the gaps are never computed."""
    nodes, users = list(graph.nodes), graph.users()
    sharers = Counter(output.root for output in graph.outputs)
    written = {value for _, value in graph.writes}
    outputs = []
    for output in graph.outputs:
        views, position = [], output.node
        while output.view and position != output.root and len(users[position]) <= 1:
            if nodes[position].op not in (*VIEWS, "set"):  # it stands for an `aliased` view
                break
            views.append(nodes[position].op)
            position = nodes[position].args[0]
        alone = sharers[position] == len(users[position]) == 1 and position not in written
        worthwhile = "slice" in views and nodes[position].op not in _STORED_ANYWAY
        if output.view and position == output.root and alone and worthwhile:
            strides = output.view[1].strides
            if ZERO not in strides:
                copy = nodes[output.node]._replace(op="copy", args=(output.node,), attrs=_STORED)
                nodes.append(copy._replace(params=strides))
                output = Output(len(nodes) - 1, len(nodes) - 1)
        outputs.append(output._replace(node=output.root))
    return replace(graph, nodes=tuple(nodes), outputs=tuple(outputs))


def separate_outputs(graph: ConcreteGraph, old_roots: Sequence[int]) -> ConcreteGraph:
    """Outputs share a root exactly when they did before equal nodes were merged."""
    nodes = list(graph.nodes)
    chosen: dict[int, int] = {}
    taken: set[int] = set()
    for old, output in zip(old_roots, graph.outputs):
        if old not in chosen:
            root = output.root
            if root in taken and nodes[root].op != "scalar":
                pinned = nodes[root].params if nodes[root].op == "copy" else ()
                nodes.append(
                    nodes[root]._replace(op="copy", args=(root,), attrs=_STORED, params=pinned)
                )
                root = len(nodes) - 1
            chosen[old] = root
            taken.add(root)
    outputs = tuple(
        output._replace(node=chosen[old], root=chosen[old])
        for old, output in zip(old_roots, graph.outputs)
    )
    return replace(graph, nodes=tuple(nodes), outputs=outputs)
