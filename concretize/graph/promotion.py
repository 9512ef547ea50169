"""Eager PyTorch's type promotion."""

from collections.abc import Sequence

import torch

from concretize.graph.ir import Node, kind_of
from concretize.graph.pointwise import Pointwise, Promotion


def result_type(operands: Sequence[Node]) -> torch.dtype:
    """Tensors with axes outrank those without, which outrank numbers, unless of a higher kind."""
    tiers: list[torch.dtype | None] = [None, None, None]
    for operand in operands:
        tier = 2 if operand.rank is None else 1 if operand.rank == 0 else 0
        weak_float = tier == 2 and operand.dtype.is_floating_point
        dtype = torch.get_default_dtype() if weak_float else operand.dtype
        current = tiers[tier]
        tiers[tier] = dtype if current is None else torch.promote_types(current, dtype)
    result, *others = (dtype for dtype in tiers if dtype is not None)
    for other in others:
        if "bif".index(kind_of(other)) > "bif".index(kind_of(result)):
            result = other
    return result


def operand_type(row: Pointwise, operands: Sequence[Node]) -> torch.dtype:
    """The type to which a pointwise op converts its operands."""
    if row.promotion is Promotion.LOGICAL:
        return torch.bool
    dtype = result_type(operands[1:] if row.name == "where" else operands)
    if row.promotion is Promotion.TO_FLOAT and not dtype.is_floating_point:
        return torch.get_default_dtype()
    return torch.int64 if row.name == "square" and dtype is torch.bool else dtype
