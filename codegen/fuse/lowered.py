"""A graph, and the steps that compute it."""

from dataclasses import dataclass, replace

import torch

from codegen.fuse.grouping import Refusal, Segment, Segmentation
from codegen.fuse.joining import join_rows_and_columns
from codegen.fuse.lower import LoweredSegment
from codegen.fuse.memory import Memory
from codegen.fuse.nothing import lower_over_nothing
from codegen.fuse.repeats import lower_each
from concretize.concrete.ir import ConcreteGraph


@dataclass(frozen=True)
class Lowered:
    graph: ConcreteGraph
    """The normalized graph."""
    memory: Memory
    steps: tuple[LoweredSegment | int, ...]
    """Launches, and the nodes that are library calls or bare allocations."""
    refusals: tuple[Refusal, ...]

    @property
    def launches(self) -> list[LoweredSegment]:
        return [step for step in self.steps if isinstance(step, LoweredSegment)]


def _joined(lowered: Lowered, own: torch.device | None) -> Lowered:
    """With rows and columns in one kernel on the CPU, where that is known to be faster."""
    nodes, steps = lowered.graph.nodes, list[LoweredSegment | int]()
    numbers: list[int] = []  # the new number of each step
    for step in lowered.steps:
        previous = steps[-1] if steps else None
        if isinstance(step, LoweredSegment) and isinstance(previous, LoweredSegment):
            device = nodes[step.bound.pointers[0].storage].device or own
            on_cpu = isinstance(device, torch.device) and device.type == "cpu"
            if on_cpu and (both := join_rows_and_columns(lowered.graph, previous, step)):
                steps.pop()
                step = both
        numbers.append(len(steps))
        steps.append(step)

    def stands(refusal: Refusal) -> bool:
        step = steps[refusal.step]
        return not (isinstance(step, LoweredSegment) and refusal.stage in step.covered)

    refusals = (refusal._replace(step=numbers[refusal.step]) for refusal in lowered.refusals)
    return replace(lowered, steps=tuple(steps), refusals=tuple(filter(stands, refusals)))


def lower_all(segments: Segmentation, device: torch.device | None = None) -> Lowered:
    """`device` is the fusion's own, if it is known."""
    memory = segments.memory
    spaces = [step.space for step in segments.steps if isinstance(step, Segment)]
    kept = segments.kept()
    launches = (
        replace(launch, over_nothing=lower_over_nothing(memory, space, kept))
        for space, launch in zip(spaces, lower_each(memory, spaces, kept))
    )
    steps = tuple(next(launches) if isinstance(s, Segment) else s for s in segments.steps)
    return _joined(Lowered(memory.graph, memory, steps, tuple(segments.refusals)), device)
