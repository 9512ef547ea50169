"""From a concrete graph to the steps that compute it. Nothing here depends on the target."""

from dataclasses import dataclass

from codegen.fuse.grouping import Refusal, Segment, Segmentation, segment
from codegen.fuse.lower import Launch
from codegen.fuse.memory import Memory
from codegen.fuse.repeats import lower_each
from concretize.collector import collector_paused
from concretize.concrete.ir import ConcreteGraph
from concretize.errors import CompileError, located
from concretize.graph.ir import OPAQUE, Device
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

    def device_of(self, launch: Launch) -> Device:
        return self.graph.nodes[launch.bound.pointers[0].storage].device


def verify_devices(program: Program) -> Program:
    """A kernel that followed another device's pointer would crash the process, or worse."""
    for launch in program.launches:
        devices = {program.graph.nodes[buffer.storage].device for buffer in launch.bound.pointers}
        if len(devices) > 1 or OPAQUE in devices:
            message = f"internal error: `{launch.about.name}` reads memory of another device."
            raise CompileError(located(message, launch.source))
    return program


def lower_all(segments: Segmentation) -> Program:
    memory = segments.memory
    spaces = [step.space for step in segments.steps if isinstance(step, Segment)]
    launches = iter(lower_each(memory, spaces, segments.kept()))
    steps = tuple(next(launches) if isinstance(s, Segment) else s for s in segments.steps)
    return Program(memory.graph, memory, steps, tuple(segments.refusals))


@collector_paused()
def build_program(concrete: ConcreteGraph) -> Program:
    return verify_devices(lower_all(segment(normalize(concrete))))
