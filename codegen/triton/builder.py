"""Triton's interpreting IR builder, corrected where it differs from a GPU."""

import ctypes
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from numpy.typing import NDArray
from triton.runtime.interpreter import InterpreterBuilder, InterpreterOptions, TensorHandle

Array = NDArray[np.generic]


class FailedAssertError(Exception):
    """A `tl.device_assert` failed."""


def _as_torch(data: Array, dtype: tl.dtype) -> torch.Tensor:
    """The interpreter keeps bfloat16 as its bits."""
    if dtype.is_bf16():
        return torch.from_numpy(np.array(data).view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(np.array(data))


def _bfloat16_bits(values: torch.Tensor) -> Array:
    return values.to(torch.bfloat16).view(torch.int16).numpy().view(np.uint16)


class Builder(InterpreterBuilder):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.options = InterpreterOptions(debug=True, sanitize_overflow=False)
        self.thread = threading.local()
        """Holds `program`, the ids of the program that this thread is running."""

    def create_get_program_id(self, axis: int) -> TensorHandle:
        return TensorHandle(np.array([self.thread.program[axis]], np.int32), tl.int32)

    def create_assert(self, condition: TensorHandle, message: str) -> None:
        if not condition.data.all():
            raise FailedAssertError(message)

    def binary_op(
        self, left: TensorHandle, right: TensorHandle, op: Callable[[Array, Array], Array]
    ) -> TensorHandle:
        """Triton gives a comparison its operands' type, and a splat would convert it to that."""
        result = super().binary_op(left, right, op)
        return TensorHandle(result.data, tl.int1) if result.data.dtype == np.bool_ else result

    def cast_impl(self, source: TensorHandle, type: tl.dtype) -> TensorHandle:
        """Rounds to bfloat16 to nearest even, where Triton truncates."""
        if type.scalar.is_bf16():
            return TensorHandle(_bfloat16_bits(_as_torch(source.data, source.dtype)), tl.bfloat16)
        if source.dtype.scalar.is_bf16():
            widened = (source.data.astype(np.uint32) << 16).view(np.float32)
            source = TensorHandle(widened, tl.float32)
        return super().cast_impl(source, type)

    def create_dot(
        self, left: TensorHandle, right: TensorHandle, total: TensorHandle, *options: object
    ) -> TensorHandle:
        """Takes bfloat16 too, whose bits Triton would multiply as integers."""
        left, right = (self.cast_impl(x, tl.float32) for x in (left, right))
        return super().create_dot(left, right, total, *options)

    def create_atomic_cas(self, *operands: Any) -> TensorHandle:
        """Triton's takes every array for a dense one."""
        dense = [TensorHandle(np.array(h.data, order="C"), h.dtype) for h in operands[:3]]
        return super().create_atomic_cas(*dense, *operands[3:])

    def create_atomic_rmw(
        self,
        op: object,
        pointer: TensorHandle,
        value: TensorHandle,
        mask: TensorHandle,
        *order: object,
    ) -> TensorHandle:
        """Adds half types too."""
        type = value.dtype.scalar
        if not (type.is_bf16() or type.is_fp16()):
            dense = [
                TensorHandle(np.array(h.data, order="C"), h.dtype) for h in (pointer, value, mask)
            ]
            return super().create_atomic_rmw(op, *dense, *order)
        addends = _as_torch(value.data[mask.data], type)
        for address, addend in zip(pointer.data[mask.data].tolist(), addends):
            torch.frombuffer((ctypes.c_char * 2).from_address(address), dtype=addend.dtype).add_(
                addend
            )
        return value
