"""Turns values and Python numbers into nodes of a graph."""

import numbers
import operator
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any, TypeVar

import torch

from concretize.collector import collector_paused
from concretize.errors import DefinitionError, OutOfRangeError, Source, UnknownOpError, located
from concretize.graph.builder import GraphBuilder
from concretize.graph.ir import HALVES, Device, Graph, Node
from concretize.graph.pointwise import POINTWISE
from concretize.graph.promotion import operand_type
from fuser.builder.source import users_line
from fuser.builder.values import GraphValue, Number, Operand, Scalar, Tensor

Dims = int | Sequence[int] | None
T = TypeVar("T")


class Recorder:
    """A graph that is being built. `Ops` has torch's ops on top of it; front ends use it directly
    for inputs and outputs, and for the nodes that no op of torch's describes."""

    def __init__(self, ops: object) -> None:
        """The operators of its values call the methods of `ops`."""
        self._ops = ops
        self._open = True
        self.graph = GraphBuilder()
        self.nodes = self.graph.nodes
        self.source: Source | None = None
        """A front end that knows the user's line better than the stack does sets this."""
        self.device: Device = None
        """Where an op puts its result, unless its operands decide that."""
        self.read: dict[Hashable, Any] = {}
        """What has been read from tensors so far. Reading it again would give a size that is not
        known to be equal."""

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Nothing can be added after this block."""
        self.check_open()
        try:
            with collector_paused():
                yield
        finally:
            self.close()

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """An op that is refused halfway leaves nothing behind, such as a requirement."""
        self.check_open()
        count, read = len(self.nodes), dict(self.read)
        try:
            yield
        except BaseException:
            self.graph.forget(count)
            self.read = read
            raise

    def close(self) -> None:
        self._open = False

    def finish(self) -> Graph:
        return self.graph.finish()

    @contextmanager
    def on(self, device: Device) -> Iterator[None]:
        before, self.device = self.device, device
        try:
            yield
        finally:
            self.device = before

    def line(self) -> Source:
        return self.source or users_line()

    def refuse(self, message: str) -> DefinitionError:
        return DefinitionError(located(message + ".", self.line()))

    def unknown(self, name: str, known: Iterable[str], *advice: str) -> UnknownOpError:
        nearest = " or ".join(f"`{other}`" for other in get_close_matches(name, list(known), 3))
        guess = f" Did you mean {nearest}?" if nearest else ""
        return UnknownOpError(located(f"there is no op `{name}`.{guess}", self.line(), *advice))

    def check_open(self) -> None:
        if not self._open:
            raise self.refuse("this fusion's `with` block has ended, so it cannot be changed")

    # Inputs and outputs

    def tensor_input(self, name: str | None, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
        """A size of -1 takes any size."""
        return Tensor(self, self._input(name, dtype, tuple(self.listed(shape, "shape"))))

    def scalar_input(self, name: str | None, dtype: torch.dtype) -> Scalar:
        return Scalar(self, self._input(name, dtype, None))

    def _input(self, name: str | None, dtype: torch.dtype, shape: tuple[int, ...] | None) -> int:
        self.check_open()
        name = name or f"{'s' if shape is None else 'x'}{len(self.graph.inputs)}"
        return self.graph.input(name, dtype, shape, self.line(), self.device)

    def output(self, value: GraphValue) -> None:
        self.check_open()
        self.graph.output(self.position(value))

    def write(self, target: Tensor, value: GraphValue) -> None:
        """Makes the input `target` hold `value` after each call."""
        self.check_open()
        self.graph.write(self.position(target), self.position(value), self.line())

    # Operands

    def position(self, operand: Operand | None) -> int:
        """Of its node. A Python number gets a constant."""
        if isinstance(operand, GraphValue):
            if operand.owner is not self:
                raise self.refuse("this value belongs to another fusion")
            return operand.position
        if operand is None or isinstance(operand, bool):
            return self.graph.constant(operand)
        if isinstance(operand, numbers.Integral):
            return self.graph.constant(int(operand))
        if isinstance(operand, numbers.Real):
            return self.graph.constant(float(operand))
        kind = f"{type(operand).__module__}.{type(operand).__name__}"
        raise self.refuse(f"expected a value of this fusion or a number, but got {kind}")

    def node(self, operand: Operand | None) -> Node:
        return self.nodes[self.position(operand)]

    def wrap(self, position: int) -> Any:
        """A `Tensor` or a `Scalar`, as the node has it."""
        return (Scalar if self.nodes[position].rank is None else Tensor)(self, position)

    def value(self, operand: Operand) -> Any:
        """The operand, with a `Scalar` in the place of a Python number."""
        return self.wrap(self.position(operand))

    def rank(self, x: Tensor) -> int:
        rank = self.node(x).rank
        if rank is None:
            raise self.refuse("expected a tensor, but got a scalar")
        return rank

    def listed(self, items: Iterable[T], what: str) -> list[T]:
        if isinstance(items, GraphValue) or not isinstance(items, Iterable):
            raise self.refuse(f"`{what}` must be a list, but is {type(items).__name__}")
        return list(items)

    def axis(self, dim: int, rank: int) -> int:
        if not isinstance(dim, numbers.Integral):
            raise self.refuse(f"an axis must be a Python int, but is {type(dim).__name__}")
        if not -rank <= dim < rank:
            message = f"axis {dim} is out of range for a tensor of rank {rank}."
            raise OutOfRangeError(located(message, self.line()))
        return operator.index(dim) % rank

    def axes(self, x: Tensor, dims: Dims) -> tuple[int, ...]:
        """As in torch, no axes means all, and a tensor of rank 0 takes the axes 0 and -1."""
        rank = self.rank(x)
        listed = [] if dims is None else list(dims) if isinstance(dims, Iterable) else [dims]
        axes = sorted(self.axis(dim, max(rank, 1)) for dim in listed)
        return tuple(axes if axes and rank else range(rank))

    def type_for(self, *numbers: Number) -> torch.dtype:
        """Of a tensor that is made from these numbers."""
        types = [self.node(number).dtype for number in numbers]
        return torch.get_default_dtype() if torch.float64 in types else types[0]

    # Nodes

    def _add(self, op: str, operands: Iterable[Operand | None], attrs: tuple[object, ...]) -> int:
        self.check_open()
        args = [self.position(operand) for operand in operands]
        return self.graph.add(op, args, attrs, self.line(), self.device)

    def tensor(self, op: str, operands: Iterable[Operand | None], *attrs: object) -> Tensor:
        """A row of the op table that gives a tensor."""
        return Tensor(self, self._add(op, operands, attrs))

    def scalar(self, op: str, operands: Iterable[Operand | None], *attrs: object) -> Scalar:
        """Any other row."""
        return Scalar(self, self._add(op, operands, attrs))

    def pointwise(self, op: str, *operands: Operand) -> Any:
        """On scalars alone, this is Python's arithmetic and gives a scalar."""
        nodes = [self.node(operand) for operand in operands]
        if all(node.rank is None for node in nodes):
            return self.scalar("scalar", operands, op)
        return self.tensor(op, operands, operand_type(POINTWISE[op], nodes))

    def require(self, condition: Operand, message: str) -> None:
        """A call fails with `message` unless the condition holds."""
        self.scalar("require", [condition], message)

    def widened(self, x: Tensor) -> Tensor:
        """A tensor of a half type becomes float32."""
        return self.tensor("cast", [x], torch.float32) if self.node(x).dtype in HALVES else x

    def as_tensor(self, values: Tensor | Number, like: Tensor) -> Tensor:
        """A number becomes a tensor of rank 0, with the type and device of `like`."""
        if isinstance(values, Tensor):
            return values
        model = self.node(like)
        with self.on(model.device):
            return self.tensor("full", [values], model.dtype)

    def apply(self, name: str, *operands: object) -> Any:
        """The method of `Ops` that has this name."""
        return getattr(self._ops, name)(*operands)
