"""Values that lie in another tensor's memory, though no view op gives them."""

from concretize.concrete.layout import Layout, Order
from concretize.graph.ir import Node
from concretize.symbolic.conditions import either, eq
from concretize.symbolic.poly import ONE, ZERO, Poly
from concretize.walk.state import Number, Tensor, Walk, rule


def _retyped(walk: Walk, x: Tensor, itemsize: int) -> Layout:
    """The layout of `x`, in elements of another size."""
    strides, offset = walk.layout(x)
    if itemsize == x.dtype.itemsize:
        return Layout(strides, offset)

    def scaled(count: Poly, unless_one: Poly = ZERO) -> Poly:
        span, size = count * x.dtype.itemsize, Poly.of(itemsize)
        whole = walk.symbols.floor_divide(span, size)
        if not walk.requires(either(eq(whole * size, span), eq(unless_one, 1))):
            raise walk.error(f"a view's strides and offset must be multiples of {itemsize} bytes")
        return whole

    if not walk.requires(either(eq(strides[-1], 1), eq(x.shape[-1], 1))):
        raise walk.error("a view whose elements have another size needs a last stride of 1")
    return Layout((*map(scaled, strides[:-1], x.shape), ONE), scaled(offset))


def _order(x: Tensor, axes: tuple[int, ...], also: int | None) -> Order:
    places = [x.order.index(axis) for axis in axes]
    if also is not None:
        places[-1] = min(places[-1], x.order.index(also))
    return tuple(sorted(range(len(axes)), key=places.__getitem__))


@rule("aliased", needs_emptiness=True)
def _aliased(walk: Walk, node: Node, values: Tensor, x: Tensor, *numbers: Number) -> Tensor:
    if values.is_empty:
        return values
    (axes, also), compact = node.attrs, walk.symbols.compact
    old, offset = _retyped(walk, x, values.dtype.itemsize)
    strides = [old[axis] for axis in axes]
    if also is not None:
        strides[-1] = compact(strides[-1] + old[also])
    for axis, step in enumerate(numbers[: len(axes)]):
        strides[axis] = compact(strides[axis] * step.poly)
    for stride, start in zip(old, numbers[len(axes) :]):
        offset = compact(offset + stride * start.poly)
    order = _order(x, axes, also)
    if numbers and order != values.order:  # a call such as `rand_like` follows its operand's order
        values = walk.copy(values, order)
    return values._replace(order=order, root=x.root, layout=Layout(tuple(strides), offset))
