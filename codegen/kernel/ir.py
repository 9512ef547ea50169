"""The kernel IR: straight-line code for one point of an iteration space.

A kernel has `outer` axes, whose points are independent, then `inner` axes, which its reductions
run over. It holds no size, stride or offset, only parameters for them, so one kernel serves every
shape and equal kernels are compiled once. Every extent is at least 1.

Instructions, with their operands. `index` values are integers wide enough to address the tensors.

    axis                     the position on axis `attr`
    size                     index parameter `attr`; the first ones are the axes' extents
    scalar                   data parameter `attr`: int64 or float64
    const                    the literal `attr`; a float is kept as its `float.hex()`
    affine  c, t0, k0, ...   c + t0 * k0 + ...; `c` and each `k` is a `size` or a `const`
    quotient  a, d           a // d, where d >= 1; unspecified, but no trap, where a < 0
    within  a, n             0 <= a < n
    load  address[, mask]    an element of pointer `attr`, or 0 where the mask is false; a masked
                             lane touches no memory. Half types are widened to float32.
    store  address, value[, mask]     `attr` is a `Store`; a half's `value` is already rounded
    check  ok                where `ok` is false, the launch fails with the number `attr` (from 1)
    cast  a                  to the instruction's type, as `Tensor.to` does
    narrow  a                a float32 rounded to the half type `attr` and widened again
    reduce  a                `attr` (sum, prod, amax or amin) over the inner axes, NaN propagating
    scan  a                  the running sum over the inner axes, in row-major order. A kernel
                             with a scan has no `reduce`.

Any other instruction is a primitive of the op table (`concretize.graph.pointwise.PRIMITIVES`) on
operands of one type, `where` taking a bool first. Integers wrap. An integer `trunc_div` or `fmod`
never gets a divisor of 0 or -1, a shift never gets a count outside its type, and an integer `pow`
never gets a negative exponent. Bools only meet `bitwise_*`, `eq`, `ne`, `where`, `cast`, and the
reductions `amax` and `amin`.
"""

import ctypes
import math
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any, NamedTuple

import torch


class Type(Enum):
    """The type of a value or of a buffer's elements. No value has a half type."""

    BOOL = "bool"
    UINT8 = "uint8"
    INT8 = "int8"
    INT16 = "int16"
    INT32 = "int32"
    INT64 = "int64"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT32 = "float32"
    FLOAT64 = "float64"
    INDEX = "index"

    __hash__ = object.__hash__

    @staticmethod
    def of(dtype: torch.dtype) -> "Type":
        return _TYPES[dtype]

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self]

    @property
    def is_float(self) -> bool:
        return _DTYPES[self].is_floating_point

    @property
    def is_half(self) -> bool:
        return self is Type.FLOAT16 or self is Type.BFLOAT16

    @property
    def computed(self) -> "Type":
        """The type in which elements of this type are computed."""
        return Type.FLOAT32 if self.is_half else self


_TYPES = {getattr(torch, type.value): type for type in Type if type is not Type.INDEX}
_DTYPES = {type: dtype for dtype, type in _TYPES.items()} | {Type.INDEX: torch.int64}


def to_float32(number: int | float) -> float:
    """The nearest float32, which may be infinite."""
    if isinstance(number, int) and (spare := number.bit_length() - 53) > 0:
        # Python would round to float64 first. An odd last bit stands for those that it drops.
        number = (number >> spare | bool(number % (1 << spare))) << spare
    return ctypes.c_float(number).value


def identity(reduction: str, type: Type) -> int | float:
    """What a reduction starts from."""
    if reduction in ("sum", "prod"):
        return int(reduction == "prod")
    if type.is_float:
        return -math.inf if reduction == "amax" else math.inf
    if type is Type.BOOL:
        return int(reduction == "amin")
    limits = torch.iinfo(type.dtype)
    return limits.min if reduction == "amax" else limits.max


class Store(NamedTuple):
    """How a `store` writes."""

    pointer: int
    per_element: bool
    """Runs for each point of the inner axes too, rather than once for each outer point."""
    accumulate: bool = False
    """Adds to the element (or, for bools, ors)."""
    scattered: bool = False
    """The address depends on data, so several points may write one element."""
    in_place: bool = False
    """It writes an input. A load may read the same element, at the same point, and comes first."""


class Instr(NamedTuple):
    """One instruction. Its operands are the positions of earlier ones."""

    op: str
    type: Type
    args: tuple[int, ...] = ()
    attr: Any = None

    @property
    def literal(self) -> bool | int | float:
        """The value of a `const`."""
        return float.fromhex(self.attr) if isinstance(self.attr, str) else self.attr


@dataclass(frozen=True)
class Kernel:
    """A kernel's code. Stores come last in `body`, and there is at least one outer axis."""

    outer: int
    inner: int
    pointers: tuple[Type, ...]
    sizes: int
    scalars: tuple[Type, ...]
    body: tuple[Instr, ...]

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.outer, self.inner, self.pointers, self.body))

    def __str__(self) -> str:
        pointers = ", ".join(type.value for type in self.pointers)
        scalars = ", ".join(type.value for type in self.scalars)
        lines = [
            f"kernel outer={self.outer} inner={self.inner} pointers=[{pointers}] "
            f"sizes={self.sizes} scalars=[{scalars}]"
        ]
        for position, instr in enumerate(self.body):
            operands = [f"v{arg}" for arg in instr.args]
            if instr.attr is not None:
                operands.append(str(instr.attr))
            lines.append(f"  v{position}: {instr.type.value} = {instr.op} {', '.join(operands)}")
        return "\n".join(lines)
