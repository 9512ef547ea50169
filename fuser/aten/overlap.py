"""Inputs that share memory. A graph's inputs are values, so it cannot show a write to one of them
through another, as eager does."""

from collections.abc import Container, Sequence
from itertools import pairwise

import torch


def _span(tensor: torch.Tensor) -> int:
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return (reach + 1) * tensor.element_size()


def _overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """False only where that is certain. `b` must not start before `a`."""
    distance = b.data_ptr() - a.data_ptr()
    if not (a.numel() and b.numel()) or distance >= _span(a):
        return False
    # Parts of one buffer, such as `kv[:, 0]` and `kv[:, 1]`, take turns within some period.
    axes = [
        [(size, stride * x.element_size()) for size, stride in zip(x.shape, x.stride())]
        for x in (a, b)
    ]
    for period in {stride for size, stride in axes[0] + axes[1] if size > 1 and stride}:
        first, second = (
            sum((size - 1) * (stride % period) for size, stride in own) + x.element_size()
            for own, x in zip(axes, (a, b))
        )
        if first <= distance % period <= period - second:
            return False
    return True


def overlapping_pairs(tensors: Sequence[torch.Tensor]) -> list[tuple[int, int]]:
    """The positions of those that may have an element in common, in both orders."""
    storages = sorted(
        (s.data_ptr(), s.nbytes()) for s in map(torch.Tensor.untyped_storage, tensors)
    )
    if all(start + size <= after for (start, size), (after, _) in pairwise(storages)):
        return []
    pairs, ends = [], dict[int, int]()
    for start, b in sorted((x.data_ptr(), position) for position, x in enumerate(tensors)):
        ends = {a: end for a, end in ends.items() if end > start}
        pairs += [(a, b) for a in ends if _overlap(tensors[a], tensors[b])]
        ends[b] = start + _span(tensors[b])
    return pairs + [(b, a) for a, b in pairs]


def any_overlap(tensors: Sequence[torch.Tensor], pairs: Container[tuple[int, int]]) -> bool:
    return any(pair in pairs for pair in overlapping_pairs(tensors))
