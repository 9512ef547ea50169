"""The symbolic tensors and scalars that stand for the nodes of a graph while it is built."""

from collections.abc import Callable
from types import EllipsisType
from typing import Any, NoReturn, Protocol, Self, TypeVar, overload

import torch

from concretize.errors import DefinitionError
from concretize.graph.ir import Node, dtype_name


class Owner(Protocol):
    """What a value needs of the `Recorder` that made it."""

    nodes: list[Node]

    def node(self, operand: "Operand") -> Node: ...

    def refuse(self, message: str) -> DefinitionError: ...

    def apply(self, name: str, *operands: object) -> Any: ...


V = TypeVar("V", bound="GraphValue")


def _apply(op: str, owner: Owner, *operands: "Operand") -> Any:
    if op in _LOGICAL and all(owner.node(x).dtype is torch.bool for x in operands):
        op = _LOGICAL[op]
    return owner.apply(op, *operands)


def _unary(op: str) -> Callable[[V], V]:
    return lambda self: _apply(op, self.owner, self)


def _operator(op: str, reflected: bool = False) -> "Callable[[V, V | Number], V]":
    """With a tensor on either side, it gives a tensor."""
    if reflected:
        return lambda self, other: _apply(op, self.owner, other, self)
    return lambda self, other: _apply(op, self.owner, self, other)


_LOGICAL = {"bitwise_and": "logical_and", "bitwise_or": "logical_or", "bitwise_not": "logical_not"}


class GraphValue:
    """A node of a graph, with Python's operators."""

    __slots__ = ("owner", "position")
    __array_ufunc__ = None  # so that a NumPy number on the left defers to the reflected operator

    def __init__(self, owner: Owner, position: int) -> None:
        self.owner = owner
        self.position = position

    @property
    def node(self) -> Node:
        return self.owner.nodes[self.position]

    @property
    def dtype(self) -> torch.dtype:
        return self.node.dtype

    def __bool__(self) -> NoReturn:
        raise self.owner.refuse("this value is not known until the call, so Python cannot test it")

    def __hash__(self) -> int:
        return id(self)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __and__, __rand__ = _operator("bitwise_and"), _operator("bitwise_and", True)
    __or__, __ror__ = _operator("bitwise_or"), _operator("bitwise_or", True)
    __xor__, __rxor__ = _operator("bitwise_xor"), _operator("bitwise_xor", True)
    __lshift__ = _operator("bitwise_left_shift")
    __rlshift__ = _operator("bitwise_left_shift", True)
    __rshift__ = _operator("bitwise_right_shift")
    __rrshift__ = _operator("bitwise_right_shift", True)
    __neg__, __abs__, __invert__ = _unary("neg"), _unary("abs"), _unary("bitwise_not")
    __lt__, __le__ = _operator("lt"), _operator("le")
    __gt__, __ge__ = _operator("gt"), _operator("ge")
    __eq__, __ne__ = _operator("eq"), _operator("ne")  # type: ignore[assignment]

    def __pos__(self) -> Self:
        return self


class Scalar(GraphValue):
    """A Python bool, int or float that arrives with the call, or arithmetic on such."""

    __slots__ = ()

    def __index__(self) -> NoReturn:
        raise self.owner.refuse("this scalar is not known until the call, so it is no Python int")

    def __repr__(self) -> str:
        return f"Scalar({dtype_name(self.dtype)})"


class Sizes(tuple[Scalar, ...]):
    """A shape. torch reads it as `x.shape`, and nvFuser as `x.shape()`."""

    __slots__ = ()

    def __call__(self) -> "Sizes":
        return self


class Tensor(GraphValue):
    """A tensor whose rank and type are known, and whose sizes arrive with the call."""

    __slots__ = ()

    @property
    def ndim(self) -> int:
        return self.node.rank or 0

    @property
    def shape(self) -> Sizes:
        return Sizes(self.size(axis) for axis in range(self.ndim))

    @overload
    def size(self) -> Sizes: ...

    @overload
    def size(self, dim: int) -> Scalar: ...

    def size(self, dim: int | None = None) -> Sizes | Scalar:
        return self.shape if dim is None else self.owner.apply("size", self, dim)

    def __matmul__(self, other: "Tensor") -> "Tensor":
        product: Tensor = self.owner.apply("matmul", self, other)
        return product

    def __getitem__(self, index: "Index | tuple[Index, ...]") -> "Tensor":
        part: Tensor = self.owner.apply("_subscript", self, index)
        return part

    def __iter__(self) -> NoReturn:
        raise self.owner.refuse("a tensor's length is not known until the call")

    def __repr__(self) -> str:
        return f"Tensor({dtype_name(self.dtype)}, rank {self.ndim})"


Integer = Scalar | int
Number = Scalar | bool | int | float
Operand = GraphValue | bool | int | float
Index = Integer | Tensor | slice | EllipsisType | None
