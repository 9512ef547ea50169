"""Shapes with no branch decided: each holds for every call in which the ops' requirements do.

A front end needs these while it traces. Where the walk would take a branch, the extent is a symbol
that the host computes on each call.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from concretize.graph.ir import Node
from concretize.graph.ops import OPS
from concretize.symbolic import shapes
from concretize.symbolic.poly import ONE, Poly, Shape
from concretize.symbolic.symbols import Symbols


class OpenShapes:
    def __init__(self, symbols: Symbols) -> None:
        self._symbols, self._apply = symbols, symbols.apply_to_integers
        self._broadcast_from: dict[Poly, frozenset[Poly]] = {}

    def of(self, node: Node, operands: Sequence[Any]) -> Shape:
        """Of a tensor that is no input. An operand is a `Shape`, a scalar's `Poly`, or None."""
        attrs = node.attrs
        x, *rest = operands
        match OPS[node.op].family:
            case "pointwise":
                return self.broadcast([shape for shape in operands if isinstance(shape, tuple)])
            case "full" | "result":
                return tuple(rest)
            case "iota":
                return (x,)
            case "gather":
                return tuple(rest[0])
            case "slice":
                return self._sliced(x, attrs.axes, rest)
            case "select":
                return shapes.squeezed(x, [attrs.axis])
            case "reshape":
                infer = partial(self._inferred, x, rest)
                return tuple(self._unless_minus_one(n, infer, a) for a, n in enumerate(rest))
            case "expand":
                added = len(rest) - len(x)
                kept = enumerate(rest[added:])
                return (
                    *rest[:added],
                    *(self._unless_minus_one(n, x.__getitem__, a) for a, n in kept),
                )
            case "permute":
                return shapes.permuted(x, attrs.order)
            case "squeeze":
                return shapes.squeezed(x, attrs.axes)
            case "unsqueeze":
                return shapes.unsqueezed(x, attrs.axes)
            case "pad":
                return self._padded(x, rest[1:])
            case "window":
                _, length, _, _, taps, *_ = rest
                stacked = () if taps is None else (taps,)
                return (*x[: attrs.axis], length, *x[attrs.axis + 1 :], *stacked)
            case "cat":
                parts = [shape for shape in operands if len(shape) == node.rank]
                return shapes.joined(parts, attrs.axis, self._symbols)
            case "reduction":
                return shapes.reduced(x, attrs.axes, attrs.keepdim)
            case "matmul":
                return shapes.multiplied(x, rest[0], self.broadcast([x[:-2], rest[0][:-2]]))
            case "index":
                return shapes.indexed(x, attrs.axes, self.broadcast(rest)).shape
            case "ragged_reduce":
                return (*rest[0], *x[len(rest[0]) :])
            case "ragged_number" | "compact":
                return (rest[-1],)
            case "cast" | "set" | "blank" | "aliased" | "transfer" | "along":
                return tuple(x)
            case "index_put" | "scatter" | "slice_scatter":
                return tuple(x)
        raise NotImplementedError(f"`{node.op}` has no shape rule.")

    def broadcast(self, given: Sequence[Shape]) -> Shape:
        return shapes.broadcast(given, self._wider)

    def _wider(self, axis: int, a: Poly, b: Poly) -> Poly:
        left, right = (self._broadcast_from.get(n, frozenset([n])) for n in (a, b))
        if right <= left or a.constant is not None:
            return a
        if left <= right or b.constant is not None:
            return b
        wider = self._extent(self._apply("where", self._apply("eq", a, ONE), b, a))
        self._broadcast_from[wider] = left | right
        return wider

    def _extent(self, size: Poly) -> Poly:
        if size.constant is None:
            self._symbols.facts.narrow(size, 0)
        return size

    def _unless_minus_one(self, size: Poly, meant: Callable[[int], Poly], axis: int) -> Poly:
        if self._symbols.facts.nonnegative(size):
            return size
        asks = self._apply("eq", size, -ONE)
        return self._extent(self._apply("where", asks, meant(axis), size))

    def _inferred(self, old: Shape, sizes: Sequence[Poly], axis: int) -> Poly:
        count, known = shapes.unshared_counts(old, shapes.squeezed(sizes, [axis]), self._symbols)
        return self._apply("floor_divide", count, self._apply("maximum", known, ONE))

    def _sliced(self, shape: Shape, axes: Sequence[int], bounds: Sequence[Poly | None]) -> Shape:
        sliced = list(shape)
        for axis, a, b, step in zip(axes, bounds[::3], bounds[1::3], bounds[2::3]):
            sliced[axis] = shapes.slice_length(shape[axis], a, b, step or ONE, self._symbols)
        return tuple(sliced)

    def _padded(self, shape: Shape, widths: Sequence[Poly]) -> Shape:
        from concretize.walk.bounds import decided_pad

        padded = list(shape)
        for axis, left, right in zip(reversed(range(len(shape))), widths[::2], widths[1::2]):
            total = decided_pad("general").filled((left, right, shape[axis]))  # as in every branch
            padded[axis] = self._symbols.compact(total)
        return tuple(padded)
