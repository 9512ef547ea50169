"""A concrete graph as text."""

from collections.abc import Sequence

from concretize.concrete.attributes import Span
from concretize.concrete.ir import ConcreteGraph, Node
from concretize.graph.ir import device_note, dtype_name
from concretize.graph.ops import REDUCTIONS, SCANS
from concretize.symbolic.poly import ONE, ZERO
from concretize.symbolic.symbols import Symbols


def _details(node: Node, symbols: Symbols) -> list[str]:
    text = symbols.text
    if node.op == "slice" or (node.op == "update" and len(node.args) == 2):
        starts, steps = (
            zip(*(bounds[:2] for bounds in node.params_by_axis())) if node.shape else ((), ())
        )
        details = [f"start=[{', '.join(map(text, starts))}]"] if set(starts) - {ZERO} else []
        return details + ([f"step=[{', '.join(map(text, steps))}]"] if set(steps) - {ONE} else [])
    if node.op == "pad":
        return [f"before=[{', '.join(map(text, node.params))}]"]
    if node.op == "window":
        numbers = (f"{name}={text(poly)}" for name, poly in zip(Span._fields, node.params))
        return [*(f"{name}={value}" for name, value in node.attrs._asdict().items()), *numbers]
    if node.op in REDUCTIONS or node.op in ("softmax", "log_softmax", *SCANS):
        return [f"axes={list(node.attrs.axes)}"]
    if node.op == "permute":
        return [f"axes={list(node.attrs.order)}"]
    return (
        list(map(str, node.attrs)) if node.op in ("cat", "call", "result", "ragged_reduce") else []
    )


def node_lines(
    graph: ConcreteGraph, input_names: Sequence[str]
) -> tuple[dict[int, str], list[str]]:
    """The line of each node that is not a scalar, by position, and every node's name."""
    symbols = graph.symbols
    names: list[str] = []
    lines: dict[int, str] = {}
    for position, node in enumerate(graph.nodes):
        if node.op == "scalar":
            names.append(symbols.text(node.params[0]))
            continue
        names.append(input_names[node.attrs.number] if node.op == "input" else f"t{len(lines)}")
        type = f": {dtype_name(node.dtype)}[{', '.join(map(symbols.text, node.shape))}]"
        type += device_note(node.device)
        operands = ", ".join([*(names[arg] for arg in node.args), *_details(node, symbols)])
        value = "" if node.op == "input" else f" = {node.op}({operands})"
        lines[position] = names[position] + ("" if node.op == "call" else type) + value
    return lines, names


def format_graph(graph: ConcreteGraph, input_names: Sequence[str]) -> str:
    lines, names = node_lines(graph, input_names)
    writes = [f"{names[target]} <- {names[value]}" for target, value in graph.writes]
    returned = ", ".join(names[output.node] for output in graph.outputs)
    return "\n".join([*lines.values(), *writes, f"return {returned}".rstrip()])
