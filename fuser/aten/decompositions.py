"""Which of PyTorch's decompositions take apart the ops that have no lowering."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from concretize.graph.ir import HALVES
from fuser.aten import LOWERINGS
from fuser.aten.foreach import foreach_decompositions
from fuser.aten.matrices import is_library_call
from fuser.torch_private.compiler.decompositions import core_decompositions, dynamos_fma
from fuser.torch_private.schemas import OpOverload

Decomposition = Callable[..., Any]

_BATCH_NORMS = (
    *("_native_batch_norm_legit", "_native_batch_norm_legit_functional", "native_batch_norm"),
    *("_native_batch_norm_legit_no_training", "_batch_norm_no_update"),
    "_batch_norm_with_update_functional",
)
_BEYOND_CORE = (
    *_BATCH_NORMS,
    *("batch_norm_backward", "elu", "round", "narrow_copy", "dist"),
    "special_ndtr",
)
"""Ops that core ATen keeps whole, and whose decompositions fuse."""

_LEFT_WHOLE = (
    *("isin", "max_unpool2d", "max_unpool3d", "resize_as", "hann_window"),
    *("affine_grid_generator", "_euclidean_dist", "special_log_ndtr"),
)
"""Their decompositions are slower than their kernels, or would still need ATen."""


def _for_floats(stock: Decomposition, *args: Any, **kwargs: Any) -> Any:
    """For integers, the kernel truncates the ends first, and the decomposition does not."""
    dtype = kwargs.get("dtype") or torch.get_default_dtype()
    return stock(*args, **kwargs) if dtype.is_floating_point else NotImplemented


def _as_an_image(x: torch.Tensor) -> torch.Tensor:
    """The CPU's kernels for images give contiguous or channels-last results, as `cat` does."""
    return torch.cat([x]) if x.device.type == "cpu" else x


def _batch_norm(stock: Decomposition, *args: Any, **kwargs: Any) -> Any:
    result, *statistics = stock(*args, **kwargs)
    return _as_an_image(result), *statistics


_CORRECTIONS: dict[str, Decomposition] = {
    **dict.fromkeys(("linspace", "logspace"), _for_floats),
    **dict.fromkeys(_BATCH_NORMS, _batch_norm),
}


def _corrected(op: OpOverload, stock: Decomposition) -> Decomposition:
    correction = _CORRECTIONS.get(op.overloadpacket.__name__)
    return partial(correction, stock) if correction else stock


def _mixed_group_norm(x: torch.Tensor, weight: Any, bias: Any, *settings: Any) -> Any:
    """With float32 parameters, eager's statistics are float32. Tracing gives them `x`'s type."""
    if x.dtype not in HALVES or all(p is None or p.dtype in HALVES for p in (weight, bias)):
        return NotImplemented
    result, *statistics = torch.ops.aten.native_group_norm(x.float(), weight, bias, *settings)
    return result.to(x.dtype), *statistics


def _multiply_add(a: Any, b: Any, c: torch.Tensor) -> Any:
    """What Dynamo makes of `c.add_(a, alpha=b)` and its like, where `b` is a tensor."""
    dtype = (a * b + c).dtype
    wide = torch.float32 if dtype in HALVES else dtype
    a, b, c = (x.to(wide) if isinstance(x, torch.Tensor) else x for x in (a, b, c))
    return (c + a * b).to(dtype)


@cache
def decompositions() -> dict[OpOverload, Decomposition]:
    return (
        foreach_decompositions()
        | {torch.ops.aten.native_group_norm.default: _mixed_group_norm}
        | dict.fromkeys(dynamos_fma(), _multiply_add)
        | {
            op: _corrected(op, function)
            for op, function in core_decompositions(_BEYOND_CORE).items()
            if op not in LOWERINGS
            and op.overloadpacket.__name__ not in _LEFT_WHOLE
            and torch.Tag.nondeterministic_seeded not in op.tags
            and not is_library_call(op)
        }
    )
