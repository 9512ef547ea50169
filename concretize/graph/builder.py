"""The only way to make a graph, so every graph has passed the op table's rules."""

from bisect import bisect_left
from collections.abc import Sequence

import torch

from concretize.errors import UNKNOWN_SOURCE, DefinitionError, LimitError, Source, located
from concretize.graph.ir import (
    DTYPES,
    MAX_NODES,
    MAX_RANK,
    Device,
    Graph,
    Input,
    Node,
    Write,
    device_name,
    dtype_name,
)
from concretize.graph.ops import OPS, Invalid, infer, infer_device


class GraphBuilder:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.inputs: list[Input] = []
        self._outputs: list[int] = []
        self._writes: dict[int, Write] = {}
        self._constants: dict[str, int] = {}

    def add(
        self,
        op: str,
        args: Sequence[int],
        attrs: tuple[object, ...],
        source: Source,
        device: Device = None,
    ) -> int:
        """Appends a node and gives its position. A refused node leaves no trace. `device` is for
        the ops whose operands do not decide it."""
        count = len(self.nodes)
        if count >= MAX_NODES:
            raise LimitError(located(f"a fusion can have at most {MAX_NODES:,} nodes.", source))
        if not all(0 <= arg < count for arg in args):
            raise DefinitionError(located(f"{op}: an operand is not defined yet.", source))
        try:
            operands = [self.nodes[arg] for arg in args]
            dtype, rank = infer(op, operands, attrs)
            device = None if rank is None else infer_device(op, operands, device)
        except Invalid as error:
            raise error.error(located(f"{op}: {error}.", source)) from None
        if rank is not None and rank > MAX_RANK:
            message = f"{op}: a tensor can have at most {MAX_RANK} axes, but this has {rank}."
            raise LimitError(located(message, source))
        self.nodes.append(
            Node(op, tuple(args), OPS[op].attributes(*attrs), dtype, rank, source, device)
        )
        return count

    def constant(self, value: bool | int | float | None) -> int:
        text = repr(value)  # tells 1 from 1.0 and True, and 0.0 from -0.0
        if text not in self._constants:
            self._constants[text] = self.add("constant", (), (value,), UNKNOWN_SOURCE)
        return self._constants[text]

    def forget(self, first: int) -> None:
        """Drops the nodes from this position on. None may be an input, an output or a write."""
        del self.nodes[first:]
        self._constants = {text: node for text, node in self._constants.items() if node < first}

    def input(
        self,
        name: str,
        dtype: torch.dtype,
        shape: tuple[int, ...] | None,
        source: Source,
        device: Device = None,
    ) -> int:
        if shape is not None and not all(type(size) is int and size >= -1 for size in shape):
            message = f"a shape holds sizes, or -1 for any size, but this is {list(shape)}."
            raise DefinitionError(located(message, source))
        node = self.add("input", (), (dtype, None if shape is None else len(shape)), source, device)
        self.inputs.append(Input(node, name, shape))
        return node

    def output(self, node: int) -> None:
        self._outputs.append(node)

    def write(self, target: int, node: int, source: Source) -> None:
        """Makes the input node `target` hold the value of `node` after each call."""
        old, new = self.nodes[target], self.nodes[node]
        problem = None
        if old.op != "input" or old.rank is None or old.dtype not in DTYPES:
            problem = "only a tensor input can be written in place"
        elif target in self._writes:
            problem = "this input is already written by another output"
        elif (new.dtype, new.rank) != (old.dtype, old.rank):
            problem = (
                f"the input is {dtype_name(old.dtype)} of rank {old.rank}, "
                f"but the value is {dtype_name(new.dtype)} of rank {new.rank}"
            )
        elif new.device != old.device:
            problem = (
                f"the input is on {device_name(old.device)}, "
                f"but the value is on {device_name(new.device)}"
            )
        if problem:
            raise DefinitionError(located(f"alias_input: {problem}.", source))
        number = bisect_left(self.inputs, target, key=lambda spec: spec.node)
        self._writes[target] = Write(number, node, source)

    def finish(self) -> Graph:
        writes = tuple(self._writes.values())
        return Graph(tuple(self.nodes), tuple(self.inputs), tuple(self._outputs), writes)
