"""The symbolic tensors and scalars that a definition computes with."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from concretize.graph.ir import Node, dtype_name

if TYPE_CHECKING:
    from fuser.definition.recorder import Recorder


def _operator(op: str, reflected: bool = False) -> Callable[..., Any]:
    def method(self: "Value", *others: Any) -> Any:
        operands = (*others, self) if reflected else (self, *others)
        name = op
        if op in _LOGICAL and all(self._ops._node(x).dtype is torch.bool for x in operands):
            name = _LOGICAL[op]
        return getattr(self._ops, name)(*operands)

    return method


_LOGICAL = {"bitwise_and": "logical_and", "bitwise_or": "logical_or", "bitwise_not": "logical_not"}


class Value:
    """A node of a definition, with Python's operators."""

    __slots__ = ("_ops", "_position")
    __array_ufunc__ = None  # so that a NumPy number on the left defers to the reflected operator

    def __init__(self, ops: "Recorder", position: int) -> None:
        self._ops: Any = ops
        self._position = position

    @property
    def _node(self) -> Node:
        node: Node = self._ops._builder.nodes[self._position]
        return node

    @property
    def dtype(self) -> torch.dtype:
        return self._node.dtype

    def __bool__(self) -> NoReturn:
        raise self._ops._refuse("this value is not known until the call, so Python cannot test it")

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
    __neg__, __abs__, __invert__ = _operator("neg"), _operator("abs"), _operator("bitwise_not")
    __lt__, __le__ = _operator("lt"), _operator("le")
    __gt__, __ge__ = _operator("gt"), _operator("ge")
    __eq__, __ne__ = _operator("eq"), _operator("ne")

    def __pos__(self) -> "Value":
        return self


class Scalar(Value):
    """A Python bool, int or float that arrives with the call, or arithmetic on such."""

    __slots__ = ()

    def __index__(self) -> NoReturn:
        raise self._ops._refuse("this scalar is not known until the call, so it is no Python int")

    def __repr__(self) -> str:
        return f"Scalar({dtype_name(self.dtype)})"


class Sizes(tuple[Scalar, ...]):
    """A shape. torch reads it as `x.shape`, and nvFuser as `x.shape()`."""

    __slots__ = ()

    def __call__(self) -> "Sizes":
        return self


class Tensor(Value):
    """A tensor whose rank and type are known, and whose sizes arrive with the call."""

    __slots__ = ()

    @property
    def ndim(self) -> int:
        return self._node.rank or 0

    @property
    def shape(self) -> Sizes:
        return Sizes(self.size(axis) for axis in range(self.ndim))

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self._ops.size(self, dim)

    def __matmul__(self, other: "Tensor") -> Any:
        return self._ops.matmul(self, other)

    def __getitem__(self, index: Any) -> Any:
        return self._ops._subscript(self, index)

    def __iter__(self) -> NoReturn:
        raise self._ops._refuse("a tensor's length is not known until the call")

    def __repr__(self) -> str:
        return f"Tensor({dtype_name(self.dtype)}, rank {self.ndim})"


Integer = Scalar | int
Number = Scalar | bool | int | float
Operand = Value | bool | int | float
