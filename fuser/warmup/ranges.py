"""What `warm_up` takes in place of inputs."""

import math
import numbers
import operator
import struct
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, SupportsIndex

import torch

from concretize.errors import ArgumentError
from concretize.symbolic.expr import Expr, constant, evaluate, parts


def _integer(value: object, what: str) -> int:
    if isinstance(value, bool) or not isinstance(value, SupportsIndex):
        raise ArgumentError(f"{what} must be an int, but is {value!r}.")
    return operator.index(value)


def _is_float(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral)


def _number(value: Any, what: str) -> int | float:
    if _is_float(value) and math.isfinite(value):
        return float(value)
    if isinstance(value, bool) or not isinstance(value, SupportsIndex):
        raise ArgumentError(f"{what} must be an int or a finite float, but is {value!r}.")
    return operator.index(value)


class Varying(ABC):
    """A number that varies between calls: a `Range`, or arithmetic on ranges and numbers."""

    @property
    @abstractmethod
    def expr(self) -> Expr:
        """Its inputs are the ranges themselves."""

    @property
    def has_floats(self) -> bool:
        lowest = {r: r.low for r in ranges_of([self.expr])}
        return type(evaluate([self.expr], lowest)[0]) is float

    def __add__(self, other: "Varying | float") -> "Varying":
        return Derived(self.expr + _operand(other))

    def __sub__(self, other: "Varying | float") -> "Varying":
        return Derived(self.expr - _operand(other))

    def __rsub__(self, other: float) -> "Varying":
        return Derived(_operand(other) - self.expr)

    def __mul__(self, other: "Varying | float") -> "Varying":
        return Derived(self.expr * _operand(other))

    def __floordiv__(self, other: int) -> "Varying":
        if _integer(other, "the divisor of a range") == 0:
            raise ArgumentError("a range cannot be divided by zero.")
        return Derived(self.expr // _operand(other))

    def __neg__(self) -> "Varying":
        return 0 - self

    __radd__, __rmul__ = __add__, __mul__


def _checked(value: object, what: str) -> Varying | int:
    if not isinstance(value, Varying):
        return _integer(value, what)
    if value.has_floats:
        raise ArgumentError("a TensorSpec's sizes and strides must be ints, not a Range of floats.")
    return value


def expr_of(value: Varying | float) -> Expr:
    return value.expr if isinstance(value, Varying) else constant(value)


def _operand(value: object) -> Expr:
    return expr_of(value if isinstance(value, Varying) else _number(value, "an operand of a range"))


class Derived(Varying):
    def __init__(self, expr: Expr) -> None:
        self._expr = expr

    @property
    def expr(self) -> Expr:
        return self._expr


@dataclass(frozen=True, eq=False, repr=False)
class Range(Varying):
    """Every int from `low` to `high`, both included, or every float if either is one. One object
    used twice means equal values, and `n + 1` or `2 * n` means what it says."""

    low: float
    high: float

    def __post_init__(self) -> None:
        ends = {end: _number(getattr(self, end), f"a Range's `{end}`") for end in ("low", "high")}
        kind = float if any(map(_is_float, ends.values())) else int
        for end, value in ends.items():
            object.__setattr__(self, end, kind(value))
        if self.low > self.high:
            raise ArgumentError(f"{self} is empty: `low` must not be above `high`.")

    @property
    def expr(self) -> Expr:
        return Expr("input", (), self)

    @property
    def has_floats(self) -> bool:
        return type(self.low) is float

    @property
    def ranks(self) -> tuple[int, int]:
        """Of its ends."""
        return self.rank_of(self.low), self.rank_of(self.high)

    def rank_of(self, value: float) -> int:
        """The solver knows only ints, so it is given a float's place among all floats."""
        if not self.has_floats:
            return int(value)
        bits = int.from_bytes(struct.pack(">d", abs(value)))
        return -bits if value < 0 else bits

    def value_at(self, rank: int) -> float:
        if not self.has_floats:
            return rank
        return math.copysign(struct.unpack(">d", abs(rank).to_bytes(8))[0], rank)

    def __repr__(self) -> str:
        return f"Range({self.low}, {self.high})"


Point = Mapping[Range, float]


def ranges_of(roots: Iterable[Expr]) -> list[Range]:
    return [part.attr for part in parts(roots) if part.op == "input"]


@dataclass(frozen=True, eq=False)
class TensorSpec:
    """Every tensor of this dtype whose sizes are in these ranges. It is contiguous unless
    `strides` is given, and on torch's default device unless `device` is."""

    shape: Sequence[Varying | int]
    dtype: torch.dtype = torch.float32
    device: torch.device | str | None = None
    strides: Sequence[Varying | int] | None = None
    requires_grad: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.dtype, torch.dtype):
            raise ArgumentError(f"a TensorSpec's `dtype` must be a dtype, but is {self.dtype!r}.")
        if self.requires_grad and not (self.dtype.is_floating_point or self.dtype.is_complex):
            raise ArgumentError(f"a TensorSpec of {self.dtype} cannot require a gradient.")
        try:
            torch.device(self.device or "meta")
        except (RuntimeError, TypeError):
            message = f"a TensorSpec's `device` must be a device, but is {self.device!r}."
            raise ArgumentError(message) from None
        self._check("shape")
        if self.strides is not None:
            self._check("strides")
            if len(self.strides) != len(self.shape):
                raise ArgumentError("a TensorSpec needs one stride for each axis.")

    def _check(self, field: str) -> None:
        given, what = getattr(self, field), f"a TensorSpec's `{field}`"
        if not isinstance(given, Sequence):
            raise ArgumentError(f"{what} must be a list, but is {given!r}.")
        items = tuple(_checked(item, f"each item of {what}, if it is no Range,") for item in given)
        for item in items:
            low = item.low if isinstance(item, Range) else item
            if isinstance(low, int) and low < 0:
                raise ArgumentError(f"{what} cannot be negative, but holds {item}.")
        object.__setattr__(self, field, items)
