"""Moves a matmul down to the op that combines it with a later scatter.

A scatter can take no epilogue, so that op would be a pass of its own over two buffers. After the
move it is the product's epilogue. The gradient of tied embeddings is such a sum.
"""

from concretize.concrete.ir import ConcreteGraph
from concretize.concrete.rewriter import Rewriter
from concretize.graph.pointwise import POINTWISE


def delay_products(graph: ConcreteGraph) -> ConcreteGraph:
    """Updates must not be in place yet, or the move could cross a write to an operand."""
    nodes = graph.nodes
    if not {"matmul", "update"} <= {node.op for node in nodes}:
        return graph
    scatters: dict[int, int] = {}
    for position, node in enumerate(nodes):
        if node.op == "update":
            scatters[position] = position
        elif node.op == "copy" and node.args[0] in scatters:
            scatters[position] = scatters[node.args[0]]
    users, places = graph.users(), dict[int, int]()
    for product in (position for position, node in enumerate(nodes) if node.op == "matmul"):
        chain = [product]
        while len(users[chain[-1]]) == 1:
            (user,) = users[chain[-1]]
            if nodes[user].op not in ("reshape", "permute"):
                waits = any(scatters.get(arg, -1) > product for arg in nodes[user].args)
                if waits and nodes[user].op in POINTWISE:
                    places |= dict.fromkeys(chain, user)
                break
            chain.append(user)
    if not places:
        return graph
    out = Rewriter(graph)
    for position in sorted(range(len(nodes)), key=lambda old: places.get(old, old)):
        out.new[position] = out.add(out.remapped(nodes[position]))
    return out.finish()
