"""Nearest, linear and cubic interpolation, one axis after another. In a gradient, each element
gathers from the few results that lie near it."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from fuser.aten.creation import Shape
from fuser.aten.table import Unsupported, lowers
from fuser.aten.windows import Taps, Window, along, in_format, stacked, summed, tap
from fuser.builder.ops import Ops
from fuser.builder.values import Integer, Number, Tensor

_TAPS = {"nearest": 1, "nearest-exact": 1, "linear": 2, "cubic": 4}
RESIZES = {
    **{f"upsample_nearest{n}d": ("nearest", n) for n in (1, 2, 3)},
    **{f"_upsample_nearest_exact{n}d": ("nearest-exact", n) for n in (1, 2, 3)},
    **{f"upsample_{name}linear{n}d": ("linear", n) for n, name in enumerate(("", "bi", "tri"), 1)},
    "upsample_bicubic2d": ("cubic", 2),
}
"""By ATen's name, the kind and the number of axes."""
_CUBIC = -0.75
_ROUNDING = 2.0**-21
"""More than the relative error of a position in float32."""


def _cubic_weights(t: Tensor) -> list[Tensor]:
    def near(x: Tensor) -> Tensor:
        return (x * (_CUBIC + 2) - (_CUBIC + 3)) * x * x + 1

    def far(x: Tensor) -> Tensor:
        return ((x * _CUBIC - 5 * _CUBIC) * x + 8 * _CUBIC) * x - 4 * _CUBIC

    return [far(t + 1), near(t), near(1 - t), far((1 - t) + 1)]


class _Resize(NamedTuple):
    """Of one axis. Result `i` lies at `ratio * (i + centre) - origin` among the elements."""

    ops: Ops
    kind: str
    axis: int
    old: Integer
    new: Integer
    factor: float | None
    corners: bool
    dtype: torch.dtype
    """Of positions and weights."""

    @property
    def repeats(self) -> int | None:
        """The factor, if it is a whole power of two, so that positions are exact."""
        exact = self.factor and self.factor >= 1 and math.frexp(self.factor)[0] == 0.5
        return int(self.factor or 0) if exact else None

    @property
    def centre(self) -> float:
        return 0.0 if self.corners or self.kind == "nearest" else 0.5

    @property
    def origin(self) -> float:
        return self.centre if _TAPS[self.kind] > 1 else 0.0

    def ratio(self) -> Number:
        ops = self.ops
        if self.corners:
            return ops.where(self.new > 1, (self.old - 1) / ops.maximum(self.new - 1, 1), 0.0)
        return 1 / self.factor if self.factor else self.old / ops.maximum(self.new, 1)

    def sources(self, results: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The position of the first tap of these results, and the weights of all. As in ATen, the
        product is not rounded before the origin is taken off."""
        ops, wide = self.ops, torch.float64
        ratio = ops.cast(ops.full([], self.ratio(), self.dtype), wide)
        place = ops.cast((ops.cast(results, wide) + self.centre) * ratio - self.origin, self.dtype)
        place = ops.maximum(place, 0) if self.kind == "linear" else place
        below = ops.minimum(ops.cast(ops.floor(place), torch.int64), self.old - 1)
        if _TAPS[self.kind] == 1:
            return below, []
        beyond = ops.minimum(place - below, 1)
        if self.kind == "linear":
            return below, [1 - beyond, beyond]
        return below - 1, _cubic_weights(beyond)

    def spacing(self) -> Integer:
        """Of the taps. Where the length stays, ATen's linear kernels do not read a neighbour."""
        return (self.ops.recorder.value(self.new) != self.old) * 1 if self.kind == "linear" else 1

    def forward(self, x: Tensor) -> Tensor:
        ops, count = self.ops, _TAPS[self.kind]
        if count == 1 and self.repeats:
            return tap(ops, x, Window(self.axis, self.new, edge="inside", repeats=self.repeats))
        first, weights = self.sources(ops.iota(self.new))
        margin = count // 4 * 2  # a shift cannot be negative
        shifts = first + margin if margin else first
        window = Window(
            self.axis, self.new, -margin, 0, count, self.spacing(), "replicate", 1, shifts
        )
        taps = Taps(ops, [window])
        terms = [v * along(ops, w, self.axis, x.ndim) for v, w in zip(taps.of(x), weights)]
        return taps.fold("sum", terms or taps.of(x), x)

    def _near(self) -> Window:
        """For each element, results among which are all that read it."""
        ops, count = self.ops, _TAPS[self.kind]
        reach = count // 2 - self.origin
        if self.repeats:
            start = math.ceil(-reach * self.repeats - self.centre)
            return Window(self.axis, self.old, start, self.repeats, count * self.repeats)
        density = 1 / ops.maximum(self.ratio(), 1 / (ops.recorder.value(self.new) * count + 1))
        slack = density * _ROUNDING * (self.old + count)
        starts = ops.iota(
            self.old, -reach * density - (slack + self.centre), density, torch.float64
        )
        taps = ops.minimum(ops.floor(density * count + slack * 2) + 1, self.new)
        shifts = ops.cast(ops.ceil(starts), torch.int64)
        # With one result, all positions are 0.
        return Window(self.axis, self.old, 0, 0, taps, shifts=shifts * (taps < self.new))

    def backward(self, grad: Tensor) -> Tensor:
        ops, window = self.ops, self._near()
        if self.factor:
            fits = ops.recorder.value(self.new) <= self.old * self.factor
            ops.recorder.require(fits, "the gradient is larger than the scale factor makes it")
        if _TAPS[self.kind] == 1 and self.repeats:
            return summed(ops, grad, [window])
        results = stacked(ops, ops.iota(self.new), window._replace(axis=0))
        first, weights = self.sources(results)
        own = ops.unsqueeze(ops.iota(self.old), 1)
        table = ops.full([], math.nan, self.dtype)  # NaN where the result does not read the element
        for number, weight in enumerate(weights or [ops.full([], 1, self.dtype)]):
            reads = ops.clamp(first + self.spacing() * number, 0, self.old - 1) == own
            table = ops.where(reads, ops.where(ops.isnan(table), weight, table + weight), table)
        taps = Taps(ops, [window])
        columns = taps.columns(along(ops, table, self.axis, grad.ndim))
        pairs = zip(taps.of(grad), columns)
        return taps.fold("sum", (ops.where(ops.isnan(w), 0, g * w) for g, w in pairs), grad)


def _resizes(
    kind: str, ops: Ops, x: Tensor, old: Shape, new: Shape, settings: Sequence[Any]
) -> list[_Resize]:
    """The last axis comes first, as in ATen's sums."""
    corners, *factors = settings if _TAPS[kind] > 1 else (False, *settings)
    if not x.ndim == len(old) == len(new) + 2 == len(factors) + 2:
        raise Unsupported("its sizes do not suit its tensor")
    if not x.dtype.is_floating_point and not (x.dtype is torch.uint8 and _TAPS[kind] == 1):
        raise Unsupported("ATen rounds integers in a way of its own")
    resizes, dtype = [], torch.promote_types(x.dtype, torch.float32)
    for axis, (length, given) in enumerate(zip(new, factors), 2):
        if given is not None and not isinstance(given, int | float):
            raise Unsupported("its scale factor is not a constant")
        factor = given if given and given > 0 and not corners else None
        resize = _Resize(ops, kind, axis, old[axis], length, factor, corners, dtype)
        if factor and (1 < factor < 1.5 or (2 < factor < 2.5 and _TAPS[kind] == 1)):
            raise Unsupported("some of ATen's kernels ignore this factor where the axis is short")
        if _TAPS[kind] == 1 and dtype is torch.float64 and not resize.repeats:
            raise Unsupported("only some of ATen's kernels find the nearest element in float64")
        sizes = ops.recorder.value(old[1]) * old[axis] * ops.maximum(length, 0)
        ops.recorder.require(sizes > 0, "interpolate: only the batch may be empty")
        resizes.append(resize)
    return resizes[::-1]


def _interpolate(kind: str, ops: Ops, x: Tensor, shape: Shape, *settings: Any) -> Tensor:
    result = in_format(ops, ops.recorder.widened(x))
    for resize in _resizes(kind, ops, x, x.shape, shape, settings):
        result = resize.forward(result)
    return ops.cast(result, x.dtype)


def _gradient(kind: str, ops: Ops, grad: Tensor, new: Shape, old: Shape, *settings: Any) -> Tensor:
    total = in_format(ops, ops.recorder.widened(grad))
    for resize in reversed(_resizes(kind, ops, grad, old, new, settings)):
        total = resize.backward(total)
    return ops.cast(total, grad.dtype)


for _name, (_kind, _) in RESIZES.items():
    lowers(_name)(partial(_interpolate, _kind))
    lowers(f"{_name}_backward")(partial(_gradient, _kind))


def resized(name: str, x: torch.Tensor, shape: Sequence[Any] | None, *settings: Any) -> Any:
    """ATen's `vec` overload of one of `RESIZES`, but its sizes stay symbolic and it stays one op.
    Gives None for arguments that do not suit each other."""
    *corners, factors = settings
    if (shape is None) == (factors is None) or len(shape or factors or ()) != x.ndim - 2:
        return None
    factors = [None] * (x.ndim - 2) if factors is None else list(map(float, factors))
    shape = shape or [
        n * int(s) if s == int(s) else torch.sym_int(n * s) for n, s in zip(x.shape[2:], factors)
    ]
    return getattr(torch.ops.aten, name).default(x, shape, *corners, *factors)


def interpolate(
    input: torch.Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    """`F.interpolate` by way of `resized`, or None where only that function knows what to do."""
    count = input.ndim - 2
    modes = {"linear": 1, "bilinear": 2, "trilinear": 3, "bicubic": 2}
    name = f"upsample_{mode}{count}d"
    name = f"_upsample_nearest_exact{count}d" if mode == "nearest-exact" else name
    size, factors = (
        x if x is None or isinstance(x, list | tuple) else [x] * count for x in (size, scale_factor)
    )
    is_plain = all(isinstance(n, int) for n in size or ()) and not any(
        isinstance(x, torch.Tensor) for x in factors or ()
    )
    if name not in RESIZES or antialias or recompute_scale_factor or not is_plain:
        return None
    if mode in modes:
        return resized(name, input, size, bool(align_corners), factors)
    return resized(name, input, size, factors) if align_corners is None else None
