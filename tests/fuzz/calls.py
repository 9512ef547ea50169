"""The inputs of one call, drawn as eager runs through the program."""

import math
import random

import torch

from tests.fuzz.program import UNIT

_SIZES = {
    "degenerate": (0, 1, 1, 1, 2, 3),
    "ones": (1, 1, 1, 1, 1, 2),
    "small": (1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8),
    "vectors": (2, 3, 4, 6, 8, 12, 15, 16, 17, 24, 31, 32, 33, 48, 64, 65, 70, 129),
    "threads": (2, 3, 5, 16, 33, 130, 257, 1025, 4100, 40_001, 140_000),
}
_MOST_ELEMENTS = {"vectors": 6000, "threads": 300_000}


class TooLarge(Exception):
    """An outer product of these sizes would take too long."""


def _places(x):
    return torch.arange(x.untyped_storage().nbytes() // x.itemsize).as_strided(
        x.shape, x.stride(), x.storage_offset()
    )


class Call:
    """`style` draws what tends to decide a key: layouts, and where bounds fall. `detail` draws
    the rest. Two calls with equal styles therefore often share a plan."""

    def __init__(self, scale, styles, seed, written):
        self.scale, self.styles, self.written = scale, styles, written
        self.detail = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.has_specials = self.detail.random() < 0.2
        self.is_irregular = self.detail.random() < 0.3
        self.values, self.sizes = {}, {UNIT: 1}
        self.buffers = []
        """Pairs of a flat tensor and the written inputs that lie in it."""

    def draw(self, step):
        self.style, self.current = random.Random(self.styles[step.value.name]), step.value
        return step.draw(self)

    def limit(self, count):
        if count > (600_000 if self.scale == "threads" else 20_000):
            raise TooLarge

    def record(self, value, result):
        self.limit(math.prod(getattr(result, "shape", ())))
        self.values[value.name] = result
        for label, size in zip(value.axes or (), getattr(result, "shape", ())):
            self.sizes.setdefault(label, size)

    def size(self, beside=1):
        room = max(_MOST_ELEMENTS.get(self.scale, 600) // max(beside, 1), 3)
        return self.detail.choice([n for n in _SIZES[self.scale] if n <= room])

    def shape(self, axes):
        for label in self.detail.sample(axes, len(axes)):
            if label not in self.sizes:
                self.sizes[label] = self.size(math.prod(self.sizes.get(a, 1) for a in axes))
        self.limit(math.prod(self.sizes[label] for label in axes))
        return [self.sizes[label] for label in axes]

    def bound(self, size):
        inside = self.detail.randint(1, max(size - 1, 1))
        near = self.detail.randint(1, max(size // 3, 1))
        beyond = size + self.detail.choice((0, 0, 1, 5, 2**40))
        return self.style.choice((0, inside, -inside, near, -near, beyond, -beyond, size - 1))

    def window(self, size, end):
        """A bound that mostly leaves something between a start (end 0) and a stop (end 1)."""
        if self.style.random() < 0.3 or self.scale in ("degenerate", "ones"):
            return self.bound(size)
        margin = self.detail.randint(1, max(size // 3, 1))
        position = size - margin if end else margin
        return self.style.choice((position, position - size, size * end))

    def position(self, size):
        if not size or self.detail.random() < 0.03:
            return self.detail.choice((size, -size - 1))
        return self.detail.randrange(size) - size * self.style.randrange(2)

    def data(self, count, dtype):
        """Mostly small multiples of a quarter, so that ties are common."""
        whole = torch.randint(-12, 13, (count,), generator=self.generator)
        if dtype is torch.bool:
            return whole > self.detail.choice((0, 0, -12, 11))
        if dtype.is_floating_point:
            noise = self.is_irregular and torch.rand(count, generator=self.generator).double() / 3
            data = (whole / 4 + noise).to(dtype)
            specials = (math.nan, math.inf, -math.inf, -0.0, 100.1)
        else:
            info = torch.iinfo(dtype)
            data, specials = whole.to(dtype), (info.min, info.max, info.max // 2)
        for _ in range(min(count, 3) * self.has_specials):
            data[self.detail.randrange(count)] = self.detail.choice(specials)
        return data

    def _strides(self, shape):
        style, order = self.style, list(range(len(shape)))
        kind = style.choice(("dense",) * 5 + ("permuted", "permuted", "gaps", "any", "any"))
        if kind in ("permuted", "any"):
            style.shuffle(order)
        strides, step = [0] * len(shape), 1
        for axis in reversed(order):
            if kind in ("gaps", "any"):
                step = style.choice((step, step * 2, step + 1, step + 3))
            if kind == "any" and style.random() < 0.25 and self.current not in self.written:
                continue
            strides[axis], step = step, step * max(shape[axis], 1)
        return strides

    def tensor(self, shape, dtype, contents=None):
        strides = self._strides(shape)
        span = sum((n - 1) * s for n, s in zip(shape, strides)) + 1 if all(shape) else 0
        is_written = self.current in self.written
        if contents is None and self.style.random() < (0.35 if self.written else 0.05):
            for buffer, targets in self.buffers:
                if buffer.dtype is dtype and len(buffer) >= span:
                    room = len(buffer) - span
                    offset = min(self.detail.choice((0, 1, 2, room // 2, room)), room)
                    x = buffer.as_strided(shape, strides, offset)
                    # Two writes to one element have no right answer.
                    if not is_written or not any(
                        torch.isin(_places(x).flatten(), _places(other).flatten()).any()
                        for other in targets
                    ):
                        targets += [x] * is_written
                        return x
        offset = self.style.choice((0, 0, 0, 1, 3, 16))
        buffer = self.data(offset + span + self.detail.choice((0, 0, 2, span)), dtype)
        x = buffer.as_strided(shape, strides, offset)
        if contents is None:
            self.buffers.append((buffer, [x] * is_written))
        elif 0 in strides:
            return contents.to(dtype)
        else:
            x.copy_(contents)
        return x

    def indices(self, shape, size, dtype, wraps, distinct_along, may_be_wrong):
        self.limit(math.prod(shape))
        if distinct_along is None:
            contents = torch.randint(max(size, 1), shape, generator=self.generator)
        else:
            full = [size if axis == distinct_along else n for axis, n in enumerate(shape)]
            self.limit(math.prod(full))
            ranks = torch.rand(full, generator=self.generator).argsort(distinct_along)
            contents = ranks.narrow(distinct_along, 0, shape[distinct_along]).contiguous()
        if wraps:
            contents -= size * torch.randint(2, shape, generator=self.generator)
        if may_be_wrong and contents.numel() and self.detail.random() < 0.03:
            wrong = self.detail.choice((size, -size - 1 if wraps else -1, 2**30))
            contents.view(-1)[self.detail.randrange(contents.numel())] = wrong
        return self.tensor(shape, dtype, contents)
