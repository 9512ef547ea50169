"""What every kind of random step needs: operands that suit each other in all calls."""

import itertools

import torch

from tests.fuzz import slack
from tests.fuzz.program import UNIT, Input, Level, Program, Step, Value, literal

FLOATS = (torch.float32,) * 5 + (torch.float64, torch.float16, torch.bfloat16)
INTEGERS = (
    torch.int64,
    torch.int64,
    torch.int32,
    torch.int32,
    torch.int16,
    torch.int8,
    torch.uint8,
)
DTYPES = (*FLOATS, *INTEGERS, torch.bool)


def slots(start, count):
    return ", ".join(f"{{{n}}}" for n in range(start, start + count))


class Builder:
    def __init__(self, random):
        self.random, self.program = random, Program()
        self.tensors = []
        """The values that later steps may pick."""
        self.dtype = random.choice(DTYPES)
        self._labels = itertools.count(UNIT + 1)

    def chance(self, probability):
        return self.random.randrange(100) >= 100 - 100 * probability

    def label(self):
        return next(self._labels)

    def _value(self, dtype, axes, level=Level.EXACT):
        name = f"{'s' if axes is None else 't'}{len(self.program.steps)}"
        level = level if dtype.is_floating_point else Level.EXACT
        return Value(name, dtype, None if axes is None else tuple(axes), level)

    def input(self, dtype, axes, draw):
        value = self._value(dtype, axes)
        fixed = axes and tuple(1 if a == UNIT and self.chance(0.5) else -1 for a in axes)
        self.program.steps.append(Input(value, draw, fixed))
        return value

    def step(self, eager, fused, operands, dtype, axes, rule=None, level=Level.EXACT, fails=False):
        """`fused` may be None where both spellings are one. Numbers become literals."""
        operands = tuple(x if isinstance(x, Value) else literal(x) for x in operands)
        value = self._value(dtype, axes, max([level, *(x.level for x in operands)]))
        self.program.steps.append(Step(value, operands, eager, fused or eager, rule, fails))
        return value

    def move(self, eager, fused, operands, axes, data=1, fails=False):
        dtype = operands[0].dtype
        return self.step(eager, fused, operands, dtype, axes, slack.moved(data), fails=fails)

    def integer(self, draw):
        return self.input(torch.int64, None, draw)

    def arithmetic(self, eager, *operands, fused=None, dtype=torch.int64):
        return self.step(eager, fused, operands, dtype, None)

    def size(self, x, axis):
        return self.arithmetic(f"{{0}}.size({axis})", Value(x.name, x.dtype, x.axes))

    def shape(self, x):
        return [self.size(x, axis) for axis in range(x.rank)]

    def number(self, dtype):
        """A Python number that `dtype` holds exactly."""
        if dtype is torch.bool:
            choices = (False, True)
        elif dtype.is_floating_point:
            choices = (0.0, 1.0, 0.5, -1.5, 2.0, 3.0, -0.25, -2.0)
        else:
            choices = (0, 1, 2, 3, 7, *((-1, -3) if dtype.is_signed else ()))
        value = literal(self.random.choice(choices))
        if self.chance(0.5):
            return self.input(value.dtype, None, lambda call: call.detail.choice(choices))
        return value

    def tensor(self, dtype=None, axes=None, broadcasts=False):
        """A new input. If it `broadcasts`, some calls give it size 1 on some of `axes`."""
        dtype = dtype or (self.dtype if self.chance(0.8) else self.random.choice(DTYPES))
        if axes is None:
            axes = []
            for _ in range(self.random.choice((1, 2, 2, 2, 2, 3, 3, 3, 4, 0, 1, 5))):
                again = axes and self.chance(0.15)
                axes.append(axes[-1] if again else UNIT if self.chance(0.05) else self.label())

        def draw(call):
            shape = [1 if broadcasts and call.style.random() < 0.3 else n for n in call.shape(axes)]
            return call.tensor(shape, dtype)

        value = self.input(dtype, [self.label() for _ in axes] if broadcasts else axes, draw)
        self.tensors.append(value)
        return value

    def pick(self, least_rank=0, level=Level.ROUGH, newest=0.65):
        suited = [x for x in self.tensors if x.rank >= least_rank and x.level <= level]
        if not suited:
            return self.tensor(axes=[self.label() for _ in range(max(least_rank, 1))])
        return suited[-1] if self.chance(newest) else self.random.choice(suited)

    def axis(self, x):
        return self.random.randrange(x.rank)

    def cast(self, x, dtype):
        if x.dtype is dtype:
            return x
        if x.dtype.is_floating_point and not dtype.is_floating_point:
            if x.level is Level.ROUGH:
                return self.tensor(dtype, x.axes)
            if dtype is not torch.bool:  # C leaves a conversion out of range undefined
                limits = f"({{0}} > {-100 if dtype.is_signed else -1}) & ({{0}} < 100)"
                x = self.replaced(x, limits)
        eager, fused = f"{{0}}.to({dtype})", f"ops.cast({{0}}, {dtype})"
        return self.step(eager, fused, [x], dtype, x.axes, slack.pointwise())

    def replaced(self, x, condition):
        """`x` where `condition` holds, and elsewhere 1."""
        call = f"where({condition}, {{0}}, 1)"
        return self.step("torch." + call, "ops." + call, [x], x.dtype, x.axes)

    def unsqueeze(self, x, axis):
        axes = (*x.axes[:axis], UNIT, *x.axes[axis:])
        return self.move(f"{{0}}.unsqueeze({axis})", f"ops.unsqueeze({{0}}, {axis})", [x], axes)

    def permute(self, x, order):
        axes = [x.axes[axis] for axis in order]
        return self.move(f"{{0}}.permute({order})", f"ops.permute({{0}}, {order})", [x], axes)

    def with_rank(self, x, rank):
        while x.rank < rank:
            x = self.unsqueeze(x, self.random.randint(0, x.rank))
        if x.rank > rank:
            sizes = [*self.shape(x)]
            merged = sizes[: x.rank - rank + 1]
            product = self.arithmetic(slots(0, len(merged)).replace(", ", " * "), *merged)
            axes, shape = (self.label(), *x.axes[len(merged) :]), f"[{slots(1, rank)}]"
            operands = [x, product, *sizes[len(merged) :]]
            x = self.move(f"{{0}}.reshape({shape})", f"ops.reshape({{0}}, {shape})", operands, axes)
        return x

    def resized(self, x, wanted):
        """Pads or crops `x`. `wanted` maps an axis to the tensor and axis whose size it takes."""
        axes, widths = list(x.axes), []
        for axis in reversed(range(x.rank)):
            like, other = wanted.get(axis, (x, axis))
            pair = [0, 0]
            if like.axes[other] != x.axes[axis]:
                axes[axis] = like.axes[other]
                sizes = self.size(like, other), self.size(x, axis)
                pair[self.random.randrange(2)] = self.arithmetic("{0} - {1}", *sizes)
            widths += pair
        if tuple(axes) == x.axes:
            return x
        listed = f"[{slots(1, len(widths))}]"
        return self.move(f"F.pad({{0}}, {listed})", f"ops.pad({{0}}, {listed})", [x, *widths], axes)

    def like(self, x, dtype=None, level=Level.ROUGH, broadcasts=True, free=None):
        """A value with the sizes of `x`, except on axis `free`, or one that broadcasts to them."""

        def fits(y):
            pairs = zip(reversed(range(x.rank)), reversed(y.axes), reversed(x.axes))
            same = all(a == b or axis == free or (broadcasts and a == UNIT) for axis, a, b in pairs)
            return same and (y.rank == x.rank or (broadcasts and y.rank < x.rank))

        fitting = [y for y in self.tensors if fits(y) and y.level <= level and y != x]
        if fitting and self.chance(0.6):
            y = self.random.choice(fitting)
        elif x.rank and self.chance(0.4):
            y = self.with_rank(self.pick(level=level, newest=0.2), x.rank)
            y = self.resized(y, {axis: (x, axis) for axis in range(x.rank) if axis != free})
        else:
            axes = [self.label() if axis == free else a for axis, a in enumerate(x.axes)]
            if broadcasts and self.chance(0.4):
                start = self.random.randint(0, x.rank)
                axes = [UNIT if self.chance(0.3) else a for a in axes[start:]]
            y = self.tensor(dtype, axes, broadcasts and self.chance(0.25))
        return self.cast(y, dtype) if dtype else y
