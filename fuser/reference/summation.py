"""Ops that add many terms, to about an ulp of float64.

A float64 result has no wider type to be judged against, and eager's own long sums can be hundreds
of ulps off.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def accurately(add: Callable[[Tensor], Tensor], x: Tensor, axes: Sequence[int]) -> Tensor:
    """`add` sums elements of the float64 tensor `x` along `axes`, in any order.

    Each element is split in two. The high parts lie on a grid so coarse that their sums are exact,
    and the low parts are so small that their rounding does not show.
    """
    finite = x.nan_to_num(0, 0, 0)
    grid = torch.exp2((4 * finite.abs().sum(list(axes), keepdim=True)).log2().ceil())
    high = ((grid + finite) - grid).nan_to_num(0, 0, 0)
    return add(high) + add(x - high)


def _sum(rows: Tensor) -> Tensor:
    return accurately(lambda part: part.sum(-1, keepdim=True), rows, [-1])


def along_rows(op: str, rows: Tensor, correction: float = 0) -> Tensor:
    """`torch.<op>(rows, -1)`. Ops that add nothing are eager's."""
    length = rows.shape[-1]
    match op:
        case "sum":
            return _sum(rows)[..., 0]
        case "mean":
            return _sum(rows)[..., 0] / length
        case "cumsum":
            return accurately(lambda part: part.cumsum(-1), rows, [-1])
        case "var":
            centred = rows - _sum(rows) / length
            centred = centred - _sum(centred) / length  # the first mean was rounded
            return _sum(centred.square())[..., 0] / max(length - correction, 0)
        case "std":
            return along_rows("var", rows, correction).sqrt()
        case "softmax" | "log_softmax" if length:
            shifted = rows - rows.amax(-1, keepdim=True)
            total = _sum(shifted.exp())
            return shifted.exp() / total if op == "softmax" else shifted - total.log()
    result: Tensor = getattr(torch, op)(rows, -1)
    return result
