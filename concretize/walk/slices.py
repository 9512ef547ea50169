"""Slices: which branch of `bounds.py` each bound takes, and the view or copy that results."""

from collections.abc import Sequence
from typing import NamedTuple

from concretize.concrete.attributes import Taken
from concretize.concrete.key import Kind
from concretize.errors import ArgumentError, OutOfRangeError
from concretize.graph.ir import Node
from concretize.symbolic import shapes
from concretize.symbolic.conditions import eq, ge, gt, le, lt, ne
from concretize.symbolic.poly import ONE, ZERO, Poly
from concretize.walk.orders import preserved_order
from concretize.walk.reshapes import drop_axes
from concretize.walk.state import Number, Tensor, Walk, rule

_LONG_STEP = 2**16


class Window(NamedTuple):
    """The positions `start + step * i` of one axis, for `i < length`."""

    start: Poly
    step: Poly
    length: Poly
    reverses: bool = False


def _is_empty(walk: Walk, axis: int, n: Poly, a: Poly | None, b: Poly | None, step: Poly) -> bool:
    """All empty slices are one branch. The other branches imply that the slice is not empty."""
    bounds = [None if bound is None else walk.value(bound) for bound in (a, b, step)]
    if range(walk.value(n))[slice(*bounds)]:
        return False
    length = shapes.slice_length(n, a, b, step, walk.symbols)
    walk.record(Kind.LENGTH, axis, "empty", [eq(length, 0)])
    return True


def _open_window(
    walk: Walk, axis: int, n: Poly, a: Poly | None, b: Poly | None, step: Poly
) -> Window:
    """The host takes the branches of the bounds. The sign of the step changes the code."""
    from concretize.walk.bounds import STEP, direction_of

    symbols, arguments = walk.symbols, (a or ZERO, b or ZERO, step, n)
    if walk.leaves_open(Kind.STEP):
        walk.leave_open(Kind.STEP, axis)
        pacing = walk.choose(
            Kind.STEP, axis, {"positive": [gt(step, 0)], "negative": [lt(step, 0)]}
        )
    else:
        pacing = walk.branch(Kind.STEP, axis, STEP, arguments)
    rules = direction_of(str(pacing))
    start, stop = (
        rule.value(missing, arguments) if bound is None else rule.undecided(arguments, symbols)
        for rule, bound, missing in zip((rules.start, rules.stop), (a, b), rules.missing)
    )
    symbols.facts.narrow(start, min(rules.sign, 0))
    pace = walk.resolve(step) * rules.sign
    if (pace.constant or _LONG_STEP) >= _LONG_STEP:  # so that a stride cannot overflow
        pace = symbols.apply_to_integers("minimum", pace, symbols.at_least_one(n))
        symbols.facts.narrow(pace, 1)
    span = symbols.apply_to_integers("maximum", (stop - start) * rules.sign, ZERO)
    length = symbols.compact(symbols.floor_divide(span + pace - 1, pace))
    symbols.facts.narrow(length, 0)
    varying = [bound for bound in (a, b) if bound is not None and bound.constant is None]
    walk.leave_open(Kind.LENGTH, axis, *(varying or [n]))
    length = walk.open_extent(Kind.LENGTH, axis, length)
    return Window(symbols.compact(start), pace * rules.sign, length, rules.sign < 0)


def decide_window(walk: Walk, axis: int, n: Poly, bounds: Sequence[Number | None]) -> Window:
    a, b, step = (None if bound is None else walk.resolve(bound.poly) for bound in bounds)
    step, n = ONE if step is None else step, walk.resolve(n)
    if not walk.requires(ne(step, 0)):
        raise walk.error(f"the step of axis {axis} cannot be zero", ArgumentError)
    if a is None and b is None and step == ONE:
        return Window(ZERO, ONE, n)
    if n == ZERO or (a is not None and a == b):
        return Window(ZERO, ONE, ZERO)
    operands = (n, a or ZERO, b or ZERO)
    if walk.leaves_open(Kind.LENGTH, *operands) or walk.leaves_open(Kind.STEP):
        return _open_window(walk, axis, n, a, b, step)
    if _is_empty(walk, axis, n, a, b, step):
        return Window(ZERO, ONE, ZERO)
    walk.decide_emptiness([n])
    from concretize.walk.bounds import STEP, decided_slice, direction_of

    arguments = (a or ZERO, b or ZERO, step, n)
    pacing = walk.branch(Kind.STEP, axis, STEP, arguments)
    rules = direction_of(pacing)
    first, last = rules.missing
    first = first if a is None else walk.branch(Kind.START, axis, rules.start, arguments)
    last = last if b is None else walk.branch(Kind.STOP, axis, rules.stop, arguments)
    templates = decided_slice(pacing, first, last)
    start, span, pace, dividend = walk.resolved([t.filled(arguments) for t in templates])
    step, n, reverses = walk.resolve(step), walk.resolve(n), rules.sign < 0
    if (start, span, step) == (ZERO, n, ONE):
        return Window(ZERO, ONE, n)
    one = [eq(span, 1)] if pace == ONE else [gt(span, 0), le(span, pace)]
    if walk.choose(Kind.LENGTH, axis, {"one": one, "general": [gt(span, pace)]}) == "one":
        whole = step != ONE and walk.is_one(n, axis)
        return Window(ZERO if whole else walk.symbols.compact(start), ONE, ONE, reverses)
    length = walk.symbols.compact(walk.symbols.floor_divide(dividend, pace))
    walk.symbols.facts.narrow(length, 2)
    return Window(walk.symbols.compact(start), step, length, reverses)


def decide_windows(
    walk: Walk, x: Tensor, bounds: Sequence[Number | None], axes: tuple[int, ...]
) -> list[Window]:
    """A window for each axis of `x`, from three bounds for each of `axes`."""
    windows = [Window(ZERO, ONE, extent) for extent in x.shape]
    for count, axis in enumerate(axes):
        windows[axis] = decide_window(walk, axis, x.shape[axis], bounds[3 * count : 3 * count + 3])
    return windows


def keeps_everything(walk: Walk, x: Tensor, windows: Sequence[Window]) -> bool:
    return all(
        walk.resolved(window[:3]) == (ZERO, ONE, walk.resolve(extent))
        for window, extent in zip(windows, x.shape)
    )


def take_windows(walk: Walk, x: Tensor, windows: Sequence[Window], copies: bool = False) -> Tensor:
    copies = copies or any(window.reverses for window in windows)
    if keeps_everything(walk, x, windows):
        return walk.copy(x, preserved_order(x)) if copies else walk.alias(x)
    shape = walk.resolved([window.length for window in windows])
    params = [window.start for window in windows] + [window.step for window in windows]
    if not copies:
        return walk.view("slice", x, shape, x.order, Taken(is_view=True), params)
    order = preserved_order(x._replace(shape=shape))
    return walk.fresh("slice", [x.node], x.dtype, shape, order, Taken(is_view=False), params)


@rule("slice")
def _slice(walk: Walk, node: Node, x: Tensor, *bounds: Number | None) -> Tensor:
    return take_windows(walk, x, decide_windows(walk, x, bounds, node.attrs.axes))


def _from_the_front(walk: Walk, axis: int, i: Poly, n: Poly) -> Poly:
    symbols = walk.symbols
    if walk.leaves_open(Kind.INDEX, i):
        walk.leave_open(Kind.INDEX, axis, i)
        position = symbols.apply_to_integers("where", symbols.truth([lt(i, 0)]), n + i, i)
        symbols.facts.narrow(position, 0)
        return position
    sign = walk.choose(Kind.INDEX, axis, {"not negative": [ge(i, 0)], "negative": [lt(i, 0)]})
    return n + i if sign == "negative" else i


@rule("select")
def _select(walk: Walk, node: Node, x: Tensor, index: Number) -> Tensor:
    axis = node.attrs.axis
    i, n = index.poly, x.shape[axis]
    if not walk.requires(ge(i, -n), lt(i, n)):
        message = f"index {walk.value(i)} is out of range for axis {axis} of size {walk.value(n)}"
        raise walk.error(message, OutOfRangeError)
    windows = [Window(ZERO, ONE, extent) for extent in x.shape]
    windows[axis] = Window(_from_the_front(walk, axis, i, n), ONE, ONE)
    return drop_axes(walk, take_windows(walk, x, windows), (axis,))
