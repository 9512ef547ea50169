"""Composite ops compute half types in float32 and round once, as eager's kernels do."""

from collections.abc import Callable

import torch

from concretize.graph.promotion import result_type
from fuser.aten.table import Unsupported
from fuser.builder.ops import Ops
from fuser.builder.values import Tensor


def rounded_once(formula: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Makes a lowering of a pointwise formula on floats."""

    def lowering(ops: Ops, *args: object, **kwargs: object) -> Tensor:
        dtype = result_type([x.node for x in args if isinstance(x, Tensor)])
        if not dtype.is_floating_point:
            raise Unsupported("it is lowered only for floats")
        computed = torch.promote_types(dtype, torch.float32)
        operands = [ops.cast(x, computed) if isinstance(x, Tensor) else x for x in args]
        return ops.cast(formula(ops, *operands, **kwargs), dtype)

    return lowering
