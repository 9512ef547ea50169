"""Ordinary calls, far from the workloads: single ops and short chains over dtypes, layouts and odd
shapes. Where an argument requires a gradient, the backward pass is timed too."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import bfloat16, float16, float64, int8, int16, int32, int64, uint8

CALLS = {}
"""By name, a function and what makes its arguments."""
M = 1 << 20


def dense(*shape, dtype=torch.float32):
    if dtype.is_floating_point:
        return lambda: torch.randn(shape).to(dtype)
    return lambda: torch.randint(*(0, 2) if dtype is torch.bool else (1, 100), shape, dtype=dtype)


def positive(*shape):
    return lambda: torch.rand(shape) + 0.1


def indices(limit, *shape):
    return lambda: torch.randint(limit, shape)


def viewed(view, make):
    return lambda: view(make())


def channels_last(*shape, dtype=torch.float32):
    form = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
    return viewed(lambda x: x.contiguous(memory_format=form), dense(*shape, dtype=dtype))


def trained(make):
    return lambda: make().requires_grad_()


def several(count, make):
    return lambda: [make() for _ in range(count)]


def add(name, function, *arguments):
    """An argument is a value, or a function that makes one."""
    assert name not in CALLS, name
    CALLS[name] = function, lambda: tuple(x() if callable(x) else x for x in arguments)


def add_each(functions, operands, backward=False):
    """Each function of each operand, and perhaps with its backward pass as well."""
    for name, function in functions.items():
        for kind, make in operands.items():
            add(f"{name}, {kind}", function, make)
            if backward:
                add(f"{name}, {kind}, backward", function, trained(make))


def of_types(*dtypes, shape=(1000, 1003)):
    return {str(dtype).removeprefix("torch."): dense(*shape, dtype=dtype) for dtype in dtypes}


def images(*shape):
    return {"contiguous": dense(*shape), "channels last": channels_last(*shape)}


LAYOUTS = {
    "rows of 3": dense(M // 3, 3),
    "rows of 9": dense(M // 9, 9),
    "rows of 20": dense(M // 20, 20),
    "3 rows": dense(3, M // 3),
    "transposed": viewed(torch.t, dense(1000, 1003)),
    "every third column": viewed(lambda x: x[:, ::3], dense(600, 3001)),
    "5 of 8 columns": viewed(lambda x: x[:, :5], dense(M // 8, 8)),
}

# Pointwise

_UNARY = ["exp", "log", "sin", "tan", "tanh", "erf", "erfinv", "sigmoid", "sqrt", "rsqrt", "atan"]
_UNARY += ["asinh", "expm1", "lgamma", "round"]
for _name in _UNARY:
    add(_name, getattr(torch, _name), positive(M // 2))
add_each({"exp": torch.exp, "tanh": torch.tanh, "gelu": F.gelu}, of_types(float64, bfloat16))
add_each(
    {"scale": lambda x: x * 3, "compare": lambda x: x > 2, "clamp": lambda x: x.clamp(2, 7)},
    of_types(uint8, int16, int64, float16, bfloat16, float64),
)
add_each(
    {"floor divide": lambda x: x // 7, "remainder": lambda x: x % 7, "square": lambda x: x**2},
    of_types(int8, int32, int64, torch.float32),
)
add_each({"clone": torch.clone, "to float": lambda x: x.float() / 255}, of_types(uint8, bfloat16))
add_each({"contiguous": lambda x: x.contiguous() + 0, "relu": torch.relu}, LAYOUTS)
add_each({"transpose": lambda x: x.t().contiguous()}, of_types(uint8, bfloat16, float64))
for _kind in ("rows of 3", "rows of 9", "rows of 20"):
    add(f"row broadcast, {_kind}", lambda x: x * x[0] + x[1], LAYOUTS[_kind])
    add(f"column broadcast, {_kind}", lambda x: x * x[:, :1], LAYOUTS[_kind])
add("logic", lambda a, b: a & ~b, *[dense(4 * M, dtype=torch.bool)] * 2)
add("where", torch.where, dense(M, dtype=torch.bool), dense(M), dense(M))
add("to bfloat16", lambda x: x.bfloat16(), dense(M))
add("to int64", lambda x: x.long(), dense(M))
add("float bits", lambda x: x.view(int32) >> 1, dense(M))
add("sign bit cleared", lambda x: (x.view(int16) & 0x7FFF).view(bfloat16), dense(M, dtype=bfloat16))
for _exponent in (2, 2.0, 0.5, -1, 3, 1.7):
    add(f"power by the argument {_exponent}", lambda x, p: x**p, positive(M), _exponent)
add("power of a number", lambda x: 2**x, dense(M))
add("power of tensors", torch.pow, positive(M), dense(M))
add("floor divide by an argument", lambda x, n: x // n, dense(M, dtype=int64), 7)
add("outer product of functions", lambda a, b: a.sin()[:, None] * b.exp(), *[dense(1024)] * 2)
add("rotary angles", lambda t, i: t[:, None] / 10000 ** (i / 64), positive(4096), positive(64))
add(
    "gated by channel",
    lambda x, g: x * g.sigmoid(),
    channels_last(8, 64, 48, 48),
    dense(8, 64, 1, 1),
)

# Reductions

_REDUCTIONS = {
    "sum of rows": lambda x: x.sum(1),
    "sum of columns": lambda x: x.sum(0),
    "amax of rows": lambda x: x.amax(1),
    "amax of columns": lambda x: x.amax(0),
    "sum of all": torch.sum,
}
add_each(_REDUCTIONS, LAYOUTS | of_types(torch.float32, float64, bfloat16, uint8, int64))
add_each(
    {
        "softmax of rows": lambda x: x.softmax(1),
        "softmax of columns": lambda x: x.softmax(0),
        "cumsum of rows": lambda x: x.cumsum(1),
        "cumsum of columns": lambda x: x.cumsum(0),
        "variance of columns": lambda x: x.var(0),
        "norm of rows": lambda x: x.norm(dim=1),
    },
    {kind: LAYOUTS[kind] for kind in ("rows of 3", "rows of 9", "3 rows", "transposed")},
)
add_each({"any": torch.any, "all of rows": lambda x: x.all(1)}, of_types(torch.bool))
add("product of rows", lambda x: x.prod(1), dense(1000, 1003))
add("dot of float64", lambda a, b: (a * b).sum(), *[dense(M, dtype=float64)] * 2)
add("sum of a middle axis", lambda x: x.sum(1), dense(4096, 50, 5))
add_each(
    {
        "mean of pixels": lambda x: x.mean((2, 3)),
        "mean by channel": lambda x: x.mean((0, 2, 3)),
        "mean of channels": lambda x: x.mean(1),
    },
    images(8, 48, 50, 50) | {"7 by 7": dense(32, 512, 7, 7), "rgb": channels_last(8, 3, 200, 200)},
)

# Normalization

add_each(
    {
        "group norm": lambda x: F.group_norm(x, 32),
        "group norm of 4 groups": lambda x: F.silu(F.group_norm(x, 4)),
        "instance norm": F.instance_norm,
        "batch norm": lambda x: F.batch_norm(x, None, None, training=True).relu(),
    },
    images(16, 64, 32, 32),
    backward=True,
)
for _rows, _width in ((1024, 768), (32768, 24), (16, 65536), (8, 64)):
    add(
        f"layer norm of {_rows} by {_width}, backward",
        lambda x, w, b: F.layer_norm(x, w.shape, w, b),
        *map(trained, (dense(_rows, _width), dense(_width), dense(_width))),
    )
add("cross entropy of 10 classes", F.cross_entropy, trained(dense(50000, 10)), indices(10, 50000))
add(
    "cross entropy of pixels",
    F.cross_entropy,
    trained(dense(4, 21, 96, 96)),
    indices(21, 4, 96, 96),
)
for _function in (torch.relu, torch.tanh, F.gelu, torch.sum, partial(torch.softmax, dim=-1)):
    _name = getattr(_function, "__name__", "softmax")
    add_each({_name: _function}, {"small": dense(8, 64), "medium": dense(1000, 1003)}, True)

# Windows

add_each(
    {
        "max pool 2": lambda x: F.max_pool2d(x, 2),
        "max pool 3 by 2": lambda x: F.max_pool2d(x.relu(), 3, 2, 1),
        "max pool 5 by 1": lambda x: F.max_pool2d(x, 5, 1, 2),
        "average pool 2": lambda x: F.avg_pool2d(x, 2),
        "average pool 3 by 1": lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
        "adaptive average pool 1": lambda x: F.adaptive_avg_pool2d(x, 1),
        "adaptive average pool 7": lambda x: F.adaptive_avg_pool2d(x, 7),
        "adaptive max pool 7": lambda x: F.adaptive_max_pool2d(x, 7),
        "reflect": lambda x: F.pad(x, (2, 2, 2, 2), "reflect"),
        "replicate": lambda x: F.pad(x, (1, 3, 2, 0), "replicate"),
        "circular": lambda x: F.pad(x, (2, 2, 2, 2), "circular"),
        "zero pad": lambda x: F.pad(x, (1, 1, 1, 1)),
        "nearest 2": lambda x: F.interpolate(x, scale_factor=2.0),
        "nearest to a size": lambda x: F.interpolate(x, (75, 41)),
        "bilinear 2": lambda x: F.interpolate(x, scale_factor=2.0, mode="bilinear"),
        "bilinear to a size": lambda x: F.interpolate(x, (75, 41), None, "bilinear", True),
        "bicubic": lambda x: F.interpolate(x, (75, 41), mode="bicubic"),
        "patches": lambda x: F.unfold(x, 3, padding=1),
        "pixel shuffle": lambda x: F.pixel_shuffle(x, 2),
        "pixel unshuffle": lambda x: F.pixel_unshuffle(x, 2),
    },
    images(4, 32, 48, 56),
    backward=True,
)
add_each(
    {
        "mean of windows": lambda x: x.unfold(-1, 64, 16).mean(-1),
        "weighted windows": lambda x: x.unfold(-1, 400, 160) * x[0, 0, :400],
        "max pool 1d": lambda x: F.max_pool1d(x, 3, 2),
        "average pool 1d": lambda x: F.avg_pool1d(x, 4),
        "linear interpolation": lambda x: F.interpolate(x, scale_factor=1.5, mode="linear"),
        "reflect 1d": lambda x: F.pad(x, (200, 200), "reflect"),
    },
    {"signals": dense(4, 8, 16000)},
    backward=True,
)
add_each(
    {
        "max pool 3d": lambda x: F.max_pool3d(x, 2),
        "average pool 3d": lambda x: F.avg_pool3d(x, 2),
        "trilinear": lambda x: F.interpolate(x, scale_factor=2.0, mode="trilinear"),
    },
    images(2, 16, 12, 20, 24),
    backward=True,
)

# Moving and indexing

for _count, _width in ((2, 1), (3, 2), (8, 2), (4, 17), (20, 5)):
    _parts = several(_count, dense(M // (_count * _width), _width))
    add(f"cat of {_count} times {_width} columns", partial(torch.cat, dim=1), _parts)
add("stack of 64", torch.stack, several(64, dense(64)))
add("stack of 6 on the last axis", partial(torch.stack, dim=-1), several(6, dense(M // 6)))
add("cat of channels", partial(torch.cat, dim=1), several(2, channels_last(4, 32, 64, 64)))
add_each(
    {
        "flip": lambda x: x.flip(1),
        "roll": lambda x: x.roll(2, 1),
        "repeat": lambda x: x.repeat(1, 2),
        "repeat interleave": lambda x: x.repeat_interleave(2, 1),
        "difference": torch.diff,
        "lower triangle": torch.tril,
    },
    {"square": dense(1000, 1003), "rows of 9": LAYOUTS["rows of 9"]},
)
add(
    "to channels last",
    lambda x: x.contiguous(memory_format=torch.channels_last),
    dense(8, 3, 224, 224),
)
add("to planes", lambda x: x.permute(0, 3, 1, 2).contiguous(), dense(8, 224, 224, 3, dtype=uint8))
add("uninitialised", torch.empty_like, dense(4 * M))
add("zeros", torch.zeros_like, dense(M))
add("identity matrix", lambda x: torch.eye(x.shape[0]), dense(1000))
add("return windows", lambda x: x.unfold(0, 400, 16), dense(M // 4))
add("fill diagonal", lambda x: x.fill_diagonal_(0), dense(2048, 2048))
add("add to diagonal", lambda x: x.diagonal().add_(1), dense(2048, 2048))
add("diagonal matrix", torch.diag, dense(1000))
add("trace", torch.trace, dense(1000, 1000))
add("write a column", lambda x: x[:, 3].fill_(1), dense(2048, 2048))
add("one hot", lambda i: F.one_hot(i, 100), indices(100, 10000))
add("embedding", F.embedding, indices(5000, 4096), dense(5000, 256))
add("embedding, backward", F.embedding, indices(5000, 4096), trained(dense(5000, 256)))
add("pick columns", lambda x, i: x[:, i], dense(1000, 1003), indices(1003, 700))
add("pick elements", lambda x, i: x[i], dense(M), indices(M, M // 2))
add("gather", lambda x, i: x.gather(1, i), dense(1000, 1003), indices(1003, 1000, 500))
add(
    "gather, backward",
    lambda x, i: x.gather(1, i),
    trained(dense(1000, 1003)),
    indices(1003, 1000, 500),
)
for _function in (torch.scatter, torch.scatter_add):
    for _axis in (0, 1):
        add(
            f"{_function.__name__} along {_axis}",
            lambda x, i, y, scatter=_function, axis=_axis: scatter(x, axis, i, y),
            dense(1024, 1024),
            viewed(partial(torch.argsort, dim=_axis), dense(1024, 1024)),
            dense(1024, 1024),
        )
add(
    "index add",
    lambda x, i, y: x.index_add(0, i, y),
    dense(999, 64),
    indices(999, 16384),
    dense(16384, 64),
)
add("histogram", lambda x, i, y: x.index_add(0, i, y), dense(256), indices(256, M), dense(M))
add("masked fill", lambda x, m: x.masked_fill(m, 0), dense(M), dense(M, dtype=torch.bool))

# Scans, positions and scatters that reduce

add_each(
    {
        "cumprod of rows": lambda x: x.cumprod(1),
        "cumprod of columns": lambda x: x.cumprod(0),
        "cummax of rows": lambda x: x.cummax(1),
        "cummax of columns": lambda x: x.cummax(0),
        "logcumsumexp of rows": lambda x: x.logcumsumexp(1),
        "argmax of rows": lambda x: x.argmax(1),
        "argmax of columns": lambda x: x.argmax(0),
        "argmax of all": torch.argmax,
    },
    {"square": dense(1000, 1003), "rows of 9": LAYOUTS["rows of 9"]},
)
for _kind in ("amax", "prod", "mean"):
    add(
        f"scatter {_kind}",
        lambda x, i, y, kind=_kind: x.scatter_reduce(0, i[:, None].expand_as(y), y, kind),
        dense(4096, 64),
        indices(4096, 16384),
        dense(16384, 64),
    )
add("foreach add", torch._foreach_add, *[several(100, dense(1000))] * 2)

# Complex numbers

_COMPLEX = viewed(torch.view_as_complex, dense(512, 512, 2))
add("complex product", torch.mul, _COMPLEX, _COMPLEX)
add("power spectrum", lambda z: (z.abs() ** 2 + 1e-6).log(), _COMPLEX)
add(
    "rotary embedding",
    lambda x, z: torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * z).flatten(
        -2
    ),
    dense(4, 8, 256, 64),
    viewed(torch.view_as_complex, dense(256, 32, 2)),
)

# Skinny products

for _rows, _depth, _columns in (
    *((1, M, 1), (16, 100000, 1), (4, 100000, 4), (64, 20000, 64), (256, 4096, 128)),
    *((200000, 3, 3), (100000, 16, 16), (100000, 64, 3), (20000, 32, 10), (1000, 2, 1000)),
):
    _name, _left = f"{_rows} by {_depth} by {_columns}", dense(_rows, _depth)
    add(f"mm of {_name}", torch.mm, _left, dense(_depth, _columns))
    add(f"linear of {_name}", F.linear, _left, dense(_columns, _depth))
add("dot", torch.dot, dense(M), dense(M))
add("dot of bfloat16", torch.dot, *[dense(M, dtype=bfloat16)] * 2)
add("batch of 3 by 3", torch.bmm, *[dense(50000, 3, 3)] * 2)
add("batch of dots", torch.bmm, dense(50000, 1, 64), dense(50000, 64, 1))

# Images with their colours last, and points

_PHOTO = dense(600, 800, 3, dtype=uint8)
add("mirror a photo", lambda x: x.flip(1), _PHOTO)
add("pad a photo", lambda x: F.pad(x, (0, 0, 4, 4, 4, 4)), _PHOTO)
add("photos side by side", lambda a, b: torch.cat([a, b], 1), _PHOTO, _PHOTO)
add("shift in time", lambda x: x - F.pad(x, (0, 0, 1, -1)), dense(64, 2000, 6))
add("crop a photo", lambda x: x[50:500, 30:700].clone(), _PHOTO)
add("swap its colours", lambda x: x.flip(2), _PHOTO)
add("normalize a photo", lambda x: ((x.permute(2, 0, 1) / 255 - 0.4) / 0.2).contiguous(), _PHOTO)
add("cross product", torch.linalg.cross, *[dense(200000, 3)] * 2)
add("add the identity", lambda x: x + torch.eye(3), dense(100000, 3, 3))
add("symmetric part", lambda x: (x + x.mT) / 2, dense(100000, 3, 3))
add("diagonal matrices", torch.diag_embed, dense(100000, 3))
add("pick points", lambda x, i: x[i], dense(100000, 3), indices(100000, 300000))

# Rarer functions, and many tensors

for _function in (torch.erfc, torch.lgamma, partial(torch.pow, exponent=1.7)):
    _name = getattr(_function, "__name__", "power")
    add(f"{_name}, float64", _function, viewed(torch.Tensor.double, positive(M // 2)))
add("cat of 100", torch.cat, several(100, dense(10, 16)))
add("split into 64", lambda x: x.split(10), dense(640, 8))
add("sum of 30 tensors", sum, several(30, dense(1000)))
add("small chain, backward", lambda x, w: (x * w).tanh().sum(), trained(dense(8, 64)), dense(64))
add("small linear, backward", F.linear, *map(trained, (dense(8, 64), dense(64, 64), dense(64))))
