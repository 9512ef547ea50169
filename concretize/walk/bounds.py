"""How slices and pads normalize their bounds, as SymPy expressions. No other code states this.

`slice(a, b, step).indices(n)` is the specification of a slice. Importing this module imports
SymPy, so it waits for the first slice or pad.
"""

from functools import cache
from typing import NamedTuple

from sympy import Eq, Or, expand

from concretize.symbolic.piecewise import Expression, Parameters, Rule
from concretize.symbolic.poly import Poly

SLICE = Parameters("a b step n")
a, b, step, n = SLICE.symbols


def _forward(i: Expression) -> Rule:
    branches = {
        "positive": (i, i > 0, i < n),
        "negative": (n + i, i > -n, i < 0),
        "zero": (0, Eq(i, 0) | (i <= -n)),
        "extent": (n, i >= n),
    }
    return Rule(SLICE, branches)


def _backward(i: Expression) -> Rule:
    branches = {
        "positive": (i, i >= 0, i < n),
        "negative": (n + i, i >= -n, i < 0),
        "before the axis": (-1, i < -n),
        "extent": (n - 1, i >= n),
    }
    return Rule(SLICE, branches)


STEP = Rule(
    SLICE, {"one": (1, Eq(step, 1)), "greater": (step, step > 1), "negative": (step, step < 0)}
)


class Direction(NamedTuple):
    """The rules of a slice whose step has this sign, on an axis that is not empty."""

    sign: int
    start: Rule
    stop: Rule
    missing: tuple[str, str]
    """The branches that a start and a stop of `None` take."""


FORWARD = Direction(1, _forward(a), _forward(b), ("zero", "extent"))
BACKWARD = Direction(-1, _backward(a), _backward(b), ("extent", "before the axis"))


def direction_of(step_branch: str) -> Direction:
    return BACKWARD if step_branch == "negative" else FORWARD


class DecidedSlice(NamedTuple):
    """Templates over `SLICE`, for a slice that is not empty."""

    start: Poly
    span: Poly
    """From the start to the stop, along the step."""
    pace: Poly
    dividend: Poly
    """The length is this over `pace`, rounded down."""


@cache
def decided_slice(step_branch: str, start_branch: str, stop_branch: str) -> DecidedSlice:
    direction = direction_of(step_branch)
    start = direction.start.decided(start_branch)
    span = expand(direction.sign * (direction.stop.decided(stop_branch) - start))
    pace = direction.sign * STEP.decided(step_branch)
    return DecidedSlice(*map(SLICE.template, (start, span, pace, span + pace - 1)))


PAD = Parameters("left right extent")
left, right, extent = PAD.symbols
_total = extent + left + right
_remains = (extent + left, extent + right, _total)
"""What cropping leaves is the least of these and the extent. None may be negative."""
_grows = (left > 0) | (right > 0)

PAD_FITS = Rule(PAD, {"fits": (_total, *(part >= 0 for part in _remains))})
PADDED = Rule(
    PAD,
    {
        "identity": (extent, Eq(left, 0), Eq(right, 0)),
        "crop": (_total, left <= 0, right <= 0, left + right < 0),
        "all fill": (_total, _grows, Or(*(Eq(part, 0) for part in (extent, *_remains)))),
        "general": (_total, _grows, extent > 0, *(part > 0 for part in _remains)),
    },
)


@cache
def decided_pad(branch: str) -> Poly:
    """The new extent, as a template over `PAD`."""
    return PAD.template(PADDED.decided(branch))
