"""The concrete graph: every branch is decided, and every extent is a polynomial that is either
the constant 0 or at least 1. Pointwise ops broadcast where an extent is the constant 1.

    op         args                attrs                        params
    input                          number                       strides
    scalar                                                      value
    full       value
    iota       start, step
    set        x                   is a view
    slice      x                   is a view                    starts, steps
    reshape    x                   is a view, groups
    permute    x                   order
    expand     x
    pad        x, value                                         left widths
    cat        *xs                 axis
    cast       x
    pointwise  *operands           operand dtype
    reduction  x[, correction]     axes, keepdim
    along      x                   axes
    matmul     a, b[, bias]
    gather     x, *indices         picks, wraps
    update     x, values, *indices picks, wraps, accumulates    starts, steps, extents
    transfer   x                   non-blocking
    call       *operands           call
    result     call                position

`normalize` leaves fewer ops, and adds two:

    copy       x                   must be stored               strides, unless dense
    empty
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from concretize.concrete.layout import Layout, Order
from concretize.errors import Source
from concretize.graph.ir import Device
from concretize.symbolic.poly import ZERO, Poly, Shape
from concretize.symbolic.symbols import Symbols

VIEWS = frozenset(("slice", "reshape", "permute", "expand"))

Group = tuple[tuple[int, ...], tuple[int, ...]]
"""Axes of a reshape's operand, and the axes of its result that hold the same elements. An axis
that is in no group has extent 1."""


class Pick(NamedTuple):
    """Where a gather or an update gets its position on one axis of `x`."""

    kind: str
    """"axis": an axis of the result or of the values. "index": an index tensor. Or "fixed"."""
    which: int = 0


class Node(NamedTuple):
    op: str
    args: tuple[int, ...]
    dtype: torch.dtype
    shape: Shape
    order: Order
    """How eager would lay the axes out in memory, outermost first."""
    attrs: tuple[Any, ...]
    params: tuple[Poly, ...]
    source: Source
    device: Device = None

    @property
    def is_empty(self) -> bool:
        return ZERO in self.shape

    def params_by_axis(self) -> list[tuple[Poly, ...]]:
        """A slice's (start, step), or an update's (start, step, extent), for each axis."""
        rank = len(self.shape)
        return [self.params[axis::rank] for axis in range(rank)]


class Output(NamedTuple):
    node: int
    root: int
    """The input or fresh tensor whose memory the output shares."""
    view: tuple[Shape, Layout] | None = None
    dtype: torch.dtype | None = None
    """Of the view, if it is not the root's. The layout counts in its elements."""


@dataclass(frozen=True)
class ConcreteGraph:
    nodes: tuple[Node, ...]
    outputs: tuple[Output, ...]
    writes: tuple[tuple[int, int], ...]
    """Pairs of an input node and the node whose value it holds after the call."""
    overlapping: frozenset[int]
    """The numbers of the inputs that are written and share memory, or share it with one that is."""
    symbols: Symbols

    def results(self) -> list[int]:
        """The nodes that must be computed."""
        needed = [position for output in self.outputs for position in (output.node, output.root)]
        needed += [position for write in self.writes for position in write]
        return needed + [
            p for p, node in enumerate(self.nodes) if node.op == "call" and not node.attrs[0].pure
        ]

    def users(self) -> list[list[int]]:
        users: list[list[int]] = [[] for _ in self.nodes]
        for position, node in enumerate(self.nodes):
            for arg in node.args:
                users[arg].append(position)
        return users
