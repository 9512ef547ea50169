"""The dynamic graph. It is a flat tuple whose operands are positions, so nothing done to it
(hashing, printing, pickling, freeing) recurses."""

from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any, NamedTuple

import torch

from concretize.errors import Source

MAX_NODES = 1_000_000
MAX_RANK = 32

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32, torch.float64)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
DTYPES = frozenset((torch.bool, *INTEGERS, *FLOATS))
"""What kernels compute with. A tensor of another type can only be passed to a `call`."""


def kind_of(dtype: torch.dtype) -> str:
    """b for bool, i for an integer, f for a float."""
    return "b" if dtype is torch.bool else "f" if dtype.is_floating_point else "i"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Unknown(Enum):
    OPAQUE = "any device"


OPAQUE = Unknown.OPAQUE
"""The device of a tensor that only calls read, and that may lie anywhere in any run."""
CPU = torch.device("cpu")
Device = torch.device | Unknown | None
"""Where a tensor lies. None is the fusion's own device, which each call's inputs decide."""


def device_name(device: Device) -> str:
    if device is None:
        return "the fusion's own device"
    return device.value if device is OPAQUE else str(device)


def device_note(device: Device) -> str:
    """What follows a printed type."""
    return "" if device is None else f" on {device_name(device)}"


class Node(NamedTuple):
    """One op. A node with no rank is a Python number: bool, int64 or float64."""

    op: str
    args: tuple[int, ...]
    attrs: Any
    """A named tuple of `attributes.py`, whose class is in the op's row."""
    dtype: torch.dtype
    rank: int | None
    source: Source
    device: Device = None


class Input(NamedTuple):
    node: int
    name: str
    """What the user calls it. It is for messages, and never reaches generated code."""
    shape: tuple[int, ...] | None
    """-1 is any size. A scalar has no shape."""


class Write(NamedTuple):
    """After the call, input number `input` holds the value of `node`."""

    input: int
    node: int
    source: Source


@dataclass(frozen=True)
class Graph:
    nodes: tuple[Node, ...]
    inputs: tuple[Input, ...]
    outputs: tuple[int, ...]
    writes: tuple[Write, ...]

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[object, ...]:  # without the hash, which differs between processes
        return Graph, (self.nodes, self.inputs, self.outputs, self.writes)

    @cached_property
    def _hash(self) -> int:
        return hash((len(self.nodes), self.inputs, self.outputs, tuple(n.op for n in self.nodes)))

    def __str__(self) -> str:
        names = {spec.node: spec.name for spec in self.inputs}
        lines = []
        for position, node in enumerate(self.nodes):
            if node.op == "constant":
                names[position] = repr(node.attrs.value)
                continue
            name = names.setdefault(position, f"{'s' if node.rank is None else 't'}{position}")
            op = node.attrs.function if node.op == "scalar" else node.op
            attrs = {} if node.op in ("scalar", "input") else node.attrs._asdict()
            operands = [names[arg] for arg in node.args]
            operands += [
                f"{field}={list(attr) if type(attr) is tuple else attr}"
                for field, attr in attrs.items()
                if field != "dtype"
            ]
            axes = "" if node.rank is None else f"[{', '.join('?' * node.rank)}]"
            kind = f"{dtype_name(node.dtype)}{axes}{device_note(node.device)}"
            lines.append(f"{name}: {kind} = {op}({', '.join(operands)})")
        lines += [f"{self.inputs[w.input].name} <- {names[w.node]}" for w in self.writes]
        return "\n".join([*lines, "return " + ", ".join(names[n] for n in self.outputs)])
