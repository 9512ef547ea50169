"""Ops that torch defines by others, with tests on sizes that the graph's own ops do not need.

Only `fuser.jit` meets them: AOTAutograd has taken them apart before the backend is called.
"""

import math

import torch

from concretize.errors import OutOfRangeError, located
from fuser.aten.precision import rounded_once
from fuser.aten.table import Decide, Unsupported, lowers
from fuser.builder.ops import Ops
from fuser.builder.values import Integer, Tensor

lowers("reshape")(Ops.reshape)
lowers("matmul")(Ops.matmul)


@lowers("flatten.using_ints")
def _flatten(ops: Ops, x: Tensor, first: int, last: int) -> Tensor:
    first, last = (ops.recorder.axis(dim, max(x.ndim, 1)) for dim in (first, last))
    if first > last:
        raise ops.recorder.refuse("flatten: `start_dim` cannot come after `end_dim`")
    shape = x.shape
    merged = math.prod(shape[first + 1 : last + 1], start=shape[first]) if shape else 1
    return ops.reshape(x, [*shape[:first], merged, *shape[last + 1 :]])


@lowers("linear")
def _linear(ops: Ops, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    columns = ops.transpose(weight, 0, -1)
    if bias is None or not x.ndim or weight.ndim != 2 or bias.ndim > 1:
        product = ops.matmul(x, columns)
        return product if bias is None else product + bias
    *batch, width = x.shape
    rows = x if x.ndim == 2 else ops.reshape(x, [math.prod(batch), width])
    product = ops.addmm(bias, rows, columns)
    return product if x.ndim == 2 else ops.reshape(product, [*batch, weight.size(0)])


@lowers("log_sigmoid")
@rounded_once
def _log_sigmoid(ops: Ops, x: Tensor) -> Tensor:
    return ops.contiguous(ops.minimum(x, 0) - ops.log1p(ops.exp(-abs(x))))


@lowers("narrow", decides=True)
def _narrow(
    ops: Ops, x: Tensor, dim: int, start: Integer, length: Integer, *, decide: Decide
) -> Tensor:
    size = x.size(dim)
    distance = abs(start) if isinstance(start, int) else ops.abs(start)
    if not decide(size >= distance):  # eager's IndexError, which a failed `require` is not
        raise OutOfRangeError(
            located("narrow: the start lies outside the axis.", ops.recorder.line())
        )
    first = start if isinstance(start, int) and start >= 0 else start + size * (start < 0)
    fits = (size >= first + length) & (length >= 0)
    ops.recorder.require(fits, "narrow: the range must lie inside the axis")
    return ops.recorder.tensor(
        "slice", [x, first, first + length, 1], (ops.recorder.axis(dim, x.ndim),)
    )


@lowers("one_hot")
def _one_hot(ops: Ops, x: Tensor, classes: Integer) -> Tensor:
    if isinstance(classes, int) and classes < 0:
        raise Unsupported("the number of classes depends on the data")
    labels = ops.iota(classes)
    checked = ops.recorder.tensor(
        "index", [labels, x], (0,), False
    )  # raises for a label out of range
    return ops.cast(ops.unsqueeze(checked, -1) == labels, torch.int64)


@lowers("chunk", decides=True)
def _chunk(ops: Ops, x: Tensor, chunks: int, dim: int, *, decide: Decide) -> list[Tensor]:
    if chunks < 1:
        raise ops.recorder.refuse("chunk: `chunks` must be at least 1")
    size, axes = x.size(dim), (ops.recorder.axis(dim, x.ndim),)
    width = (size + (chunks - 1)) // chunks
    count = decide(ops.where(size == 0, chunks, -(-size // ops.maximum(width, 1))))
    ends = [*(width * part for part in range(1, count)), None]
    return [ops.recorder.tensor("slice", [x, a, b, 1], axes) for a, b in zip([None, *ends], ends)]
