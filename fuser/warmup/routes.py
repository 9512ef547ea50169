"""What warm-up asks of a front end. Everything after that is the same for all of them."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

import torch

from concretize.symbolic.expr import Expr
from fuser.service.plans import PlanCache
from fuser.warmup.arguments import Leaves
from fuser.warmup.inputs import Input
from fuser.warmup.ranges import Point
from fuser.warmup.space import SearchSpace


class ReachedFusion(NamedTuple):
    plans: PlanCache
    device: torch.device
    inputs: Sequence[Input]
    then: "Callable[[Sequence[Input]], Iterable[ReachedFusion]] | None" = None
    """The fusions that take its outputs, such as a backward pass. It is asked once for each key,
    since the outputs' sizes and strides depend on that."""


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
