"""Runs a module's source on host memory, in Triton's interpreter."""

from collections.abc import Callable

import numpy as np
import torch
import triton.language as tl

from codegen.triton.builder import FailedAssertError
from codegen.triton.calls import Launcher, launch_function
from codegen.triton.language import BUILDER, MATH, TL, Tile
from codegen.triton.loading import define
from codegen.triton.module import TritonModule
from codegen.triton.writer import CHECK_MESSAGE

_NUMPY_TYPES = {"i32": np.int32, "i64": np.int64, "fp64": np.float64}


def runner(module: TritonModule) -> Callable[..., int]:
    """Takes a grid's width and height, then the arguments. Gives a failed check's number, or 0."""
    kernel = define(module, lambda function: function, TL, MATH)
    parameters = [
        (name, tl.str_to_ty(type, None), _NUMPY_TYPES.get(type, np.uint64))
        for name, type in module.signature.items()
    ]

    def run(width: int, height: int, *arguments: int | float) -> int:
        tiles = []
        for (name, type, storage), argument in zip(parameters, arguments, strict=True):
            # A GPU would fault, or read the wrong bytes, if a tuning fact were false.
            if name in module.divisors and argument % module.divisors[name]:
                raise AssertionError(f"{name} of {module.name} is not aligned as promised")
            tiles.append(Tile.of(np.array([argument], storage), type))
        try:
            with np.errstate(all="ignore"):
                for y, x in np.ndindex(height, width):
                    BUILDER.thread.program = x, y
                    kernel(*tiles)
        except FailedAssertError as failure:
            return int(str(failure).removeprefix(CHECK_MESSAGE))
        return 0

    return run


def load(module: TritonModule) -> Launcher:
    namespace: dict[str, object] = {
        "run": runner(module),
        "allocate": lambda size: torch.empty(size, dtype=torch.uint8, device="cpu"),
    }
    call = "if failed := run({x}, {y}, {arguments}): return failed"
    return launch_function(module, call, namespace)
