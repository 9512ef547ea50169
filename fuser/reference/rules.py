"""Each family of the op table in eager PyTorch. Nothing here is shared with concretization."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from concretize.graph.ir import HALVES, Node
from concretize.graph.pointwise import POINTWISE
from concretize.graph.threefry import threefry
from concretize.symbolic.operations import SCALAR_OPS
from fuser.reference.summation import along_rows

Operand = Tensor | bool | int | float
Bounds = Sequence[int | None]
"""The start, stop and step of each axis."""

_RENAMED: dict[str, Callable[..., Tensor]] = {
    "trunc_div": partial(torch.div, rounding_mode="trunc"),
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "threefry": partial(threefry, operator.lshift, operator.rshift),
}
_PYTHON_TYPES = {torch.bool: bool, torch.int64: int, torch.float64: float}


def _pointwise(node: Node, device: torch.device, *operands: Operand) -> Tensor:
    dtype = node.attrs.dtype

    def converted(position: int, x: Operand) -> Tensor:
        if node.op == "where" and position == 0:
            return torch.as_tensor(x, device=device)
        if not isinstance(x, Tensor):
            x = torch.tensor(x, dtype=torch.float64 if type(x) is float else None, device=device)
        return x.to(dtype)

    function = _RENAMED.get(node.op) or getattr(torch, node.op)
    args: list[Operand] = [converted(position, x) for position, x in enumerate(operands)]
    if POINTWISE[node.op].exact_scalars or node.op == "pow":
        # Eager has kernels of its own for a scalar on the right, and they round differently.
        last = operands[1]
        if dtype.is_floating_point and not isinstance(last, Tensor):
            args[1] = float(last)
        elif not isinstance(last, Tensor):
            args[1] = last if node.op == "pow" else args[1]
        elif not last.ndim and torch.result_type(args[0], last) is dtype:
            args[1] = last
    return function(*args)


def _forward(x: Tensor, axes: Sequence[int], bounds: Bounds) -> tuple[Tensor, list[int]]:
    """A view of the elements that a slice takes, and the axes on which it takes them backwards."""
    view, backwards = x[...], []
    for count, axis in enumerate(axes):
        taken = range(x.shape[axis])[slice(*bounds[3 * count : 3 * count + 3])]
        if taken.step < 0:
            taken = taken[::-1]
            backwards.append(axis)
        part = slice(taken[0], taken[-1] + 1, taken.step) if taken else slice(0, 0)
        view = view[(*[slice(None)] * axis, part)]
    return view, backwards


def _slice(x: Tensor, axes: Sequence[int], bounds: Bounds) -> Tensor:
    view, backwards = _forward(x, axes, bounds)
    return view.flip(backwards) if backwards else view


def _slice_scatter(x: Tensor, values: Tensor, axes: Sequence[int], bounds: Bounds) -> Tensor:
    result = x.clone()
    view, backwards = _forward(result, axes, bounds)
    view[...] = values
    if backwards:
        view.copy_(view.flip(backwards))
    return result


def _in_order(x: Tensor, order: Sequence[int], copies: bool) -> Tensor:
    moved = x.permute(list(order))
    dense = moved.clone(memory_format=torch.contiguous_format) if copies else moved.contiguous()
    return dense.permute([order.index(axis) for axis in range(x.ndim)])


def _on_rows(op: str, rows: Tensor, accurate: bool, *correction: float) -> Tensor:
    if op in ("cummax", "cummin"):
        values: Tensor = getattr(torch, op)(rows, -1).values
        return values
    if accurate and rows.dtype is torch.float64:
        return along_rows(op, rows, *correction)
    options = {"correction": correction[0]} if correction else {}
    result: Tensor = getattr(torch, op)(rows, -1, **options)
    return result


def _reduction(node: Node, accurate: bool, x: Tensor, *correction: float) -> Tensor:
    axes, keepdim = node.attrs
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    rows = x.permute([*kept, *axes]).flatten(len(kept)) if axes else x.unsqueeze(-1)
    result = _on_rows(node.op, rows, accurate, *correction).contiguous()
    if keepdim:
        return result.view([1 if axis in axes else size for axis, size in enumerate(x.shape)])
    return result


def _along(node: Node, accurate: bool, x: Tensor) -> Tensor:
    axes = node.attrs.axes
    order = [*(axis for axis in range(x.ndim) if axis not in axes), *axes]
    moved = x.permute(order)
    rows = moved.flatten(x.ndim - len(axes)) if axes else x.unsqueeze(-1)
    result = _on_rows(node.op, rows, accurate).reshape(moved.shape)
    return result.permute([order.index(axis) for axis in range(x.ndim)]).contiguous()


def _matmul(a: Tensor, b: Tensor, *bias: Tensor) -> Tensor:
    """Eager sums half types in float32, but on most CPUs it takes a hundred times as long."""
    dtype = a.dtype
    if a.is_cpu and dtype in HALVES:
        a, b, bias = a.float(), b.float(), tuple(term.float() for term in bias)
    return (torch.addmm(bias[0], a, b) if bias else torch.matmul(a, b)).to(dtype)


def _subscript(axes: Sequence[int], indices: Sequence[Tensor], wraps: bool) -> list[Tensor | None]:
    if not wraps and any(bool((index < 0).any()) for index in indices):
        raise IndexError("an index is negative")
    by_axis = dict(zip(axes, indices))
    return [by_axis.get(axis) for axis in range(axes[-1] + 1)]


def _window(node: Node, x: Tensor, fill: float, length: int, *numbers: Any) -> Tensor:
    (axis, edge, repeats), (start, step, taps, dilation, *shifts) = node.attrs, numbers
    size, count, order = x.shape[axis], 1 if taps is None else taps, x.clone().dim_order()
    firsts = torch.arange(length, device=x.device) * step // repeats + start
    firsts = sum((shift.clamp(min=0) for shift in shifts), firsts)
    at = firsts[:, None] + torch.arange(count, device=x.device) * dilation
    if edge == "constant":
        x = torch.cat([x, x.new_full([*x.shape[:axis], 1, *x.shape[axis + 1 :]], fill)], axis)
        at = at.where((at >= 0) & (at < size), size)
    elif edge == "replicate":
        at = at.clamp(0, size - 1)
    elif edge == "reflect":
        at = size - 1 - (size - 1 - at.abs()).abs()
    elif edge == "circular":
        at = at % size
    values = x.index_select(axis, at.flatten()).unflatten(axis, at.shape).movedim(axis + 1, -1)
    values = _in_order(values, [*order, x.ndim], copies=False)
    return values[..., 0] if taps is None else values


def _iota(length: int, start: float, step: float, dtype: torch.dtype) -> Tensor:
    if dtype.is_floating_point:
        return (start + step * torch.arange(length, dtype=torch.float64)).to(dtype)
    return (int(start) + int(step) * torch.arange(length)).to(dtype)


def _aliased(
    values: Tensor, x: Tensor, numbers: Sequence[int], axes: Sequence[int], also: int | None
) -> Tensor:
    if values.dtype is not x.dtype:
        return x.view(values.dtype)
    if not numbers:  # the new contents of `x`, which stays as it is until the end
        return x.new_empty_strided(x.shape, x.stride()).copy_(values)
    strides = [x.stride(axis) for axis in axes]
    strides[-1] += 0 if also is None else x.stride(also)
    start = sum(map(operator.mul, x.stride(), numbers[len(axes) :]), x.storage_offset())
    return x.as_strided(values.shape, list(map(operator.mul, strides, numbers)), start)


def _ragged_reduce(kind: str, x: Tensor, starts: Tensor, stops: Tensor) -> Tensor:
    axis, offsets = starts.ndim - 1, torch.cat([starts[..., :1], stops], -1)
    if not starts.numel():
        return x.new_empty([*starts.shape, *x.shape[axis + 1 :]])
    if ((starts < 0) | (starts > stops) | (stops > x.shape[axis])).any():
        raise IndexError("a range is out of order, or leaves its axis")
    result: Tensor = torch.segment_reduce(x, kind.removeprefix("a"), offsets=offsets, axis=axis)
    return result


def apply(
    family: str, node: Node, operands: Sequence[Any], device: torch.device, accurate: bool
) -> Any:
    """The value of any node but an input. With `accurate`, float64 sums are better than eager's."""
    attrs, aten = node.attrs, torch.ops.aten
    match family, operands:
        case "constant", ():
            return attrs.value
        case "size", (x,):
            return x.shape[attrs.axis]
        case "scalar", _:
            return _PYTHON_TYPES[node.dtype](SCALAR_OPS[attrs.function].evaluate(*operands))
        case "require", (condition,):
            if not condition:
                raise RuntimeError(attrs.message)
            return True
        case "pointwise", _:
            return _pointwise(node, device, *operands)
        case "cast", (x,):
            return x.to(node.dtype, copy=True)
        case "set", (x,):
            order, always = attrs
            return x.clone() if order is None else _in_order(x, order, always)
        case "full", (value, *sizes):
            return torch.full([int(size) for size in sizes], value, dtype=node.dtype, device=device)
        case "iota", (length, start, step):
            return _iota(length, start, step, node.dtype).to(device)
        case "slice", (x, *bounds):
            return _slice(x, attrs.axes, bounds)
        case "select", (x, position):
            return x.select(attrs.axis, position)
        case "reshape", (x, *sizes):
            return x.reshape([int(size) for size in sizes])
        case "expand", (x, *sizes):
            return x.expand([int(size) for size in sizes])
        case "permute", (x,):
            return x.permute(attrs.order)
        case "squeeze", (x,):
            if any(x.shape[axis] != 1 for axis in attrs.axes):
                raise RuntimeError(f"axes {list(attrs.axes)} of {list(x.shape)} must have size 1")
            return x.squeeze(attrs.axes)
        case "unsqueeze", (x,):
            for axis in sorted(attrs.axes):
                x = x.unsqueeze(axis)
            return x
        case "pad", (x, value, *widths):
            return aten.constant_pad_nd(x, widths, value)
        case "window", _:
            return _window(node, *operands)
        case "cat", _:
            return torch.cat(list(operands), attrs.axis)
        case "reduction", _:
            return _reduction(node, accurate, *operands)
        case "along", (x,):
            return _along(node, accurate, x)
        case "matmul", _:
            return _matmul(*operands)
        case "index", (x, *indices):
            picked = aten.index(x, _subscript(attrs.axes, indices, attrs.wraps))
            return picked if attrs.wraps else picked.contiguous()
        case "index_put", (x, values, *indices):
            return aten.index_put(
                x, _subscript(attrs.axes, indices, attrs.wraps), values, attrs.accumulate
            )
        case "gather", (x, index):
            return x.gather(attrs.axis, index)
        case "scatter", (x, values, index) if node.op == "scatter_reduce":
            return x.scatter_reduce(attrs.axis, index, values, attrs.kind)
        case "scatter", (x, values, index):
            return (x.scatter_add if attrs.accumulate else x.scatter)(attrs.axis, index, values)
        case "slice_scatter", (x, values, *bounds):
            return _slice_scatter(x, values, attrs.axes, bounds)
        case "ragged_reduce", (x, starts, stops):
            return _ragged_reduce(attrs.kind, x, starts, stops)
        case "ragged_number", (starts, stops, size):
            return torch.repeat_interleave((stops - starts).long(), output_size=size)
        case "compact", (mask, count):
            return mask.nonzero().reshape(count)
        case "aliased", (values, x, *numbers):
            return _aliased(values, x, numbers, *attrs)
        case "blank", (x,):
            return x.clone()
        case "transfer", (x,):
            return x.to(device, copy=True)
        case "call", _:
            return attrs.call.run(operands)
        case "result", (results, *_):
            return _in_order(results[attrs.position], attrs.order, False)
        case "unsized", (results,):
            return results[attrs.position]
        case "item", (x,):
            return x.reshape(attrs.elements)[attrs.position].item()
    raise NotImplementedError(f"the reference has no rule for `{node.op}`")
