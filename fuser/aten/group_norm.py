"""Group norm. Where channels are innermost, a group's own rows are too short for vectors. So the
pixels of each channel are reduced first, and then the channels of each group."""

from collections.abc import Sequence

from fuser.aten.creation import assigned
from fuser.aten.normalization import moments
from fuser.aten.table import Unsupported, lowers
from fuser.builder.ops import Ops
from fuser.builder.values import Integer, Number, Tensor


class _Groups:
    def __init__(self, ops: Ops, x: Tensor, count: Integer) -> None:
        if x.ndim < 2:
            raise Unsupported("it has no channels")
        self._ops, self._x = ops, x
        ops.recorder.require(x.size(1) % count == 0, "the groups must divide the channels")
        self._shape = [x.size(0), count, x.size(1) // count]
        self.pixels = tuple(range(2, x.ndim))

    def split(self, by_channel: Tensor) -> Tensor:
        return self._ops.reshape(by_channel, self._shape)

    def spread(self, by_group: Tensor) -> Tensor:
        """To each channel, ready to broadcast over the pixels."""
        ops, (rows, count, size) = self._ops, self._shape
        group = ops.iota(self._x.size(1)) // ops.maximum(size, 1)
        by_channel = ops.index_select(ops.reshape(by_group, [rows, count]), 1, group)
        return ops.reshape(by_channel, [rows, self._x.size(1), *[1] * len(self.pixels)])

    def parameter(self, vector: Tensor) -> Tensor:
        ops, channels = self._ops, self._x.size(1)
        return ops.reshape(ops.recorder.widened(vector), [channels, *[1] * len(self.pixels)])

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if not self.pixels:
            return moments(self._ops, self.split(x), [2])
        within, means = map(self.split, moments(self._ops, x, self.pixels))
        between, mean = moments(self._ops, means, [2])
        return self._ops.mean(within, 2, keepdim=True) + between, mean


def _scaled(
    ops: Ops, groups: _Groups, y: Tensor, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    y = y if weight is None else y * groups.parameter(weight)
    return y if bias is None else y + groups.parameter(bias)


@lowers("native_group_norm")
def _native_group_norm(
    ops: Ops, x: Tensor, weight: Tensor | None, bias: Tensor | None, *settings: Number
) -> tuple[Tensor, Tensor, Tensor]:
    *_, count, eps = settings
    groups, wide = _Groups(ops, x, count), ops.recorder.widened(x)  # type: ignore[arg-type]
    variance, mean = groups.moments(wide)
    scale = ops.rsqrt(variance + eps)
    y = _scaled(ops, groups, (wide - groups.spread(mean)) * groups.spread(scale), weight, bias)
    dtype = next(item.dtype for item in (weight, bias, x) if item is not None)
    mean, scale = (ops.cast(ops.squeeze(statistic, 2), dtype) for statistic in (mean, scale))
    return ops.cast(y, x.dtype), mean, scale


@lowers("group_norm")
def _group_norm(
    ops: Ops,
    x: Tensor,
    count: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: Number,
    cudnn: bool,
    *,
    channels_last: bool = False,
) -> Tensor:
    """Only `jit` meets it. A contiguous group is one row, which one kernel keeps in the cache."""
    if channels_last:
        return _native_group_norm(ops, x, weight, bias, count, eps)[0]
    (rows, channels, *rest), groups = x.shape, _Groups(ops, x, count)
    grouped = ops.reshape(ops.recorder.widened(x), [rows, count, channels // count, *rest])
    variance, mean = moments(ops, grouped, range(2, grouped.ndim))
    y = ops.reshape((grouped - mean) * ops.rsqrt(variance + eps), x.shape)
    return ops.cast(_scaled(ops, groups, y, weight, bias), x.dtype)


@lowers("native_group_norm_backward")
def _group_norm_backward(
    ops: Ops,
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    scale: Tensor,
    weight: Tensor | None,
    rows: Integer,
    channels: Integer,
    area: Integer,
    count: Integer,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    groups, widened = _Groups(ops, x, count), ops.recorder.widened
    grad, scale = widened(grad), groups.spread(widened(scale))
    normal = (widened(x) - groups.spread(widened(mean))) * scale
    sums = [ops.recorder.tensor("sum", [y], groups.pixels, True) for y in (normal * grad, grad)]

    def for_input() -> Tensor:
        along, centre = (
            groups.spread(ops.mean(groups.split(_scaled(ops, groups, y, weight, None)), 2) / area)
            for y in sums
        )
        weighted = _scaled(ops, groups, grad, weight, None)
        return assigned(ops, x, (weighted - centre - normal * along) * scale)

    def for_parameter(terms: Tensor) -> Tensor:
        total = ops.sum(terms, [0, *groups.pixels])
        return total if weight is None else ops.cast(total, weight.dtype)

    parameters = (for_parameter(y) if is_wanted else None for y, is_wanted in zip(sums, wanted[1:]))
    return for_input() if wanted[0] else None, *parameters
