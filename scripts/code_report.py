"""Reports on each workload's GPU kernels, from their compiled code. It needs no GPU.

    .venv/bin/python scripts/code_report.py [--scale medium] [--unaligned] [workload ...]

Registers, instructions and access widths are read from the binaries. Bytes are counted as the
`cuda:sm_90` source runs in the interpreter, which takes a few seconds for each million elements.
"""

import argparse
import math
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from rich import box
from rich.console import Console
from rich.table import Table

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import fuser
from benchmarks.workloads import SCALES, WORKLOADS
from codegen.pipeline import build_plan
from codegen.plan.tuning import tune
from codegen.triton import language, named_target
from codegen.triton.calls import launch_function
from codegen.triton.resources import Resources, resources
from codegen.triton.targets import module_of
from concretize.symbolic.expr import evaluate
from fuser.service.building import requests_for
from fuser.service.service import SERVICE
from fuser.service.targets import targets_named

TARGETS = ("cuda:sm_80", "cuda:sm_90", "hip:gfx942")
Arguments = tuple[Any, ...]


def _trimmed(tensor: torch.Tensor, axes: int = 1) -> torch.Tensor:
    """A copy whose last axes are cut to multiples of 8."""
    for axis in range(-axes, 0):
        tensor = tensor.narrow(axis, 0, tensor.shape[axis] // 8 * 8)
    return tensor.contiguous()


_ALIGN: dict[str, Callable[..., Arguments]] = {
    "window_softmax": lambda x, start, stop: (x, 4, -4),
    "causal_softmax": lambda scores, mask: (_trimmed(scores, 2), _trimmed(mask, 2)),
    "padded_stencil": lambda x: (_trimmed(x),),
    "concat_normalize": lambda left, right: (left, _trimmed(right)),
    "shifted_cross_entropy": lambda logits, labels: (_trimmed(logits), labels % 1000),
    "transposed_add": lambda x, y: (_trimmed(x, 2), _trimmed(y, 2)),
    "lagged_energy": lambda x, lag: (x, 4),
}
"""The workloads whose own inputs are misaligned on purpose."""


def inputs_of(name: str, scale: str, aligned: bool = True) -> Arguments:
    arguments: Arguments = WORKLOADS[name][1](SCALES[scale], 0)
    return _ALIGN[name](*arguments) if aligned and name in _ALIGN else arguments


class Traffic:
    """The bytes that interpreted kernels touch. Within one sweep each counts once, as a cache
    would have it; a sweep is a launch, or one of its loops."""

    def __init__(self) -> None:
        self._addresses: dict[tuple[Any, ...], list[Any]] = defaultdict(list)
        self._launch = self._loop = 0

    @contextmanager
    def recording(self) -> Iterator[None]:
        builder, tl = language.BUILDER, language.TL
        program_id, loop, load, store = tl.program_id, tl.range, tl.load, tl.store

        def start_program(axis: int) -> Any:
            self._launch += axis == 0 and builder.thread.program == (0, 0)
            self._loop = 0
            return program_id(axis)

        def start_loop(*bounds: Any) -> Any:
            self._loop += 1
            return loop(*bounds)

        def access(kind: str, function: Callable[..., Any]) -> Callable[..., Any]:
            def record(pointer: Any, *values: Any, **options: Any) -> Any:
                addresses = pointer.data
                if "mask" in options:
                    addresses = addresses[np.broadcast_to(options["mask"].data, addresses.shape)]
                width = pointer.tensor.dtype.element_ty.primitive_bitwidth // 8
                self._addresses[kind, width, self._launch, self._loop].append(addresses.ravel())
                return function(pointer, *values, **options)

            return record

        with mock.patch.multiple(
            tl,
            program_id=start_program,
            range=start_loop,
            load=access("load", load),
            store=access("store", store),
        ):
            yield

    def moved(self) -> int:
        return sum(
            width * len(np.unique(np.concatenate(parts)))
            for (_, width, *_), parts in self._addresses.items()
        )

    def least(self, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> int:
        """One read of each input element that is used, and one write of each result."""
        total = 0
        for kind, tensors in (("load", inputs), ("store", inputs + outputs)):
            parts = [a for key, found in self._addresses.items() if key[0] == kind for a in found]
            addresses = np.unique(np.concatenate(parts))
            for tensor in tensors:
                start, size = tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes()
                inside = (addresses >= start) & (addresses < start + size)
                total += tensor.itemsize * int(inside.sum())
        return total


def bytes_moved(function: Callable[..., Any], arguments: Arguments) -> tuple[int, int]:
    """What the kernels move, and the least that any could."""
    traffic = Traffic()
    with traffic.recording():
        result = function(*arguments)
    inputs = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
    outputs = list(result) if isinstance(result, tuple) else [result]
    return traffic.moved(), traffic.least(inputs, outputs)


class Figures(NamedTuple):
    name: str
    used: Resources
    per_element: list[float]
    """Instructions, in each loop; or in the whole kernel, if it has no loop."""
    busy: float
    """The share of the processors that get work, in the kernel's largest launch."""


def _grids(kernel: Any, arguments: list[int]) -> list[int]:
    """The number of programs in each of its launches."""
    grids: list[int] = []
    names = {"grids": grids, "allocate": lambda size: torch.empty(size, device="meta")}
    launch_function(module_of(kernel), "grids.append({x} * {y})", names)(None, *arguments)
    return grids


def compiled(function: Any, arguments: Arguments, name: str) -> Iterator[Figures]:
    """For each launch of a jit function."""
    target, call = named_target(name), function.definition(*arguments).concretize(arguments)
    plan = build_plan(call, torch.device("meta")).plan
    requests = requests_for(tune(plan, targets_named(name)), arguments)
    for launch, request in zip(plan.launches, requests):
        (built,) = SERVICE.kernels.get([request])
        used = resources(built.compiled)
        schedule = target.schedule(request.kernel, request.variant)
        numbers = evaluate([*launch.sizes, *launch.scalars], arguments)
        programs = max(_grids(built.compiled, [*[0] * len(launch.pointers), *numbers]))
        elements = math.prod(schedule.tile) / schedule.threads
        per_element = [count / elements for count in used.instructions]
        busy = min(1, programs / target.device.processors)
        yield Figures(built.compiled.name, used, per_element, busy)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("workloads", nargs="*", metavar="workload", help="by default, all of them")
    parser.add_argument("--scale", choices=SCALES, default="medium")
    parser.add_argument("--unaligned", action="store_true", help="use the benchmark's own inputs")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"no workload {min(unknown)!r}; there are {', '.join(WORKLOADS)}")
    os.environ["FUSER_TARGET"] = "triton"

    table = Table("workload", "MB moved / least", "target", "kernel", box=box.MARKDOWN)
    headings = "load bits", "store bits", "registers", "spilled bytes", "barriers"
    for heading in (*headings, "instructions an element", "processors busy"):
        table.add_column(heading, justify="right")
    for name in options.workloads or WORKLOADS:
        function = fuser.jit(WORKLOADS[name][0])
        arguments = inputs_of(name, options.scale, not options.unaligned)
        moved, least = bytes_moved(function, arguments)
        lead = [name, f"{moved / 1e6:.2f} / {least / 1e6:.2f} = {moved / least:.2f}"]
        for target in TARGETS:
            for kernel, used, per_element, busy in compiled(function, arguments, target):
                counts = used.load_bits, used.store_bits, used.registers, used.local_bytes
                instructions = " + ".join(f"{count:.0f}" for count in per_element)
                figures = *map(str, (*counts, used.barriers)), instructions, f"{busy:.0%}"
                table.add_row(*lead, target, kernel, *figures)
                lead = ["", ""]
    Console(width=None if sys.stdout.isatty() else 240).print(table)


if __name__ == "__main__":
    main()
