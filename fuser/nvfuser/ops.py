"""nvFuser's `fd.ops`: products and embeddings, on top of the other ops."""

from collections.abc import Callable
from typing import Any

import torch

from fuser.builder.values import Tensor
from fuser.definition.ops import DefinitionOps
from fuser.nvfuser.base import BaseOps, op
from fuser.nvfuser.draws import RandomOps
from fuser.nvfuser.movement import MovementOps
from fuser.nvfuser.pointwise import PointwiseOps
from fuser.nvfuser.reductions import ReductionOps
from fuser.nvfuser.transcript import Transcript
from fuser.nvfuser.values import Operand, TensorView

NOT_OFFERED = (
    *("sdpfa_fwd", "sdpfa_bwd", "grouped_mm", "scaled_mm", "cutlass_nvfp4_grouped_mm"),
    *("nv_block_quantize", "nv_grouped_block_quantize", "preprocess_grouped_matmul_input_sf"),
)


class Ops(PointwiseOps, MovementOps, ReductionOps, RandomOps):
    def __init__(self, core: DefinitionOps, transcript: Transcript) -> None:
        super().__init__(core, transcript)
        self.renormed: dict[int, tuple[Tensor, Tensor]] = {}
        """By node, each input that `embedding_fwd` changes, and its new value."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name == "recorder":  # as while it is copied
            raise AttributeError(name)
        if name in NOT_OFFERED:
            raise self.recorder.unknown(name, (), "nvFuser has it, but fuser does not offer it.")
        raise self.recorder.unknown(name, OP_NAMES)

    @op
    def matmul(self, arg1: TensorView, arg2: TensorView) -> TensorView:
        return self.as_value(self.core.matmul(arg1.held, arg2.held))

    @op
    def linear(
        self, arg1: TensorView, arg2: TensorView, bias: TensorView | None = None
    ) -> TensorView:
        added = None if bias is None else self.tensor(bias, "linear: `bias`")
        return self.as_value(self.core.linear(arg1.held, arg2.held, added))

    @op
    def embedding_fwd(
        self,
        input: TensorView,
        weight: TensorView,
        padding_idx: Operand | None = None,
        max_norm: Operand | None = None,
        norm_type: Operand | None = None,
        scale_grad_by_freq: Operand | None = None,
        sparse: Operand | None = None,
    ) -> TensorView:
        """As `F.embedding`, it also shortens the rows of `weight` itself to `max_norm`. The other
        options change only gradients."""
        core, table = self.core, weight.held
        rows = core.embedding(input.held, table)
        if max_norm is None:
            return self.as_value(rows)
        limit = self.number(max_norm, torch.float64)
        order = self.recorder.value(self.number(2.0 if norm_type is None else norm_type))
        wide = self.recorder.widened(rows)
        largest = core.amax(abs(wide), -1, keepdim=True)
        finite = core.sum(abs(wide) ** order, -1, keepdim=True) ** (1 / order)
        norm = core.cast(core.where(order == float("inf"), largest, finite), rows.dtype)
        scale = core.where(norm > limit, limit / (self.recorder.widened(norm) + 1e-7), 1.0)
        rows = core.cast(wide * scale, rows.dtype)
        if table.node.op == "input":
            _, current = self.renormed.get(table.position, (table, table))
            self.renormed[table.position] = table, core.index_put(current, [input.held], rows)
        return self.as_value(rows)


OP_NAMES = {name for name in dir(Ops) if name[0] != "_" and not hasattr(BaseOps, name)}
