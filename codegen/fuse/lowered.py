"""A graph, and the steps that compute it. Nothing here depends on the target."""

from dataclasses import dataclass

from codegen.fuse.grouping import Refusal, Segment, Segmentation
from codegen.fuse.lower import Launch
from codegen.fuse.memory import Memory
from codegen.fuse.repeats import lower_each
from concretize.concrete.ir import ConcreteGraph


@dataclass(frozen=True)
class Lowered:
    graph: ConcreteGraph
    """The normalized graph."""
    memory: Memory
    steps: tuple[Launch | int, ...]
    """Launches, and the nodes that are library calls or bare allocations."""
    refusals: tuple[Refusal, ...]

    @property
    def launches(self) -> list[Launch]:
        return [step for step in self.steps if isinstance(step, Launch)]


def lower_all(segments: Segmentation) -> Lowered:
    memory = segments.memory
    spaces = [step.space for step in segments.steps if isinstance(step, Segment)]
    launches = iter(lower_each(memory, spaces, segments.kept()))
    steps = tuple(next(launches) if isinstance(s, Segment) else s for s in segments.steps)
    return Lowered(memory.graph, memory, steps, tuple(segments.refusals))
