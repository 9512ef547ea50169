"""The attributes of concrete ops, where they differ from those of the dynamic graph."""

from typing import NamedTuple

from concretize.symbolic.poly import Poly

Group = tuple[tuple[int, ...], tuple[int, ...]]
"""Axes of a reshape's operand, and the axes of its result that hold the same elements. An axis
that is in no group has extent 1."""


class Pick(NamedTuple):
    """Where a gather or an update gets its position on one axis of `x`."""

    kind: str
    """"axis": an axis of the result or of the values. "index": an index tensor. Or "fixed"."""
    which: int = 0


class Span(NamedTuple):
    """The params of a `window`. Without an axis of taps, it has one."""

    start: Poly
    step: Poly
    taps: Poly
    dilation: Poly


class Given(NamedTuple):
    number: int
    """Of the input."""


class Taken(NamedTuple):
    is_view: bool


class Regrouped(NamedTuple):
    is_view: bool
    groups: tuple[Group, ...]


class Gathered(NamedTuple):
    picks: tuple[Pick, ...]
    wraps: bool


class Updated(NamedTuple):
    picks: tuple[Pick, ...]
    wraps: bool = False
    accumulate: bool = False
    kind: str = "sum"
    """The reduction by which it accumulates."""

    @staticmethod
    def block(rank: int) -> "Updated":
        """Each axis of the values goes to the same axis of `x`."""
        return Updated(tuple(Pick("axis", axis) for axis in range(rank)))


class Copied(NamedTuple):
    stored: bool
    """Whether it must reach memory."""


class Returned(NamedTuple):
    position: int
    """Among the call's results."""
