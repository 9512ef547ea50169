"""A `FusionDefinition` has one route: every call runs its one fusion."""

from collections.abc import Mapping, Sequence

import torch

from concretize.errors import ArgumentError, InputError
from concretize.symbolic.expr import TRUE
from concretize.walk.inputs import plain_inputs
from fuser.definition.fusion import FusionDefinition, plans_of
from fuser.warmup.inputs import device_of, input_of
from fuser.warmup.ranges import Point, TensorSpec
from fuser.warmup.routes import Route, reached
from fuser.warmup.space import SearchSpace


class DefinitionFrontEnd:
    def __init__(
        self, definition: FusionDefinition, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> None:
        if others := [name for name in kwargs if name != "device"]:
            raise ArgumentError(f"a definition takes its inputs in order, not by name: {others}.")
        graph = plans_of(definition).graph
        given = plain_inputs(graph, args[0] if len(args) == 1 and type(args[0]) is list else args)
        devices = {device_of(x) for x in given if isinstance(x, TensorSpec | torch.Tensor)}
        if len({place.type for place in devices}) > 1:
            raise InputError(f"the tensors must be on one device, not {sorted(map(str, devices))}.")
        names = [spec.name for spec in graph.inputs]
        self.leaves = {
            name if names.count(name) == 1 else f"input {number}": leaf
            for number, (name, leaf) in enumerate(zip(names, given))
        }
        named = kwargs.get("device")
        if not isinstance(named, torch.device | str | int | None):
            raise ArgumentError(f"`device` must be a device, but is {named!r}.")
        device = None if named is None else torch.device(named)
        place = device or next(iter(devices), torch.device("cpu"))
        self._fusions = reached(plans_of(definition, device), place, list(map(input_of, given)))

    def route(self, space: SearchSpace, point: Point) -> Route:
        return Route(TRUE, self._fusions)

    def close(self) -> None:
        """Nothing was run."""
