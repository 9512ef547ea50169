"""Graphs of any depth or width. Each program takes `fd.ops`, or anything with its methods."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class LargeGraph(NamedTuple):
    program: Callable[..., Any]
    inputs: list[Any]
    in_place: bool = False
    """Whether the result is written to the first input."""


def _mixed(ops: Any, x: Any, *bounds: Any) -> Any:
    """Five ops for each four bounds."""
    rows = x.size(0)
    for start, stop, left, right in zip(*[iter(bounds)] * 4):
        x = ops.pad(x[:, start:stop], [left, right], 0.5)
        x = ops.reshape(ops.tanh(ops.reshape(x, [-1])), [rows, -1])
    return x


def _bounds(rounds: int) -> list[int]:
    """What each slice drops, its pad puts back on the other side."""
    return [bound for n in range(rounds) for bound in ((2, -1, 1, 2), (1, -2, 2, 1))[n % 2]]


def chain(count: int) -> LargeGraph:
    """Slices, pads, reshapes and pointwise ops, with constant bounds."""
    return LargeGraph(lambda ops, x: _mixed(ops, x, *_bounds(count // 5)), [torch.randn(3, 12)])


def chain_of_scalars(count: int) -> LargeGraph:
    """The same, with a scalar input for each bound."""
    return LargeGraph(_mixed, [torch.randn(3, 12), *_bounds(count // 5)])


def cache_updates(count: int) -> LargeGraph:
    """Each step writes one row of a cache, in place."""

    def program(ops: Any, cache: Any, row: Any, position: Any) -> Any:
        for step in range(count):
            start = position + step
            cache = ops.slice_scatter(cache, row + step, 0, start, start + 1)
        return cache

    return LargeGraph(program, [torch.zeros(count + 4, 4), torch.randn(4), 2], in_place=True)


def parallel_units(count: int) -> LargeGraph:
    """The distance from each of `count` points to its nearest neighbour, joined by one cat."""

    def program(ops: Any, points: Any, others: Any) -> Any:
        squares = (ops.sum(ops.square(others - points[unit]), 1) for unit in range(count))
        return ops.cat([ops.sqrt(ops.amin(square, 0, True)) for square in squares])

    return LargeGraph(program, [torch.randn(count, 8), torch.randn(20, 8)])


def pair_sums(count: int) -> LargeGraph:
    """Rounds of `x = x[1:] + x[:-1]`. Inlined blindly, each would double the code."""

    def program(ops: Any, x: Any) -> Any:
        for _ in range(count):
            x = x[1:] + x[:-1]
        return x

    return LargeGraph(program, [torch.rand(count + 20, dtype=torch.float64)])
