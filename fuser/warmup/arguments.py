"""The arguments of `warm_up`, with ranges and specs anywhere in their lists, tuples and dicts."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from concretize.errors import InputError
from fuser.warmup.inputs import Geometry, Input, device_of, exists, input_at, ranges_in
from fuser.warmup.quantities import Formula, all_of
from fuser.warmup.ranges import TensorSpec, Varying
from fuser.warmup.space import Point, Space

_PLACEHOLDERS = (TensorSpec, Varying)


def named_leaves(named: Mapping[str, Any]) -> dict[str, Any]:
    """By the Python that reaches each, given the Python that reaches each argument."""
    return {
        name + pytree.keystr(path): leaf
        for name, argument in named.items()
        for path, leaf in pytree.tree_flatten_with_path(argument)[0]
    }


def by_parameter(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    signature = inspect.signature(function, follow_wrapped=False)
    try:
        return dict(signature.bind(*args, **kwargs).arguments)
    except TypeError as error:
        names = ", ".join(signature.parameters)
        raise InputError(f"warm_up takes the arguments of a call ({names}): {error}.") from None


def space_of(leaves: Mapping[str, Any]) -> Space:
    names: dict[Any, str] = {}
    for name, leaf in leaves.items():
        for varying, place in ranges_in(name, leaf):
            names.setdefault(varying, place)
    return Space(names)


def inputs_at(leaves: Mapping[str, Any], space: Space, point: Point) -> dict[str, Input]:
    """Of those leaves that stand for something."""
    return {n: input_at(x, space, point) for n, x in leaves.items() if isinstance(x, _PLACEHOLDERS)}


def possible(leaves: Mapping[str, Any], space: Space) -> Formula:
    """The points at which no size is negative."""
    point = {varying: varying.low for varying in space.names}
    return all_of(map(exists, inputs_at(leaves, space, point).values())).truth


def realize(arguments: Any, space: Space, point: Point) -> Any:
    """With a number for each range, and a tensor that nothing has written for each spec."""

    def real(leaf: Any) -> Any:
        if not isinstance(leaf, _PLACEHOLDERS):
            return leaf
        given = input_at(leaf, space, point)
        if not isinstance(given, Geometry):
            return given.value
        assert isinstance(leaf, TensorSpec)
        options: dict[str, Any] = {"dtype": leaf.dtype, "device": device_of(leaf)}
        sizes, strides = given.values
        if leaf.strides is None:  # torch has its own strides for a tensor with no elements
            return torch.empty(sizes, **options).requires_grad_(leaf.requires_grad)
        return torch.empty_strided(sizes, strides, **options).requires_grad_(leaf.requires_grad)

    return pytree.tree_map(real, arguments)
