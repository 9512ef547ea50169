"""Values that lie in another tensor's memory, though no view op gives them."""

from concretize.concrete.key import Kind
from concretize.concrete.layout import Layout, Order
from concretize.graph.ir import Node
from concretize.symbolic.conditions import either, eq, ge, lt, ne
from concretize.symbolic.poly import ONE, ZERO, Poly, Shape
from concretize.walk.orders import preserved_order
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


def _order(x: Tensor, axes: tuple[int, ...], also: int | None, innermost: int | None) -> Order:
    """Of two axes that run along the same one of `x`, the later is inside unless it is said."""
    places = [x.order.index(axis) for axis in axes]
    if also is not None:
        places[-1] = min(places[-1], x.order.index(also))
    return tuple(sorted(range(len(axes)), key=lambda axis: (places[axis], axis == innermost)))


def _inner_of_a_tie(walk: Walk, shape: Shape, axes: tuple[int, ...], steps: Shape) -> int | None:
    """Windows that are one element apart have two equal strides. Eager then puts the shorter axis
    inside, which may be the one that counts them."""
    if not steps or (along := axes.index(axes[-1])) == len(axes) - 1:
        return None
    step, count, length = steps[along], shape[along], shape[-1]
    branches = {
        "fewer windows than their length": [eq(step, 1), lt(count, length)],
        "general": [either(ne(step, 1), ge(count, length))],
    }
    return None if walk.choose(Kind.SIZE, along, branches) == "general" else along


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
    innermost = _inner_of_a_tie(walk, values.shape, axes, tuple(n.poly for n in numbers))
    order, layout = _order(x, axes, also, innermost), Layout(tuple(strides), offset)
    if numbers:
        # A call such as `rand_like` follows its operand's order, where broadcast axes have no say.
        followed = preserved_order(walk.current(values._replace(order=order, layout=layout)))
        if followed != values.order:
            values = walk.copy(values, followed)
    return values._replace(order=order, root=x.root, layout=layout)
