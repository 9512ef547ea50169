"""LLVM values with Python's operators, so that the math functions read as formulas."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from codegen.cpu.llvm import Function, Operand, Register


class Format(NamedTuple):
    """A binary floating-point format."""

    fraction: int
    """The number of stored significand bits."""
    bias: int

    @property
    def rounder(self) -> float:
        """Adding this rounds a number to an integer, and leaves it in the sum's low bits."""
        return 1.5 * 2.0**self.fraction


_FORMATS = {"float": Format(23, 127), "double": Format(52, 1023)}
_SAME_WIDTH = {"float": "i32", "double": "i64", "i32": "float", "i64": "double"}


@dataclass(frozen=True, slots=True)
class Formula:
    """A scalar or a vector. Comparisons are for floats, and are false where either is NaN."""

    f: Function
    value: Register

    @property
    def element(self) -> str:
        return self.value.element

    @property
    def format(self) -> Format:
        return _FORMATS[self.element]

    def __add__(self, other: Formula | float) -> Formula:
        return Formula(self.f, self.f.add(self.value, _operand(other)))

    def __sub__(self, other: Formula | float) -> Formula:
        return Formula(self.f, self.f.sub(self.value, _operand(other)))

    def __rsub__(self, other: float) -> Formula:
        return Formula(self.f, self.f.sub(other, self.value))

    def __mul__(self, other: Formula | float) -> Formula:
        return Formula(self.f, self.f.mul(self.value, _operand(other)))

    def __truediv__(self, other: Formula | float) -> Formula:
        return self._binary("fdiv", other)

    def __rtruediv__(self, other: float) -> Formula:
        return Formula(self.f, self.f.binary("fdiv", other, self.value))

    def __neg__(self) -> Formula:
        return Formula(self.f, self.f.emit(self.element, self.value.lanes, f"fneg {self.value}"))

    def __abs__(self) -> Formula:
        return self.intrinsic("fabs")

    def __and__(self, other: Formula | int) -> Formula:
        return self._binary("and", other)

    def __or__(self, other: Formula | int) -> Formula:
        return self._binary("or", other)

    def __xor__(self, other: Formula | int) -> Formula:
        return self._binary("xor", other)

    def __lshift__(self, count: int) -> Formula:
        return self._binary("shl", count)

    def __rshift__(self, count: int) -> Formula:
        return self._binary("lshr", count)

    def __lt__(self, other: Formula | float) -> Formula:
        return self.compare("olt", other)

    def __gt__(self, other: Formula | float) -> Formula:
        return self.compare("ogt", other)

    def _binary(self, opcode: str, other: Formula | float) -> Formula:
        return Formula(self.f, self.f.binary(opcode, self.value, _operand(other)))

    def compare(self, predicate: str, other: Formula | float) -> Formula:
        return Formula(self.f, self.f.compare(predicate, self.value, _operand(other)))

    def equals(self, other: Formula | float) -> Formula:
        return self.compare("oeq", other)

    def intrinsic(self, name: str, *others: Formula | float) -> Formula:
        return Formula(self.f, self.f.intrinsic(name, self.value, *map(_operand, others)))

    def convert(self, opcode: str, element: str) -> Formula:
        return Formula(self.f, self.f.convert(opcode, self.value, element))

    def bitcast(self) -> Formula:
        """A float's bits as an integer, or the reverse."""
        return self.convert("bitcast", _SAME_WIDTH[self.element])

    def widen(self) -> Formula:
        return self.convert("fpext", "double")

    def narrow(self) -> Formula:
        return self.convert("fptrunc", "float")

    def signbit(self) -> Formula:
        return self.bitcast().compare("slt", 0)

    def with_sign_of(self, other: Formula) -> Formula:
        return self.intrinsic("copysign", other)

    def at_least(self, low: float) -> Formula:
        """Keeps NaN, and is one instruction on x86, which `llvm.maximum` is not."""
        return self.where(self < low, low)

    def at_most(self, high: float) -> Formula:
        return self.where(self > high, high)

    def where(self, condition: Formula, replacement: Formula | float) -> Formula:
        """This value, but `replacement` where the condition holds."""
        return Formula(self.f, self.f.select(condition.value, _operand(replacement), self.value))

    def either(self, condition: Formula, then: float, otherwise: float) -> Formula:
        """One of two numbers, in this value's type."""
        _, first, second = self.f.match(self.value, then, otherwise)
        return Formula(self.f, self.f.select(condition.value, first, second))


def _operand(x: Formula | float) -> Operand:
    return x.value if isinstance(x, Formula) else x


def fma(a: Formula, b: Formula | float, c: Formula | float) -> Formula:
    """`a * b + c`, rounded once if the CPU can, and otherwise twice."""
    return a.intrinsic("fmuladd", b, c)


def polynomial(x: Formula, table: Mapping[str, Sequence[float]]) -> Formula:
    *rest, second, highest = table[x.element]
    result = fma(x, highest, second)
    for coefficient in reversed(rest):
        result = fma(result, x, coefficient)
    return result


def odd_series(x: Formula, table: Mapping[str, Sequence[float]]) -> Formula:
    """x + x^3 P(x^2)."""
    square = x * x
    return fma(polynomial(square, table) * square, x, x)


def keep_tiny(x: Formula, result: Formula) -> Formula:
    """For a function that starts as the identity: keeps -0 and subnormals as they are."""
    return result.where(abs(x) < 2.0 ** -(x.format.fraction + 2), x)
