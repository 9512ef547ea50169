"""The arguments of `warm_up`, with ranges and specs anywhere in them."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from concretize.errors import ArgumentError, InputError
from concretize.symbolic.expr import Expr, all_of, evaluate
from fuser.warmup.holders import Holders, is_placeholder
from fuser.warmup.inputs import RangedTensor, device_of, exists, input_of
from fuser.warmup.ranges import Point, Range, TensorSpec, Varying, expr_of, ranges_of
from fuser.warmup.space import Search, SearchSpace

T = TypeVar("T")
Leaves = Mapping[str, object]
"""What a call's arguments hold, by the Python that reaches each: `pair[0]`."""


def named_leaves(named: Mapping[str, object]) -> Leaves:
    """By the Python that reaches each, given the Python that reaches each argument."""
    holders = Holders(named.values())
    return dict(leaf for item in named.items() for leaf in holders.leaves(*item))


def by_parameter(
    function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
) -> dict[str, object]:
    signature = inspect.signature(function, follow_wrapped=False)
    try:
        return dict(signature.bind(*args, **kwargs).arguments)
    except TypeError as error:
        names = ", ".join(signature.parameters)
        raise InputError(f"warm_up takes the arguments of a call ({names}): {error}.") from None


def ranges_in(name: str, leaf: object) -> Iterator[tuple[Range, str]]:
    """Each with the name of its place."""
    places: dict[str, Varying | int] = {name: leaf} if isinstance(leaf, Varying) else {}
    if isinstance(leaf, TensorSpec):
        places |= {f"{name}.size({axis})": n for axis, n in enumerate(leaf.shape)}
        places |= {f"{name}.stride({axis})": n for axis, n in enumerate(leaf.strides or ())}
    for place, item in places.items():
        yield from ((varying, place) for varying in ranges_of([expr_of(item)]))


def all_ranges(leaves: Leaves) -> set[Range]:
    return {varying for name, leaf in leaves.items() for varying, _ in ranges_in(name, leaf)}


def space_of(leaves: Leaves) -> SearchSpace:
    names: dict[Range, str] = {}
    for name, leaf in leaves.items():
        for varying, place in ranges_in(name, leaf):
            names.setdefault(varying, place)
    return SearchSpace(names)


def possible(leaves: Leaves, space: SearchSpace) -> Expr:
    """The points at which no size is negative."""
    within = all_of(exists(input_of(leaf)) for leaf in leaves.values() if is_placeholder(leaf))
    if next(iter(Search(space, within)), None) is None:
        raise ArgumentError("a TensorSpec has a negative size or stride all through these ranges.")
    return within


class Filled(NamedTuple):
    """What stood for a range or a spec in one call."""

    placeholder: TensorSpec | Varying
    item: object
    holder: object
    key: Any


def _real(leaf: TensorSpec | Varying, point: Point) -> object:
    if isinstance(leaf, Varying):
        return evaluate([leaf.expr], point)[0]
    sizes, strides, _ = RangedTensor.of_spec(leaf).at(point)
    if leaf.strides is None:  # torch has its own strides for a tensor with no elements
        made = torch.empty(sizes, dtype=leaf.dtype, device=device_of(leaf))
    else:
        made = torch.empty_strided(sizes, strides, dtype=leaf.dtype, device=device_of(leaf))
    return made.requires_grad_(leaf.requires_grad)


def realize(arguments: T, point: Point) -> tuple[T, list[Filled]]:
    """With a number for each range, and a tensor that nothing has written for each spec."""
    filled: list[Filled] = []

    def fill(leaf: TensorSpec | Varying, holder: object, key: object) -> object:
        filled.append(Filled(leaf, _real(leaf, point), holder, key))
        return filled[-1].item

    return Holders([arguments]).filled(arguments, fill), filled
