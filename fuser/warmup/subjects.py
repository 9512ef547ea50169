"""Warms up each kind of subject: names its ranges, finds what they reach, then compiles it."""

import importlib
import logging
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from concretize.errors import ArgumentError, InputError
from concretize.walk.inputs import plain_inputs
from fuser.definition.fusion import FusionDefinition, plans_of
from fuser.tracing.function import Traces
from fuser.warmup import traced
from fuser.warmup.arguments import noting_hidden_ranges, possible, space_of
from fuser.warmup.inputs import device_of, input_at
from fuser.warmup.ranges import TensorSpec
from fuser.warmup.survey import Survey

Explorer = tuple[Mapping[str, Any], Callable[[Survey], None]]
"""The arguments' leaves by name, and what adds their plans to a survey."""

log = logging.getLogger("fuser")

_SOLVER_LOCK = threading.RLock()
"""z3's context is not safe to share."""


def _definition(
    fd: FusionDefinition, args: Sequence[Any], device: Any = None, **others: Any
) -> Explorer:
    if others:
        raise ArgumentError(f"a definition takes its inputs in order, not by name: {[*others]}.")
    graph = plans_of(fd).graph
    leaves = plain_inputs(graph, args[0] if len(args) == 1 and type(args[0]) is list else args)
    devices = {device_of(x) for x in leaves if isinstance(x, TensorSpec | torch.Tensor)}
    if len({place.type for place in devices}) > 1:
        raise InputError(f"the tensors must be on one device, not {sorted(map(str, devices))}.")
    names = [spec.name for spec in graph.inputs]
    named = {
        name if names.count(name) == 1 else f"input {number}": leaf
        for number, (name, leaf) in enumerate(zip(names, leaves))
    }

    def explore(survey: Survey) -> None:
        space = survey.space
        plans = plans_of(fd, None if device is None else torch.device(device))
        place = torch.device(device or next(iter(devices), "cpu"))
        survey.explore(
            plans, place, survey.possible, lambda p: [input_at(x, space, p) for x in leaves]
        )

    return named, explore


def _explorer(subject: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Explorer:
    if isinstance(subject, FusionDefinition):
        return _definition(subject, args, **kwargs)
    if "torch._dynamo" in sys.modules:  # otherwise nothing is compiled, and it is slow to import
        from fuser.backend.private.regions import original
        from fuser.warmup import compiled

        if original(subject) is not None:
            explore = partial(compiled.explore, subject, args, kwargs)
            return compiled.leaves_of(subject, args, kwargs), explore
    if isinstance(getattr(subject, "_traces", None), Traces):
        explore = partial(traced.explore, subject, args, kwargs)
        return traced.leaves_of(subject, args, kwargs), explore
    raise ArgumentError(
        "warm_up takes a FusionDefinition, a jit function or the result of torch.compile, "
        f"not {type(subject).__name__}."
    )


def warm(
    subject: Any, args: Sequence[Any], kwargs: dict[str, Any], max_plans: int
) -> tuple[int, int]:
    """Gives the numbers of plans and of kernels."""
    if not isinstance(max_plans, int) or max_plans < 1:
        raise ArgumentError(f"`max_plans` must be a positive int, but is {max_plans!r}.")
    leaves, explore = _explorer(subject, args, kwargs)
    for leaf in leaves.values():
        if isinstance(leaf, TensorSpec):
            device_of(leaf)  # fails now, and not once for each point of the ranges
    # A miss may need SymPy, and its import takes as long as dozens of plans.
    importlib.import_module("sympy")
    console = Console(stderr=True)
    columns = "{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    progress = Progress(
        *columns,
        console=console,
        transient=True,
        disable=not console.is_terminal,
        redirect_stdout=False,
    )
    with _SOLVER_LOCK, progress, noting_hidden_ranges(leaves):
        space = space_of(leaves)
        survey = Survey(space, possible(leaves, space), max_plans, progress)
        explore(survey)
        if survey.failure is not None and not survey.succeeded:
            raise survey.failure
        if survey.untraced:
            log.warning("warm_up passed over calls that raise, such as %s", survey.untraced)
        return len(survey), survey.compile()
