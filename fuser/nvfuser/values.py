"""The values of an nvFuser definition."""

from numbers import Number
from typing import Any

import torch

from concretize.graph.ir import dtype_name

NUMBER_TYPES: dict[type, torch.dtype] = {
    bool: torch.bool,
    int: torch.int64,
    float: torch.float64,
    complex: torch.complex128,
}


class Val:
    """A scalar, or as a `TensorView` a tensor.

    A scalar has a type of its own, which takes part in promotion. What it holds is a Python
    constant, a `Scalar`, or where the host cannot compute it, a `Tensor` of rank 0.
    """

    def __init__(self, ops: Any, held: Any, dtype: torch.dtype) -> None:
        self.ops, self.held, self.type = ops, held, dtype
        self.name = ""
        """What the transcript calls it."""

    def is_tensor(self) -> bool:
        return isinstance(self, TensorView)

    def __bool__(self) -> bool:
        raise self.ops.refuse("this value is not known until the call, so Python cannot test it")

    def __eq__(self, other: object) -> bool:
        """As in nvFuser, a value equals only itself. Against a number, that is a mistake."""
        if isinstance(other, Number):
            raise self.ops.refuse("`==` and `!=` record no op. Use `fd.ops.eq` or `fd.ops.ne`")
        return self is other

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name}: {dtype_name(self.type)})"


class TensorView(Val):
    def __init__(self, ops: Any, held: Any) -> None:
        super().__init__(ops, held, held.dtype)
        self.is_reduction = False
        """nvFuser keeps a reduction's axes on its result, which so never promotes as rank 0."""

    @property
    def ndim(self) -> int:
        return int(self.held.ndim)

    def dtype(self) -> torch.dtype:
        return self.type

    def size(self, dim: int) -> Val:
        size: Val = self.ops.size(self, dim)
        return size

    def shape(self) -> list[Val]:
        return [self.size(axis) for axis in range(self.ndim)]


Operand = Val | bool | int | float | complex
Extent = Val | int
