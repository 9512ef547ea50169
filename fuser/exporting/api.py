"""`export` and `load`. Each imports what it needs only when it is called."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch

from concretize.collector import collector_paused
from fuser.warmup.warm_up import MAX_PLANS, Warmed


def export(
    subject: object,
    path: str | os.PathLike[str],
    /,
    *args: object,
    targets: Sequence[str] | None = None,
    max_plans: int = MAX_PLANS,
    **kwargs: object,
) -> Warmed:
    """Writes one file with the graphs, plans, kernels and weights for calls in these ranges.

    `subject` is a `jit` function or module, a `FusionDefinition`, or what `load` gave. The
    arguments are as for `warm_up`. `targets` are such as "cpu" and "cuda:sm_90", and need no such
    device; by default it is the one that the tensors are on. The program takes no gradients.
    """
    from fuser.exporting.building import write_program

    return write_program(subject, path, args, kwargs, targets, max_plans)


@collector_paused()
def load(
    path: str | os.PathLike[str], device: torch.device | str | int | None = None
) -> Callable[..., Any]:
    """The function that `export` wrote, with its weights on `device`. By default that is where
    they were. The file holds machine code, so load it only if you trust it."""
    from fuser.exporting.files import read_program

    return read_program(path, device)
