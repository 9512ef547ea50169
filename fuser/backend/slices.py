"""Shape rules for slices that guard on nothing, so that Dynamo need not trace each branch.

The stock rules ask whether a bound is negative, or past the end, and each answer is a guard. These
give the exact length as one expression. The branches are left to the concretizer, which takes them
on each call and shares kernels between them.
"""

import operator
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from fuser.torch_private.compiler import dynamo, symbols
from fuser.torch_private.compiler.slice_length import slice_length
from fuser.torch_private.compiler.symbols import always
from fuser.torch_private.schemas import OpOverload

Index = Any
"""An int or a SymInt."""


def _has_any_sign(bound: Index | None) -> bool:
    return isinstance(bound, torch.SymInt) and not (always(bound >= 0) or always(bound < 0))


def _applies(extent: Index, start: Index | None, end: Index | None) -> bool:
    """Bounds that come from sizes have few branches, and stock lengths keep later guards simple.
    For a bound from data, the stock length is a new symbol even where two slices are alike."""
    if from_data := [x for x in (start, end) if x is not None and symbols.hint(x) is None]:
        return any(_has_any_sign(x) or not always(x <= extent) for x in from_data)
    return symbols.hint(extent) is not None and (_has_any_sign(start) or _has_any_sign(end))


def slice_rule(
    x: torch.Tensor, dim: int = 0, start: Index = None, end: Index = None, step: Index = 1
) -> object:
    if not -x.ndim <= dim < x.ndim or not _applies(x.shape[dim], start, end) or step <= 0:
        return NotImplemented
    sizes, strides, extent = list(x.shape), list(x.stride()), x.shape[dim]
    start = 0 if start is None else start
    end = extent if end is None or always(end >= sys.maxsize) else end
    offset = x.storage_offset() + slice_length(0, start, extent) * strides[dim]
    sizes[dim] = (slice_length(start, end, extent) + step - 1) // step
    strides[dim] *= step
    return x.as_strided(sizes, strides, offset)


def slice_backward_rule(
    grad: torch.Tensor, shape: list[Index], dim: int, start: Index, end: Index, step: Index
) -> torch.Tensor:
    return grad.new_empty(shape)


def slice_scatter_rule(
    x: torch.Tensor,
    source: torch.Tensor,
    dim: int = 0,
    start: Index = None,
    end: Index = None,
    step: Index = 1,
) -> object:
    """That the source fits the slice is checked on each call."""
    if not (_has_any_sign(start) or _has_any_sign(end)):
        return NotImplemented
    return torch.empty_like(x)


RULES: dict[OpOverload, Callable[..., object]] = {
    torch.ops.aten.slice.Tensor: slice_rule,
    torch.ops.aten.slice_backward.default: slice_backward_rule,
    torch.ops.aten.slice_scatter.default: slice_scatter_rule,
}


def expect_moving_bounds(graph: Graph) -> None:
    """Dynamo makes an int symbolic only once it has seen it change. A sweep over `x[a:b]` would
    use up its traces on the cases of `b`, and then need them all again for `a`, and for `x`."""
    bounds: set[int] = set()
    sliced: set[Node] = set()
    for node in graph.nodes:
        if node.target in (operator.getitem, operator.setitem):
            x, index = node.args[:2]
            items = index if isinstance(index, tuple) else (index,)
            ends = [e for s in items if isinstance(s, slice) for e in (s.start, s.stop, s.step)]
            bounds.update(end for end in ends if type(end) is int)
            if any(end is not None for end in ends) and x.op == "placeholder":
                sliced.add(x)
    if bounds:
        dynamo.expect_changes(bounds, sliced)
