"""What an FX graph becomes: fusions, and straight-line Python around them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from concretize.graph.ir import Graph
from fuser.backend.aliasing import OnlyApart
from fuser.backend.shapes_only import BackendPlans
from fuser.backend.snippet import Snippet
from fuser.backend.watching import note_fusion
from fuser.events.bus import emit
from fuser.events.notices import LeftToATen
from fuser.service.parts import plans_for


class Part(NamedTuple):
    """One fusion. The program's source calls it `plans0`, `plans1` and so on."""

    graph: Graph
    name: str
    device: torch.device
    inputs: tuple[Any, ...]
    """Their sizes and values as they were traced, for warm-up."""


@dataclass(frozen=True)
class SplitGraph:
    """Plain data, so that it can wait in AOTAutograd's cache."""

    code: Snippet
    parts: tuple[Part, ...]
    fallbacks: tuple[LeftToATen, ...]
    autotune: bool
    is_one_fusion: bool
    """Whether nothing but one fusion reads or writes a tensor's elements."""

    def link(self) -> Callable[[list[Any]], Any]:
        """The function that runs it. It takes a list of inputs, which it empties.

        Its `if_apart`, where it has one, does the same or else raises `MayOverlap` at once.
        """
        for fallback in self.fallbacks:
            emit(fallback)
        options = {"owns_inputs": True, "autotune": self.autotune}
        plans = {
            f"plans{number}": plans_for(
                part.graph, part.name, BackendPlans, device=part.device, **options
            )
            for number, part in enumerate(self.parts)
        }
        for cache, part in zip(plans.values(), self.parts):
            note_fusion(cache, part.inputs)
        run = self.code.define(**plans)
        if self.is_one_fusion and isinstance(only := plans["plans0"], BackendPlans):
            vars(run)["if_apart"] = self.code.define(plans0=OnlyApart(only))
        return run
