"""The kernel IR: a tree of loops, and the instructions that run in them.

A kernel holds no size, stride or offset, only parameters for them, so one kernel serves every shape
and equal kernels are compiled once. A loop runs over one or more axes, in row-major order. Axes are
numbered through the loops in order, and every extent is at least 1.

    loop 0, the outer loop      its points are independent, so threads share them
    loop 1, the inner loop      the elements of a row: reductions sweep it, and stores may run in it
    the nested loops            each lies in any earlier loop, and only computes reductions

Instructions are one flat list. A value varies along the axes that it is computed from, less those
that were reduced, and belongs in the innermost loop that has one of them. What reads a reduction
runs after that reduction's loop has ended, so a back end may sweep a loop in several passes.

    softmax(x)           outer (row), inner (column)
    relu(a @ b)          outer (m, n), inner (k)
    softmax(q @ k) @ v   outer (query, feature), inner (key), and in that a loop (depth)

Instructions, with their operands. `index` values are integers wide enough to address the tensors.

    axis                     the position on axis `number`
    size                     index parameter `number`; the first ones are the axes' extents
    scalar                   data parameter `number`: int64 or float64
    const                    a `literal`
    affine  c, t0, k0, ...   c + t0 * k0 + ...; `c` and each `k` is a `size` or a `const`
    quotient  a, d           a // d, where d >= 1; unspecified, but no trap, where a < 0
    within  a, n             0 <= a < n
    load  address[, mask]    an element of `pointer`, or 0 where the mask is false; a masked lane
                             touches no memory. Half types are widened to float32.
    store  address, value[, mask]     as its `Store` says; a half's `value` is already rounded
    check  ok                where `ok` is false, the launch fails with `number` (from 1)
    cast  a                  to the instruction's type, as `Tensor.to` does
    narrow  a                a float32 rounded to the type `half` and widened again
    reduce  a                its `Reduction`, over the axes of one loop, NaN propagating
    reduce  a, b             of kind `dot`: the sum of `a * b`, in any order, and perhaps without
                             rounding the products
    scan  a                  its `Reduction` so far, over the inner loop. A kernel with a scan has
                             no `reduce` over that loop.

A reduction over the outer loop is a *column reduction*: it has a result for each point of the inner
loop. What follows from one does not vary along the outer axes and meets no other kind of reduction,
and it is stored once all rows are done.

Rewrites add three more, which lowering never makes:

    reduce  x[, w]           of kind `exp_sum`: the sum of `exp(x - amax(x)) * w`, in the same pass
                             as that `amax`, which the kernel must have. See `online.py`.
    reduce  x, p             of kind `argmax` or `argmin`: the least `p` at which `x` is NaN or its
                             extreme, in the same pass as that. `p` is the inner loop's one axis,
                             as an int64. See `positions.py`.
    part                     the number of the part that the back end puts this outer point in. The
                             points of one part run one after another. See `partials.py`.

Any other instruction is a primitive of the op table (`concretize.graph.pointwise.PRIMITIVES`) on
operands of one type, `where` taking a bool first. Integers wrap. An integer `trunc_div` or `fmod`
never gets a divisor of 0 or -1, a shift never gets a count outside its type, and an integer `pow`
never gets a negative exponent. Bools only meet `bitwise_*`, `eq`, `ne`, `where`, `cast`, and the
reductions `amax` and `amin`.

`verify.py` checks all of this that does not depend on the arguments.
"""

import ctypes
import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import NamedTuple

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
    if reduction in ("sum", "exp_sum", "dot", "prod"):
        return int(reduction == "prod")
    if type.is_float:
        return math.inf if reduction == "amin" else -math.inf
    if type is Type.BOOL:
        return int(reduction == "amin")
    limits = torch.iinfo(type.dtype)
    return limits.min if reduction == "amax" else limits.max


Axes = tuple[int, ...]


class Loop(NamedTuple):
    axes: Axes
    parent: int | None = None
    """The number of the loop that it lies in. Only the outer loop has none."""
    bound: int | None = None
    """The position of an index, which may be loaded or computed in the loops around this one. The
    loop then has one axis, and stops after that many points: perhaps none, at most its extent."""


class Reduction(NamedTuple):
    kind: str
    """sum, prod, amax, amin, dot, exp_sum, argmax or argmin; or for a scan, logsumexp."""
    axes: Axes

    def __str__(self) -> str:
        return f"{self.kind} over {list(self.axes)}"


class Store(NamedTuple):
    """How a `store` writes."""

    pointer: int
    axes: Axes
    """It runs at each point of these: the outer axes, the inner axes, or both."""
    accumulate: bool = False
    """Combines with the element by the reduction `kind`. For bools, a sum is an or."""
    scattered: bool = False
    """The address depends on data, so several points may write one element."""
    in_place: bool = False
    """A load of any pointer may read the same element, at the same point, and comes first."""
    partial: bool = False
    """It replaces a partial result of this `part`, which only its own value has loaded."""
    kind: str = "sum"

    @property
    def combines(self) -> str | None:
        return self.kind if self.accumulate else None

    def __str__(self) -> str:
        flags = [name for name in self._fields[2:-1] if getattr(self, name)]
        flags += [self.kind] * (self.kind != "sum")
        return " ".join([f"{self.pointer} over {list(self.axes)}", *flags])


class Float(NamedTuple):
    """A float by its bits, so that 0.0 differs from -0.0 and NaN equals itself."""

    bits: bytes

    @staticmethod
    def of(value: float) -> "Float":
        return Float(struct.pack("d", math.nan if math.isnan(value) else value))

    @property
    def value(self) -> float:
        return float(struct.unpack("d", self.bits)[0])

    def __str__(self) -> str:
        return repr(self.value)


def as_literal(value: bool | int | float, type: Type) -> int | Float:
    """The `attr` of a `const` of this type."""
    if type is Type.BOOL:
        return bool(value)
    if type.is_float:
        return Float.of(to_float32(value) if type is Type.FLOAT32 else float(value))
    span = 1 << 8 * type.dtype.itemsize
    low = -span // 2 if type.dtype.is_signed else 0
    return (int(value) - low) % span + low


Attribute = int | Float | Type | Reduction | Store | None


class Instr(NamedTuple):
    """One instruction. Its operands are the positions of earlier ones. Read its `attr` through the
    property that its op has."""

    op: str
    type: Type
    args: tuple[int, ...] = ()
    attr: Attribute = None

    @property
    def number(self) -> int:
        assert isinstance(self.attr, int)
        return self.attr

    @property
    def literal(self) -> int | float:
        return self.attr.value if isinstance(self.attr, Float) else self.number

    @property
    def half(self) -> Type:
        assert isinstance(self.attr, Type)
        return self.attr

    @property
    def reduction(self) -> Reduction:
        assert isinstance(self.attr, Reduction)
        return self.attr

    @property
    def store(self) -> Store:
        assert isinstance(self.attr, Store)
        return self.attr

    @property
    def pointer(self) -> int:
        """Of a load or a store."""
        return self.attr.pointer if isinstance(self.attr, Store) else self.number

    def __str__(self) -> str:
        operands = [f"v{arg}" for arg in self.args]
        if self.attr is not None:
            operands.append(self.attr.value if isinstance(self.attr, Type) else str(self.attr))
        return f"{self.type.value} = {self.op} {', '.join(operands)}"


def loop_nest(outer: int, inner: int = 0) -> tuple[Loop, ...]:
    """An outer loop of so many axes, and an inner one if it has any."""
    loops = Loop(tuple(range(outer))), Loop(tuple(range(outer, outer + inner)), 0)
    return loops if inner else loops[:1]


@dataclass(frozen=True)
class Kernel:
    """A kernel's code. Stores come last in `body`."""

    loops: tuple[Loop, ...]
    pointers: tuple[Type, ...]
    sizes: int
    scalars: tuple[Type, ...]
    body: tuple[Instr, ...]
    takes_many: bool = False
    """Whether one call may bring the arguments of many launches."""

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.loops, self.pointers, self.body))

    @property
    def outer_axes(self) -> Axes:
        return self.loops[0].axes

    @property
    def inner_axes(self) -> Axes:
        return self.loops[1].axes if len(self.loops) > 1 else ()

    @property
    def outer(self) -> int:
        """How many axes the outer loop has."""
        return len(self.outer_axes)

    @property
    def inner(self) -> int:
        return len(self.inner_axes)

    @property
    def rank(self) -> int:
        """How many axes all the loops have."""
        return self.loops[-1].axes[-1] + 1

    @property
    def stores(self) -> list[Store]:
        return [instr.store for instr in self.body if instr.op == "store"]

    @property
    def bounds(self) -> list[int]:
        return [loop.bound for loop in self.loops if loop.bound is not None]

    def loops_with(self, moved: Mapping[int, int]) -> tuple[Loop, ...]:
        """Its loops, for a body in which the instructions have these new positions."""
        return tuple(
            loop if loop.bound is None else loop._replace(bound=moved[loop.bound])
            for loop in self.loops
        )

    @cached_property
    def is_flat(self) -> bool:
        """Whether all that it does is at a point of the outer and inner loops, or at the end of a
        row: it has no nested or bounded loop, no column reduction and no parts."""
        return (
            len(self.loops) <= 2
            and not self.bounds
            and not any(
                instr.op == "part" or (instr.op == "reduce" and 0 in instr.reduction.axes)
                for instr in self.body
            )
        )

    def __str__(self) -> str:
        pointers = ", ".join(type.value for type in self.pointers)
        scalars = ", ".join(type.value for type in self.scalars)
        lines = [f"kernel pointers=[{pointers}] sizes={self.sizes} scalars=[{scalars}]"]
        lines[0] += " takes many" * self.takes_many
        for number, (axes, parent, bound) in enumerate(self.loops):
            place = "" if parent is None else f" in loop {parent}"
            stop = "" if bound is None else f" up to v{bound}"
            lines.append(f"  loop {number} over {list(axes)}{place}{stop}")
        lines += [f"  v{position}: {instr}" for position, instr in enumerate(self.body)]
        return "\n".join(lines)
