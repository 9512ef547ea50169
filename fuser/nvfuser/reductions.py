"""nvFuser's reductions, scans and sorts."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fuser.builder.values import Tensor
from fuser.nvfuser.base import BaseOps, op
from fuser.nvfuser.promotion import kind, widened
from fuser.nvfuser.values import Extent, Operand, TensorView, Val

Dims = int | Sequence[int]
_REDUCTIONS = {"sum": "sum", "prod": "prod", "max": "amax", "min": "amin"}
_SCANS = {"cumsum": "add", "cumprod": "mul", "cummax": "maximum", "cummin": "minimum"}
"""Each with the op that it repeats."""


class ReductionOps(BaseOps):
    def _axes(self, arg: TensorView, dims: Dims | None) -> list[int]:
        x = self.tensor(arg, "the operand of a reduction")
        if isinstance(dims, bool):
            raise self.refuse(f"`dims` must be an axis or a list of axes, but is {dims}")
        if isinstance(dims, Val):
            raise self.refuse("`dims` must be constant. Two values are compared by `maximum`")
        if isinstance(dims, Sequence) and not dims and x.ndim:
            raise self.refuse("`dims` is empty. To reduce every axis, leave it out")
        return list(self.recorder.axes(x, dims))

    def _reduced(self, result: Tensor, arg: TensorView) -> TensorView:
        view = self.as_value(result)
        view.is_reduction = bool(arg.ndim)
        return view

    def _in_floats(self, arg: TensorView) -> Tensor:
        """nvFuser's mean divides by a `Double`."""
        return self.retyped(arg.held, widened(arg.type) if kind(arg.type) > 1 else torch.float64)

    @op
    def var(
        self, arg: TensorView, dims: Dims, correction: int = 1, keepdim: bool = False
    ) -> TensorView:
        return self.as_value(
            self.core.var(self._in_floats(arg), self._axes(arg, dims), correction, keepdim)
        )

    @op
    def var_mean(
        self, arg: TensorView, dims: Dims, correction: int = 1, keepdim: bool = False
    ) -> tuple[TensorView, TensorView]:
        x, axes = self._in_floats(arg), self._axes(arg, dims)
        variance, mean = self.core.var_mean(x, axes, correction, keepdim)
        return self.as_value(variance), self._reduced(mean, arg)

    @op
    def welford(self, arg: TensorView, dims: Dims) -> tuple[TensorView, ...]:
        """The mean, the sum of the squared deviations from it, and the count."""
        core, axes = self.core, self._axes(arg, dims)
        variance, mean = core.var_mean(self.recorder.widened(arg.held), axes, 0)
        count = math.prod(arg.held.size(axis) for axis in axes)
        sums = [core.cast(x, arg.type) for x in (mean, variance * count)]
        return tuple(self._reduced(x, arg) for x in (*sums, core.full(mean.shape, count)))

    @op
    def argsort(
        self, arg: TensorView, dim: int, descending: bool = False, stable: bool = False
    ) -> TensorView:
        return self.as_value(
            self.core.argsort(arg.held, dim=dim, descending=descending, stable=stable)
        )

    @op
    def topk(
        self, arg: TensorView, k: Extent, dim: int = -1, largest: bool = True, sorted: bool = False
    ) -> tuple[TensorView, ...]:
        return tuple(
            map(self.as_value, self.core.topk(arg.held, self.number(k), dim, largest, sorted))
        )


def _reduction(name: str) -> Callable[..., TensorView]:
    def reduce(
        self: ReductionOps,
        arg: TensorView,
        dims: Sequence[int],
        keepdim: bool = False,
        dtype: torch.dtype | None = None,
    ) -> TensorView:
        x = arg.held if dtype is None else self.retyped(arg.held, self.checked_type(dtype))
        result = self.method(_REDUCTIONS[name], x.dtype)(x, dims, keepdim)
        return self._reduced(self.retyped(result, dtype or result.dtype), arg)

    recorded = op(reduce, name)

    def in_any_form(self: ReductionOps, arg: TensorView, *rest: Any, **named: Any) -> TensorView:
        """`(arg, dtype)` reduces every axis. Older scripts call `dims` `axes`."""
        if len(rest) == 1 and isinstance(rest[0], torch.dtype):
            named["dtype"], rest = rest[0], ()
        given = [*rest[:1], *(named.pop(key) for key in ("dims", "dim", "axes") if key in named)]
        if len(given) > 1:
            raise self.refuse(f"{name}: its axes are given twice")
        return recorded(self, arg, self._axes(arg, (*given, None)[0]), *rest[1:], **named)

    return in_any_form


def _scan(name: str) -> Callable[..., TensorView]:
    def scan(
        self: ReductionOps, arg: TensorView, dim: int, init: Operand | None = None
    ) -> TensorView:
        """It keeps the type, and gives no positions."""
        result = getattr(self.core, name)(arg.held, dim)
        running = result if isinstance(result, Tensor) else result[0]
        if init is not None:
            running = getattr(self.core, _SCANS[name])(running, self.as_tensor(init, arg.type))
        return self.as_value(self.retyped(running, arg.type))

    return op(scan, name)


for _name in _REDUCTIONS:
    setattr(ReductionOps, _name, _reduction(_name))
for _name in _SCANS:
    setattr(ReductionOps, _name, _scan(_name))
