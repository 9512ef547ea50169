"""Shape rules that a supported release of torch gets wrong."""

from collections.abc import Callable

import torch

from fuser.torch_private.schemas import OpOverload, stock_attention_rule


def _attention_on_cpu(
    query: torch.Tensor, *args: object, **kwargs: object
) -> tuple[torch.Tensor, ...]:
    """torch 2.11 says that the logsumexp is float32, even for float64 operands."""
    attention, logsumexp = stock_attention_rule()(query, *args, **kwargs)
    return attention, logsumexp.to(torch.promote_types(query.dtype, torch.float32))


SHAPE_RULES: dict[OpOverload, Callable[..., object]] = {}
if torch.__version__ < "2.13":
    _ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    SHAPE_RULES[_ATTENTION] = _attention_on_cpu
