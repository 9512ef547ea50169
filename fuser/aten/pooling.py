"""Max and average pooling, with fixed or adaptive windows. In a gradient, each element gathers from
the windows that cover it, unless those are many."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from fuser.aten.creation import Shape, assigned
from fuser.aten.table import Unsupported, lowers
from fuser.aten.windows import Taps, Window, along, in_format, summed, tap
from fuser.builder.ops import Ops
from fuser.builder.values import Integer, Tensor

Setting = Sequence[int]
_MOST_COVERING = 9
_NOWHERE = 2**31 - 1
"""Positions in a plane are int32, which halves the work of tracking them."""


class Pool(NamedTuple):
    """Windows of one size along an axis."""

    axis: int
    size: int
    stride: int
    padding: int = 0
    dilation: int = 1
    ceil_mode: bool = False

    @property
    def reach(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def window(self, ops: Ops, extent: Integer) -> Window:
        room = ops.recorder.value(extent) + (2 * self.padding - self.reach)
        length = (room + (self.stride - 1) * self.ceil_mode) // self.stride + 1
        if self.ceil_mode:  # the last window must start before the padding on the right
            length = length - ((length - 1) * self.stride >= extent + self.padding) * 1
        ops.recorder.require(length > 0, "the window is larger than the padded input")
        edge = "constant" if self.padding or self.ceil_mode else "inside"
        return Window(self.axis, length, -self.padding, self.stride, self.size, self.dilation, edge)

    def repeated(self, ops: Ops, values: Tensor) -> Tensor:
        """Each window's value, once for each element of its stride."""
        length = values.size(self.axis) * self.stride
        return tap(ops, values, Window(self.axis, length, edge="inside", repeats=self.stride))

    def covering(self, extent: Integer) -> Window:
        """For each element, the `repeated` values of the windows that may reach it."""
        count = -(-self.reach // self.stride)
        return Window(self.axis, extent, self.padding, 1, count, -self.stride)


def pools_of(
    rank: int,
    count: int,
    size: Setting,
    stride: Setting,
    padding: Setting,
    dilation: Setting,
    ceil_mode: bool = False,
) -> list[Pool]:
    """For the `count` last axes. ATen is left to refuse settings that make no sense."""
    given = [[s] if isinstance(s, int) else s for s in (size, stride or size, padding, dilation)]
    if rank - count not in (1, 2) or any(len(setting) not in (1, count) for setting in given):
        raise Unsupported("its settings do not suit its tensor")
    if not all(isinstance(number, int) for setting in given for number in setting):
        raise Unsupported("its settings are not constants")
    pools = []
    for number in range(count):
        taps, step, margin, gap = (setting[number % len(setting)] for setting in given)
        if min(taps, step, margin + 1, gap) < 1:
            raise Unsupported("a setting is out of range")
        pools.append(Pool(rank - count + number, taps, step, margin, gap, ceil_mode))
    return pools


def _windows(ops: Ops, x: Tensor, pools: Sequence[Pool]) -> list[Window]:
    if any(pool.padding > pool.size // 2 for pool in pools):
        raise Unsupported("the padding is more than half of a window")
    _require_elements(ops, x, len(pools) + 1)
    return [pool.window(ops, x.size(pool.axis)) for pool in pools]


def _require_elements(ops: Ops, x: Tensor, count: int) -> None:
    ops.recorder.require(math.prod(x.shape[-count:]) > 0, "pooling: only the batch may be empty")


def _floats(ops: Ops, x: Tensor) -> Tensor:
    if not x.dtype.is_floating_point:
        raise Unsupported("it is lowered only for floats")
    return in_format(ops, ops.recorder.widened(x))


def _adaptive(ops: Ops, axis: int, old: Integer, new: Integer) -> Window:
    """With `old` and `new` exchanged, these are the windows that cover each element."""
    ends, parts = ops.iota(new, old, old), ops.maximum(new, 1)
    starts = (ends - old) // parts
    counts = (ends + (parts - 1)) // parts - starts
    longest = (old + (parts - 1)) // parts + (old % parts != 0) * 1
    return Window(axis, new, 0, 0, longest, shifts=starts, counts=counts)


def _adaptive_windows(ops: Ops, x: Tensor, shape: Shape, count: int) -> list[Window]:
    if len(shape) != count or x.ndim - count not in (1, 2):
        raise Unsupported("its sizes do not suit its tensor")
    _require_elements(ops, x, count)
    return [_adaptive(ops, a, x.size(a), n) for a, n in enumerate(shape, x.ndim - count)]


# Max


def _positions(ops: Ops, x: Tensor, count: int) -> Tensor:
    """Of each element in its plane, which the `count` last axes make up."""
    ops.recorder.require(
        math.prod(x.shape[-count:]) < _NOWHERE, "max pooling takes planes of under 2**31 elements"
    )
    first, *others = (
        along(ops, ops.iota(x.size(axis), dtype=torch.int32), axis, x.ndim)
        for axis in range(x.ndim - count, x.ndim)
    )
    for axis, within in enumerate(others, x.ndim - len(others)):
        first = first * x.size(axis) + within
    return first


def _largest(ops: Ops, x: Tensor, windows: Sequence[Window]) -> tuple[Tensor, Tensor]:
    """The values and their positions: that of the last NaN, or else the first of equals."""
    if x.dtype is torch.bool:
        raise Unsupported("it is not lowered for bools")
    lowest = -math.inf if x.dtype.is_floating_point else torch.iinfo(x.dtype).min
    x, positions = in_format(ops, x), _positions(ops, x, len(windows))
    for taps in Taps.in_steps(ops, windows):
        values = taps.of(x, lowest)
        best = taps.fold("amax", values, x)
        keys = [
            ops.where(ops.isnan(value), ~at, ops.where(value == taps.beside(best), at, _NOWHERE))
            for value, at in zip(values, taps.of(positions, _NOWHERE))
        ]
        key = taps.fold("amin", keys, x)
        x, positions = best, ops.maximum(key, ~key)
    return x, assigned(ops, ops.cast(x, torch.int64), positions)


def _chosen(ops: Ops, x: Tensor, grad: Tensor, positions: Tensor, taps: Taps) -> Tensor:
    """The gradient of `x`, from the windows that chose each element."""
    own = taps.beside(_positions(ops, x, len(taps.windows)))
    pairs = zip(taps.of(grad), taps.of(positions, -1))
    total = taps.fold("sum", (ops.where(at == own, value, 0) for value, at in pairs), grad)
    return assigned(ops, in_format(ops, x), total)


def _scattered(ops: Ops, x: Tensor, grad: Tensor, positions: Tensor, count: int) -> Tensor:
    """The same, where each element would have too many windows to ask."""
    kept = x.shape[:-count]
    zeros = ops.full([*kept, math.prod(x.shape[-count:])], 0, grad.dtype)
    flat = [ops.reshape(y, [*kept, math.prod(y.shape[-count:])]) for y in (positions, grad)]
    return assigned(ops, in_format(ops, x), ops.reshape(ops.scatter_add(zeros, -1, *flat), x.shape))


def _max_pool(count: int, ops: Ops, x: Tensor, *settings: Setting) -> tuple[Tensor, Tensor]:
    *sizes, ceil_mode = settings
    pools = pools_of(x.ndim, count, *sizes, ceil_mode)  # type: ignore[call-arg, arg-type]
    return _largest(ops, x, _windows(ops, x, pools))


def _max_pool_backward(
    count: int,
    ops: Ops,
    grad: Tensor,
    x: Tensor,
    size: Setting,
    stride: Setting,
    padding: Setting,
    dilation: Setting,
    ceil_mode: bool,
    indices: Tensor,
) -> Tensor:
    pools = pools_of(x.ndim, count, size, stride, padding, dilation, ceil_mode)
    if math.prod(-(-pool.reach // pool.stride) for pool in pools) > _MOST_COVERING:
        return _scattered(ops, x, _floats(ops, grad), indices, count)
    grad, positions = _floats(ops, grad), ops.cast(indices, torch.int32)
    for pool in pools:
        grad, positions = pool.repeated(ops, grad), pool.repeated(ops, positions)
    taps = Taps(ops, [pool.covering(x.size(pool.axis)) for pool in pools])
    return _chosen(ops, x, grad, positions, taps)


def _adaptive_max_pool(count: int, ops: Ops, x: Tensor, shape: Shape) -> tuple[Tensor, Tensor]:
    if not x.dtype.is_floating_point:
        raise Unsupported("it is lowered only for floats")
    _require_elements(ops, x, x.ndim - 1)
    return _largest(ops, x, _adaptive_windows(ops, x, shape, count))


def _adaptive_max_pool_backward(
    count: int, ops: Ops, grad: Tensor, x: Tensor, indices: Tensor
) -> Tensor:
    return _scattered(ops, x, _floats(ops, grad), indices, count)


# Average


def _areas(
    ops: Ops, x: Tensor, pools: Sequence[Pool], with_padding: bool, override: int | None
) -> Tensor | int:
    """What each window's sum is divided by."""
    if override == 0:
        raise Unsupported("it would divide by zero")
    area: Tensor | int = 1
    for pool in pools:
        if pool.ceil_mode or (pool.padding and not with_padding):
            margin, extent = pool.padding * with_padding, x.size(pool.axis)
            starts = ops.iota(pool.window(ops, extent).length, -pool.padding, pool.stride)
            spans = ops.minimum(starts + pool.size, extent + margin) - ops.maximum(starts, -margin)
            area = along(ops, ops.cast(spans, torch.float32), pool.axis, x.ndim) * area
        else:
            area = area * pool.size
    return override or area


def _avg_pool(
    count: int,
    ops: Ops,
    x: Tensor,
    size: Setting,
    stride: Setting,
    padding: Setting,
    ceil_mode: bool,
    with_padding: bool,
    override: int | None,
) -> Tensor:
    pools = pools_of(x.ndim, count, size, stride, padding, [1], ceil_mode)
    for pool in pools if count == 3 else ():
        ops.recorder.require(x.size(pool.axis) >= pool.size, "the window is larger than the input")
    total = summed(ops, _floats(ops, x), _windows(ops, x, pools))
    return ops.cast(total / _areas(ops, x, pools, with_padding, override), x.dtype)


def _avg_pool_backward(
    count: int,
    ops: Ops,
    grad: Tensor,
    x: Tensor,
    size: Setting,
    stride: Setting,
    padding: Setting,
    ceil_mode: bool,
    with_padding: bool,
    override: int | None,
) -> Tensor:
    pools = pools_of(x.ndim, count, size, stride, padding, [1], ceil_mode)
    total = _floats(ops, grad) / _areas(ops, x, pools, with_padding, override)
    for pool in reversed(pools):
        window = pool.covering(x.size(pool.axis))
        if pool.size % pool.stride:  # the earliest window reaches only some elements of a stride
            phases = ops.iota(window.length, pool.padding) % pool.stride
            window = window._replace(counts=(pool.size - 1 - phases) // pool.stride + 1)
        total = summed(ops, pool.repeated(ops, total), [window])
    return assigned(ops, in_format(ops, x), total)


def _adaptive_areas(ops: Ops, windows: Sequence[Window], rank: int) -> Tensor:
    sides = (along(ops, w.counts, w.axis, rank) for w in windows if w.counts is not None)
    return math.prod(sides, start=next(sides))


def _adaptive_avg_pool(count: int, ops: Ops, x: Tensor, shape: Shape) -> Tensor:
    windows = _adaptive_windows(ops, x, shape, count)
    mean = summed(ops, _floats(ops, x), windows) / _adaptive_areas(ops, windows, x.ndim)
    return ops.cast(mean, x.dtype)


def _adaptive_avg_pool_backward(count: int, ops: Ops, grad: Tensor, x: Tensor) -> Tensor:
    windows = _adaptive_windows(ops, x, grad.shape[-count:], count)
    shares = _floats(ops, grad) / _adaptive_areas(ops, windows, x.ndim)
    covering = [_adaptive(ops, w.axis, w.length, x.size(w.axis)) for w in reversed(windows)]
    return assigned(ops, in_format(ops, x), summed(ops, shares, covering))


def _contiguous(lowering: Callable[..., Any], count: int, ops: Ops, *args: object) -> object:
    results = lowering(count, ops, *args)
    is_pair = isinstance(results, tuple)
    return tuple(map(ops.contiguous, results)) if is_pair else ops.contiguous(results)


lowers("max_pool1d")(lambda *args: _max_pool(1, *args)[0])
_BY_RANK: dict[str, Callable[..., object]] = {
    "max_pool{}d_with_indices": _max_pool,
    "max_pool{}d_with_indices_backward": _max_pool_backward,
    "adaptive_max_pool{}d": _adaptive_max_pool,
    "adaptive_max_pool{}d_backward": _adaptive_max_pool_backward,
    "avg_pool{}d": _avg_pool,
    "avg_pool{}d_backward": _avg_pool_backward,
    "_adaptive_avg_pool{}d": _adaptive_avg_pool,
    "_adaptive_avg_pool{}d_backward": _adaptive_avg_pool_backward,
}
for _name, _lowering in _BY_RANK.items():
    lowers(_name.format(2))(partial(_lowering, 2))
    # Of ATen's pools of volumes, only this one gives channels-last results.
    _of_volumes = _lowering if _name.startswith("max") else partial(_contiguous, _lowering)
    lowers(_name.format(3))(partial(_of_volumes, 3))
