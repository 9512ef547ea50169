"""Orders a graph that writes its inputs, so that every read sees the contents it names."""

import heapq

from concretize.concrete.ir import VIEWS, ConcreteGraph
from concretize.concrete.rewriter import Rewriter


def input_updates(graph: ConcreteGraph) -> dict[int, list[int]]:
    """For each update of an input: the views that it writes through, then the version (the input,
    or the update before) that it overwrites."""
    nodes, found = graph.nodes, dict[int, list[int]]()
    for target, position in graph.writes:
        path: list[int] = []
        while position != target:
            if nodes[position].op not in VIEWS:
                path = found[position] = []
            position = nodes[position].args[0]
            path.append(position)
    return found


def order_writes(graph: ConcreteGraph) -> ConcreteGraph:
    """A write waits until nothing else can run. A reader that must still come after it, because
    it needs both the old and the new contents, gets a snapshot."""
    updates = input_updates(graph)
    if not updates:
        return graph
    nodes, users, out = graph.nodes, graph.users(), Rewriter(graph)
    waiting = [len(node.args) for node in nodes]
    unread = [len(readers) for readers in users]
    impure = [p for p, node in enumerate(nodes) if node.op == "call" and not node.attrs.call.pure]
    for earlier, later in zip(impure, impure[1:]):
        users[earlier].append(later)
        waiting[later] += 1
    ready = [(False, position) for position, count in enumerate(waiting) if not count]
    placed: dict[int, int] = {}
    while ready:
        _, position = heapq.heappop(ready)
        node = out.remapped(nodes[position])
        for arg in nodes[position].args:
            unread[arg] -= 1
        for overwritten in updates.get(position, ()):
            if unread[overwritten]:
                out.new[overwritten] = out.copy_of(placed[overwritten], stored=True)
        placed[position] = out.new[position] = out.add(node)
        for user in users[position]:
            waiting[user] -= 1
            if not waiting[user]:
                heapq.heappush(ready, (user in updates, user))
    out.new = placed
    return out.finish()
