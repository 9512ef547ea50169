"""What an FX graph becomes: fusions, and straight-line Python around them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from concretize.graph.ir import Graph
from fuser.backend.shapes_only import BackendPlans
from fuser.backend.snippet import Snippet
from fuser.backend.watching import note_fusion
from fuser.events.bus import emit
from fuser.events.notices import LeftToATen


class Part(NamedTuple):
    """One fusion. The program's source calls it `plans0`, `plans1` and so on."""

    graph: Graph
    name: str
    device: torch.device
    inputs: tuple[Any, ...]
    """Their sizes and values as they were traced, for warm-up."""


class FusionCall(NamedTuple):
    part: int
    reads: tuple[str, ...]
    defines: tuple[str, ...]


class Statement(NamedTuple):
    expression: str
    reads: tuple[str, ...]
    defines: tuple[str, ...]
    """At most one variable."""
    removable: bool


@dataclass(frozen=True)
class SplitGraph:
    """Plain data, so that it can wait in AOTAutograd's cache."""

    code: Snippet
    parts: tuple[Part, ...]
    fallbacks: tuple[LeftToATen, ...]
    autotune: bool

    def link(self) -> Callable[[list[Any]], Any]:
        """The function that runs it. It takes a list of inputs, which it empties."""
        for fallback in self.fallbacks:
            emit(fallback)
        plans = {
            f"plans{number}": BackendPlans(
                part.graph, part.name, device=part.device, owns_inputs=True, autotune=self.autotune
            )
            for number, part in enumerate(self.parts)
        }
        for cache, part in zip(plans.values(), self.parts):
            note_fusion(cache, part.inputs)
        return self.code.define(**plans)


def _targets(names: Sequence[str]) -> str:
    return f"[{', '.join(names)}]"


def write_source(
    parameters: Sequence[str], steps: Sequence[FusionCall | Statement], result: Statement
) -> str:
    """Each variable is deleted after its last use, so that its memory is free as early as in
    eager. The steps are visited last first, which is how the last use is known."""
    live = set(result.reads)
    blocks = [[f"return {result.expression}"]]
    for step in reversed(steps):
        defined = [name for name in step.defines if name in live]
        if isinstance(step, Statement) and step.removable and not defined:
            continue
        dying = [name for name in dict.fromkeys(step.reads) if name not in live]
        release = [f"del {', '.join(dying)}"] if dying else []
        live = live.difference(step.defines).union(step.reads)
        if isinstance(step, Statement):
            blocks.append(["".join(f"{name} = " for name in defined) + step.expression, *release])
            continue
        blocks.append(
            [
                f"inputs = {_targets(step.reads)}",
                *release,
                f"outputs = plans{step.part}.recent(inputs)",
                f"if type(outputs) is not list: outputs = plans{step.part}.run(inputs)",
                f"{_targets(step.defines)} = outputs",
                "del outputs",
            ]
        )
    unpack = f"{_targets([name if name in live else '_' for name in parameters])} = arguments"
    blocks.append([unpack, "arguments.clear()", "_ = None"])
    lines = [line for block in reversed(blocks) for line in block]
    return "\n    ".join(["def run(arguments):", *lines]) + "\n"
