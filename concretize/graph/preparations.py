"""What a library call may do to a tensor before its op gets it. Saved fusions hold these names."""

from collections.abc import Callable

import torch

from concretize.symbolic.overlap import overlaps_itself

Preparation = Callable[..., torch.Tensor]


def _channels_last(x: torch.Tensor) -> torch.Tensor:
    form = torch.channels_last if x.ndim == 4 else torch.channels_last_3d
    return x.contiguous(memory_format=form)


def _dense_rows(x: torch.Tensor) -> torch.Tensor:
    return x.contiguous() if x.stride(-1) > 1 else x


def _aligned_rows(x: torch.Tensor) -> torch.Tensor:
    """Each row starts on a multiple of 8 elements. A broadcast axis stays one."""
    rows = zip(x.shape[:-1], x.stride())
    if x.stride(-1) == 1 and not any(size > 1 and stride % 8 for size, stride in rows):
        return x
    distinct = x[tuple(slice(None if stride else 1) for stride in x.stride()[:-1])]
    *leading, length = distinct.shape
    padded = x.new_zeros(*leading, -(-length // 8) * 8)
    return padded[..., :length].copy_(distinct).expand(x.shape)


def _copy_with_gaps(x: torch.Tensor, *given: int) -> torch.Tensor:
    strides = given or x.stride()
    if overlaps_itself(x.shape, strides):
        return x.clone()
    return x.new_empty_strided(x.shape, strides).copy_(x)


def _never_negative(index: torch.Tensor) -> torch.Tensor:
    """A negative index is moved out of range, since ATen would wrap it."""
    return index.where(index >= 0, torch.iinfo(index.dtype).max)


PREPARATIONS: dict[str, Preparation] = {
    "contiguous": torch.Tensor.contiguous,
    "channels_last": _channels_last,
    "dense_rows": _dense_rows,
    "aligned_rows": _aligned_rows,
    "copy": torch.Tensor.clone,
    "copy_with_gaps": _copy_with_gaps,
    "unconjugated": torch.Tensor.resolve_conj,
    "int64": torch.Tensor.long,
    "never_negative": _never_negative,
}
COPIES = ("copy", "copy_with_gaps")
"""A slot that its op writes ends with one of these."""
