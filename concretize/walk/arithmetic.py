"""Scalars, pointwise ops, and the ops that make a tensor from scalars."""

from collections.abc import Sequence

import torch

from concretize.concrete.key import Kind
from concretize.concrete.layout import Order, row_major
from concretize.errors import ArgumentError, DivisionError, FuserError, ShapeError
from concretize.graph.attributes import OfType
from concretize.graph.ir import Node, kind_of
from concretize.symbolic import shapes
from concretize.symbolic.conditions import either, eq, ge, ne
from concretize.symbolic.poly import ONE, ZERO, Poly, Shape
from concretize.walk.fills import check_int
from concretize.walk.orders import pointwise_order, preserved_order
from concretize.walk.reshapes import stretched
from concretize.walk.state import Number, Tensor, Walk, rule

_DIVISIONS = ("div", "floor_divide", "remainder")
_NEVER_WRAPPED = {"where": 1, "pow": 1, "maximum": 0, "minimum": 0}
"""From which operand on eager refuses an int that the tensors' type cannot hold."""


@rule("constant")
def _constant(walk: Walk, node: Node) -> Number | None:
    return None if node.attrs.value is None else walk.number(node.attrs.value)


@rule("size")
def _size(walk: Walk, node: Node, x: Tensor) -> Number:
    return Number(x.shape[node.attrs.axis], torch.int64)


@rule("scalar")
def _scalar(walk: Walk, node: Node, *operands: Number) -> Number:
    function = node.attrs.function
    symbols, polys = walk.symbols, [operand.poly for operand in operands]
    floats = [operand.dtype is torch.float64 for operand in operands]
    if function in _DIVISIONS and not floats[1] and not walk.requires(ne(polys[1], 0)):
        raise walk.error(f"{function} by zero", DivisionError)
    try:
        if not any(floats):
            return Number(symbols.apply_to_integers(function, *polys), node.dtype)
        result = symbols.apply(function, *polys)
        picks_an_operand = function in ("minimum", "maximum", "where")
        return Number(symbols.apply("float", result) if picks_an_operand else result, node.dtype)
    except (ArithmeticError, ValueError) as error:
        walk.unusable = polys
        kind = DivisionError if isinstance(error, ZeroDivisionError) else ArgumentError
        raise walk.error(f"{function} of {walk.sizes(polys)} fails: {error}", kind) from error


@rule("require")
def _require(walk: Walk, node: Node, condition: Number) -> Number:
    if not walk.requires(ne(condition.poly, 0)):
        raise walk.error(node.attrs.message)
    return walk.number(True)


def _open_broadcast(walk: Walk, axis: int, left: Poly, right: Poly) -> Poly:
    symbols = walk.symbols
    if symbols.truth([eq(right, 1)]).constant == 0:
        left, right = right, left
    wider = symbols.apply_to_integers("where", symbols.truth([eq(left, 1)]), right, left)
    if wider.constant is None:
        symbols.facts.narrow(wider, 0 if any(map(symbols.may_be_empty, (left, right))) else 1)
    walk.leave_open(Kind.BROADCAST, axis, wider)
    return wider


def broadcast_shapes(
    walk: Walk,
    given: Sequence[Shape],
    failure: type[FuserError] = ShapeError,
    is_open: bool = False,
) -> Shape:
    """If it `is_open`, the caller must stretch each operand to the result."""

    def wider(axis: int, left: Poly, right: Poly) -> Poly:
        left, right = walk.resolve(left), walk.resolve(right)
        if left == ONE or right in (left, ONE):
            return right if left == ONE else left
        if is_open and walk.requires(either(eq(left, right), eq(left, 1), eq(right, 1))):
            return _open_broadcast(walk, axis, walk.resolve(left), walk.resolve(right))
        branches = {
            "equal": [eq(left, right)],
            "left is 1": [eq(left, 1), ne(right, 1)],
            "right is 1": [eq(right, 1), ne(left, 1)],
        }
        branch = walk.choose(Kind.BROADCAST, axis, branches)
        if branch is None:
            listed = " and ".join(str(walk.sizes(shape)) for shape in given)
            raise walk.error(f"shapes {listed} do not broadcast on axis {axis}", failure)
        # Of equal extents, an open one would hide that the result is empty.
        return right if branch == "left is 1" or right == ZERO else left

    return walk.resolved(given[0] if len(set(given)) == 1 else shapes.broadcast(given, wider))


def _decide_order(walk: Walk, shape: Shape, tensors: Sequence[Tensor]) -> Order:
    """An axis that the first operand lacks can upset that operand's order, unless its size is 1."""
    operands = [walk.current(x) for x in tensors]
    order = pointwise_order(shape, operands)
    leading = [a + len(shape) - len(x.shape) for x in operands[:1] for a in x.moving_axes]
    if [axis for axis in order if axis in leading] == leading:
        return order
    for axis, extent in enumerate(shape):
        if axis not in leading:
            walk.is_one(extent, axis)
    return pointwise_order(walk.resolved(shape), [walk.current(x) for x in tensors])


def pointwise(
    walk: Walk,
    op: str,
    operands: Sequence[Tensor | Number],
    dtype: torch.dtype,
    result: torch.dtype | None = None,
    order: Order | None = None,
) -> Tensor:
    """`dtype` is what the operands are converted to."""
    tensors = [x for x in operands if isinstance(x, Tensor)]
    # In any other order, the result's would depend on which operand is broadcast.
    is_open = walk.leaves_open(Kind.BROADCAST) and all(
        x.order == row_major(len(x.order)) for x in tensors
    )
    shape = broadcast_shapes(walk, [x.shape for x in tensors], is_open=is_open)
    if order is None:
        order = _decide_order(walk, shape, tensors)
    if is_open:
        operands = [stretched(walk, x, shape) if isinstance(x, Tensor) else x for x in operands]
    args = [walk.operand(x) for x in operands]
    return walk.fresh(op, args, result or dtype, shape, order, OfType(dtype))


@rule("pointwise")
def _pointwise(walk: Walk, node: Node, *operands: Tensor | Number) -> Tensor:
    dtype = node.attrs.dtype
    for number in operands[_NEVER_WRAPPED.get(node.op, len(operands)) :]:
        if isinstance(number, Number) and kind_of(dtype) == "i":
            if node.op == "pow" and not walk.requires(ge(number.poly, 0)):
                message = "integers cannot be raised to a negative integer power"
                raise walk.error(message, ArgumentError)
            check_int(walk, number.poly, dtype)
    return pointwise(walk, node.op, operands, dtype, node.dtype)


@rule("cast")
def _cast(walk: Walk, node: Node, x: Tensor) -> Tensor:
    return walk.fresh("cast", [x.node], node.dtype, x.shape, preserved_order(x))


@rule("full")
def _full(walk: Walk, node: Node, value: Number, *sizes: Number) -> Tensor:
    shape = [walk.size(size.poly, axis) for axis, size in enumerate(sizes)]
    return walk.full(value, node.dtype, shape)


@rule("iota")
def _iota(walk: Walk, node: Node, length: Number, start: Number, step: Number) -> Tensor:
    shape = [walk.size(length.poly, 0)]
    return walk.fresh("iota", [walk.operand(start), walk.operand(step)], node.dtype, shape)
