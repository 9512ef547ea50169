"""The rule for accuracy: no further from float64 than twice eager's error, plus a few ulps."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from concretize.graph.ir import Node
from concretize.graph.pointwise import OF_TORCH

ULPS = 4
NUDGED_RUNS = 4
"""In one run, two nudges may cancel."""
_PIECE = 2**16
_APPROXIMATED = {name for name, row in OF_TORCH.items() if row.cost > 2} - {
    *("trunc_div", "floor_divide", "fmod", "remainder")
}


def nudge(coins: torch.Generator, node: Node, operands: Sequence[Tensor], value: object) -> object:
    """Moves the result of each inexact op by an ulp, which for a sum is an ulp of its terms.

    Where terms cancel, an ulp of the output says little, and eager may be exact by luck.
    """
    if not isinstance(value, Tensor) or not node.dtype.is_floating_point or not value.numel():
        return value
    if node.op in ("sum", "mean"):
        axes, keepdim = node.attrs
        scale = torch.linalg.vector_norm(operands[0], 2, axes or None, keepdim)
        scale = scale * (value.numel() / max(operands[0].numel(), 1) if node.op == "mean" else 1)
    elif node.op == "cumsum" and node.attrs.axes:
        scale = operands[0].square().cumsum(node.attrs.axes[0]).sqrt()
    elif node.op in _APPROXIMATED or node.op in (
        "prod",
        "var",
        "std",
        "softmax",
        "log_softmax",
        "cumprod",
        "logcumsumexp",
    ):
        scale = value.abs()
    else:
        return value
    upward = torch.rand(value.shape, generator=coins, device="cpu") < 0.5
    step = scale.nan_to_num(0, 0, 0) * torch.finfo(node.dtype).eps
    return value + torch.where(upward.to(value.device), step, -step)


def like_eager(
    coins: torch.Generator, node: Node, operands: Sequence[Tensor], value: object
) -> object:
    """As eager might compute it, adding in another order. Its rounding errors can all have one
    sign, as where a mean is subtracted, and the mean's last bit decides which."""
    if node.op in ("sum", "mean"):
        value = nudge(coins, node, operands, value)
    is_float = node.dtype.is_floating_point
    return value.to(node.dtype) if is_float and isinstance(value, Tensor) else value


def same(a: Tensor, b: Tensor) -> Tensor:
    return (a == b) | ((a != a) & (b != b))


def _in_pieces(*tensors: Tensor) -> Iterator[Sequence[Tensor]]:
    """Matching views that fit the cache. Comparing whole tensors would take longer than computing
    them, and several times their memory."""
    waiting = [tensors]
    while waiting:
        parts = waiting.pop()
        first = parts[0]
        if first.numel() <= _PIECE or not first.is_cpu:
            yield parts
            continue
        long_axes = [axis for axis, size in enumerate(first.shape) if size > 1]
        axis = max(long_axes, key=first.stride().__getitem__)
        rows = max(_PIECE * first.size(axis) // first.numel(), 1)
        waiting += zip(*(x.split(rows, axis) for x in parts))


def identical(a: Tensor, b: Tensor) -> bool:
    return all(torch.equal(x, y) or bool(same(x, y).all()) for x, y in _in_pieces(a, b))


def _largest_gap(a: Tensor, exact: Tensor) -> float:
    gaps = ((x.double() - y).abs_().nan_to_num_(0, 0, 0) for x, y in _in_pieces(a, exact))
    return max((float(gap.max()) for gap in gaps if gap.numel()), default=0.0)


def _within(actual: Tensor, other: Tensor, ulps: int, spread: float) -> Tensor:
    info = torch.finfo(actual.dtype)
    wide = other.to(torch.float64 if 8 in (actual.itemsize, other.itemsize) else torch.float32)
    ulp = wide.abs().clamp_(min=info.tiny).nan_to_num_(0, 0, 0).mul_(info.eps)
    return (actual.to(wide.dtype) - wide).abs_() <= ulp.mul_(ulps).add_(spread)


class Judgement:
    """Whether one result keeps the rule. Each reference can only excuse more of its elements, so
    they are computed one at a time, and only while some are `in_doubt`."""

    def __init__(self, actual: Tensor, eager: Tensor) -> None:
        self._actual, self._eager = actual, eager
        self._is_float = actual.dtype.is_floating_point
        self._exact: Tensor | None = None
        self._eager_error = self._nudged_error = 0.0
        self._wrong = torch.empty_like(actual, dtype=torch.bool)
        # An element this near to eager's is within the rule, wherever the exact value lies.
        for wrong, ours, theirs in _in_pieces(self._wrong, actual, eager):
            right = same(ours, theirs)
            if self._is_float and not right.all():
                right |= _within(ours, theirs, ULPS - 1, 0.0)
            wrong.copy_(~right)

    @property
    def in_doubt(self) -> bool:
        return bool(self._wrong.any())

    @property
    def _spread(self) -> float:
        return 2 * self._eager_error + ULPS * self._nudged_error

    def consider(self, reference: Tensor, is_like_eager: bool) -> None:
        """The float64 reference first. One that `is_like_eager` counts as another run of eager."""
        if self._exact is None:
            self._exact = reference
            self._eager_error = _largest_gap(self._eager, reference) if self._is_float else 0.0
        elif self._is_float and is_like_eager:
            self._eager_error = max(self._eager_error, _largest_gap(reference, self._exact))
        elif self._is_float:
            self._nudged_error = max(self._nudged_error, _largest_gap(reference, self._exact))
        for wrong, ours, new, exact in _in_pieces(
            self._wrong, self._actual, reference, self._exact
        ):
            if wrong.any():
                wrong &= ~same(ours, new)
                if self._is_float:
                    wrong &= ~_within(ours, exact, ULPS, self._spread)

    def fault(self) -> str:
        """Describes the elements that are still in doubt."""
        assert self._exact is not None
        wrong, at = self._wrong, tuple(self._wrong.nonzero()[0].tolist())
        allowance = f" The error may be {self._spread:.3g} plus {ULPS} ulps."
        return (
            f"differs in {int(wrong.sum())} of {wrong.numel()} elements. The first, at {list(at)}, "
            f"is {self._actual[at].item()}, but eager gives {self._eager[at].item()}, "
            f"and a float64 reference gives {self._exact[at].item()}.{allowance * self._is_float}"
        )
