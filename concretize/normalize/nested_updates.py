"""`x[i][a:b] = v` arrives as an update of `x` with an updated slice of `x`. That is one update."""

from collections.abc import Sequence

from concretize.concrete.attributes import Pick
from concretize.concrete.ir import Node
from concretize.symbolic.poly import ONE, ZERO, Poly, Shape


def _long_axes(shape: Shape) -> list[int]:
    return [axis for axis, extent in enumerate(shape) if extent != ONE]


def _long_extents(shape: Shape) -> list[Poly]:
    return [extent for extent in shape if extent != ONE]


def _beneath(nodes: Sequence[Node], position: int) -> int:
    """Looks through copies, and through views that only add or drop axes of extent 1."""
    while nodes[position].op in ("copy", "reshape", "expand"):
        node = nodes[position]
        if _long_extents(node.shape) != _long_extents(nodes[node.args[0]].shape):
            break
        position = node.args[0]
    return position


def _windows_read(
    nodes: Sequence[Node], position: int, base: int, region: Shape
) -> list[tuple[Poly, Poly]] | None:
    """The start and step on each axis of `base`, if `position` is nothing but slices of it that
    have the shape `region`."""
    windows = [(ZERO, ONE)] * len(nodes[base].shape)
    position = _beneath(nodes, position)
    if nodes[position].shape != region:
        return None
    for _ in range(len(windows) + 1):  # at most one slice for each axis is worth following
        node = nodes[position]
        if position == _beneath(nodes, base):
            return windows if node.shape == nodes[base].shape else None
        if node.op != "slice" or len(node.shape) != len(windows):
            return None
        bounds = node.params_by_axis()
        windows = [(s + t * start, t * step) for (s, t), (start, step) in zip(bounds, windows)]
        position = node.args[0]
        while nodes[position].op == "copy":
            position = nodes[position].args[0]
    return None


def _writes_unit_axes_whole(update: Node) -> bool:
    """Merging drops the axes of extent 1. With them would go an index's bounds check, or an open
    window that is empty in some calls."""
    axes = zip(update.shape, update.attrs.picks, update.params_by_axis())
    return all(pick.kind != "index" and n == ONE for size, pick, (_, _, n) in axes if size == ONE)


def merge_nested(nodes: Sequence[Node], outer: Node) -> Node:
    base, values, *indices = outer.args
    inner = nodes[_beneath(nodes, values)]
    if indices or outer.attrs.accumulate or inner.op != "update":
        return outer
    bounds = outer.params_by_axis()
    region = tuple(
        nodes[values].shape[pick.which] if pick.kind == "axis" else ONE
        for pick in outer.attrs.picks
    )
    read = _windows_read(nodes, inner.args[0], base, region)
    if read is None or any(
        old[0] != new[0] or (extent != ONE and old[1] != new[1])
        for old, new, extent in zip(read, bounds, region)
    ):
        return outer
    long_inner = _long_axes(inner.shape)
    picks = inner.attrs.picks
    if not _writes_unit_axes_whole(inner):
        return outer
    merged = [(Pick("fixed"), start, ONE, ONE) for start, _, _ in bounds]
    for axis, within in zip(_long_axes(region), long_inner):
        (start, step, _), (inner_start, inner_step, extent) = (
            bounds[axis],
            inner.params_by_axis()[within],
        )
        merged[axis] = (picks[within], start + step * inner_start, step * inner_step, extent)
    new_picks, starts, steps, extents = zip(*merged)
    return outer._replace(
        args=(base, *inner.args[1:]),
        attrs=inner.attrs._replace(picks=new_picks),
        params=(*starts, *steps, *extents),
    )
