"""From a concrete graph to the steps that compute it. Nothing here depends on the target."""

from dataclasses import dataclass

from codegen.lower.lower import Launch, lower
from codegen.segment.grouping import Refusal, Segment, Segmentation, segment
from codegen.segment.memory import Memory
from concretize.collector import collector_paused
from concretize.concrete.ir import ConcreteGraph
from concretize.normalize.normalize import normalize


@dataclass(frozen=True)
class Program:
    graph: ConcreteGraph
    """The normalized graph."""
    memory: Memory
    steps: tuple[Launch | int, ...]
    """Launches, and the nodes that are library calls or bare allocations."""
    refusals: tuple[Refusal, ...]

    @property
    def launches(self) -> list[Launch]:
        return [step for step in self.steps if isinstance(step, Launch)]


def lower_all(segments: Segmentation) -> Program:
    kept = segments.kept()
    steps = tuple(
        lower(segments.memory, step.space, kept) if isinstance(step, Segment) else step
        for step in segments.steps
    )
    return Program(segments.memory.graph, segments.memory, steps, tuple(segments.refusals))


@collector_paused()
def build_program(concrete: ConcreteGraph) -> Program:
    return lower_all(segment(normalize(concrete)))
