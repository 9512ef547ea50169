"""What is remembered of a call: its numbers, and its tensors' geometry, but never their data."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from codegen.plan.ir import Plan
from concretize.concrete.key import Key
from concretize.graph.ir import Graph

_MAX_CALLS = 32


class SeenTensor(NamedTuple):
    """It has a tensor's methods, so that an `Expr` can be evaluated on it."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    misalignment: int
    """Its address, modulo 16."""

    def stride(self) -> tuple[int, ...]:
        return self.strides

    def data_ptr(self) -> int:
        return self.misalignment


Call = tuple[object, ...]
"""A `SeenTensor` or a number for each input."""


def remember(inputs: Sequence[object]) -> Call:
    return tuple(
        SeenTensor(x.shape, x.stride(), x.data_ptr() % 16) if isinstance(x, torch.Tensor) else x
        for x in inputs
    )


@dataclass(eq=False)
class PlanRecord:
    function: str
    graph: Graph
    device: torch.device
    key: Key
    calls: list[Call]
    """The call that built the plan, then the latest of those that needed new variants."""
    follows_read: bool = False
    """Whether data decides its key, which warm-up then cannot reach."""
    plan: Plan = field(init=False, repr=False)
    """Once it is built."""

    def add_call(self, inputs: Sequence[object]) -> None:
        self.calls.append(remember(inputs))
        del self.calls[1:-_MAX_CALLS]
