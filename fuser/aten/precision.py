"""Composite ops compute half types in float32 and round once, as eager's kernels do."""

from collections.abc import Callable
from typing import Any

import torch

from concretize.graph.promotion import result_type
from fuser.aten.table import Unsupported
from fuser.builder.ops import Ops
from fuser.builder.values import Tensor


def widened(ops: Ops, x: Any) -> Any:
    """Anything but a tensor of a half type is returned as it is."""
    return ops.recorder.widened(x) if isinstance(x, Tensor) else x


def rounded_once(formula: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a lowering of a pointwise formula on floats."""

    def lowering(ops: Ops, *args: Any, **kwargs: Any) -> Any:
        dtype = result_type([x.node for x in args if isinstance(x, Tensor)])
        if not dtype.is_floating_point:
            raise Unsupported("it is lowered only for floats")
        computed = torch.promote_types(dtype, torch.float32)
        operands = [ops.cast(x, computed) if isinstance(x, Tensor) else x for x in args]
        return ops.cast(formula(ops, *operands, **kwargs), dtype)

    return lowering
