"""From a frozen program to its fusions, for warm-up's search. No tensor is made, so the device
need not be present."""

from collections.abc import Mapping, Sequence

import torch

from concretize.errors import InputError
from concretize.symbolic.expr import Expr, all_of, evaluate
from fuser.exporting.frozen import Frozen
from fuser.service.parts import Plans
from fuser.tracing.entry import UNLIKE
from fuser.warmup.inputs import Input, input_of, substitution
from fuser.warmup.ranges import Point
from fuser.warmup.routes import Failed, Route, reached
from fuser.warmup.space import SearchSpace, no_formula


def _holds(test: Expr, point: Point) -> bool:
    try:
        return bool(evaluate([test], point)[0])
    except UNLIKE:
        return False


class FrozenFrontEnd:
    def __init__(
        self,
        frozen: Frozen,
        weights: Sequence[torch.Tensor],
        plans: Sequence[Plans],
        args: Sequence[object],
        kwargs: Mapping[str, object],
    ) -> None:
        """`plans` has those of each trace."""
        leaves = frozen.interface.leaves(args, kwargs, takes_specs=True)
        self.leaves = dict(zip(frozen.interface.names, leaves))
        self._frozen, self._plans = frozen, plans
        self._given = dict(enumerate(map(input_of, [*leaves, *weights])))
        self._over_ranges = substitution(self._given)

    def _input(self, origin: Expr) -> Input:
        return self._given[origin.attr] if origin.op == "input" else self._over_ranges([origin])[0]

    def route(self, space: SearchSpace, point: Point) -> Route | Failed:
        frozen = self._frozen
        for trace, plans in zip(frozen.traces, self._plans):
            if _holds(serves := all_of(self._over_ranges(trace.guards)), point):
                region = space.region(serves, point, no_formula(frozen.name))
                return Route(
                    region, reached(plans, frozen.device, [*map(self._input, trace.inputs)])
                )
        return Failed(
            InputError(f"none of the exported traces of `{frozen.name}` serves the call.")
        )

    def close(self) -> None:
        """Nothing was run."""
