"""Which tensors share memory, so that a write to one could show through another.

A graph's inputs are values. A plan gives a snapshot to each input that `overlapping` finds. A front
end has promised eager's result, in which the write does show, so it runs such a call in eager. That
costs far more than a snapshot, so it looks closer, with `overlapping_pairs`.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from operator import add, le

import torch

_MANY = 32


@lru_cache(maxsize=8)
def _all_apart(starts: tuple[int, ...], spans: tuple[int, ...]) -> bool:
    """The usual case, with no loop in Python. An optimizer's tensors seldom move at all."""
    return all(map(le, sorted(map(add, starts, spans)), sorted(starts)[1:]))


def overlapping(starts: Sequence[int], spans: Sequence[int], written: int) -> int:
    """Both the result and `written` are bit sets of positions in these ranges of bytes.

    Ranges that touch through a chain of others count as overlapping too, which is safe.
    """
    if len(starts) >= _MANY and _all_apart(tuple(starts), tuple(spans)):
        return 0
    found = cluster = 0
    end = -1
    for start, position in sorted(zip(starts, range(len(starts)))):
        if start >= end:
            cluster = 1 << position
            end = start + spans[position]
        else:
            cluster |= 1 << position
            end = max(end, start + spans[position])
            if cluster & written:
                found |= cluster
    return found


def overlapping_pairs(tensors: Sequence[torch.Tensor], written: int) -> list[tuple[int, int]]:
    """The positions of a written tensor, and of another that may have an element in common with
    it. `written` is a bit set of positions."""
    storages = [x.untyped_storage() for x in tensors]
    if not overlapping([s.data_ptr() for s in storages], [s.nbytes() for s in storages], written):
        return []
    starts, spans = [x.data_ptr() for x in tensors], [span_of(x) for x in tensors]
    near = overlapping(starts, spans, written)
    pairs: list[tuple[int, int]] = []
    reaching: list[int] = []
    for start, b in sorted((start, b) for b, start in enumerate(starts) if near >> b & 1):
        reaching = [a for a in reaching if starts[a] + spans[a] > start]
        pairs += [(a, b) for a in reaching if _may_meet(tensors[a], tensors[b])]
        reaching.append(b)
    return [(a, b) for pair in pairs for a, b in (pair, pair[::-1]) if written >> a & 1]


def span_of(tensor: torch.Tensor) -> int:
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return (reach + 1) * tensor.element_size() if tensor.numel() else 0


def _may_meet(a: torch.Tensor, b: torch.Tensor) -> bool:
    """`b` starts inside the span of `a`. False only where it is certain that no byte is in both."""
    if not b.numel():
        return False
    # Parts of one buffer, such as `kv[:, 0]` and `kv[:, 1]`, take turns within some period.
    distance = b.data_ptr() - a.data_ptr()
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


def overlaps_itself(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether two elements of such a tensor may be one in memory."""
    reach = 0
    for stride, size in sorted(zip(strides, shape)) if all(shape) else ():
        if size > 1 and stride <= reach:
            return True
        reach += stride * (size - 1)
    return False


def shared_storages(tensors: Iterable[torch.Tensor]) -> list[list[int]]:
    """For each storage that holds several of them, their positions. They need not overlap."""
    groups: dict[torch.UntypedStorage, list[int]] = {}
    for position, x in enumerate(tensors):
        groups.setdefault(x.untyped_storage(), []).append(position)
    return [group for group in groups.values() if len(group) > 1]


def address_space(tensor: torch.Tensor) -> int:
    """What to add to its addresses. Meta tensors all start at 0, so each storage is moved apart."""
    return id(tensor.untyped_storage()) << 64 if tensor.is_meta else 0
