"""Random steps that make, view and resize tensors."""

import functools
import math

import torch

from tests.fuzz import slack
from tests.fuzz.builder import slots
from tests.fuzz.program import UNIT, Level


def _with(axes, axis, label):
    return (*axes[:axis], label, *axes[axis + 1 :])


def bounds(b, x, axis):
    """A start, a stop and a step: each absent, constant, an input, or arithmetic on a size."""
    step = b.random.choice((None,) * 7 + (2, 3, -1, -1, -2, "input", "input"))
    backwards = step in (-1, -2)

    def bound(end):
        kind = b.random.choice(("none", "constant", "input", "input", "input", "size"))
        if kind == "input":
            return b.integer(lambda call: call.window(call.values[x.name].shape[axis], end))
        if kind == "size":
            forms = (
                ("{0} - 1", "{0} // 2 + 1", "{0}") if end else ("{0} // 2", "1 - {0}", "{0} % 2")
            )
            return b.arithmetic(b.random.choice(forms), b.size(x, axis))
        constants = (-1, -1, -2, 1, 2, 4, 100) if end else (0, 1, 1, 2, -1, -3, -100)
        return None if kind == "none" else b.random.choice(constants)

    if step == "input":
        step = b.integer(lambda call: call.style.choice((1, 1, 2, 2, 3, 17, -1, -2) * 4 + (0,)))
    return [bound(int(backwards)), bound(int(not backwards)), step]


def take(b, x, axis, window):
    eager, fused = f"sliced({{0}}, {axis}, {{1}}, {{2}}, {{3}})", "{{0}}[{}{{1}}:{{2}}:{{3}}]"
    return b.move(eager, fused.format(":, " * axis), [x, *window], _with(x.axes, axis, b.label()))


def slice_(b):
    x = b.pick(least_rank=1)
    for axis in b.random.sample(range(x.rank), min(x.rank, 1 + b.chance(0.3))):
        x = take(b, x, axis, bounds(b, x, axis))
    return x


def stencil(b):
    """Two shifted slices of one value, combined."""
    x = b.pick(least_rank=1)
    axis = b.axis(x)
    shift = b.integer(lambda call: call.detail.randint(1, 3)) if b.chance(0.4) else None
    back = b.arithmetic("-{0}", shift) if shift else -1
    left, right = take(b, x, axis, [None, back, None]), take(b, x, axis, [shift or 1, None, None])
    return b.step("{0} + {1}", None, [left, right], x.dtype, left.axes, slack.pointwise())


def position(b, x, axis):
    if b.chance(0.3):
        return b.random.choice((0, 0, -1, 1))
    return b.integer(lambda call: call.position(call.values[x.name].shape[axis]))


def select(b, x=None, axis=None, index=None):
    if x is None:
        x = b.pick(least_rank=1)
        axis = b.axis(x)
        index = position(b, x, axis)
    axes = (*x.axes[:axis], *x.axes[axis + 1 :])
    return b.move(f"{{0}}[{':, ' * axis}{{1}}]", None, [x, index], axes)


def flip(b):
    x = b.pick(least_rank=1)
    axes = b.random.sample(range(x.rank), b.random.randint(1, min(x.rank, 2)))
    return b.move(f"{{0}}.flip({axes})", f"ops.flip({{0}}, {axes})", [x], x.axes)


def permute(b):
    x = b.pick(least_rank=2)
    return b.permute(x, b.random.sample(range(x.rank), x.rank))


def unit_axis(b):
    x = b.pick()
    if UNIT not in x.axes:
        return b.unsqueeze(x, b.random.randint(0, x.rank)) if x.rank < 5 else None
    axis = x.axes.index(UNIT)
    axes = (*x.axes[:axis], *x.axes[axis + 1 :])
    return b.move(f"{{0}}.squeeze({axis})", f"ops.squeeze({{0}}, {axis})", [x], axes)


def expand(b):
    x = b.pick()
    if UNIT not in x.axes and x.rank < 5:
        x = b.unsqueeze(x, b.random.randint(0, x.rank))
    sizes, axes = [], []
    for axis, label in enumerate(x.axes):
        grown = b.integer(lambda call: call.size(call.values[x.name].numel())) if not label else -1
        sizes.append(b.size(x, axis) if label and b.chance(0.5) else grown)
        axes.append(label or b.label())
    if x.rank < 4 and b.chance(0.2):
        sizes, axes = [2, *sizes], [b.label(), *axes]
    shape = f"[{slots(1, len(sizes))}]"
    return b.move(f"{{0}}.expand({shape})", f"ops.expand({{0}}, {shape})", [x, *sizes], axes)


def reshaped(b, x, sizes, axes):
    shape = f"[{slots(1, len(sizes))}]"
    return b.move(f"{{0}}.reshape({shape})", f"ops.reshape({{0}}, {shape})", [x, *sizes], axes)


def reshape(b):
    """Replaces a run of axes with any factors of their product."""
    x = b.pick()
    start = b.random.randint(0, max(x.rank - 1, 0))
    stop = b.random.randint(min(start + 1, x.rank), x.rank)
    count = b.random.randint(1, max(min(3, 5 - x.rank + stop - start), 1))
    factors = []

    def left(call, earlier):
        total = math.prod(call.values[x.name].shape[start:stop])
        return total // max(math.prod(call.values[f.name] for f in earlier), 1)

    def divisor(earlier, call):
        total = left(call, earlier)
        proper = [n for n in range(2, min(total, 200)) if total % n == 0]
        return call.detail.choice(
            proper if proper and call.style.random() < 0.8 else [1, total or 2]
        )

    def rest(call):
        wrong = call.detail.random() < 0.02
        return call.style.choice((-1, left(call, factors))) + wrong * 3

    for _ in range(count - 1):
        factors.append(b.integer(functools.partial(divisor, list(factors))))
    middle = list(factors)
    middle.insert(b.random.randrange(count), -1 if b.chance(0.5) else b.integer(rest))
    before, after = ([b.size(x, a) for a in run] for run in (range(start), range(stop, x.rank)))
    axes = [*x.axes[:start], *(b.label() for _ in middle), *x.axes[stop:]]
    return reshaped(b, x, [*before, *middle, *after], axes)


def pad(b):
    x = b.pick(least_rank=1)
    axes, widths = list(x.axes), []
    for axis in list(reversed(range(x.rank)))[: b.random.randint(1, x.rank)]:
        if b.chance(0.25):
            widths += [0, 0]
            continue
        axes[axis] = b.label()
        for _ in range(2):
            drawn = b.chance(0.5) and b.integer(
                lambda call: call.style.choice((0, 1, 1, 1, -1)) * call.detail.choice((1, 1, 2, 3))
            )
            widths.append(drawn or b.random.choice((0, 1, 1, 2, -1, 17)))
    listed = f"[{slots(2, len(widths))}]"
    eager, fused = f"F.pad({{0}}, {listed}, value={{1}})", f"ops.pad({{0}}, {listed}, {{1}})"
    return b.move(eager, fused, [x, b.number(x.dtype), *widths], axes, data=2)


def joined(b, parts, axis, axes):
    dtype = functools.reduce(torch.promote_types, (part.dtype for part in parts))
    call = f"cat([{slots(0, len(parts))}], {axis})"
    return b.step("torch." + call, "ops." + call, parts, dtype, axes, slack.moved(len(parts)))


def cat(b):
    x = b.pick(least_rank=1)
    axis = b.axis(x)
    parts = [x] + [b.like(x, broadcasts=False, free=axis) for _ in range(1 + b.chance(0.3))]
    if b.chance(0.15):  # wide enough to be written piece by piece
        parts += [b.random.choice(parts) for _ in range(8)]
    b.random.shuffle(parts)
    return joined(b, parts, axis, _with(x.axes, axis, b.label()))


def roll(b):
    x = b.pick(least_rank=1)
    axis = b.axis(x)
    cut = b.integer(lambda call: call.bound(call.values[x.name].shape[axis]))
    parts = [take(b, x, axis, [cut, None, None]), take(b, x, axis, [None, cut, None])]
    return joined(b, parts, axis, x.axes)


def copy(b):
    x = b.pick()
    if b.chance(0.5):
        return b.move("{0}.clone()", "ops.set({0})", [x], x.axes)
    return b.move("{0}.contiguous()", "ops.contiguous({0})", [x], x.axes)


def create(b):
    x = b.pick(least_rank=1)
    if b.dtype is torch.bool or b.chance(0.4):
        shape = f"[{slots(1, x.rank)}], {{0}}, dtype={b.dtype}"
        operands = [b.number(b.dtype), *b.shape(x)]
        return b.step(f"torch.full({shape})", f"ops.full({shape})", operands, b.dtype, x.axes)
    axis = b.axis(x)
    operands = [b.size(x, axis), b.number(b.dtype), b.number(b.dtype)]
    eager = f"({{1}} + {{2}} * torch.arange({{0}}).double()).to({b.dtype})"
    if not b.dtype.is_floating_point:
        eager = eager.replace(".double()", "")
    fused = f"ops.iota({{0}}, {{1}}, {{2}}, {b.dtype})"
    return b.step(eager, fused, operands, b.dtype, [x.axes[axis]], level=Level.UNSIGNED_ZERO)


def repeat(b):
    """An earlier step again: equal nodes are merged, but must stay separate tensors."""
    x = b.pick(newest=0.3)
    step = next(step for step in b.program.steps if step.value.name == x.name)
    if x in b.program.inputs:
        return None
    again = b.step(
        step.eager,
        step.fused,
        step.operands,
        x.dtype,
        x.axes,
        step.slack,
        x.level,
        step.reads_data_to_fail,
    )
    b.program.outputs += [x] * b.chance(0.5)
    return again
