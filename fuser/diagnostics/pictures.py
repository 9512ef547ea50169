"""A plan's graph before and after concretization, with the steps that compute each node."""

from codegen.fuse.lower import LoweredSegment
from codegen.fuse.lowered import Lowered
from concretize.concrete.ir import Node
from concretize.concrete.printing import node_lines
from concretize.graph.ir import Graph
from fuser.diagnostics.events import Graphs, Line

MAX_LINES = 400
"""For each graph in an event. `fd.explain` shows whole graphs."""


def aten_name(node: Node) -> str | None:
    if node.op == "call":
        return str(node.attrs.call)
    return node.op if node.op in ("matmul", "transfer") else None


def step_name(lowered: Lowered, step: LoweredSegment | int) -> str:
    if isinstance(step, LoweredSegment):
        return f"kernel {step.about.name}"
    name = aten_name(lowered.graph.nodes[step])
    return f"ATen {name}" if name else "allocation"


def picture(graph: Graph, lowered: Lowered, limit: int | None = MAX_LINES) -> Graphs:
    concrete = lowered.graph
    texts, names = node_lines(concrete, [spec.name for spec in graph.inputs])
    steps: dict[int, list[int]] = {position: [] for position in texts}
    for number, step in enumerate(lowered.steps):
        for position in step.covered if isinstance(step, LoweredSegment) else (step,):
            steps[position].append(number)
    for position, node in enumerate(concrete.nodes):
        if node.op == "result":
            steps[position] = steps[node.args[0]]
    after = [Line(text=text, steps=steps[position]) for position, text in texts.items()]
    after += [Line(text=f"{names[target]} <- {names[value]}") for target, value in concrete.writes]
    after.append(Line(text=f"return {', '.join(names[o.node] for o in concrete.outputs)}".rstrip()))
    before = str(graph).splitlines()
    if limit is not None and len(before) > limit:
        before[limit:] = [f"... and {len(before) - limit} more lines"]
    if limit is not None and len(after) > limit:
        after[limit:] = [Line(text=f"... and {len(after) - limit} more lines")]
    shown = 1 + max((step for line in after for step in line.steps), default=-1)
    return Graphs(
        before=before, after=after, steps=[step_name(lowered, s) for s in lowered.steps[:shown]]
    )
