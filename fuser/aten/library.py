"""Leaves an op to ATen, as a call inside the fusion. Both front ends build their calls here."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from concretize.graph.calls import Argument, Held, LibraryCall, Named, Slot, TensorLiteral
from concretize.graph.ir import Device
from fuser.builder.recorder import Recorder
from fuser.builder.values import GraphValue, Integer, Scalar, Tensor
from fuser.torch_private.schemas import OpOverload, call_of, schema_of

Prepare = Callable[[str, Tensor], tuple[str, ...]]
"""Given an argument's name and one of its tensors, the preparations that the tensor needs."""


class Invocation(NamedTuple):
    call: LibraryCall
    operands: list[GraphValue | int]
    """What the call's slots stand for."""


class ExpectedTensor(NamedTuple):
    """A tensor that a call is expected to return. Each run checks it."""

    dtype: torch.dtype
    sizes: Sequence[Integer]
    order: tuple[int, ...]
    """Its axes in memory, outermost first. A result that lies otherwise is copied."""
    device: Device


def is_random(op: OpOverload) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


def invocation(
    op: OpOverload,
    args: Sequence[object],
    kwargs: Mapping[str, object],
    *,
    pure: bool = True,
    prepare: Prepare | None = None,
    strides: Sequence[Integer] = (),
) -> Invocation:
    """Each value of the graph among the arguments becomes a slot. A tensor that the op writes is
    copied first; a random op's copy has `strides`, or else the tensor's own."""
    schema, operands, numbers = schema_of(op), list[GraphValue | int](strides), dict[int, int]()

    def slot(name: str, value: GraphValue) -> Slot:
        number = numbers.setdefault(value.position, len(operands))
        if number == len(operands):
            operands.append(value)
        steps = prepare(name, value) if prepare and isinstance(value, Tensor) else ()
        if name not in schema.written:
            return Slot(number, steps)
        if is_random(op):  # its kernel draws in another way for a tensor with gaps
            return Slot(number, (*steps, "copy_with_gaps"), tuple(range(len(strides))))
        return Slot(number, (*steps, "copy"))

    def argument(name: str, value: object) -> Argument:
        if isinstance(value, GraphValue):
            return slot(name, value)
        if isinstance(value, list | tuple):
            return tuple(argument(name, item) for item in value)
        if value is None or isinstance(value, bool | str | Named | TensorLiteral):
            return value
        if isinstance(value, int | float):  # perhaps of a subclass, as an enum's member is
            return int(value) if isinstance(value, int) else float(value)
        return complex(value) if isinstance(value, complex) else Held(value)

    positional = [argument(name, value) for name, value in zip(schema.names, args)]
    named = {name: argument(name, value) for name, value in kwargs.items()}
    return Invocation(call_of(op, positional, named, pure), operands)


def add_call(recorder: Recorder, invoked: Invocation) -> Scalar:
    return recorder.scalar("call", invoked.operands, invoked.call)


def add_result(recorder: Recorder, call: Scalar, position: int, declared: ExpectedTensor) -> Tensor:
    dtype, sizes, order, device = declared
    with recorder.on(device):
        return recorder.tensor("result", [call, *sizes], position, dtype, order)
