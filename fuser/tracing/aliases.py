"""Tensors that kernels compute as copies, but that lie in another's memory in eager. Saying where
gives them eager's strides, and lets a fusion return them as views."""

from collections.abc import Callable, Sequence
from functools import reduce

import torch

from concretize.graph.ir import DTYPES, Node
from fuser.aten.creation import assigned
from fuser.builder.ops import Ops
from fuser.builder.values import Tensor
from fuser.torch_private.schemas import OpOverload

aten = torch.ops.aten

REPEATING = (aten.expand.default, aten.unfold.default)
"""The views that may show one element in several places."""
_KEEP_ORDER = (aten.sort, aten.rand_like, aten.randn_like, aten.randint_like, aten.native_dropout)


def in_place_of(ops: Ops, values: Tensor, x: Tensor) -> Tensor:
    """`values`, lying where `x` does."""
    return ops.recorder.tensor("aliased", [values, x], tuple(range(x.ndim)), None)


def viewed_by(node: Node) -> int:
    """The operand whose memory a view shares."""
    return node.args[node.op == "aliased"]


def _diagonal(
    ops: Ops, copy: Tensor, x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Tensor:
    rows, columns = ops.recorder.axis(dim1, x.ndim), ops.recorder.axis(dim2, x.ndim)
    axes = (*(axis for axis in range(x.ndim) if axis not in (rows, columns)), rows)
    first = {rows: max(-offset, 0), columns: max(offset, 0)}
    starts = [first.get(axis, 0) for axis in range(x.ndim)]
    return ops.recorder.tensor("aliased", [copy, x, *[1] * len(axes), *starts], axes, columns)


def _unfold(ops: Ops, copy: Tensor, x: Tensor, dim: int, size: int, step: int) -> Tensor:
    if not x.ndim:
        return ops.slice(ops.unsqueeze(x, 0), [None], [size])
    along = ops.recorder.axis(dim, x.ndim)
    steps = [step if axis == along else 1 for axis in range(x.ndim + 1)]
    return ops.recorder.tensor(
        "aliased", [copy, x, *steps, *[0] * x.ndim], (*range(x.ndim), along), None
    )


_RULES: dict[OpOverload, Callable[..., Tensor]] = {
    aten.diagonal.default: _diagonal,
    aten.unfold.default: _unfold,
    aten.view.dtype: lambda ops, copy, x, dtype: in_place_of(ops, copy, x),
}


def as_view(ops: Ops, op: OpOverload, copy: object, operands: Sequence[object]) -> object:
    """`copy` is the result of the view's `_copy` variant."""
    return _RULES[op](ops, copy, *operands) if op in _RULES else copy


def laid_out(
    ops: Ops,
    op: OpOverload,
    results: object,
    operands: Sequence[object],
    options: dict[str, object],
) -> object:
    """The results of an op that is left to ATen, with their axes in the order that eager takes
    from its operands."""
    tensors = [x for x in operands if isinstance(x, Tensor)]
    is_pointwise = torch.Tag.pointwise in op.tags
    preserves = options.get("memory_format") in (None, torch.preserve_format)
    if not (tensors and preserves and (is_pointwise or op.overloadpacket in _KEEP_ORDER)):
        return results

    def arranged(values: object) -> object:
        if not isinstance(values, Tensor) or values.ndim < 2:
            return values
        involved = (values, *tensors)
        if len({x.node.device for x in involved}) > 1 or not {x.dtype for x in involved} <= DTYPES:
            return values
        model = reduce(ops.eq, tensors) if is_pointwise else tensors[0]
        return in_place_of(ops, values, assigned(ops, ops.cast(model, values.dtype), values))

    return tuple(map(arranged, results)) if isinstance(results, tuple) else arranged(results)
