"""Ops that make a tensor, or copy one into another type or layout."""

from collections.abc import Callable, Sequence

import torch

from fuser.aten.table import Unsupported, lowers
from fuser.builder.ops import Ops
from fuser.builder.values import Integer, Number, Tensor

Shape = Sequence[Integer]
Type = torch.dtype | None
Format = torch.memory_format | None


def copied(ops: Ops, x: Tensor, memory_format: Format = torch.contiguous_format) -> Tensor:
    """A fresh tensor in this format."""
    if memory_format in (None, torch.preserve_format):
        return ops.set(x)
    order = tuple(range(x.ndim))
    if memory_format != torch.contiguous_format:
        if x.ndim != (4 if memory_format == torch.channels_last else 5):
            raise ops.recorder.refuse(
                f"a tensor of rank {x.ndim} cannot have the format {memory_format}"
            )
        order = (0, *order[2:], 1)
    return ops.recorder.tensor("set", [x], order, True)


def assigned(ops: Ops, x: Tensor, values: Tensor | Number) -> Tensor:
    """The values, with the shape, type and layout of `x`."""
    return ops.recorder.tensor(
        "slice_scatter", [x, ops.cast(ops.recorder.as_tensor(values, x), x.dtype)], ()
    )


lowers("fill.Scalar", "fill.Tensor")(assigned)
lowers("zero")(lambda ops, x: assigned(ops, x, 0))
lowers("copy")(lambda ops, x, source, non_blocking: assigned(ops, x, source))
lowers("lift_fresh_copy")(copied)


@lowers("clone")
def _clone(ops: Ops, x: Tensor, memory_format: Format = None) -> Tensor:
    return copied(ops, x, memory_format)


@lowers("_to_copy", "prims::convert_element_type")
def _to_copy(ops: Ops, x: Tensor, dtype: Type = None, memory_format: Format = None) -> Tensor:
    converted = ops.cast(x, dtype or x.dtype)
    fresh = converted is not x and memory_format in (None, torch.preserve_format)
    return converted if fresh else copied(ops, converted, memory_format)


@lowers("full")
def _full(
    ops: Ops, shape: Shape, value: Number, dtype: Type = None, memory_format: Format = None
) -> Tensor:
    result = ops.full(shape, value, dtype)
    plain = memory_format in (None, torch.contiguous_format)
    return result if plain else copied(ops, result, memory_format)


@lowers("new_full")
def _new_full(ops: Ops, x: Tensor, shape: Shape, value: Number, dtype: Type = None) -> Tensor:
    return ops.full(shape, value, dtype or x.dtype)


@lowers("full_like")
def _full_like(
    ops: Ops, x: Tensor, value: Number, dtype: Type = None, memory_format: Format = None
) -> Tensor:
    if memory_format in (None, torch.preserve_format):
        return assigned(ops, ops.cast(x, dtype or x.dtype), value)
    return _full(ops, x.shape, value, dtype or x.dtype, memory_format)


def _filled(lowering: Callable[..., Tensor], value: float) -> Callable[..., Tensor]:
    return lambda ops, *args, **options: lowering(ops, *args, value, **options)


# An empty tensor is zeros: it fuses away when, as usual, it is then overwritten.
for _name, _value in (("zeros", 0.0), ("ones", 1.0), ("empty", 0.0)):
    lowers("empty.memory_format" if _name == "empty" else _name)(_filled(_full, _value))
    lowers(f"new_{_name}")(_filled(_new_full, _value))
    lowers(f"{_name}_like")(_filled(_full_like, _value))


@lowers("scalar_tensor")
def _scalar_tensor(ops: Ops, value: Number, dtype: Type = None) -> Tensor:
    return ops.full([], value, dtype or torch.get_default_dtype())


@lowers("arange.start", "arange.start_step")
def _arange(ops: Ops, start: Number, end: Number, step: Number = 1, dtype: Type = None) -> Tensor:
    natural = ops.recorder.type_for(0, start, end, step)
    if natural.is_floating_point:
        if dtype is not None and not dtype.is_floating_point:
            raise Unsupported("it counts in floats, but its result holds integers")
        length = ops.ceil(ops.div(end - start, step))
    else:
        length = end - start if type(step) is int and step == 1 else -((start - end) // step)
    return ops.iota(length, start, step, dtype or natural)


@lowers("arange")
def _arange_from_zero(ops: Ops, end: Number, dtype: Type = None) -> Tensor:
    return _arange(ops, 0, end, 1, dtype)


@lowers("eye", "eye.m")
def _eye(ops: Ops, rows: Integer, columns: Integer | None = None, dtype: Type = None) -> Tensor:
    """torch's decomposition counts in the narrowest type, and has no `arange` of uint16."""
    diagonal = ops.unsqueeze(ops.iota(rows), 1) == ops.iota(rows if columns is None else columns)
    return ops.cast(diagonal, dtype or torch.get_default_dtype())


@lowers("prims::iota")
def _iota(ops: Ops, length: Integer, start: Integer, step: Integer, dtype: torch.dtype) -> Tensor:
    return ops.iota(length, start, step, dtype)
