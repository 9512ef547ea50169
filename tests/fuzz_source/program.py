"""A function in plain PyTorch, the calls that are made of it, and what a call leaves behind."""

import functools
import linecache
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint

from tests.fuzz_source.statements import PRELUDE

_NAMES = {"torch": torch, "F": F, "numpy": numpy, "functools": functools, "checkpoint": checkpoint}
_PRELUDE = compile(PRELUDE, "<state>", "exec")
MEMORY = 160
"""The length of each of the two buffers, `p` and `q`, that a call's tensors are views of."""


class Call(NamedTuple):
    change: str
    """A statement that runs before it."""
    arguments: str
    """An expression in `p` and `q`."""
    seed: int


@dataclass(frozen=True)
class Program:
    seed: int
    lines: tuple[str, ...]
    results: tuple[str, ...]
    calls: tuple[Call, ...]
    dtype: torch.dtype
    tracked: bool
    """Whether gradients are taken."""
    dynamic: bool | None
    exact: bool
    """Whether every op has one right result, to the last bit."""

    @property
    def source(self) -> str:
        body = [*self.lines, f"return {', '.join(self.results)},"]
        return "\n    ".join(["def function(x, y, a, b, s):", *body]) + "\n"

    def __str__(self) -> str:
        settings = f"# {self.dtype}, gradients: {self.tracked}, dynamic: {self.dynamic}"
        calls = [f"{c.change}; function({c.arguments})".removeprefix("; ") for c in self.calls]
        return "\n".join([self.source + settings, *calls])

    def load(self) -> dict[str, Any]:
        """A fresh module that holds the function and its state."""
        scope = {**_NAMES, "TRACKED": self.tracked, "__name__": "program"}
        linecache.cache["<program>"] = (0, None, self.source.splitlines(True), "<program>")
        exec(_PRELUDE, scope)
        exec(compile(self.source, "<program>", "exec"), scope)
        return scope


def arguments_of(program: Program, call: Call) -> tuple[tuple[Any, ...], list[Any], list[Any]]:
    """Also gives the buffers that they lie in, and the leaves that those are copies of."""
    data = torch.randint(-12, 13, (2, MEMORY), generator=torch.Generator().manual_seed(call.seed))
    leaves = [(row / 4).to(program.dtype).requires_grad_(program.tracked) for row in data]
    p, q = buffers = [leaf.clone() for leaf in leaves]
    return eval(call.arguments, {**_NAMES, "p": p, "q": q}), buffers, leaves


def _places(results: list[Any], owners: list[torch.Tensor]) -> list[Any]:
    """For each result, the first tensor whose storage it shares, and where it lies in an input.
    An empty tensor shares no element with any other."""
    tensors = [*owners, *results]
    storages = [
        x.untyped_storage()._cdata if torch.is_tensor(x) and x.numel() else None for x in tensors
    ]
    places = []
    for x, storage in zip(results, storages[len(owners) :]):
        if storage is None:
            places.append(None)
            continue
        first = storages.index(storage)
        strides = [stride for stride, size in zip(x.stride(), x.shape) if size > 1]
        places.append((first, x.storage_offset(), strides) if first < len(owners) else first)
    return places


def _gradients(tensors: list[Any], leaves: list[torch.Tensor]) -> Any:
    tracked = [x for x in tensors if torch.is_tensor(x) and x.requires_grad]
    if not tracked:
        return []
    seeds = [(torch.arange(x.numel()) % 5 - 1).view(x.shape).to(x.dtype) for x in tracked]
    return torch.autograd.grad(tracked, leaves, seeds, allow_unused=True)


def observe(program: Program, call: Call, scope: dict[str, Any], function: Any) -> dict[str, Any]:
    """Makes the call, and gives all that its caller could see."""
    exec(call.change, scope)
    arguments, buffers, leaves = arguments_of(program, call)
    torch.default_generator.manual_seed(call.seed)
    results = function(*arguments)
    flat, settings = tree_leaves(results), scope["settings"]
    seen = {
        "results": results,
        "inputs": buffers,
        "aliasing": _places(flat, buffers),
        "requires_grad": [getattr(x, "requires_grad", None) for x in flat],
        "state": (settings.calls, settings.last, scope["history"], scope["buffer"]),
        "generator": torch.get_rng_state(),
    }
    seen = tree_map_only(torch.Tensor, lambda x: x.detach().clone(), seen)
    if program.tracked:
        # Half of the losses leave a result out, and half take in the inputs as they are now.
        used = flat[call.seed % 2 :] + buffers * (call.seed // 2 % 2)
        seen["gradients"] = _gradients(used, [*leaves, scope["layer"].weight])
        seen["generator after the backward pass"] = torch.get_rng_state()
    return seen
