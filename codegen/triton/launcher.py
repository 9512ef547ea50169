"""Loads a binary onto a GPU, and launches it through Triton's launcher with no JIT between."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path

import torch
from triton.compiler import CompiledKernel

from codegen.triton.calls import Launcher, launch_function
from codegen.triton.compiler import ast_source, binary_suffix
from codegen.triton.module import TritonModule
from codegen.triton.schedule import Device

_CAPTURED: set[CompiledKernel] = set()
"""Kernels that a CUDA graph has captured. Nothing says when a graph dies, so they stay loaded."""

# The three Nones are the launch's metadata and hooks, which only profilers use.
_CALL = "run({x}, {y}, 1, stream, function, packed, None, None, None, {arguments})"
# The default stream, 0, cannot be captured.
_PREAMBLE = ("if stream and is_capturing(): keep(kernel)",)


def load(
    module: TritonModule, code: bytes, metadata: Mapping[str, object], device: Device, index: int
) -> Launcher:
    # Triton makes a kernel only from files, but reads them at once.
    with tempfile.TemporaryDirectory() as folder:
        files = {
            "kernel.json": json.dumps(metadata).encode(),
            f"kernel.{binary_suffix(device)}": code,
        }
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        paths = {name: str(Path(folder, name)) for name in files}
        kernel = CompiledKernel(ast_source(module), paths, metadata["hash"])
    with torch.cuda.device(index):
        run = kernel.run  # Loads the binary onto the current device.
    place = torch.device("cuda", index)
    namespace = {
        "kernel": kernel,
        "run": run,
        "function": kernel.function,
        "packed": kernel.packed_metadata,
        "is_capturing": torch.cuda.is_current_stream_capturing,
        "keep": _CAPTURED.add,
        "allocate": lambda size: torch.empty(size, dtype=torch.uint8, device=place),
    }
    return launch_function(module, _CALL, namespace, _PREAMBLE)
