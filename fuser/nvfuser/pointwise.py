"""nvFuser's pointwise ops. A row gives an op's type, and its meaning where that is not torch's."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from concretize.symbolic.operations import COMPARISONS
from fuser.aten import lower
from fuser.builder.values import Tensor
from fuser.definition.ops import DefinitionOps
from fuser.nvfuser.base import BaseOps, op
from fuser.nvfuser.promotion import arithmetic_type, common_type, float_type, kind
from fuser.nvfuser.scalars import ON_HOST
from fuser.nvfuser.values import Operand, TensorView, Val

Typing = Callable[[Sequence[Val]], torch.dtype]


class Row(NamedTuple):
    arity: int
    typing: Typing
    """Gives the type to which the operands are converted."""
    meaning: Callable[..., Tensor] | None = None
    """Takes `fd.ops` and the operands. By default, it is the op of the same name there."""
    takes_numbers: bool = True
    """If not, each scalar becomes a tensor first."""


def _of_first(operands: Sequence[Val]) -> torch.dtype:
    return operands[0].type


def _truth(operands: Sequence[Val]) -> torch.dtype:
    return torch.bool


def _div(ops: DefinitionOps, a: Any, b: Any) -> Any:
    is_whole = kind(ops.recorder.node(a).dtype) < 2
    return ops.div(a, b, rounding_mode="trunc" if is_whole else None)


def _pow(ops: DefinitionOps, base: Any, exponent: Any) -> Any:
    if type(exponent) is float:  # a square or a root is cheaper than a power
        return lower(ops, torch.ops.aten.pow.Tensor_Scalar, (base, exponent), {})
    return ops.pow(base, exponent)


def _logical_right_shift(ops: DefinitionOps, x: Tensor, count: Tensor) -> Tensor:
    """After one step the sign bit can be cleared, and the rest of the shift brings in zeros."""
    if kind(x.dtype) != 1:
        raise ops.recorder.refuse("logical_right_shift: its operands must be integers")
    return ops.where(count == 0, x, ((x >> 1) & torch.iinfo(x.dtype).max) >> (count - 1))


def _clamp(ops: DefinitionOps, x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    clamped: Tensor = ops.minimum(ops.maximum(x, low), high)
    return clamped


def _rows(arity: int, typing: Typing, names: str, takes_numbers: bool = True) -> dict[str, Row]:
    return dict.fromkeys(names.split(), Row(arity, typing, None, takes_numbers))


ROWS = {
    **_rows(1, _of_first, "abs ceil floor frac relu round sign silu trunc bitwise_not"),
    **_rows(1, _of_first, "set isfinite isinf isnan isreal imag"),
    **_rows(1, arithmetic_type, "neg signbit"),
    **_rows(1, float_type, "acos acosh asin asinh atan atanh cos cosh sin sinh tan tanh"),
    **_rows(1, float_type, "exp exp2 expm1 log log10 log1p log2 erf erfc erfinv lgamma"),
    **_rows(1, float_type, "reciprocal rsqrt sigmoid sqrt"),
    **_rows(1, _truth, "logical_not"),
    "segment_set": Row(1, _of_first, lambda ops, x: ops.set(x)),
    "real": Row(1, _of_first, lambda ops, x: ops.real(x) if x.dtype.is_complex else ops.set(x)),
    "isposinf": Row(1, _of_first, lambda ops, x: ops.isinf(x) & (x > 0)),
    "isneginf": Row(1, _of_first, lambda ops, x: ops.isinf(x) & (x < 0)),
    "erfcinv": Row(1, float_type, lambda ops, x: ops.ndtri(x / 2) * -math.sqrt(0.5)),
    **_rows(2, arithmetic_type, "add sub mul fmod remainder minimum maximum"),
    **_rows(2, arithmetic_type, " ".join(COMPARISONS)),
    **_rows(2, arithmetic_type, "bitwise_and bitwise_or bitwise_xor"),
    **_rows(2, arithmetic_type, "bitwise_left_shift bitwise_right_shift"),
    **_rows(2, arithmetic_type, "gcd nextafter complex", takes_numbers=False),
    **_rows(2, float_type, "truediv atan2"),
    **_rows(2, _truth, "logical_and logical_or"),
    "div": Row(2, arithmetic_type, _div),
    "mod": Row(2, arithmetic_type, lambda ops, a, b: ops.fmod(a, b)),
    "pow": Row(2, arithmetic_type, _pow),
    "logical_right_shift": Row(2, arithmetic_type, _logical_right_shift, False),
    "lerp": Row(3, arithmetic_type, None, False),
    "threshold": Row(3, _of_first, lambda ops, x, t, value: ops.where(x <= t, value, x), False),
    "addcmul": Row(
        4, lambda x: arithmetic_type(x[:3]), lambda ops, x, a, b, scale: x + a * (b * scale), False
    ),
}
_CLAMP = Row(3, _of_first, _clamp, False)
_ON_BOOLS = {
    **{f"bitwise_{name}": f"logical_{name}" for name in ("and", "or", "not")},
    "bitwise_xor": "ne",
}
_TESTS = {*COMPARISONS, "signbit"}


class PointwiseOps(BaseOps):
    """Besides the methods here, there is one for each of `ROWS`."""

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Callable[..., Any]: ...

    def _result(self, held: Tensor, operands: Sequence[Val]) -> Val:
        has_tensor = any(x.is_tensor() for x in operands)
        return self.as_value(held) if has_tensor else Val(self, held, held.dtype)

    def _apply(self, name: str, row: Row, given: Sequence[Operand]) -> Val:
        if len(given) != row.arity:
            raise self.refuse(f"{name} takes {row.arity} operands, not {len(given)}")
        operands = [self.val(x) for x in given]
        dtype = row.typing(operands)
        name = _ON_BOOLS.get(name, name) if dtype is torch.bool else name
        held = [self.converted(x, dtype) for x in operands]
        has_tensor = any(isinstance(x, Tensor) for x in held)
        if not has_tensor and name in ON_HOST[kind(dtype)]:
            number = ON_HOST[kind(dtype)][name](self.core, *map(self.recorder.value, held))
            return Val(self, number, torch.bool if name in _TESTS else dtype)
        if dtype.is_complex or not (has_tensor and row.takes_numbers):
            held = [self.as_tensor(x, dtype) for x in operands]
        if row.meaning and not (dtype.is_complex and name in ("div", "pow")):
            return self._result(row.meaning(self.core, *held), operands)
        return self._result(self.method({"truediv": "div"}.get(name, name), dtype)(*held), operands)

    @op
    def cast(self, arg: Operand, dtype: torch.dtype) -> Val:
        held = self.converted(arg, self.checked_type(dtype))
        if not isinstance(arg, TensorView):
            if dtype.is_floating_point and dtype.itemsize < 4:  # which the host cannot round to
                held = self.as_tensor(arg, dtype)
            elif type(held) is int:
                held = torch.tensor(held).to(dtype).item()
            return Val(self, held, dtype)
        return self.as_value(self.core.set(held) if held is arg.held else held)

    @op
    def where(self, condition: Operand, a: Operand, b: Operand, /) -> Val:
        """Unlike arithmetic, it keeps a half type."""
        operands = test, *choices = [self.val(x) for x in (condition, a, b)]
        if test.type is not torch.bool:
            raise self.refuse(f"where: the condition must be bool, but is {test.type}")
        dtype = common_type(choices)
        if not dtype.is_complex and not any(isinstance(x.held, Tensor) for x in operands):
            picks = (self.converted(x, dtype) for x in choices)
            return Val(self, self.core.where(test.held, *picks), dtype)
        tensors = (self.as_tensor(x, dtype) for x in choices)
        return self._result(
            self.method("where", dtype)(self.as_tensor(test, torch.bool), *tensors), operands
        )

    @op
    def clamp(self, arg: Operand, low: Operand | None, high: Operand | None, /) -> Val:
        """The bounds are converted to the type of `arg`."""
        bounds = (arg if bound is None else bound for bound in (low, high))
        if high is None:  # the raised value may pass `arg`
            return self._apply("maximum", Row(2, _of_first, None, False), [arg, next(bounds)])
        return self._apply("clamp", _CLAMP, [arg, *bounds])


def _method(name: str) -> Callable[..., Val]:
    def method(self: PointwiseOps, *operands: Operand) -> Val:
        return self._apply(name, ROWS[name], operands)

    return op(method, name)


for _name in ROWS:
    setattr(PointwiseOps, _name, _method(_name))
