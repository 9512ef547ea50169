"""The device and the back end of each part of a plan."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from codegen.fuse.lower import Launch
from codegen.program import Program
from codegen.target import Target
from concretize.graph.ir import Device


class Placement(NamedTuple):
    own: torch.device
    target_for: Callable[[torch.device], Target]
    """Asked only about devices that run a kernel, so that no other back end is imported."""

    def device(self, device: Device) -> torch.device:
        return device if isinstance(device, torch.device) else self.own

    def target(self, program: Program, launch: Launch) -> Target:
        return self.target_for(self.device(program.device_of(launch)))

    def gpus(self, program: Program) -> list[torch.device]:
        """Those that hold any of its tensors, the fusion's own first."""
        devices = dict.fromkeys([self.own, *(self.device(n.device) for n in program.graph.nodes)])
        return [device for device in devices if device.type == "cuda"]
