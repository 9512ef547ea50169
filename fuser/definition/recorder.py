"""Turns the values and Python numbers that a user passes into nodes of a graph."""

import numbers
import operator
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from concretize.errors import DefinitionError, OutOfRangeError, Source, located
from concretize.graph.builder import GraphBuilder
from concretize.graph.ir import Device, Node
from concretize.graph.pointwise import POINTWISE
from concretize.graph.promotion import operand_type
from fuser.definition.source import users_line
from fuser.definition.values import Operand, Scalar, Tensor, Value

Dims = int | Sequence[int] | None


class Recorder:
    """The base of `fd.ops`."""

    def __init__(self) -> None:
        self._builder = GraphBuilder()
        self._open = True
        self._source: Source | None = None
        """A front end that knows the user's line better than the stack does sets this."""
        self._device: Device = None
        """Where an op puts its result, unless its operands decide that."""

    @contextmanager
    def _on(self, device: Device) -> Iterator[None]:
        before, self._device = self._device, device
        try:
            yield
        finally:
            self._device = before

    def _line(self) -> Source:
        return self._source or users_line()

    def _refuse(self, message: str) -> DefinitionError:
        return DefinitionError(located(message + ".", self._line()))

    def _check_open(self) -> None:
        if not self._open:
            raise self._refuse("this fusion's `with` block has ended, so it cannot be changed")

    def _position(self, operand: Any) -> int:
        if isinstance(operand, Value):
            if operand._ops is not self:
                raise self._refuse("this value belongs to another fusion")
            return operand._position
        if operand is None or isinstance(operand, bool):
            return self._builder.constant(operand)
        if isinstance(operand, numbers.Integral):
            return self._builder.constant(int(operand))
        if isinstance(operand, numbers.Real):
            return self._builder.constant(float(operand))
        kind = f"{type(operand).__module__}.{type(operand).__name__}"
        raise self._refuse(f"expected a value of this fusion or a number, but got {kind}")

    def _node(self, operand: Any) -> Node:
        return self._builder.nodes[self._position(operand)]

    def _wrap(self, position: int) -> Any:
        kind = Scalar if self._builder.nodes[position].rank is None else Tensor
        return kind(self, position)

    def _add(self, op: str, operands: Iterable[Any], *attrs: Any) -> Any:
        self._check_open()
        args = [self._position(operand) for operand in operands]
        return self._wrap(self._builder.add(op, args, attrs, self._line(), self._device))

    def _pointwise(self, op: str, *operands: Operand) -> Any:
        """On scalars alone, this is Python's arithmetic and gives a scalar."""
        nodes = [self._node(operand) for operand in operands]
        if all(node.rank is None for node in nodes):
            return self._add("scalar", operands, op)
        return self._add(op, operands, operand_type(POINTWISE[op], nodes))

    def _rank(self, x: Tensor) -> int:
        rank = self._node(x).rank
        if rank is None:
            raise self._refuse("expected a tensor, but got a scalar")
        return rank

    def _list(self, items: Any, what: str) -> list[Any]:
        if isinstance(items, Value) or not isinstance(items, Iterable):
            raise self._refuse(f"`{what}` must be a list, but is {type(items).__name__}")
        return list(items)

    def _axis(self, dim: int, rank: int) -> int:
        if not isinstance(dim, numbers.Integral):
            raise self._refuse(f"an axis must be a Python int, but is {type(dim).__name__}")
        if not -rank <= dim < rank:
            message = f"axis {dim} is out of range for a tensor of rank {rank}."
            raise OutOfRangeError(located(message, self._line()))
        return operator.index(dim) % rank

    def _axes(self, x: Tensor, dims: Dims) -> tuple[int, ...]:
        """As in torch, no axes means all, and a tensor of rank 0 takes the axes 0 and -1."""
        rank = self._rank(x)
        listed = [] if dims is None else list(dims) if isinstance(dims, Iterable) else [dims]
        axes = sorted(self._axis(dim, max(rank, 1)) for dim in listed)
        return tuple(axes if axes and rank else range(rank))
