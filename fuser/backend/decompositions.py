"""Which of PyTorch's decompositions AOTAutograd applies before the graph arrives."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from fuser.aten import LOWERINGS
from fuser.aten.matrices import is_library_call
from fuser.backend import private

_BEYOND_CORE = (
    *("_native_batch_norm_legit", "_native_batch_norm_legit_functional", "native_batch_norm"),
    *("_native_batch_norm_legit_no_training", "_batch_norm_no_update", "batch_norm_backward"),
    *("_batch_norm_with_update_functional", "native_group_norm", "elu", "round", "narrow_copy"),
    *("dist", "special_ndtr"),
)
"""Ops that core ATen keeps whole, and whose decompositions fuse."""

_LEFT_WHOLE = (
    *("col2im", "im2col", "isin", "max_unpool2d", "max_unpool3d", "resize_as", "hann_window"),
    *("affine_grid_generator", "_euclidean_dist", "special_log_ndtr"),
)
"""Their decompositions are slower than their kernels, or would still need ATen."""

_ONLY_FOR_FLOATS = ("linspace", "logspace")
"""For integers, their kernels truncate the ends first, and their decompositions do not."""


def _for_floats(function: Callable[..., Any]) -> Callable[..., Any]:
    def decomposition(*args: Any, **kwargs: Any) -> Any:
        dtype = kwargs.get("dtype") or torch.get_default_dtype()
        return function(*args, **kwargs) if dtype.is_floating_point else NotImplemented

    return decomposition


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    return {
        op: _for_floats(function) if op.overloadpacket.__name__ in _ONLY_FOR_FLOATS else function
        for op, function in private.core_decompositions(_BEYOND_CORE).items()
        if op not in LOWERINGS
        and op.overloadpacket.__name__ not in _LEFT_WHOLE
        and torch.Tag.nondeterministic_seeded not in op.tags
        and not is_library_call(op)
    }
