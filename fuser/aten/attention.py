"""`scaled_dot_product_attention`, written out where its products are to be generated. Code
generation then makes one kernel of it, as it does of attention that a program writes out."""

import math
from collections.abc import Sequence

import torch

from concretize.graph.ops import OPS
from fuser.aten.reductions import safe_softmax
from fuser.aten.table import Unsupported, lowers
from fuser.builder.ops import Ops
from fuser.builder.values import Number, Tensor
from fuser.service.products import choose_product

FLASH_ON_CPU = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default


def guessed_order(query: Tensor) -> Sequence[int]:
    """Attention lays its result out as its query. A wrong guess costs a copy."""
    nodes, node = query.owner.nodes, query.node
    while OPS[node.op].family in ("pointwise", "cast", "slice"):
        operands = [nodes[arg] for arg in node.args if nodes[arg].rank == node.rank]
        if not operands:
            break
        node = operands[0]
    axes = range(query.ndim)
    return [node.attrs.order.index(axis) for axis in axes] if node.op == "permute" else axes


def _for_each_head(ops: Ops, x: Tensor, query: Tensor) -> Tensor:
    *batch, heads, length, width = x.shape
    copies = query.size(-3) // ops.maximum(heads, 1)
    ops.recorder.require(
        copies * heads == query.size(-3), "the key and value heads must divide the query heads"
    )
    repeated = ops.expand(ops.unsqueeze(x, -3), [*batch, heads, copies, length, width])
    return ops.reshape(repeated, [*batch, heads * copies, length, width])


def _masked(ops: Ops, scores: Tensor, mask: Tensor | None, is_causal: bool) -> Tensor:
    if is_causal:
        queries, keys = (ops.iota(scores.size(axis)) for axis in (-2, -1))
        return ops.where(keys <= ops.unsqueeze(queries, 1), scores, -math.inf)
    if mask is None:
        return scores
    if mask.dtype is torch.bool:  # added, as in eager, so that a hidden NaN still shows
        mask = ops.where(mask, ops.full([], 0, scores.dtype), -math.inf)
    return scores + ops.expand(mask, scores.shape)


@lowers("scaled_dot_product_attention")
def _attention(
    ops: Ops,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: Number,
    is_causal: bool,
    *,
    scale: Number | None = None,
    enable_gqa: bool = False,
    on: torch.device,
    order: Sequence[int] | None = None,
) -> Tensor:
    choice = choose_product(query.dtype, on)
    if not choice.generated:
        raise Unsupported(choice.reason)
    if not isinstance(dropout, int | float) or dropout:
        raise Unsupported("only the library draws its random numbers")
    operands, masks = (query, key, value), (torch.bool, torch.float32, query.dtype)
    if any(x.dtype is not query.dtype or x.ndim < 2 + enable_gqa for x in operands) or (
        mask is not None and (is_causal or mask.ndim < 2 or mask.dtype not in masks)
    ):
        raise Unsupported("the library decides whether it takes these operands")
    wide, key, value = map(ops.recorder.widened, operands)
    if enable_gqa:
        key, value = (_for_each_head(ops, x, query) for x in (key, value))
    scale = ops.maximum(query.size(-1), 1) ** -0.5 if scale is None else scale
    scores = _masked(ops, ops.matmul(wide, ops.transpose(key, -2, -1)) * scale, mask, is_causal)
    result = ops.cast(ops.matmul(safe_softmax(ops, scores, -1, None), value), query.dtype)
    if order is None:
        order = guessed_order(query) if query.ndim == result.ndim == 4 else range(result.ndim)
    return ops.recorder.tensor("set", [result], tuple(order), True)


@lowers("_scaled_dot_product_flash_attention_for_cpu")
def _flash_attention(
    ops: Ops,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: Number,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: Number | None = None,
    on: torch.device,
    order: Sequence[int] | None = None,
) -> tuple[Tensor, None]:
    """`order` is that of the first result. A front end gives it if the second is never used."""
    if order is None:
        raise Unsupported("the library's backward pass needs its own forward pass")
    operands = query, key, value, attn_mask, dropout, is_causal
    return _attention(ops, *operands, scale=scale, enable_gqa=True, on=on, order=order), None


TAKE_DEVICE = (torch.ops.aten.scaled_dot_product_attention.default, FLASH_ON_CPU)
