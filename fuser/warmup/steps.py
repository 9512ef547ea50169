"""`warm_up`'s steps: find the plans, find their kernels, compile those, and link the plans."""

import importlib
import logging
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TimeElapsedColumn

from concretize.errors import ArgumentError
from fuser.definition.fusion import FusionDefinition, described
from fuser.service.service import SERVICE
from fuser.torch_private.modes import dynamo_is_loaded
from fuser.warmup import traced
from fuser.warmup.arguments import possible, space_of
from fuser.warmup.defined import DefinitionFrontEnd
from fuser.warmup.inputs import device_of
from fuser.warmup.ranges import TensorSpec
from fuser.warmup.routes import FrontEnd
from fuser.warmup.survey import Survey
from fuser.warmup.variants import kernels_of
from fuser.warmup.warmable import Warmable

log = logging.getLogger("fuser")

_SOLVER_LOCK = threading.RLock()
"""z3's context is not safe to share."""


def _front_end(subject: object, args: Sequence[object], kwargs: Mapping[str, object]) -> FrontEnd:
    if isinstance(subject, FusionDefinition):
        return DefinitionFrontEnd(subject, args, kwargs)
    if isinstance(subject, Warmable):
        return subject.front_end(args, kwargs)
    if callable(subject):
        if dynamo_is_loaded():  # otherwise nothing is compiled, and it imports slowly
            from fuser.warmup import compiled

            if compiled.is_compiled(subject):
                return compiled.CompileFrontEnd(subject, args, kwargs)
        if traces := traced.traces_of(subject):
            return traced.JitFrontEnd(subject, traces, args, kwargs)
    raise ArgumentError(
        "warm_up takes a FusionDefinition, a jit function, a loaded program or the result of "
        f"torch.compile, not {described(subject)}."
    )


def _progress() -> Progress:
    console = Console(stderr=True)
    columns = "{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    shown = console.is_terminal
    return Progress(
        *columns, console=console, transient=True, disable=not shown, redirect_stdout=False
    )


def _build(survey: Survey, progress: Progress, task: TaskID) -> int:
    """Builds and pins all that was found. Gives the number of kernel variants."""
    plans, advance = survey.found.values(), partial(progress.advance, task)
    progress.reset(task, total=len(plans), description="Finding kernels")
    requests = kernels_of(plans, survey.space, advance)
    progress.reset(task, total=len(requests), description="Compiling kernels")
    SERVICE.kernels.pin(requests, advance)
    progress.reset(task, total=len(plans), description="Linking plans")
    for found in plans:
        found.plans.warm(found.example, found.device, found.opened)
        advance()
    for cache in {found.plans for found in plans}:
        cache.prefer_warmed()
    return len(requests)


@contextmanager
def surveyed(front_end: FrontEnd, max_plans: int) -> Iterator[tuple[Survey, Progress, TaskID]]:
    """Finds all that the ranges reach. The block may go on using the solver."""
    if not isinstance(max_plans, int) or max_plans < 1:
        raise ArgumentError(f"`max_plans` must be a positive int, but is {max_plans!r}.")
    leaves = front_end.leaves
    for leaf in leaves.values():
        if isinstance(leaf, TensorSpec):
            device_of(leaf)  # fails now, and not once for each point of the ranges
    # A miss may need SymPy, and its import takes as long as dozens of plans.
    importlib.import_module("sympy")
    with _SOLVER_LOCK, _progress() as progress:
        space, task = space_of(leaves), progress.add_task("Finding plans", total=None)
        survey = Survey(space, max_plans, partial(progress.advance, task))
        with closing(front_end):
            survey.cover(front_end, possible(leaves, space))
        if survey.untraced:
            log.warning("warm_up passed over calls that raise, such as %s", survey.untraced)
        yield survey, progress, task


def warm(
    subject: object, args: Sequence[object], kwargs: Mapping[str, object], max_plans: int
) -> tuple[int, int]:
    """Gives the numbers of plans and of kernels."""
    with surveyed(_front_end(subject, args, kwargs), max_plans) as (survey, progress, task):
        return len(survey.found), _build(survey, progress, task)
