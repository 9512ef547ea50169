"""LLVM values with Python's operators, so that the math functions read as formulas."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from codegen.cpu.llvm import Function, Operand, Value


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
class Term:
    """A scalar or a vector. Comparisons are for floats, and are false where either is NaN."""

    f: Function
    value: Value

    @property
    def element(self) -> str:
        return self.value.element

    @property
    def format(self) -> Format:
        return _FORMATS[self.element]

    def __add__(self, other: Term | float) -> Term:
        return Term(self.f, self.f.add(self.value, _operand(other)))

    def __sub__(self, other: Term | float) -> Term:
        return Term(self.f, self.f.sub(self.value, _operand(other)))

    def __rsub__(self, other: float) -> Term:
        return Term(self.f, self.f.sub(other, self.value))

    def __mul__(self, other: Term | float) -> Term:
        return Term(self.f, self.f.mul(self.value, _operand(other)))

    def __truediv__(self, other: Term | float) -> Term:
        return self._binary("fdiv", other)

    def __rtruediv__(self, other: float) -> Term:
        return Term(self.f, self.f.binary("fdiv", other, self.value))

    def __neg__(self) -> Term:
        return Term(self.f, self.f.emit(self.element, self.value.lanes, f"fneg {self.value}"))

    def __abs__(self) -> Term:
        return self.intrinsic("fabs")

    def __and__(self, other: Term | int) -> Term:
        return self._binary("and", other)

    def __or__(self, other: Term | int) -> Term:
        return self._binary("or", other)

    def __xor__(self, other: Term | int) -> Term:
        return self._binary("xor", other)

    def __lshift__(self, count: int) -> Term:
        return self._binary("shl", count)

    def __rshift__(self, count: int) -> Term:
        return self._binary("lshr", count)

    def __lt__(self, other: Term | float) -> Term:
        return self.compare("olt", other)

    def __gt__(self, other: Term | float) -> Term:
        return self.compare("ogt", other)

    def _binary(self, opcode: str, other: Term | float) -> Term:
        return Term(self.f, self.f.binary(opcode, self.value, _operand(other)))

    def compare(self, predicate: str, other: Term | float) -> Term:
        return Term(self.f, self.f.compare(predicate, self.value, _operand(other)))

    def equals(self, other: Term | float) -> Term:
        return self.compare("oeq", other)

    def intrinsic(self, name: str, *others: Term | float) -> Term:
        return Term(self.f, self.f.intrinsic(name, self.value, *map(_operand, others)))

    def convert(self, opcode: str, element: str) -> Term:
        return Term(self.f, self.f.convert(opcode, self.value, element))

    def bitcast(self) -> Term:
        """A float's bits as an integer, or the reverse."""
        return self.convert("bitcast", _SAME_WIDTH[self.element])

    def widen(self) -> Term:
        return self.convert("fpext", "double")

    def narrow(self) -> Term:
        return self.convert("fptrunc", "float")

    def signbit(self) -> Term:
        return self.bitcast().compare("slt", 0)

    def with_sign_of(self, other: Term) -> Term:
        return self.intrinsic("copysign", other)

    def at_least(self, low: float) -> Term:
        """Keeps NaN, and is one instruction on x86, which `llvm.maximum` is not."""
        return self.where(self < low, low)

    def at_most(self, high: float) -> Term:
        return self.where(self > high, high)

    def where(self, condition: Term, replacement: Term | float) -> Term:
        """This value, but `replacement` where the condition holds."""
        return Term(self.f, self.f.select(condition.value, _operand(replacement), self.value))

    def either(self, condition: Term, then: float, otherwise: float) -> Term:
        """One of two numbers, in this value's type."""
        _, first, second = self.f.match(self.value, then, otherwise)
        return Term(self.f, self.f.select(condition.value, first, second))


def _operand(x: Term | float) -> Operand:
    return x.value if isinstance(x, Term) else x


def fma(a: Term, b: Term | float, c: Term | float) -> Term:
    """`a * b + c`, rounded once if the CPU can, and otherwise twice."""
    return a.intrinsic("fmuladd", b, c)


def polynomial(x: Term, table: Mapping[str, Sequence[float]]) -> Term:
    *rest, second, highest = table[x.element]
    result = fma(x, highest, second)
    for coefficient in reversed(rest):
        result = fma(result, x, coefficient)
    return result


def odd_series(x: Term, table: Mapping[str, Sequence[float]]) -> Term:
    """x + x^3 P(x^2)."""
    square = x * x
    return fma(polynomial(square, table) * square, x, x)


def keep_tiny(x: Term, result: Term) -> Term:
    """For a function that starts as the identity: keeps -0 and subnormals as they are."""
    return result.where(abs(x) < 2.0 ** -(x.format.fraction + 2), x)
