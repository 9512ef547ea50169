"""Chooses, for each matmul, between a generated kernel and the library."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from codegen.fuse.lowered import Lowered
from codegen.fuse.products import GENERATED_TYPES, Candidate
from codegen.pipeline import build_plan
from codegen.plan.ir import Plan
from concretize.concrete.concretization import Concretization
from concretize.concrete.ir import Node
from concretize.concrete.key import Key
from concretize.concrete.products import (
    dequantized_rows,
    has_weights_along_depth,
    rows_of,
    sizes_of,
)
from concretize.errors import Source
from concretize.graph.ir import dtype_name
from concretize.symbolic.conditions import ge, le
from concretize.walk.products import (
    Form,
    decide_determinism,
    decide_proportions,
    decide_rows,
    has_few_rows,
    has_proportions,
)
from fuser.settings import settings

_FEW_ROWS_ON_GPU = 16
"""As many as one tile of a tensor core has."""
_FEW_ROWS_ON_CPU = 8
"""Up to here, a product takes as long as reading its weights, whatever instructions there are."""
_PAIRED_ROWS = 128
"""Past here, the library repays what it spends on packing bfloat16 weights."""
_TIMED_WITH = {"avx2", "fma"}
_MATRIX_UNITS = {torch.bfloat16: {"amx-bf16"}, torch.float16: {"amx-fp16", "avx512fp16"}}
"""Instructions that the library has and generated kernels do not use."""


class ProductChoice(NamedTuple):
    generated: bool
    reason: str


_FASTER = ProductChoice(True, "on this processor a generated product is the faster")
_ATTENTION = ProductChoice(True, "written-out attention then never stores its scores")


def _runs_triton(device: torch.device) -> bool:
    return device.type != "cpu" or settings().target == "triton"


def _features() -> frozenset[str]:
    from codegen.cpu.native import host_processor

    return host_processor().features


def _has_matrix_units(dtype: torch.dtype) -> bool:
    return not _features().isdisjoint(_MATRIX_UNITS.get(dtype, ()))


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
    if not _features() >= _TIMED_WITH:
        return ProductChoice(False, "generated products have been timed only with AVX2 and AVX-512")
    return _outdone(dtype) if _has_matrix_units(dtype) else _FASTER


def _outdone(dtype: torch.dtype) -> ProductChoice:
    return ProductChoice(
        False, f"this processor has instructions of its own for {dtype_name(dtype)}"
    )


def _most_rows(nodes: Sequence[Node], matmul: Node) -> int | None:
    """Those of a generated product on a CPU, if the library has the better instructions."""
    if _has_matrix_units(matmul.dtype):
        return _FEW_ROWS_ON_CPU
    if matmul.dtype is torch.bfloat16 and "avx512bf16" in _features():
        return _PAIRED_ROWS if has_weights_along_depth(nodes, matmul) else _FEW_ROWS_ON_CPU
    return None


def _skinny_forms(nodes: Sequence[Node], matmul: Node) -> dict[str, Form]:
    """Large products that would leave a CPU's tiles nearly empty, or that have too few of them for
    the threads. The library is so slow in the half types that it gains only on the first."""
    if not _features() >= _TIMED_WITH or dequantized_rows(nodes, matmul) is not None:
        return {}
    batch, rows, depth, columns = sizes_of(nodes, matmul)
    forms = {"few results": le(rows * columns, 16) + ge(batch * depth, 4096)}
    if matmul.dtype is torch.float32:
        forms["little depth"] = le(depth, 16) + ge(batch * rows + columns, 4096)
        forms["great depth"] = ge(depth, 8192) + le(rows, 128) + le(columns, 128)
    return forms


Trial = Callable[[Candidate, torch.device], bool | None]
"""Whether the generated product is the faster, or None if they cannot be timed."""
Choices = dict[int, tuple[Source, ProductChoice]]
"""By the position of each matmul in the normalized graph, its line and what was chosen."""


class ProductRule(NamedTuple):
    """`choose_product`, and its exceptions, which depend on the graph and the sizes."""

    own: torch.device
    """The fusion's own device."""
    trial: Trial | None = None
    """Given under `max-autotune`."""

    def _device(self, node: Node) -> torch.device:
        return node.device if isinstance(node.device, torch.device) else self.own

    def _has_exceptions(self, node: Node) -> bool:
        return node.op == "matmul" and node.dtype in GENERATED_TYPES and settings().matmul == "auto"

    def decided(self, call: Concretization) -> Concretization:
        """With all that `choose` depends on in its key."""
        nodes = call.graph.nodes
        may_attend = any(node.op == "softmax" for node in nodes)
        for node in filter(self._has_exceptions, nodes):
            if not _runs_triton(self._device(node)):
                if most := _most_rows(nodes, node):
                    call = decide_rows(call, node, rows_of(nodes, node), most)
                # Attention is generated in any proportions, so they would only multiply its plans.
                if not (may_attend and len(nodes[node.args[1]].shape) > 2):
                    for name, form in _skinny_forms(nodes, node).items():
                        call = decide_proportions(call, node, name, form)
                continue
            if (rows := dequantized_rows(nodes, node)) is not None:
                call = decide_rows(call, node, rows, _FEW_ROWS_ON_GPU)
            if self.trial:
                call = decide_rows(call, node, rows_of(nodes, node), _FEW_ROWS_ON_GPU)
                call = decide_determinism(call, node)
        return call

    def choose(self, key: Key, candidate: Candidate) -> ProductChoice:
        node, nodes = candidate.node, candidate.graph.nodes
        device = self._device(node)
        if not self._has_exceptions(node):
            return choose_product(node.dtype, device)
        if _runs_triton(device):
            return self._on_gpu(key, candidate, device)
        for name, form in _skinny_forms(nodes, node).items():
            if has_proportions(key, form) and not candidate.is_attention:
                return ProductChoice(False, f"the library is faster on a large one with {name}")
        if not (most := _most_rows(nodes, node)):
            return choose_product(node.dtype, device)
        if has_few_rows(key, rows_of(nodes, node), most):
            return ProductChoice(True, f"it has at most {most} rows")
        if candidate.is_attention and not _has_matrix_units(node.dtype):
            return _ATTENTION
        return _outdone(node.dtype)

    def _on_gpu(self, key: Key, candidate: Candidate, device: torch.device) -> ProductChoice:
        node, few = candidate.node, _FEW_ROWS_ON_GPU
        if candidate.is_attention:
            return _ATTENTION
        rows = dequantized_rows(candidate.graph.nodes, node)
        if rows is not None and has_few_rows(key, rows, few):
            return ProductChoice(True, f"it dequantizes its weights for at most {few} rows")
        if self.trial and (wins := self.trial(candidate, device)) is not None:
            return ProductChoice(wins, "max-autotune timed it as the faster")
        if rows is not None:
            return ProductChoice(False, f"on a GPU, the library takes more than {few} rows")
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
