"""The attributes of ops: what is fixed in the graph, as against operands. Axes are not negative."""

from typing import NamedTuple

import torch

from concretize.graph.calls import Call

Axes = tuple[int, ...]


class Nothing(NamedTuple):
    pass


class Declared(NamedTuple):
    dtype: torch.dtype
    rank: int | None


class Constant(NamedTuple):
    value: bool | int | float | None


class Arithmetic(NamedTuple):
    function: str
    """A row of `SCALAR_OPS`."""


class Requirement(NamedTuple):
    message: str


class OfType(NamedTuple):
    dtype: torch.dtype


class OnAxis(NamedTuple):
    axis: int


class OnAxes(NamedTuple):
    axes: Axes


class Permutation(NamedTuple):
    order: Axes


class Arrangement(NamedTuple):
    order: Axes | None
    always: bool


class Reduced(NamedTuple):
    axes: Axes
    keepdim: bool


class Index(NamedTuple):
    axes: Axes
    wraps: bool


class IndexPut(NamedTuple):
    axes: Axes
    wraps: bool
    accumulate: bool


class Scatter(NamedTuple):
    axis: int
    accumulate: bool


class ScatterReduce(NamedTuple):
    axis: int
    kind: str


class Windowed(NamedTuple):
    axis: int
    edge: str
    repeats: int


class Aliased(NamedTuple):
    axes: Axes
    also: int | None


class Transfer(NamedTuple):
    non_blocking: bool


class Called(NamedTuple):
    call: Call


class Result(NamedTuple):
    position: int
    dtype: torch.dtype
    order: Axes


class Unsized(NamedTuple):
    position: int
    dtype: torch.dtype
    rank: int


class Item(NamedTuple):
    position: int
    elements: int


class Ragged(NamedTuple):
    kind: str
