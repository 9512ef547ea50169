"""Chooses, for each matmul, between a generated kernel and the library."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from codegen.fuse.lowered import Lowered
from codegen.fuse.products import GENERATED_TYPES, Candidate
from codegen.pipeline import build_plan
from codegen.plan.ir import Plan
from concretize.concrete.concretization import Concretization
from concretize.concrete.ir import Node
from concretize.concrete.key import Key
from concretize.concrete.products import dequantized_rows, rows_of
from concretize.errors import Source
from concretize.graph.ir import dtype_name
from concretize.walk.products import FEW_ROWS, decide_determinism, decide_rows, has_few_rows
from fuser.settings import settings

_MATRIX_UNITS = {
    torch.bfloat16: {"amx-bf16", "avx512bf16"},
    torch.float16: {"amx-fp16", "avx512fp16"},
}
"""Instructions that the library has and generated kernels do not use."""


class ProductChoice(NamedTuple):
    generated: bool
    reason: str


def _runs_triton(device: torch.device) -> bool:
    return device.type != "cpu" or settings().target == "triton"


def choose_product(dtype: torch.dtype, device: torch.device) -> ProductChoice:
    """The library keeps what generated kernels have not been shown to win."""
    chosen = settings()
    if dtype not in GENERATED_TYPES:
        return ProductChoice(False, f"none is generated in {dtype_name(dtype)}")
    if chosen.matmul != "auto":
        return ProductChoice(chosen.matmul == "generated", f"FUSER_MATMUL is {chosen.matmul}")
    if _runs_triton(device):
        reason = "on a GPU, only few-row dequantization and written-out attention are generated"
        return ProductChoice(False, reason)
    from codegen.cpu.native import host_processor

    features = host_processor().features
    if not features >= {"avx2", "fma"}:
        return ProductChoice(False, "generated products have been timed only with AVX2 and AVX-512")
    if features & _MATRIX_UNITS.get(dtype, set()):
        return ProductChoice(
            False, f"this processor has instructions of its own for {dtype_name(dtype)}"
        )
    return ProductChoice(True, "on this processor a generated product is the faster")


Trial = Callable[[Candidate, torch.device], bool | None]
"""Whether the generated product is the faster, or None if they cannot be timed."""
Choices = dict[int, tuple[Source, ProductChoice]]
"""By the position of each matmul in the normalized graph, its line and what was chosen."""


class ProductRule(NamedTuple):
    """`choose_product`, and its exceptions on a GPU, which depend on the graph and the sizes."""

    own: torch.device
    """The fusion's own device."""
    trial: Trial | None = None
    """Given under `max-autotune`."""

    def _device(self, node: Node) -> torch.device:
        return node.device if isinstance(node.device, torch.device) else self.own

    def _has_exceptions(self, node: Node) -> bool:
        is_automatic = node.dtype in GENERATED_TYPES and settings().matmul == "auto"
        return is_automatic and _runs_triton(self._device(node))

    def decided(self, call: Concretization) -> Concretization:
        """With all that `choose` depends on in its key."""
        nodes = call.graph.nodes
        for node in nodes:
            if node.op == "matmul" and self._has_exceptions(node):
                if (rows := dequantized_rows(nodes, node)) is not None:
                    call = decide_rows(call, node, rows)
                if self.trial:
                    call = decide_determinism(decide_rows(call, node, rows_of(nodes, node)), node)
        return call

    def choose(self, key: Key, candidate: Candidate) -> ProductChoice:
        node = candidate.node
        device = self._device(node)
        if not self._has_exceptions(node):
            return choose_product(node.dtype, device)
        if candidate.is_attention:
            return ProductChoice(True, "written-out attention then never stores its scores")
        rows = dequantized_rows(candidate.graph.nodes, node)
        if rows is not None and has_few_rows(key, rows):
            return ProductChoice(True, f"it dequantizes its weights for at most {FEW_ROWS} rows")
        if self.trial and (wins := self.trial(candidate, device)) is not None:
            return ProductChoice(wins, "max-autotune timed it as the faster")
        if rows is not None:
            return ProductChoice(False, f"on a GPU, the library takes more than {FEW_ROWS} rows")
        return choose_product(node.dtype, device)


class Chosen(NamedTuple):
    plan: Plan
    lowered: Lowered
    products: Choices


def plan_for(
    call: Concretization, rule: ProductRule, owns_inputs: bool = False, made: Choices | None = None
) -> Chosen:
    """`call` must be `decided` by the rule. `made` has the choices of a plan to build again."""
    choices = dict(made or {})

    def generates(candidate: Candidate) -> bool:
        if candidate.position not in choices:
            choices[candidate.position] = candidate.node.source, rule.choose(call.key, candidate)
        _, choice = choices[candidate.position]
        return choice.generated

    return Chosen(*build_plan(call, rule.own, owns_inputs, generates), choices)
