"""What warm-up asks of a front end. Everything after that is the same for all of them."""

import logging
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol
from weakref import WeakSet

import torch

from concretize.symbolic.expr import Expr
from fuser.service.parts import Plans
from fuser.service.plans import PlanCache
from fuser.warmup.arguments import Leaves
from fuser.warmup.inputs import Input
from fuser.warmup.ranges import Point
from fuser.warmup.space import SearchSpace

log = logging.getLogger("fuser")

Then = Callable[[Sequence[Input]], Iterable["ReachedFusion"]]
_warned = WeakSet[Plans]()


class ReachedFusion(NamedTuple):
    plans: PlanCache
    device: torch.device
    inputs: Sequence[Input]
    then: Then | None = None
    """The fusions that take its outputs, such as a backward pass. It is asked once for each key,
    since the outputs' sizes and strides depend on that."""


def reached(
    plans: Plans, device: torch.device, inputs: Sequence[Input], then: Then | None = None
) -> list[ReachedFusion]:
    """No range covers the numbers that are read from tensors, so what follows a read is left."""
    if isinstance(plans, PlanCache):
        return [ReachedFusion(plans, device, inputs, then)]
    warn_of_data(plans)
    if plans.first_inputs is None:
        return []
    return [ReachedFusion(plans.parts[0], device, [inputs[n] for n in plans.first_inputs])]


def warn_of_data(plans: Plans) -> None:
    if plans not in _warned:
        _warned.add(plans)
        log.warning("`%s` is not warmed up where its sizes depend on data.", plans.name)


class Route(NamedTuple):
    """The fusions that a call runs."""

    region: Expr
    """The points whose calls run the same ones, with the same `Expr`s for inputs. It holds the
    point that was asked about, and the solver can follow it: see `SearchSpace.region`."""
    fusions: Sequence[ReachedFusion]


class Failed(NamedTuple):
    """The call raises before it reaches a fusion."""

    error: Exception


class FrontEnd(Protocol):
    """What is being warmed up, with the arguments that were given for it."""

    @property
    def leaves(self) -> Leaves: ...

    def route(self, space: SearchSpace, point: Point) -> Route | Failed:
        """Of the call at `point`. It traces if it must, and keeps that trace for good."""

    def close(self) -> None:
        """Undoes whatever finding the routes did to the user's state."""
