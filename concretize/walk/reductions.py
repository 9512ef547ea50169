"""Reductions and library calls. A reduction is a pure value: over nothing it is a `full`, and
over one element it is pointwise, so there is no initial value for a rewrite to get wrong."""

from collections.abc import Sequence

import torch

from concretize.concrete.attributes import Returned
from concretize.concrete.key import Kind
from concretize.concrete.layout import row_major
from concretize.errors import DefinitionError, OutOfRangeError, located
from concretize.graph.ir import Node
from concretize.graph.ops import REDUCTIONS
from concretize.symbolic import shapes
from concretize.symbolic.conditions import either, eq, gt
from concretize.symbolic.poly import ONE, ZERO, Poly
from concretize.walk.arithmetic import broadcast_shapes, pointwise
from concretize.walk.reshapes import drop_axes, expand_to
from concretize.walk.state import Number, Tensor, Walk, rule


def _is_single(walk: Walk, extents: Sequence[Poly]) -> bool:
    if any(extent != ONE for extent in extents) and walk.open_reduction(extents):
        return False
    walk.decide_emptiness(extents)
    branches = {
        "one": [eq(extent, 1) for extent in extents],
        "general": [either(*(gt(extent, 1) for extent in extents))],
    }
    return walk.choose(Kind.REDUCED, None, branches) == "one"


def _of_single(walk: Walk, op: str, x: Tensor, dtype: torch.dtype, *rest: Number) -> Tensor:
    """The op over one element, as a fresh row-major tensor."""
    order = row_major(len(x.shape))

    def apply(name: str, *operands: Tensor | Number) -> Tensor:
        return pointwise(walk, name, operands, x.dtype, order=order)

    match op:
        case "argmax" | "argmin":
            return walk.full(0, dtype, x.shape)
        case "any" | "all":
            return pointwise(walk, "ne", [x, walk.number(0)], x.dtype, dtype, order)
        case "sum" | "mean" | "cumsum" if dtype.is_floating_point:
            return apply("add", x, walk.number(0))  # a sum starts from 0, so -0 becomes 0
        case "log_softmax":
            return apply("sub", x, x)  # NaN for an infinity or a NaN
        case "softmax":
            return apply("exp", apply("sub", x, x))
        case "var" | "std":  # 0 or NaN, which are their own roots
            symbols = walk.symbols
            freedom = symbols.apply("maximum", symbols.apply("sub", ONE, rest[0].poly), ZERO)
            divisor = Number(symbols.apply("float", freedom), torch.float64)
            return apply("div", apply("sub", x, x), divisor)
    if x.dtype is dtype:
        return walk.copy(x, order)
    return walk.fresh("cast", [x.node], dtype, x.shape)


@rule("reduction")
def _reduction(walk: Walk, node: Node, x: Tensor, *rest: Number) -> Tensor:
    axes, keepdim = node.attrs
    extents = [x.shape[axis] for axis in axes]
    shape = shapes.reduced(x.shape, axes, keepdim)
    value = REDUCTIONS[node.op].of_nothing
    if value is None:
        walk.decide_emptiness(extents)
    if x.is_empty:
        if value is None and ZERO in extents:
            message = f"axes {list(axes)} of {walk.sizes(x.shape)} hold nothing to choose from"
            raise walk.error(message, OutOfRangeError)
        return walk.full(value or 0, node.dtype, shape)
    if _is_single(walk, extents):
        single = x if keepdim else drop_axes(walk, x, axes)
        return _of_single(walk, node.op, walk.current(single), node.dtype, *rest)
    args = [x.node, *map(walk.operand, rest)]
    return walk.fresh(node.op, args, node.dtype, shape, None, node.attrs)


@rule("along")
def _along(walk: Walk, node: Node, x: Tensor) -> Tensor:
    if not x.is_empty and _is_single(walk, [x.shape[axis] for axis in node.attrs.axes]):
        return _of_single(walk, node.op, walk.current(x), node.dtype)
    return walk.fresh(node.op, [x.node], node.dtype, x.shape, None, node.attrs)


def _outer_product(walk: Walk, a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    """A matmul whose inner extent is 1."""
    if len(b.shape) == 1:
        a, b = drop_axes(walk, a, [len(a.shape) - 1]), drop_axes(walk, b, [0])
    elif len(a.shape) == 1:
        b = drop_axes(walk, b, [len(b.shape) - 2])
    order = row_major(max(len(a.shape), len(b.shape)))
    if bias is None:
        return pointwise(walk, "mul", [a, b], a.dtype, order=order)
    wide = torch.promote_types(a.dtype, torch.float32) if a.dtype.is_floating_point else a.dtype
    product = pointwise(walk, "mul", [a, b], wide, order=order)  # a half is rounded only once
    total = pointwise(walk, "add", [product, bias], wide, order=order)
    return total if wide is a.dtype else walk.fresh("cast", [total.node], a.dtype, total.shape)


@rule("matmul")
def _matmul(walk: Walk, node: Node, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    if not walk.requires(eq(a.shape[-1], b.shape[-2:][0])):
        both = f"{walk.sizes(a.shape)} by {walk.sizes(b.shape)}"
        raise walk.error(f"cannot multiply {both}: the inner sizes differ")
    batch = broadcast_shapes(walk, [a.shape[:-2], b.shape[:-2]])
    shape = walk.resolved(shapes.multiplied(a.shape, b.shape, batch))
    inner, order = walk.resolve(a.shape[-1]), row_major(len(shape))
    spread = bias and expand_to(walk, bias, shape)
    if inner == ZERO or ZERO in shape:
        return walk.copy(spread, order) if spread else walk.full(0, a.dtype, shape)
    if _is_single(walk, [inner]):
        return _outer_product(walk, walk.current(a), walk.current(b), bias)
    return walk.fresh("matmul", [x.node for x in (a, b, bias) if x], a.dtype, shape)


@rule("call")
def _call(walk: Walk, node: Node, *operands: Tensor | Number) -> Tensor:
    args = [x.node if isinstance(x, Tensor) else walk.scalar_node(x) for x in operands]
    return walk.fresh("call", args, node.dtype, (), attrs=node.attrs)


@rule("item", "unsized")
def _read(walk: Walk, node: Node, source: Tensor) -> Tensor:
    message = (
        "this fusion has no one key, since it reads sizes or numbers from its tensors as it runs. "
        "To see the plans of its parts, run it under `fuser.watch(graphs=True)`."
    )
    raise DefinitionError(located(message, node.source))


@rule("result")
def _result(walk: Walk, node: Node, call: Tensor, *sizes: Number) -> Tensor:
    position, dtype, order = node.attrs
    shape = [walk.size(size.poly, axis) for axis, size in enumerate(sizes)]
    return walk.fresh("result", [call.node], dtype, shape, order, Returned(position))
