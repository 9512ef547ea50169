"""Chooses, for each matmul, between a generated kernel and the library."""

from typing import NamedTuple

import torch

from codegen.pipeline import Planned, build_plan
from concretize.concrete.concretization import Concretization
from concretize.concrete.ir import Node
from concretize.graph.ir import HALVES, dtype_name
from fuser.settings import settings

_MATRIX_UNITS = {
    torch.bfloat16: {"amx-bf16", "avx512bf16"},
    torch.float16: {"amx-fp16", "avx512fp16"},
}
"""Instructions that the library has and generated kernels do not use."""


class ProductChoice(NamedTuple):
    generated: bool
    reason: str


def choose_product(dtype: torch.dtype, device: torch.device) -> ProductChoice:
    """The library keeps what generated kernels have not been shown to win."""
    chosen = settings()
    if dtype is not torch.float32 and dtype not in HALVES:
        return ProductChoice(False, f"none is generated in {dtype_name(dtype)}")
    if chosen.matmul != "auto":
        return ProductChoice(chosen.matmul == "generated", f"FUSER_MATMUL is {chosen.matmul}")
    if device.type != "cpu" or chosen.target == "triton":
        return ProductChoice(False, "Triton's products use no tensor cores")
    from codegen.cpu.native import host_processor

    features = host_processor().features
    if not features >= {"avx2", "fma"}:
        return ProductChoice(False, "generated products have been timed only with AVX2 and AVX-512")
    if features & _MATRIX_UNITS.get(dtype, set()):
        return ProductChoice(
            False, f"this processor has instructions of its own for {dtype_name(dtype)}"
        )
    return ProductChoice(True, "on this processor a generated product is the faster")


def choice_for(node: Node, own: torch.device) -> ProductChoice:
    return choose_product(node.dtype, node.device if isinstance(node.device, torch.device) else own)


def plan_for(call: Concretization, device: torch.device, owns_inputs: bool = False) -> Planned:
    return build_plan(call, device, owns_inputs, lambda node: choice_for(node, device).generated)
