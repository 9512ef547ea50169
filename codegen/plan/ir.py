"""A plan: all that the host does for the calls that have one key.

It is plain data, with no function and no generated text in it, and it names no back end. Every
number in it is an `Expr` over the call's inputs. A call goes through its parts in order:

    inputs      what each input must be. Otherwise the plan refuses the call.
    guard       tests that must all hold. Each may assume those before it. A refusal does nothing.
    steps       what is allocated, launched, called and freed
    outputs     what is returned

Steps name tensors by their position in `buffers`. A buffer is *live* from the step that makes it,
or from the start if it is an input, until it is freed or the call ends.

    Allocate    makes a buffer in new memory
    Reuse       makes a buffer in the memory of another, whose contents are no longer needed
    Launch      runs a kernel on live buffers
    Matmul      makes a buffer, which only the plan can reach
    Transfer    copies into a live buffer from another device
    Invoke      runs a library call, and makes its results. It may keep those, and its operands.
    Free        drops the plan's references to buffers

`verify.py` checks all of this.
"""

from enum import Enum
from typing import NamedTuple

import torch

from codegen.fuse.draft import Failure
from codegen.kernel.ir import Kernel
from codegen.target import Description
from concretize.errors import Source
from concretize.graph.calls import Call
from concretize.symbolic.expr import TRUE, Expr


class NumberInput(NamedTuple):
    dtype: torch.dtype
    """bool, int64 or float64. An int will do for a float."""


class TensorInput(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    """-1 is any size."""
    device: torch.device | None
    """None is any device."""
    read: bool
    """Whether the plan needs its elements, so that it must have memory."""
    written: bool


class Geometry(NamedTuple):
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]


class Buffer(NamedTuple):
    dtype: torch.dtype
    device: torch.device | None
    """None is any device. Only library calls can read such a buffer."""
    geometry: Geometry
    size: Expr | None
    """In bytes, if its elements fill its memory and that memory is the plan's. It comes from a
    normal form, so two sizes that are one `Expr` are equal in every call."""
    input: int | None = None
    """The number of the input that it is."""


class Whole(NamedTuple):
    """A buffer as a tensor."""

    buffer: int


class View(NamedTuple):
    """A tensor that shares a buffer's memory."""

    buffer: int
    geometry: Geometry
    offset: Expr
    dtype: torch.dtype | None = None
    """If it is not the buffer's. The geometry and the offset count in its elements."""


class Number(NamedTuple):
    value: Expr
    dtype: torch.dtype


Operand = Whole | View | Number


class Allocate(NamedTuple):
    buffer: int


class Proviso(Enum):
    """What must be true in a call for a `Reuse` to happen. Otherwise it allocates."""

    NONE = ""
    UNOBSERVED = "if no mode of torch's is active"
    """The old buffer has been through one of torch's ops, where a mode may have kept it."""
    UNSHARED = "if it is large and nothing else refers to it"
    """The old buffer is an input."""


class Reuse(NamedTuple):
    buffer: int
    old: int
    in_place: bool
    """Whether the next launch still reads `old`. It reads each element only at the point that then
    overwrites it."""
    proviso: Proviso


class Pointer(NamedTuple):
    buffer: int
    offset: Expr
    """In bytes."""


class Sharing(Enum):
    """Whether a launch may share one call with the step before, a launch of the same kernel."""

    ALONE = ""
    IN_ORDER = "and then"
    IN_ANY_ORDER = "and"
    """None of the launches in that call writes what another uses."""


class Launch(NamedTuple):
    kernel: Kernel
    device: torch.device
    pointers: tuple[Pointer, ...]
    sizes: tuple[Expr, ...]
    scalars: tuple[Expr, ...]
    failures: tuple[Failure, ...]
    """What to raise for each of the kernel's checks."""
    about: Description
    source: Source
    when: Expr = TRUE
    """It is skipped in the calls where this is false: those where an open extent is 0."""
    sharing: Sharing = Sharing.ALONE


class Matmul(NamedTuple):
    op: str
    """mm, bmm, addmm or matmul."""
    operands: tuple[Operand, ...]
    """In the order that the op takes them."""
    buffer: int


class Transfer(NamedTuple):
    operand: Whole | View
    buffer: int
    non_blocking: bool


class Result(NamedTuple):
    position: int
    """Among those of the call."""
    buffer: int
    """A result that is laid out otherwise is copied."""
    source: Source


class Invoke(NamedTuple):
    call: Call
    operands: tuple[Operand, ...]
    results: tuple[Result, ...]


class Free(NamedTuple):
    buffers: tuple[int, ...]


Step = Allocate | Reuse | Launch | Matmul | Transfer | Invoke | Free


class Plan(NamedTuple):
    device: torch.device
    """The fusion's own."""
    inputs: tuple[NumberInput | TensorInput, ...]
    guard: tuple[Expr, ...]
    buffers: tuple[Buffer, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Operand, ...]
    owns_inputs: bool
    """Whether a call empties its list of inputs, so that each is freed after its last use."""

    @property
    def launches(self) -> list[Launch]:
        return [step for step in self.steps if type(step) is Launch]


def buffers_of(operands: tuple[Operand, ...]) -> list[int]:
    return [operand.buffer for operand in operands if not isinstance(operand, Number)]


def made_by(step: Step) -> list[int]:
    match step:
        case Allocate() | Reuse() | Matmul():
            return [step.buffer]
        case Invoke():
            return [result.buffer for result in step.results]
    return []


def used_by(step: Step) -> list[int]:
    """The buffers whose elements it reads or writes, apart from those that it makes."""
    match step:
        case Launch():
            return [pointer.buffer for pointer in step.pointers]
        case Matmul() | Invoke():
            return buffers_of(step.operands)
        case Transfer():
            return [step.operand.buffer, step.buffer]
    return []
