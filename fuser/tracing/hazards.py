"""Which inputs a function uses after it has written others. If two such inputs share memory, eager
sees the write and a fusion would not."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from concretize.symbolic.overlap import overlapping_pairs


@dataclass
class Hazards:
    """It keeps two numbers for each input's node, since the pairs are quadratic in number."""

    turns: dict[int, int] = field(default_factory=dict)
    """How many inputs had been written before each one was."""
    uses: dict[int, int] = field(default_factory=dict)
    """How many had been written when each was last used, if any other had."""

    def write(self, node: int) -> None:
        self.turns.setdefault(node, len(self.turns))

    def use(self, node: int) -> None:
        if len(self.turns) > (node in self.turns):
            self.uses[node] = len(self.turns)

    def copy(self) -> "Hazards":
        return Hazards(dict(self.turns), dict(self.uses))

    def involved(self) -> dict[int, int]:
        """The written nodes in their turns, then the others, each with its number from `uses`."""
        written = list(self.turns)[: max(self.uses.values(), default=0)]
        return dict.fromkeys(written, 0) | self.uses


def write_shows(before: Sequence[int]) -> Callable[[Sequence[torch.Tensor]], bool]:
    """For the tensors that are `involved`, given their numbers."""
    written = (1 << max(before, default=0)) - 1
    return lambda tensors: any(a < before[b] for a, b in overlapping_pairs(tensors, written))
