"""Expands the op table's pointwise rows into primitives."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch

from codegen.fuse.draft import Draft, Failure, Mask
from codegen.kernel.ir import Type
from concretize.errors import DivisionError, Source
from concretize.graph.pointwise import POINTWISE, Expansion

_COMPARISONS = ("eq", "ne", "lt", "le")

# Eager takes the same shortcuts, so these also decide the results at infinities and at -0.
_POWERS: dict[float, Expansion] = {
    1: lambda m, x: x,
    2: lambda m, x: x * x,
    3: lambda m, x: x * x * x,
    0.5: lambda m, x: m.sqrt(x),
    -0.5: lambda m, x: m.rsqrt(x),
    -1: lambda m, x: 1 / x,
    -2: lambda m, x: 1 / (x * x),
}


def _exact_inverse(divisor: bool | int | float | None) -> float | None:
    """Of a power of two, where float32 holds both: the product then has the quotient's bits."""
    fraction, exponent = math.frexp(divisor or 0)
    return 1 / divisor if divisor and abs(fraction) == 0.5 and abs(exponent) < 126 else None


def _operator(name: str, reflected: bool = False) -> Callable[..., "DraftElement"]:
    def method(self: "DraftElement", *others: "DraftElement | int | float") -> "DraftElement":
        return self.emitter.apply(name, *((*others, self) if reflected else (self, *others)))

    return method


class DraftElement:
    """A value of a draft, with Python's operators."""

    __slots__ = ("emitter", "value")

    def __init__(self, emitter: "DraftEmitter", value: int) -> None:
        self.emitter, self.value = emitter, value

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __and__, __or__ = _operator("bitwise_and"), _operator("bitwise_or")
    __xor__, __invert__ = _operator("bitwise_xor"), _operator("bitwise_not")
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("lt", "le", "gt", "ge"))
    __eq__, __ne__ = _operator("eq"), _operator("ne")  # type: ignore[assignment]
    __neg__ = _operator("neg")


class DraftEmitter:
    """The `m` of an expansion. Python numbers take the type of the op's operands."""

    def __init__(self, draft: Draft, dtype: torch.dtype, mask: Mask, source: Source) -> None:
        self.draft, self.dtype, self.mask, self.source = draft, dtype, mask, source
        self.type = Type.of(dtype)

    def __getattr__(self, name: str) -> Callable[..., DraftElement]:
        return partial(self.apply, name)

    def _element(self, operand: DraftElement | int | float) -> DraftElement:
        if isinstance(operand, DraftElement):
            return operand
        return DraftElement(self, self.draft.const(operand, self.type.computed))

    def primitive(self, name: str, *operands: DraftElement | int | float) -> DraftElement:
        values = [self._element(operand).value for operand in operands]
        if name == "div" and (inverse := _exact_inverse(self.draft.literal(values[1]))):
            name, values[1] = "mul", self.draft.const(inverse, self.draft.type(values[1]))
        type = Type.BOOL if name in _COMPARISONS else self.draft.type(values[-1])
        return DraftElement(self, self.draft.add(name, type, *values))

    def apply(self, name: str, *operands: DraftElement | int | float) -> DraftElement:
        expansion = POINTWISE[name].expansion
        if expansion is None:
            return self.primitive(name, *operands)
        return self._element(expansion(self, *map(self._element, operands)))

    def rounded(self, x: DraftElement) -> DraftElement:
        return DraftElement(self, self.draft.narrow(x.value, self.type))

    def check_divisor(self, divisor: DraftElement) -> None:
        if not self.draft.literal(divisor.value):
            failure = Failure(
                DivisionError, "ZeroDivisionError: integer division by 0", self.source
            )
            self.draft.check((divisor != 0).value, self.mask, failure)

    def expand(self, name: str, values: Sequence[int]) -> int:
        return self.apply(name, *(DraftElement(self, value) for value in values)).value

    def raise_to_number(self, values: Sequence[int], literal: float | None, is_float: bool) -> int:
        """`pow` whose exponent is a Python number, which is `literal` if it is a constant."""
        x, exponent = (DraftElement(self, value) for value in values)
        takes_roots = is_float and self.dtype is not torch.float16  # as eager's CPU kernels do
        if literal in _POWERS and (takes_roots or abs(literal) != 0.5):
            return self._element(_POWERS[literal](self, x)).value
        power = self.pow(x, exponent)
        if literal is None and takes_roots:
            root = self.where(x == 0, self.copysign(power, x), self.where(x < 0, math.nan, power))
            power = self.where(self.abs(exponent) == 0.5, root, power)
        return power.value
