"""Writes a graph as source that defines it again: in `fd.ops` where one of those says exactly the
same, and otherwise node by node."""

from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from enum import Enum

import torch

from concretize.graph.calls import python_in
from concretize.graph.ir import Graph, Node
from concretize.graph.ops import PLACED
from fuser.reference.script import output_lines, spelling

_IN_SCRIPTS_ONLY = ("require", "aliased", "transfer")
"""A script for a bug report can do with something close to these."""


class _Writer:
    def __init__(self) -> None:
        self.imports: set[str] = set()

    def literal(self, value: object) -> str:
        """Attributes nest only as deeply as an op's schema has lists."""
        kind = type(value)
        if isinstance(value, tuple):
            return f"({''.join(self.literal(item) + ', ' for item in value).rstrip()})"
        if isinstance(value, torch.device):
            return f"torch.{value!r}"
        if isinstance(value, complex):
            return f"complex({value.real!r}, {value.imag!r})"
        if not (isinstance(value, Enum) or is_dataclass(value)):
            return repr(value)
        self.imports.add(f"from {kind.__module__} import {kind.__name__}")
        if isinstance(value, Enum):
            return f"{kind.__name__}.{value.name}"
        parts = (self.literal(getattr(value, field.name)) for field in fields(value))
        return f"{kind.__name__}({', '.join(parts)})"

    def expression(self, node: Node, operands: Sequence[Node], args: Sequence[str]) -> str:
        if node.op == "call" and (reason := python_in(node.attrs.call)):
            return f"...  # this step has no source, since {reason}"
        is_inexact = (
            node.op in _IN_SCRIPTS_ONLY
            or (node.op == "scalar" and node.attrs.function in ("pow", "slice_length"))
            or not getattr(node.attrs, "wraps", True)
        )
        spelled = spelling(node, operands, args)
        if spelled and (
            not is_inexact or spelled.startswith(("ops.index_select", "ops.embedding"))
        ):
            return spelled
        parts = [repr(node.op), f"[{', '.join(args)}]", *map(self.literal, node.attrs)]
        return f"ops.recorder.{'scalar' if node.rank is None else 'tensor'}({', '.join(parts)})"


def definition_source(graph: Graph, title: str) -> str:
    writer, inputs = _Writer(), {spec.node: spec for spec in graph.inputs}
    names: list[str] = []
    body = ["ops = fd.ops"]
    for position, node in enumerate(graph.nodes):
        if node.op == "constant":
            names.append(repr(node.attrs.value))
            continue
        if node.op == "input":
            _, name, shape = inputs[position]
            start = "define_scalar(" if shape is None else f"define_tensor({list(shape)}, "
            value = f"fd.{start}dtype={node.dtype}, name={name!r})"
        else:
            operands = [graph.nodes[arg] for arg in node.args]
            value = writer.expression(node, operands, [names[arg] for arg in node.args])
        names.append(f"{'s' if node.rank is None else 't'}{position}")
        is_placed = node.op in PLACED and node.device is not None
        placing = f"with ops.recorder.on({writer.literal(node.device)}): " if is_placed else ""
        body.append(f"{placing}{names[-1]} = {value}")
    head = ["from math import inf, nan", "", "import torch", "", "import fuser"]
    return "\n".join(
        [
            *head,
            *sorted(writer.imports),
            "",
            f"with fuser.FusionDefinition(name={title!r}) as fd:",
            *(f"    {line}" for line in [*body, *output_lines(graph, names)]),
            "",
        ]
    )
