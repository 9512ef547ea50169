"""One table of samples and error samples, which drives the tests of every op of `fd.ops`.

A sample is a program (see `tests.eager`) and its inputs. A tuple among the inputs is the shape of
a tensor whose dtype and layout the test chooses. Numbers become scalar inputs.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from concretize.graph.ops import REDUCTIONS
from concretize.graph.pointwise import OF_TORCH


class Sample(NamedTuple):
    program: Callable[..., Any]
    inputs: tuple[Any, ...]


class ErrorSample(NamedTuple):
    program: Callable[..., Any]
    inputs: tuple[Any, ...]
    error: type[Exception]
    """The built-in type, which is eager's."""
    message: str


SAMPLES = defaultdict(list)
"""The first sample of an op runs in every dtype and layout, and the others in a few."""
ERRORS = defaultdict(list)


def sample(op, program, *inputs):
    SAMPLES[op].append(Sample(program, inputs))


def error(op, kind, message, program, *inputs):
    ERRORS[op].append(ErrorSample(program, inputs, kind, message))


def calling(op, *rest, **keywords):
    return lambda o, *inputs: getattr(o, op)(*inputs, *rest, **keywords)


def indices(*rows):
    return torch.tensor(rows)


M, ROW, CUBE = (5, 19), (19,), (3, 4, 5)
MASK = torch.arange(5 * 19).view(M) % 3 == 0

sample("chunk", calling("chunk", 3, 1), M)

# Pointwise ops.
_ARITIES = {name: row.arity for name, row in OF_TORCH.items()}
_ARITIES |= {"true_divide": 2, "truediv": 2, "mod": 2, "negative": 1}
_TAKE_NUMBERS = ("add", "sub", "mul", "div", "floor_divide", "fmod", "remainder", "pow", "copysign")
_TAKE_NUMBERS += ("eq", "ne", "lt", "le", "gt", "ge")
for op, arity in _ARITIES.items():
    if op in ("trunc_div", "gelu_tanh", "where"):
        continue
    sample(op, calling(op), *[M] * arity)
    if arity == 2:
        sample(op, calling(op), (5, 1), ROW)
    if op in _TAKE_NUMBERS:
        sample(op, calling(op), M, 3)
        sample(op, calling(op, 2.5), M)
for exponent in (0, 1, 2, 3, 0.5, -0.5, -1.0, -2.0):
    sample("pow", calling("pow", exponent), M)
sample("pow", lambda o, x: o.pow(2, x), M)
sample("add", calling("add", alpha=2), M, M)
sample("add", calling("add"), (), M)
sample("add", calling("add"), M, MASK)
sample("add", calling("add"), M, torch.tensor(1.5, dtype=torch.float64))
sample("add", calling("add"), (0, 19), ROW)
sample("add", calling("add"), (), ())
sample("sub", calling("sub", alpha=3), M, ROW)
BYTES, HALF = torch.tensor([100, -100, 3], dtype=torch.int8), torch.tensor([6e4, -6e4, 1]).half()
sample("add", calling("add", alpha=2), (3,), BYTES)
sample("add", calling("add", alpha=2), BYTES, BYTES > 0)
sample("add", calling("add", alpha=True), MASK, MASK[0])
sample("div", calling("div", rounding_mode="floor"), M, M)
sample("trunc_div", calling("div", rounding_mode="trunc"), M, M)
sample("gelu_tanh", calling("gelu", approximate="tanh"), M)
sample("where", calling("where"), MASK, M, M)
sample("where", calling("where"), MASK, ROW, 2)
sample("where", calling("where", 1.5, -1), MASK)
sample("masked_fill", calling("masked_fill", 1), M, MASK)
sample("masked_fill", calling("masked_fill"), M, MASK[0], ())
sample("clamp", calling("clamp", 1, 3), M)
sample("clamp", lambda o, x, high: o.clamp(x, None, high), M, 0.5)
sample("clamp", calling("clamp"), M, ROW, (5, 1))
sample("clamp", calling("clamp", -300, 50.5), BYTES)
sample("where", lambda o, x, fill: o.where(x > 0, x, fill), HALF, -1e9)
sample("leaky_relu", calling("leaky_relu", 0.2), M)
sample("softplus", calling("softplus"), M)
sample("softplus", calling("softplus", 2, 3), M)
for dtype in (torch.float64, torch.bool, torch.int16, torch.int64, torch.float16, torch.bfloat16):
    sample("cast", calling("cast", dtype), M)
error("add", RuntimeError, r"\[5, 19\] and \[4\] do not broadcast", calling("add"), M, (4,))
error("add", RuntimeError, "cannot be a float", calling("add", alpha=2.5), BYTES, BYTES)
error("where", RuntimeError, "does not fit int8", calling("where"), BYTES > 0, BYTES, 300)
error("clamp", RuntimeError, "does not fit int8", calling("clamp", 300, 400), BYTES)
error("pow", RuntimeError, "does not fit int8", calling("pow", 256), BYTES)
error("masked_fill", RuntimeError, "not fit float16", calling("masked_fill", -1e9), HALF, HALF > 0)
error("sub", RuntimeError, "does not take bool", calling("sub"), MASK, MASK)
error("bitwise_and", RuntimeError, "does not take float32", calling("bitwise_and"), M, M)
error("where", RuntimeError, "must be bool", calling("where"), M, M, M)
error("pow", RuntimeError, "negative integer power", calling("pow"), indices(1, 2), -1)
error("clamp", RuntimeError, "cannot both be None", calling("clamp"), M)
error("div", RuntimeError, "rounding_mode", calling("div", rounding_mode="up"), M, M)
error("gelu", RuntimeError, "approximate", calling("gelu", approximate="erf"), M)

# Reductions.
for op in (*REDUCTIONS, "max", "min", "var_mean"):
    sample(op, calling(op, 1), M)
    sample(op, calling(op, 0), M)
    sample(op, calling(op), CUBE)
    sample(op, calling(op, [0, 2], keepdim=True), CUBE)
    sample(op, calling(op, 1), (5, 1))
    sample(op, calling(op, 1), (0, 3))
    sample(op, calling(op, 0), ())
    error(op, IndexError, "axis 2 is out of range", calling(op, 2), M)
    if op in ("amax", "amin", "argmax", "argmin", "max", "min"):
        error(op, IndexError, "nothing to choose from", calling(op, 1), (3, 0))
    else:
        sample(op, calling(op, 1), (3, 0))
sample("sum", calling("sum", 1, dtype=torch.float64), M)
sample("var", calling("var", 1, 0), M)
sample("var", lambda o, x, correction: o.var(x, 0, correction), M, 2.5)
error("sum", RuntimeError, "named twice", calling("sum", [1, -1]), M)
error("mean", RuntimeError, "floating-point", calling("mean", 0), indices(1, 2))
for op in ("softmax", "log_softmax", "cumsum"):
    sample(op, calling(op, -1), M)
    sample(op, calling(op, 1), CUBE)
    sample(op, calling(op, 1), (5, 1))
    sample(op, calling(op, 1), (5, 0))
    sample(op, calling(op, 0), ())
    sample(op, calling(op, 0, dtype=torch.float64), M)
    error(op, IndexError, "axis -3 is out of range", calling(op, -3), M)
sample("softmax", calling("softmax", [0, 2]), CUBE)
sample("log_softmax", calling("log_softmax", [1, 2]), CUBE)

# Library calls.
for shapes in (
    (M, (19, 3)),
    (ROW, ROW),
    (M, ROW),
    ((4,), CUBE),
    (CUBE, (5, 2)),
    (CUBE, (3, 5, 2)),
    ((2, 1, 2, 4), CUBE),
    ((5, 1), (1, 3)),
    ((2, 5, 1), (1,)),
    ((5, 0), (0, 3)),
):
    sample("matmul", calling("matmul"), *shapes)
for inner in (4, 1, 0):
    sample("addmm", calling("addmm"), (3,), (5, inner), (inner, 3))
sample("linear", calling("linear"), CUBE, (2, 5))
sample("linear", calling("linear"), M, (3, 19), (3,))
sample("linear", calling("linear"), HALF.repeat(2, 2, 1), HALF.sign()[None], -HALF[:1])
error("matmul", RuntimeError, "inner sizes differ", calling("matmul"), M, M)
error("matmul", RuntimeError, "one type", calling("matmul"), (2,), indices(1, 2))
error("addmm", RuntimeError, "does not broadcast", calling("addmm"), (4,), M, (19, 3))

# Making tensors, and measuring them.
sample("full", lambda o, x, value: o.full(x.shape, value, x.dtype), M, 1)
sample("full", lambda o, n, value: o.full([n, 3], value), 4, 2.5)
sample("full", lambda o, n: o.full([n, 3], True), 0)
sample("iota", lambda o, x: o.iota(x.size(1), 2, 3, x.dtype) * x, M)
sample("iota", calling("iota"), 20, -1.5, 0.25)
sample("iota", calling("iota"), 0)
sample("size", lambda o, x: [o.size(x, -1), x * o.size(x, 0)], M)
sample("shape", lambda o, x: o.shape(x), CUBE)
error("full", RuntimeError, "cannot be negative", lambda o, n: o.full([n], 0), -1)
error("full", RuntimeError, "does not fit int8", lambda o, v: o.full([2], v, torch.int8), 300)
for value, dtype in ((1e39, torch.float32), (70000, torch.float16), (128.5, torch.int8)):
    error("full", RuntimeError, "does not fit", lambda o, v, t=dtype: o.full([2], v, t), value)
error("iota", RuntimeError, "cannot be negative", calling("iota"), -2)
error("size", IndexError, "out of range", calling("size", 2), M)


def movement(op, program, *inputs):
    """A movement op has three forms: an output, a view of an input, and an index map."""
    sample(op, program, *inputs)
    sample(op, lambda *operands: program(*operands) * 2, *inputs)
    sample(op, lambda o, x, *rest: program(o, x * 2, *rest) * 3, *inputs)


movement("slice", lambda o, x, a, b: o.slice(x, [1, a], [x.size(0), b]), M, 2, -1)
movement("slice", lambda o, x, step: o.slice(x, [0, 1], [4, 99], [2, step]), M, 3)
movement("slice", lambda o, x, step: o.slice(x, [None, -2], [None, 0], [1, step]), M, -2)
sample("slice", lambda o, x, b: o.slice(x * 2, [0, 1], [5, b]), M, 7)
sample("slice", lambda o, x: [x[...], x[1], x[:, None, -1], x[..., ::2], x[3:1]], M)
movement("select", lambda o, x, i: o.select(x, 1, i), M, -2)
movement("flip", calling("flip", [0, 1]), M)
movement("reshape", lambda o, x, n: o.reshape(x, [n, -1]), CUBE, 12)
movement("reshape", calling("reshape", [10, 1, 6]), CUBE)
sample("reshape", calling("reshape", [2, 0, 7]), (0, 3))
sample("reshape", calling("reshape", []), (1, 1))
movement("pad", lambda o, x, a, b: o.pad(x, [a, b, 1, 0], 1), M, 2, -3)
movement("pad", calling("pad", [-1, -2]), M)
sample("pad", calling("pad", [0, 0]), M)
sample("pad", calling("pad", [1, 2], 7), (3, 0))
movement("cat", lambda o, x, y: o.cat([x, y, x], 1), M, (5, 2))
sample("cat", lambda o, *parts: o.cat(parts), M, MASK, (0, 19), (0,))
sample("cat", lambda o, x, y: o.cat([x, y] * 6, -1), M, (5, 2))
sample("cat", lambda o, x, y: o.cat([x, y]), M, torch.empty(0, 19, dtype=torch.float64))
movement("stack", lambda o, x, y: o.stack([x, y], 1), M, M)
movement("permute", calling("permute", [2, 0, -2]), CUBE)
movement("transpose", calling("transpose", 0, -1), CUBE)
movement("expand", lambda o, x, n: o.expand(x, [2, -1, n]), (5, 1), 3)
sample("expand", calling("expand", [5, 0]), (5, 1))
movement("broadcast_in_dim", calling("broadcast_in_dim", [5, 3, 19, 2], [0, 2]), M)
movement("broadcast", calling("broadcast", [False, True, False]), M)
movement("squeeze", calling("squeeze", [1]), (5, 1, 3))
movement("unsqueeze", calling("unsqueeze", -2), M)
movement("stride_order", calling("stride_order", [1, 0, 2]), CUBE)
movement("set", calling("set"), M)
movement("contiguous", calling("contiguous"), M)
error("slice", ValueError, "step .* zero", lambda o, x, s: o.slice(x, [0], [3], [s]), ROW, 0)
error("slice", TypeError, "must be integers", lambda o, x, a: o.slice(x, [a], [3]), ROW, 1.5)
error("slice", IndexError, "too many indices", lambda o, x: x[1:, 1:], ROW)
error("select", IndexError, "index 5 is out of range", lambda o, x, i: x[i], M, 5)
error("flip", RuntimeError, "named twice", calling("flip", [0, 0]), M)
error(
    "reshape",
    RuntimeError,
    "95 is not a multiple of 4",
    lambda o, x, n: o.reshape(x, [n, -1]),
    M,
    4,
)
error("reshape", RuntimeError, "the counts differ", calling("reshape", [5, 18]), M)
error("reshape", RuntimeError, "only one size", calling("reshape", [-1, -1]), M)
error("reshape", RuntimeError, "could be any size", calling("reshape", [0, -1]), (0, 3))
error("pad", RuntimeError, "crop more than", lambda o, x, a: o.pad(x, [a, 0]), M, -20)
error("pad", RuntimeError, "does not fit float16", calling("pad", [1, 0], 65505.0), HALF)
error("pad", RuntimeError, "in pairs", calling("pad", [1]), M)
error("pad", RuntimeError, "too many", calling("pad", [1] * 4), ROW)
error("cat", RuntimeError, "may differ only on axis 0", lambda o, *xs: o.cat(xs), M, (5, 2))
error("cat", ValueError, "at least one", lambda o: o.cat([]))
error("stack", RuntimeError, "may differ only", lambda o, *xs: o.stack(xs), M, (5, 2))
error("permute", RuntimeError, "named twice", calling("permute", [0, 0]), M)
error("transpose", IndexError, "out of range", calling("transpose", 0, 2), M)
error("expand", RuntimeError, "does not broadcast", calling("expand", [5, 20]), M)
error("unsqueeze", IndexError, "out of range", calling("unsqueeze", 3), M)

# Ops that read or replace part of a tensor.
PICKS, GRID = indices(4, 0, 2), indices([0, 4, 1], [3, 2, 0])
movement("index", lambda o, x, i: o.index(x, [i]), M, indices([4, -1], [0, -5]))
sample("index", lambda o, x, i, j: o.index(x, [i, None, j]), CUBE, indices([2], [0]), PICKS)
sample("index", lambda o, x, i: x[1:, i], M, PICKS.int())
sample("index", lambda o, x, i: x[i], M, PICKS[:0])
sample("index", lambda o, x, i, j: [x[i, :, j], x[:, i, None, j]], CUBE, torch.tensor(1), PICKS)
movement("index_select", lambda o, x, i: o.index_select(x, 1, i), M, PICKS)
movement("embedding", lambda o, weight, i: o.embedding(i, weight), M, GRID)
movement("gather", lambda o, x, i: o.gather(x, 1, i), M, GRID)
movement("index_put", lambda o, x, i, v: o.index_put(x, [i], v), M, PICKS, (3, 19))
sample("index_put", lambda o, x, i: o.index_put(x, [None, i], 1), M, indices(-1, 3))
sample("index_put", lambda o, x, i, v: o.index_put(x, [i], v, True), M, indices(1, 1, 0), ROW)
movement("scatter", lambda o, x, i, v: o.scatter(x, 1, i, v), M, GRID, (3, 4))
sample("scatter", lambda o, x, i: o.scatter(x, 0, i, 1), M, GRID)
movement("scatter_add", lambda o, x, i, v: o.scatter_add(x, 0, i, v), M, GRID % 2, (2, 3))
FIRST, ONES = torch.tensor(0), torch.ones(600, dtype=torch.bfloat16)
sample("scatter_add", lambda o, x, i: o.scatter_add(x, 0, i, x), ONES, FIRST.repeat(600))
sample("index_select", lambda o, x, i: o.index_select(x, 0, i), (), FIRST[None])
sample("gather", lambda o, x, i: [o.gather(x, 0, i), o.gather(x[0], 0, i[None])], ROW, FIRST)
sample("scatter", lambda o, x, i, v: [o.scatter(x, 0, i, v), o.scatter(v, 0, i, 1)], ROW, FIRST, ())
movement("slice_scatter", lambda o, x, v, a: o.slice_scatter(x, v, 1, a, a + 4), M, (5, 4), 3)
movement("slice_scatter", lambda o, x, v: o.slice_scatter(x, v, 0, 1, None, 2), M, ROW)
sample("slice_scatter", calling("slice_scatter"), M, M)
sample("slice_scatter", calling("slice_scatter", 1, 0, 3, 3), M)
movement("select_scatter", lambda o, x, v, i: o.select_scatter(x, v, 0, i), M, ROW, -2)
error("index", IndexError, "do not broadcast", lambda o, x, i, j: x[i, j], M, PICKS, PICKS[:2])
error("index", IndexError, "axis 0 of size 0", lambda o, x, i: x[i], (0, 3), PICKS)
error("index", IndexError, "int64 or int32", lambda o, x, i: x[i], M, (2,))
error("gather", RuntimeError, "larger than", lambda o, x, i: o.gather(x, 1, i), (1, 5), GRID)
error(
    "scatter",
    RuntimeError,
    "larger than the values",
    lambda o, x, i, v: o.scatter(x, 1, i, v),
    M,
    GRID,
    (1, 3),
)
error(
    "index_put",
    RuntimeError,
    "does not broadcast",
    lambda o, x, i, v: o.index_put(x, [i], v),
    M,
    PICKS,
    (4,),
)
error("slice_scatter", RuntimeError, "does not broadcast", calling("slice_scatter", 0, 0, 2), M, M)
error("select_scatter", IndexError, "out of range", calling("select_scatter", 0, 5), M, ROW)
