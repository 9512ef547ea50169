"""The concrete graph: every branch is decided, and every extent is a polynomial that is either
the constant 0 or at least 1. Pointwise ops broadcast where an extent is the constant 1.

In a general plan's graph an extent may also be 0 in some calls only (`Symbols.may_be_empty`), and
a broadcast that is left open is a `slice` whose step the host makes 0 or 1.

    op         args                attrs                        params
    input                          number                       strides
    scalar                                                      value
    full       value
    empty
    iota       start, step
    set        x                   is_view
    slice      x                   is_view                      starts, steps
    reshape    x                   is_view, groups
    permute    x                   order
    expand     x
    pad        x, value                                         left widths
    window     x, fill[, shifts]   axis, edge, repeats          start, step, taps, dilation
    cat        *xs                 axis
    cast       x
    pointwise  *operands           dtype, of the operands
    reduction  x[, correction]     axes, keepdim
    along      x                   axes
    matmul     a, b[, bias]
    gather     x, *indices         picks, wraps
    update     x, values, *indices picks, wraps, accumulate...  starts, steps, extents
    ragged_reduce  x, starts, stops    kind                     the extent that the ranges lie in
    ragged_number  starts, stops                                the same
    compact    mask
    transfer   x                   non_blocking
    call       *operands           call
    result     call                position

`normalize` leaves fewer ops, and adds one:

    copy       x                   stored                       strides, unless dense

Where kernels are to compute a matmul, code generation puts this in its place:

    dot        a, b                axes, keepdim

It is the float32 sum of `a * b` over their last axis, and they broadcast as for `mul`. For
attention, two more are computed inside the kernel of the `dot` that reads them:

    nested_dot a, b                axes, keepdim
    row_reduce x                   kind; it reduces the last axis, and keeps it
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from concretize.errors import Source
from concretize.graph.ir import Device
from concretize.symbolic.poly import ZERO, Poly, Shape
from concretize.symbolic.symbols import Symbols

VIEWS = frozenset(("slice", "reshape", "permute", "expand"))
RAGGED = frozenset(("ragged_reduce", "ragged_number", "compact"))
"""Their loops do not follow the axes of their results."""


Order = tuple[int, ...]
"""Axes, from the outermost in memory to the innermost."""


class Layout(NamedTuple):
    """In elements. The offset counts from the first element of the tensor that is viewed."""

    strides: tuple[Poly, ...]
    offset: Poly = ZERO


class Node(NamedTuple):
    op: str
    args: tuple[int, ...]
    dtype: torch.dtype
    shape: Shape
    order: Order
    """How eager would lay the axes out in memory, outermost first."""
    attrs: Any
    """A named tuple, of `concrete/attributes.py` or `graph/attributes.py`."""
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
            p for p, node in enumerate(self.nodes) if node.op == "call" and not node.attrs.call.pure
        ]

    def users(self) -> list[list[int]]:
        users: list[list[int]] = [[] for _ in self.nodes]
        for position, node in enumerate(self.nodes):
            for arg in node.args:
                users[arg].append(position)
        return users
