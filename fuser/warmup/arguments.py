"""The arguments of `warm_up`, with ranges and specs anywhere in their lists, tuples and dicts."""

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils import _pytree as pytree

from concretize.errors import ArgumentError, InputError
from fuser.warmup.inputs import Geometry, Input, device_of, exists, input_at, ranges_in
from fuser.warmup.quantities import Formula, all_of
from fuser.warmup.ranges import TensorSpec, Varying
from fuser.warmup.space import Point, Search, Space


def _is_placeholder(leaf: Any) -> bool:
    return isinstance(leaf, TensorSpec | Varying)


def _fields(leaf: Any) -> Iterable[Any]:
    if isinstance(leaf, slice):
        return leaf.start, leaf.stop, leaf.step
    return [*getattr(leaf, "__dict__", {}).values()]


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


@contextmanager
def noting_hidden_ranges(leaves: Mapping[str, Any]) -> Iterator[None]:
    """An object may hold a range for reasons of its own, so that is only said after a failure."""
    try:
        yield
    except Exception as error:
        for name, leaf in leaves.items():
            if not _is_placeholder(leaf) and any(map(_is_placeholder, _fields(leaf))):
                error.add_note(
                    f"`{name}`, of type {type(leaf).__name__}, holds a Range or a TensorSpec. "
                    "warm_up fills them in only inside lists, tuples and dicts."
                )
        raise


def space_of(leaves: Mapping[str, Any]) -> Space:
    names: dict[Any, str] = {}
    for name, leaf in leaves.items():
        for varying, place in ranges_in(name, leaf):
            names.setdefault(varying, place)
    return Space(names)


def inputs_at(leaves: Mapping[str, Any], space: Space, point: Point) -> dict[str, Input]:
    """Of those leaves that stand for something."""
    return {n: input_at(x, space, point) for n, x in leaves.items() if _is_placeholder(x)}


def possible(leaves: Mapping[str, Any], space: Space) -> Formula:
    """The points at which no size is negative."""
    point = {varying: varying.low for varying in space.names}
    within = all_of(map(exists, inputs_at(leaves, space, point).values())).truth
    if next(iter(Search(space, within)), None) is None:
        raise ArgumentError("a TensorSpec has a negative size or stride all through these ranges.")
    return within


def realize(arguments: Any, space: Space, point: Point) -> Any:
    """With a number for each range, and a tensor that nothing has written for each spec."""

    def real(leaf: Any) -> Any:
        if not _is_placeholder(leaf):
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
