"""Random steps that gather, scatter and assign."""

import torch

from tests.fuzz import moving, slack
from tests.fuzz.builder import slots
from tests.fuzz.program import UNIT, Level


def _indices(b, x, axis, axes, wraps, distinct_along=None):
    """An index tensor with these axes, for `axis` of `x`."""
    dtype = torch.int32 if b.chance(0.2) else torch.int64

    def draw(call):
        source = call.values[x.name]
        size = source.shape[axis]
        for label in axes:
            if label not in call.sizes:
                drawn = min(call.size(source.numel() // max(size, 1)), 300 if axes[1:] else 5000)
                call.sizes[label] = drawn if distinct_along is None else min(drawn, size)
        # An empty result needs no element, so its indices are not read. Eager reads some.
        may_be_wrong = bool(source.numel())
        return call.indices(call.shape(axes), size, dtype, wraps, distinct_along, may_be_wrong)

    index = b.input(dtype, axes, draw)
    b.tensors.insert(0, index)
    return index


def _computed_indices(b, x, axis):
    source = b.cast(b.pick(least_rank=1, level=Level.UNSIGNED_ZERO, newest=0.2), torch.int64)
    source = b.with_rank(source, 1)
    size = b.arithmetic("max({0}, 1)", b.size(x, axis), fused="ops.maximum({0}, 1)")
    return b.step("{0} % {1}", None, [source, size], torch.int64, source.axes)


def _subscript(b, x, distinct):
    """Index tensors for some axes of `x`, their places in a subscript, and the axes of `x[...]`."""
    chosen = sorted(b.random.sample(range(x.rank), min(x.rank, 1 + b.chance(0.3))))
    if distinct:
        labels = [b.label()]
        indices = [_indices(b, x, chosen[0], labels, True, 0)]
    elif b.chance(0.3):
        indices = [_computed_indices(b, x, chosen[0])]
        labels = indices[0].axes
    else:
        labels = [b.label() for _ in range(1 + (x.rank < 4 and b.chance(0.3)))]
        indices = [_indices(b, x, chosen[0], labels, True)]
    for axis in chosen[1:]:
        indices.append(_indices(b, x, axis, [UNIT if b.chance(0.2) else labels[-1]], True))
    kept = [label for axis, label in enumerate(x.axes) if axis not in chosen]
    at = chosen[0] if chosen[-1] - chosen[0] < len(chosen) else 0
    places = [chosen.index(axis) if axis in chosen else None for axis in range(chosen[-1] + 1)]
    return indices, places, [*kept[:at], *labels, *kept[at:]]


def _listed(places, first, absent):
    return ", ".join(absent if place is None else f"{{{first + place}}}" for place in places)


def _indexed(b, x, indices, places, axes):
    return b.move(f"{{0}}[{_listed(places, 1, ':')}]", None, [x, *indices], axes, fails=True)


def _gathered(b, x, axis, index):
    call = f"gather({{0}}, {axis}, {{1}})"
    return b.move("torch." + call, "ops." + call, [x, index], index.axes, fails=True)


def gather(b):
    x = b.pick(least_rank=1)
    axis, kind = b.axis(x), b.random.choice(("index", "index", "gather", "index_select"))
    if kind == "index":
        return _indexed(b, x, *_subscript(b, x, False))
    axes = [b.label() if a == axis else label for a, label in enumerate(x.axes)]
    if kind == "gather":
        return _gathered(b, x, axis, _indices(b, x, axis, axes, False))
    if x.rank == 2 and b.chance(0.5):
        index, call = _indices(b, x, 0, [b.label(), b.label()], False), "embedding({1}, {0})"
        return b.move("F." + call, "ops." + call, [x, index], [*index.axes, x.axes[1]], fails=True)
    index, call = _indices(b, x, axis, [axes[axis]], False), f"index_select({{0}}, {axis}, {{1}})"
    return b.move("torch." + call, "ops." + call, [x, index], axes, fails=True)


def _new_contents(b, old, depth, broadcasts=True):
    """What to write over `old`: often made from `old` itself, or from what lies next to it."""
    kind = b.random.choice(("other", "other", "changed", "flipped", "nested", "nested"))
    if kind == "nested" and old.rank and depth < 2:
        return update(b, old, depth + 1)
    if kind == "changed":
        operands = [old, b.like(old, old.dtype)]
        if old.rank or operands[1].dtype is old.dtype:
            return b.step("{0} + {1}", None, operands, old.dtype, old.axes, slack.pointwise())
    if kind == "flipped" and old.rank:
        axis = b.axis(old)
        return b.move(f"{{0}}.flip({axis})", f"ops.flip({{0}}, {axis})", [old], old.axes)
    return b.like(old, old.dtype, broadcasts=broadcasts)


def _assign_slice(b, x, depth):
    axis = b.axis(x)
    if b.chance(0.2):  # a shift
        window, source = b.random.sample([[1, None, None], [None, -1, None]], 2)
        values = moving.take(b, x, axis, source)
    else:
        window = moving.bounds(b, x, axis)
        old = moving.take(b, x, axis, window)
        values = b.number(x.dtype) if b.chance(0.15) else _new_contents(b, old, depth)
    call = f"({{0}}, {{1}}, {axis}, {slots(2, 3)})"
    return b.move("assigned" + call, "ops.slice_scatter" + call, [x, values, *window], x.axes, 2)


def _assign_row(b, x, depth):
    axis = b.axis(x)
    index = moving.position(b, x, axis)
    values = _new_contents(b, moving.select(b, x, axis, index), depth)
    call = f"({{0}}, {{1}}, {axis}, {{2}})"
    return b.move("selected" + call, "ops.select_scatter" + call, [x, values, index], x.axes, 2)


def _scattered(b, eager, fused, operands, accumulate):
    x = operands[0]
    rule, level = (slack.accumulated, Level.ROUGH) if accumulate else (slack.moved(2), Level.EXACT)
    return b.step(eager, fused, operands, x.dtype, x.axes, rule, level, fails=True)


def _index_put(b, x, depth):
    accumulate = b.chance(0.5)
    indices, places, axes = _subscript(b, x, distinct=not accumulate)
    values = _new_contents(b, _indexed(b, x, indices, places, axes), depth)
    call = f"index_put({{0}}, [{_listed(places, 2, 'None')}], {{1}}, {accumulate})"
    return _scattered(b, "aten." + call, "ops." + call, [x, values, *indices], accumulate)


def _scatter(b, x, depth):
    accumulate, axis = b.chance(0.5), b.axis(x)
    axes = [b.label() if a == axis else label for a, label in enumerate(x.axes)]
    index = _indices(b, x, axis, axes, False, None if accumulate else axis)
    if b.chance(0.2):  # D[C[i]] = C[i]
        values = b.cast(index, x.dtype)
    else:
        values = _new_contents(b, _gathered(b, x, axis, index), depth, broadcasts=False)
    call = f"scatter{'_add' * accumulate}({{0}}, {axis}, {{2}}, {{1}})"
    return _scattered(b, "torch." + call, "ops." + call, [x, values, index], accumulate)


def _through_view(b, x, depth):
    """An update of a transposed or flattened view, viewed back."""
    if b.chance(0.5):
        order = b.random.sample(range(x.rank), x.rank)
        updated = update(b, b.permute(x, order), depth + 1)
        return b.permute(updated, [order.index(axis) for axis in range(x.rank)])
    return moving.reshaped(b, update(b, b.with_rank(x, 1), depth + 1), b.shape(x), x.axes)


def update(b, x=None, depth=0):
    """Gives `x` with a part replaced."""
    x = x or b.pick(least_rank=1)
    kinds = (_assign_slice,) * 3 + (
        _assign_row,
        _index_put,
        _scatter,
        *[_through_view] * (not depth),
    )
    return b.random.choice(kinds)(b, x, depth)


def final_value(b, target):
    """A value to write into the input `target`."""
    if len(set(target.axes)) < target.rank and b.chance(0.5):  # a transpose in place
        order = list(range(target.rank))
        first = next(a for a in order if target.axes.count(target.axes[a]) > 1)
        second = target.axes.index(target.axes[first], first + 1)
        order[first], order[second] = second, first
        return b.permute(target, order)
    return _new_contents(b, target, 0, broadcasts=False)
