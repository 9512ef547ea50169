"""`fd.ops`: arithmetic and reductions, under torch's names, on top of the other ops."""

import math
from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any, Protocol, overload

import torch

from concretize.graph.ir import HALVES, INTEGERS
from concretize.graph.leniency import CLAMP_IGNORES_FAR_BOUNDS
from concretize.graph.ops import REDUCTIONS
from concretize.graph.pointwise import OF_TORCH, POINTWISE
from concretize.graph.promotion import result_type
from fuser.builder.indexing import IndexingOps
from fuser.builder.recorder import Dims
from fuser.builder.values import GraphValue, Number, Operand, Scalar, Tensor

_ALIASES = {"true_divide": "div", "truediv": "div", "mod": "remainder", "negative": "neg"}
_DIVISIONS = {None: "div", "trunc": "trunc_div", "floor": "floor_divide"}
_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}


class _Pointwise(Protocol):
    """With any tensor among its operands, it gives a tensor."""

    @overload
    def __call__(self, a: Tensor, /, *others: Operand) -> Tensor: ...

    @overload
    def __call__(self, a: Operand, b: Tensor, /) -> Tensor: ...

    @overload
    def __call__(self, *operands: Number) -> Scalar: ...


class Ops(IndexingOps):
    """Besides the methods here, there is one for each row of the pointwise table."""

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> _Pointwise: ...

    def _with_alpha(self, op: str, a: Operand, b: Operand, alpha: Number) -> Any:
        """`alpha` scales in the result's type, and takes no part in choosing it."""
        if type(alpha) is int and alpha == 1:
            return self.recorder.pointwise(op, a, b)
        if not isinstance(a, Tensor) and not isinstance(b, Tensor):
            return self.recorder.pointwise(op, a, self.recorder.pointwise("mul", b, alpha))
        dtype = result_type([self.recorder.node(a), self.recorder.node(b)])
        if self.recorder.node(alpha).dtype.is_floating_point and not dtype.is_floating_point:
            raise self.recorder.refuse(
                f"{op}: `alpha` cannot be a float where the operands are not"
            )
        if dtype is torch.bool:
            return self.recorder.pointwise(op, a, self.recorder.pointwise("logical_and", b, alpha))
        a, b = (
            self.recorder.widened(self.cast(x, dtype)) if isinstance(x, Tensor) else x
            for x in (a, b)
        )
        scaled = self.recorder.pointwise("mul", b, alpha)
        return self.cast(self.recorder.pointwise(op, a, scaled), dtype)

    def add(self, a: Operand, b: Operand, *, alpha: Number = 1) -> Any:
        return self._with_alpha("add", a, b, alpha)

    def sub(self, a: Operand, b: Operand, *, alpha: Number = 1) -> Any:
        return self._with_alpha("sub", a, b, alpha)

    def div(self, a: Operand, b: Operand, *, rounding_mode: str | None = None) -> Any:
        if rounding_mode not in _DIVISIONS:
            raise self.recorder.refuse(
                f"`rounding_mode` is {rounding_mode!r}, not 'trunc' or 'floor'"
            )
        return self.recorder.pointwise(_DIVISIONS[rounding_mode], a, b)

    def pow(self, base: Operand, exponent: Operand) -> Any:
        node = self.recorder.node(base)
        is_integer = node.rank is None and node.dtype is torch.int64
        if is_integer and type(exponent) is int and 0 <= exponent <= 8:  # so that it can be a size
            return math.prod([base] * exponent, start=self.recorder.value(1))
        result = self.recorder.pointwise("pow", base, exponent)
        fresh_layout = node.rank is None and isinstance(result, Tensor)
        return self.contiguous(result) if fresh_layout else result

    @overload
    def where(self, condition: Tensor, a: Operand, b: Operand) -> Tensor: ...

    @overload
    def where(self, condition: Number, a: Number, b: Number) -> Scalar: ...

    @overload
    def where(self, condition: Operand, a: Operand, b: Operand) -> Any: ...

    def where(self, condition: Operand, a: Operand, b: Operand) -> Any:
        return self.recorder.pointwise("where", condition, a, b)

    def masked_fill(self, x: Tensor, mask: Tensor, value: Tensor | Number) -> Tensor:
        if isinstance(value, Tensor):
            fill = self.cast(value, x.dtype)
        else:  # only a single element may overflow a half type
            fill = self.full(x.shape if x.dtype in HALVES else [], value, x.dtype)
        return self.contiguous(self.where(mask, fill, x))

    def _limited(self, op: str, bound: Operand | None, limit: int) -> Operand | None:
        if (
            bound is None
            or isinstance(bound, Tensor)
            or self.recorder.node(bound).dtype is not torch.int64
        ):
            return bound
        return self.recorder.scalar("scalar", [bound, limit], op)

    def clamp(self, x: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
        if min is None and max is None:
            raise self.recorder.refuse("clamp: `min` and `max` cannot both be None")
        if isinstance(x, Tensor) and min is not None and max is not None:
            x = self.cast(
                x, result_type([self.recorder.node(operand) for operand in (x, min, max)])
            )
        if CLAMP_IGNORES_FAR_BOUNDS and self.recorder.node(x).dtype in INTEGERS:
            limits = torch.iinfo(self.recorder.node(x).dtype)
            min = self._limited("maximum", min, limits.min)
            max = self._limited("minimum", max, limits.max)
        raised = x if min is None else self.maximum(x, min)
        return raised if max is None else self.minimum(raised, max)

    def gelu(self, x: Tensor, approximate: str = "none") -> Tensor:
        if approximate not in _GELUS:
            raise self.recorder.refuse(f"`approximate` is {approximate!r}, not 'none' or 'tanh'")
        result: Tensor = self.recorder.pointwise(_GELUS[approximate], x)
        return result

    def leaky_relu(self, x: Tensor, negative_slope: Number = 0.01) -> Tensor:
        return self.where(x > 0, x, x * negative_slope)

    def softplus(self, x: Tensor, beta: Number = 1, threshold: Number = 20) -> Tensor:
        wide = self.recorder.widened(x)
        scaled = wide * beta
        soft = self.log1p(self.exp(scaled)) / beta
        return self.cast(self.where(scaled > threshold, wide, soft), x.dtype)

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        return self.recorder.tensor("matmul", [a, b])

    def addmm(self, bias: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return self.recorder.tensor("matmul", [a, b, bias])

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        columns = self.transpose(weight, 0, -1)
        if bias is None:
            return self.matmul(x, columns)
        if (
            self.recorder.node(x).dtype in HALVES
            and x.ndim
            and columns.ndim == 2
            and self.recorder.rank(bias) < 2
        ):
            # The product must not be rounded before the bias is added.
            *leading, inner = x.shape
            rows = self.addmm(bias, self.reshape(x, [math.prod(leading), inner]), columns)
            return self.reshape(rows, [*leading, rows.size(1)])
        return self.matmul(x, columns) + bias

    def _reduce(
        self, op: str, x: Tensor, dims: Dims, keepdim: bool, dtype: torch.dtype | None = None
    ) -> Tensor:
        if isinstance(keepdim, torch.dtype):
            raise self.recorder.refuse(f"{op}: `keepdim` is given {keepdim}. Write `dtype=`")
        operand = self.cast(x, dtype) if dtype else x
        result = self.recorder.tensor(op, [operand], self.recorder.axes(x, dims), bool(keepdim))
        return self.cast(result, dtype or result.dtype)

    def sum(
        self, x: Tensor, dims: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None
    ) -> Tensor:
        return self._reduce("sum", x, dims, keepdim, dtype)

    def prod(
        self, x: Tensor, dims: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None
    ) -> Tensor:
        return self._reduce("prod", x, dims, keepdim, dtype)

    def mean(
        self, x: Tensor, dims: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None
    ) -> Tensor:
        return self._reduce("mean", x, dims, keepdim, dtype)

    def amax(self, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
        return self._reduce("amax", x, dims, keepdim)

    def amin(self, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
        return self._reduce("amin", x, dims, keepdim)

    def max(
        self, x: Tensor, dims: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None
    ) -> Tensor:
        """nvFuser's name for `amax`."""
        return self._reduce("amax", x, dims, keepdim, dtype)

    def min(
        self, x: Tensor, dims: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None
    ) -> Tensor:
        """nvFuser's name for `amin`."""
        return self._reduce("amin", x, dims, keepdim, dtype)

    def argmax(self, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
        return self._reduce("argmax", x, dims, keepdim)

    def argmin(self, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
        return self._reduce("argmin", x, dims, keepdim)

    def any(self, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
        return self._reduce("any", x, dims, keepdim)

    def all(self, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
        return self._reduce("all", x, dims, keepdim)

    def var(
        self, x: Tensor, dims: Dims = None, correction: Number = 1, keepdim: bool = False
    ) -> Tensor:
        return self.recorder.tensor(
            "var", [x, correction], self.recorder.axes(x, dims), bool(keepdim)
        )

    def std(
        self, x: Tensor, dims: Dims = None, correction: Number = 1, keepdim: bool = False
    ) -> Tensor:
        return self.recorder.tensor(
            "std", [x, correction], self.recorder.axes(x, dims), bool(keepdim)
        )

    def var_mean(
        self, x: Tensor, dims: Dims = None, correction: Number = 1, keepdim: bool = False
    ) -> tuple[Tensor, Tensor]:
        return self.var(x, dims, correction, keepdim), self.mean(x, dims, keepdim)

    def softmax(self, x: Tensor, dim: Dims, dtype: torch.dtype | None = None) -> Tensor:
        return self.recorder.tensor(
            "softmax", [self.cast(x, dtype) if dtype else x], self.recorder.axes(x, dim)
        )

    def log_softmax(self, x: Tensor, dim: Dims, dtype: torch.dtype | None = None) -> Tensor:
        operand = self.cast(x, dtype) if dtype else x
        return self.recorder.tensor("log_softmax", [operand], self.recorder.axes(x, dim))

    def cumsum(self, x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
        result = self.recorder.tensor(
            "cumsum", [self.cast(x, dtype) if dtype else x], self.recorder.axes(x, dim)
        )
        return self.cast(result, dtype or result.dtype)


def _with_other_names(method: Callable[..., object]) -> Callable[..., object]:
    """A reduction's axes are `dim` in torch, `dims` in nvFuser, and `axes` in its older scripts."""

    @wraps(method)
    def reduce(self: Ops, *operands: object, **named: object) -> object:
        for other in ("dim", "axes"):
            if other in named and "dims" not in named:
                named["dims"] = named.pop(other)
        return method(self, *operands, **named)

    return reduce


for _name in (*REDUCTIONS, "max", "min", "var_mean"):
    setattr(Ops, _name, _with_other_names(getattr(Ops, _name)))


def _pointwise_method(op: str) -> Callable[..., GraphValue]:
    def method(self: Ops, *operands: Operand) -> GraphValue:
        if len(operands) != POINTWISE[op].arity:
            raise self.recorder.refuse(
                f"{op} takes {POINTWISE[op].arity} operands, not {len(operands)}"
            )
        result: GraphValue = self.recorder.pointwise(op, *operands)
        return result

    method.__name__ = op
    return method


for _name, _op in ({name: name for name in OF_TORCH} | _ALIASES).items():
    if _name not in vars(Ops) and _name not in ("trunc_div", "gelu_tanh"):
        setattr(Ops, _name, _pointwise_method(_op))
