"""Reshapes and the other views that keep every element.

A reshape's decision is which axes merge and split, and where -1 is, never the factors.
"""

from collections.abc import Sequence

from concretize.concrete.attributes import Group, Regrouped, Taken
from concretize.concrete.key import Kind
from concretize.concrete.layout import (
    Order,
    complete_order,
    dense,
    merged_strides,
    row_major,
    same_layout,
)
from concretize.errors import FuserError
from concretize.graph.ir import Node
from concretize.symbolic import shapes
from concretize.symbolic.conditions import Clause, either, eq, ge, ne
from concretize.symbolic.poly import ONE, ZERO, Poly, Shape
from concretize.walk.orders import preserved_order
from concretize.walk.state import Number, Tensor, Walk, rule


def _view_order(x: Tensor, groups: Sequence[Group], rank: int) -> Order:
    placed = sorted((x.order.index(old[0]), new) for old, new in groups if old)
    return complete_order([axis for _, new in placed for axis in new], rank)


def _regroup(walk: Walk, x: Tensor, shape: Sequence[Poly], groups: tuple[Group, ...]) -> Tensor:
    order = _view_order(x, groups, len(shape))
    return walk.view("reshape", x, shape, order, Regrouped(True, groups))


def drop_axes(walk: Walk, x: Tensor, axes: Sequence[int]) -> Tensor:
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]
    groups = tuple(((old,), (new,)) for new, old in enumerate(kept))
    return _regroup(walk, x, shapes.squeezed(x.shape, axes), groups) if axes else x


def add_axes(walk: Walk, x: Tensor, axes: Sequence[int]) -> Tensor:
    """`axes` are positions in the result."""
    rank = len(x.shape) + len(axes)
    kept = [axis for axis in range(rank) if axis not in axes]
    groups = tuple(((old,), (new,)) for old, new in enumerate(kept))
    return _regroup(walk, x, shapes.unsqueezed(x.shape, axes), groups) if axes else x


def _impossible(walk: Walk, x: Tensor, sizes: Sequence[Poly], why: str) -> FuserError:
    count = walk.value(walk.symbols.product(x.shape))
    old, new = walk.sizes(x.shape), walk.sizes(sizes)
    return walk.error(f"cannot reshape {old} ({count} elements) to {new}: {why}")


def _decide_shape(walk: Walk, x: Tensor, sizes: Sequence[Poly]) -> Shape:
    inferred = []
    for axis, size in enumerate(sizes):
        branches = {"given": [ge(size, 0)], "inferred": [eq(size, -1)]}
        outcome = walk.choose(Kind.SIZE, axis, branches)
        if outcome is None:
            raise _impossible(walk, x, sizes, "a size must be -1 or more")
        inferred += [axis] * (outcome == "inferred")
    if len(inferred) > 1:
        raise _impossible(walk, x, sizes, "only one size can be -1")
    given = {axis: size for axis, size in enumerate(sizes) if axis not in inferred}
    if x.is_empty and not inferred:
        shape = tuple(walk.settle(size, axis) for axis, size in given.items())
        if ZERO not in shape:
            raise _impossible(walk, x, sizes, "the counts differ")
        return shape
    may_be_empty = any(map(walk.symbols.may_be_empty, x.shape))
    least = 0 if may_be_empty and not inferred else 1
    if not walk.requires(*(ge(size, least) for size in given.values())):
        raise _impossible(
            walk, x, sizes, "-1 could be any size" if inferred else "the counts differ"
        )
    old, new = walk.resolved(x.shape), walk.resolved(list(given.values()))
    count, known = shapes.unshared_counts(old, new, walk.symbols)
    missing = walk.symbols.floor_divide(count, known) if inferred else ONE
    if not walk.requires(eq(count, missing * known)):
        walk.decide_emptiness(x.shape)  # any shape of no elements will do for an empty tensor
        total, divisor = (walk.value(walk.symbols.product(s)) for s in (x.shape, given.values()))
        why = f"{total} is not a multiple of {divisor}" if inferred else "the counts differ"
        raise _impossible(walk, x, sizes, why)
    if not x.is_empty:
        walk.symbols.facts.narrow(walk.resolve(missing), 0 if may_be_empty else 1)
    return walk.resolved([given.get(axis, missing) for axis in range(len(sizes))])


def _match_groups(
    walk: Walk, old_shape: Shape, new_shape: Shape, old: list[int], new: list[int]
) -> list[Group]:
    """Cuts two lists of axes, none of extent 1, wherever their running products meet."""
    groups: list[Group] = []
    condition: list[Clause] = []
    while old:
        lefts = [walk.symbols.product(old_shape[a] for a in old[: i + 1]) for i in range(len(old))]
        rights = [walk.symbols.product(new_shape[a] for a in new[: j + 1]) for j in range(len(new))]
        sizes = walk.sizes(rights)
        i = next(i for i, left in enumerate(lefts) if walk.value(left) in sizes)
        j = sizes.index(walk.value(lefts[i]))
        condition += [ne(left, right) for left in lefts[:i] for right in rights[:j]]
        if i + 1 < len(old):
            condition.append(eq(lefts[i], rights[j]))
        groups.append((tuple(old[: i + 1]), tuple(new[: j + 1])))
        old, new = old[i + 1 :], new[j + 1 :]
    outcome = ", ".join(f"{list(before)} -> {list(after)}" for before, after in groups)
    walk.record(Kind.GROUPING, None, outcome, condition)
    return groups


def _decide_groups(walk: Walk, x: Tensor, shape: Shape, may_copy: bool) -> tuple[Group, ...]:
    old = [axis for axis, extent in enumerate(x.shape) if extent != ONE]
    new = [axis for axis, extent in enumerate(shape) if extent != ONE]
    groups: list[Group] = []
    for end in (0, -1):  # axes that pass through need no decision, not even if they are 1
        while old and new and x.shape[old[end]] == shape[new[end]]:
            groups.append(((old.pop(end),), (new.pop(end),)))
    rest: Group = (tuple(old), tuple(new))
    pairs = merged_strides([rest], x.shape, walk.layout(x), walk.symbols)
    if min(len(old), len(new)) == 1 and all(walk.symbols.facts.equal(a, b) for a, b in pairs):
        groups.append(rest)
    elif may_copy and old and new:
        walk.leave_open(Kind.GROUPING, None)
        groups.append(rest)
    else:
        old = [axis for axis in old if not walk.is_one(x.shape[axis], axis)]
        new = [axis for axis in new if not walk.is_one(shape[axis], axis)]
        groups += _match_groups(walk, walk.resolved(x.shape), walk.resolved(shape), old, new)
    return tuple(sorted(groups))


@rule("reshape")
def _reshape(walk: Walk, node: Node, x: Tensor, *sizes: Number) -> Tensor:
    shape = _decide_shape(walk, x, [size.poly for size in sizes])
    if x.is_empty:
        return walk.full(0, x.dtype, shape)
    x = walk.current(x)
    # Then a view would have its axes in the order of a copy's.
    is_plain = x.order == row_major(len(x.shape)) and ZERO not in walk.layout(x).strides
    may_copy = is_plain and walk.may_always_copy([*x.shape, *shape])
    groups = _decide_groups(walk, x, shape, may_copy)
    x, shape = walk.current(x), walk.resolved(shape)
    if x.shape == shape or (
        len(x.shape) == len(shape) and all(a == b and len(a) == 1 for a, b in groups)
    ):
        return walk.alias(x)
    pairs = merged_strides(groups, x.shape, walk.layout(x), walk.symbols)
    branches = {
        "view": [eq(a, b) for a, b in pairs],
        "copy": [either(*(ne(a, b) for a, b in pairs))],
    }
    if may_copy and not all(walk.symbols.facts.equal(a, b) for a, b in pairs):
        walk.leave_open(Kind.VIEW, None)
    elif walk.choose(Kind.VIEW, None, branches) == "view":
        return _regroup(walk, x, shape, groups)
    return walk.fresh("reshape", [x.node], x.dtype, shape, None, Regrouped(False, groups))


@rule("squeeze")
def _squeeze(walk: Walk, node: Node, x: Tensor) -> Tensor:
    axes = node.attrs.axes
    if not walk.requires(*(eq(x.shape[axis], 1) for axis in axes)):
        raise walk.error(f"axes {list(axes)} of {walk.sizes(x.shape)} must have size 1")
    return drop_axes(walk, x, axes) if axes else walk.alias(x)


@rule("unsqueeze")
def _unsqueeze(walk: Walk, node: Node, x: Tensor) -> Tensor:
    return add_axes(walk, x, node.attrs.axes)


@rule("permute")
def _permute(walk: Walk, node: Node, x: Tensor) -> Tensor:
    axes = node.attrs.order
    if list(axes) == sorted(axes):
        return walk.alias(x)
    order = tuple(axes.index(axis) for axis in x.order)
    return walk.view("permute", x, shapes.permuted(x.shape, axes), order, node.attrs)


def stretched(walk: Walk, x: Tensor, shape: Sequence[Poly]) -> Tensor:
    """An open broadcast. Each extent of `x` is that of `shape` or 1, and the host makes its stride
    the real one or 0. Those that are the constant 1 stay as they are."""
    x, symbols = walk.current(x), walk.symbols
    wanted = walk.resolved(shape[len(shape) - len(x.shape) :])
    extents = tuple(old if old == ONE else new for old, new in zip(x.shape, wanted))
    if extents == x.shape:
        return x
    steps = [
        ONE
        if old == new
        else symbols.apply_to_integers("where", symbols.truth([eq(old, 1)]), ZERO, ONE)
        for old, new in zip(x.shape, extents)
    ]
    for step in steps:
        if step.constant is None:
            symbols.facts.narrow(step, 0, 1)
    return walk.view("slice", x, extents, x.order, Taken(True), [*[ZERO] * len(steps), *steps])


def expand_to(walk: Walk, x: Tensor, shape: Sequence[Poly], may_open: bool = False) -> Tensor:
    """Broadcasts `x`. As in an assignment, extra leading axes of extent 1 are dropped. With
    `may_open`, the caller does not depend on the result's layout."""
    is_open = may_open and walk.leaves_open(Kind.BROADCAST)
    extra = max(len(x.shape) - len(shape), 0)
    fits = walk.requires(*(eq(extent, 1) for extent in x.shape[:extra]))
    for axis in range(-(len(x.shape) - extra), 0):
        old, new = walk.resolve(x.shape[axis]), walk.resolve(shape[axis])
        if fits and old not in (new, ONE) and is_open:
            walk.leave_open(Kind.BROADCAST, len(shape) + axis)
            fits = walk.requires(either(eq(old, new), eq(old, 1)))
        elif fits and old not in (new, ONE):
            branches = {"equal": [eq(old, new)], "expanded": [eq(old, 1), ne(new, 1)]}
            fits = walk.choose(Kind.BROADCAST, len(shape) + axis, branches) is not None
    if not fits:
        raise walk.error(f"{walk.sizes(x.shape)} does not broadcast to {walk.sizes(shape)}")
    x = walk.current(drop_axes(walk, x, range(extra)))
    x = walk.current(stretched(walk, x, shape)) if is_open else x
    if x.shape == walk.resolved(shape):
        return x
    added = len(shape) - len(x.shape)
    order = (*range(added), *(axis + added for axis in x.order))
    return walk.view("expand", x, shape, order)


@rule("expand")
def _expand(walk: Walk, node: Node, x: Tensor, *sizes: Number) -> Tensor:
    added = len(sizes) - len(x.shape)
    shape = []
    for axis, (size, _) in enumerate(sizes):
        branches = {"given": [ne(size, -1)], "kept": [eq(size, -1)]}
        kept = axis >= added and walk.choose(Kind.SIZE, axis, branches) == "kept"
        shape.append(x.shape[axis - added] if kept else walk.size(size, axis))
    result = expand_to(walk, x, shape)
    return walk.alias(result) if result.node == x.node else result


@rule("blank")
def _blank(walk: Walk, node: Node, x: Tensor) -> Tensor:
    order = preserved_order(x)
    return walk.copy(x, order) if x.is_empty else walk.fresh("empty", [], x.dtype, x.shape, order)


@rule("set")
def _set(walk: Walk, node: Node, x: Tensor) -> Tensor:
    order, always = node.attrs
    order = preserved_order(x) if order is None else order
    if always or x.is_empty:
        return walk.copy(x, order)
    wanted, actual = dense(x.shape, order, walk.symbols), walk.layout(x)._replace(offset=ZERO)
    if not same_layout(x.shape, wanted, actual, walk.symbols):
        if walk.may_always_copy(x.shape):
            walk.leave_open(Kind.VIEW, None)
            return walk.copy(x, order)
        walk.decide_emptiness(x.shape)
        pairs = [
            (a, b)
            for axis, (a, b) in enumerate(zip(wanted.strides, actual.strides))
            if not walk.symbols.facts.equal(a, b) and not walk.is_one(x.shape[axis], axis)
        ]
        copy = [either(*(ne(a, b) for a, b in pairs))]
        branches = {"view": [eq(a, b) for a, b in pairs], "copy": copy}
        if walk.choose(Kind.VIEW, None, branches) == "copy":
            return walk.copy(x, order)
    return walk.alias(x)
