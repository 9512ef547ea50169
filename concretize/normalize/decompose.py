"""Rewrites composite ops into primitives, and merges equal nodes.

Afterwards there is no `set`; every slice and reshape is a view, with a `copy` behind it if eager
would make one; and the only reductions are `sum`, `prod`, `amax`, `amin` and the `SCANS`, whose
operand already has the result's type, which is never a half type.
"""

from collections.abc import Container

import torch

from concretize.concrete.attributes import Regrouped, Updated
from concretize.concrete.ir import ConcreteGraph, Node
from concretize.concrete.rewriter import Rewriter
from concretize.graph.attributes import OfType, Reduced
from concretize.graph.ops import REDUCTIONS, SCANS
from concretize.normalize.nested_updates import merge_nested
from concretize.symbolic.poly import ONE, ZERO, Poly

MAX_FUSED_CAT = 8
"""A wider cat is written piece by piece: fused, each element would test every operand."""
_MAX_CUTS = 3
"""The same, for one along the innermost axis that is stored anyway."""
_ALONG = ("softmax", "log_softmax", *SCANS)
_FULL_RANGE = (torch.float32, torch.bfloat16)
"""The types that are computed in float32, and span as much as it does."""
_NORMAL_EXPONENT = 126

Reducing = tuple[int, tuple[int, ...]]


def _reduced(node: Node) -> Reducing:
    """A reduction's operand and axes."""
    return node.args[0], node.attrs.axes


class _Reducer:
    """Builds the primitives of one reduction, in the type that it is computed in."""

    def __init__(self, out: Rewriter, node: Node) -> None:
        self.out, self.node, self.axes = out, node, node.attrs.axes
        self.operand = out.nodes[node.args[0]]
        self.count = out.graph.symbols.product(self.operand.shape[axis] for axis in self.axes)

    def add(
        self, op: str, args: tuple[int, ...], like: Node, dtype: torch.dtype, attrs: object = ()
    ) -> int:
        source, device = self.node.source, self.node.device
        return self.out.add(
            Node(op, args, dtype, like.shape, like.order, attrs, (), source, device)
        )

    def scalar(self, value: Poly, dtype: torch.dtype = torch.int64) -> int:
        return self.out.add(Node("scalar", (), dtype, (), (), (), (value,), self.node.source))

    def cast(self, x: int, dtype: torch.dtype) -> int:
        old = self.out.nodes[x]
        return x if old.dtype is dtype else self.add("cast", (x,), old, dtype)

    def apply(self, op: str, x: int, *others: int, result: torch.dtype | None = None) -> int:
        """A pointwise op whose shape and operand type are those of `x`."""
        like = self.out.nodes[x]
        return self.add(op, (x, *others), like, result or like.dtype, OfType(like.dtype))

    def reduce(self, op: str, x: int, final: bool = False) -> int:
        """Keeps the reduced axes, unless this is `final` and the op drops them."""
        old = self.out.nodes[x]
        if final:
            return self.add(op, (x,), self.node, old.dtype, self.node.attrs)
        shape = tuple(ONE if axis in self.axes else n for axis, n in enumerate(old.shape))
        return self.add(op, (x,), old._replace(shape=shape), old.dtype, Reduced(self.axes, True))

    def mean(self, x: int, final: bool = False) -> int:
        return self.apply("div", self.reduce("sum", x, final), self.scalar(self.count))

    def number(self, value: float) -> int:
        return self.scalar(self.out.graph.symbols.number(float(value)), torch.float64)

    def extremes(self, x: int, final: bool = False) -> tuple[int, int]:
        return self.reduce("amin", x, final), self.reduce("amax", x, final)

    def bounded_mean(self, x: int, final: bool = False) -> int:
        """A mean that cannot overflow, and is exact where all the elements are equal. Scaling by
        a power of two does not change how the sum rounds."""
        symbols = self.out.graph.symbols
        bits = symbols.apply("ceil", symbols.apply("log2", symbols.at_least_one(self.count)))
        share = symbols.apply("pow", symbols.number(0.5), bits)
        total = self.reduce("sum", self.apply("mul", x, self.scalar(share, torch.float64)), final)
        count = self.scalar(symbols.apply("mul", self.count, share), torch.float64)
        low, high = self.extremes(x, final)
        return self.apply(
            "minimum", self.apply("maximum", self.apply("div", total, count), low), high
        )

    def magnitude(self, x: int, final: bool = False) -> int:
        """A normal power of two that is near the largest element."""
        low, high = self.extremes(x, final)
        largest = self.apply("maximum", self.apply("neg", low), high)
        exponent = self.apply("floor", self.apply("log2", largest))
        exponent = self.apply("maximum", exponent, self.number(-_NORMAL_EXPONENT))
        return self.apply("exp2", self.apply("minimum", exponent, self.number(_NORMAL_EXPONENT)))

    def mean_square(self, deviation: int) -> int:
        """The sum of the deviations corrects for the rounding of the mean."""
        symbols = self.out.graph.symbols
        total = self.reduce("sum", deviation, True)
        squares = self.reduce("sum", self.apply("mul", deviation, deviation), True)
        drift = self.apply("mul", self.apply("div", total, self.scalar(self.count)), total)
        spread = self.apply("maximum", self.apply("sub", squares, drift), self.scalar(ZERO))
        correction = self.out.nodes[self.node.args[1]].params[0]
        freedom = symbols.apply("maximum", symbols.apply("sub", self.count, correction), ZERO)
        return self.apply(
            "div", spread, self.scalar(symbols.apply("float", freedom), torch.float64)
        )

    def spread(self, x: int, root: bool) -> int:
        """`var` or `std`, in two passes. Where the squares could leave float32's range, the first
        also finds the largest element, and the second counts in units of that."""
        if self.operand.dtype not in _FULL_RANGE:
            variance = self.mean_square(self.apply("sub", x, self.mean(x)))
            return self.apply("sqrt", variance) if root else variance
        per_unit = self.apply("reciprocal", self.magnitude(x))
        scaled = (self.apply("mul", item, per_unit) for item in (x, self.bounded_mean(x)))
        variance, unit = self.mean_square(self.apply("sub", *scaled)), self.magnitude(x, True)
        partly = self.apply("sqrt", variance) if root else self.apply("mul", variance, unit)
        return self.apply("mul", partly, unit)

    def position_of(self, extreme: str, x: int) -> int:
        """The first position that holds the extreme, or a NaN. `codegen/kernel/positions.py`
        recognizes this form."""
        like = self.out.nodes[x]
        found = self.apply("eq", x, self.reduce(extreme, x), result=torch.bool)
        if like.dtype.is_floating_point:
            found = self.apply("logical_or", found, self.apply("ne", x, x, result=torch.bool))
        counter = like._replace(shape=(self.count,), order=(0,))
        iota = self.add("iota", (self.scalar(ZERO), self.scalar(ONE)), counter, torch.int64)
        shape = tuple(n if axis in self.axes else ONE for axis, n in enumerate(like.shape))
        groups = Regrouped(True, (((0,), self.axes),))
        spread = self.add("reshape", (iota,), like._replace(shape=shape), torch.int64, groups)
        args = (found, spread, self.scalar(Poly.of(torch.iinfo(torch.int64).max)))
        positions = self.add("where", args, like, torch.int64, OfType(torch.int64))
        return self.reduce("amin", positions, True)

    def decompose(self, has_spread: bool) -> int:
        op, x, dtype = self.node.op, self.node.args[0], self.node.dtype
        if op in ("any", "all"):
            return self.reduce("amax" if op == "any" else "amin", self.cast(x, torch.bool), True)
        dtype = self.operand.dtype if op in ("argmax", "argmin") else dtype
        x = self.cast(x, torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype)
        match op:
            case "mean":
                # Beside a spread it shares that one's sum, and its range, as in `var_mean`.
                shares = has_spread and self.operand.dtype in _FULL_RANGE
                return self.bounded_mean(x, True) if shares else self.mean(x, True)
            case "var" | "std":
                return self.spread(x, op == "std")
            case "argmax" | "argmin":
                return self.position_of("a" + op.removeprefix("arg"), x)
            case "softmax" | "log_softmax":
                shifted = self.apply("sub", x, self.reduce("amax", x))
                powers = self.apply("exp", shifted)
                total = self.reduce("sum", powers)
                if op == "softmax":
                    return self.apply("mul", powers, self.apply("reciprocal", total))
                return self.apply("sub", shifted, self.apply("log", total))
        return self.reduce(op, x, True)


def _converted(out: Rewriter, x: int, dtype: torch.dtype) -> int:
    old = out.nodes[x]
    if old.dtype is dtype:
        return x
    return out.add(old._replace(op="cast", args=(x,), dtype=dtype, attrs=(), params=()))


def _cat(out: Rewriter, node: Node, is_output: bool) -> int:
    parts = tuple(_converted(out, arg, node.dtype) for arg in node.args)
    axis = node.attrs.axis
    cuts_rows = is_output and axis == node.order[-1]
    if len(parts) <= (_MAX_CUTS if cuts_rows else MAX_FUSED_CAT):
        return out.add(node._replace(args=parts))
    rank, start = len(node.shape), ZERO
    attrs = Updated.block(rank)
    whole = out.add(node._replace(op="empty", args=(), attrs=()))
    for part in parts:
        shape = out.nodes[part].shape
        starts = tuple(start if other == axis else ZERO for other in range(rank))
        params = (*starts, *(ONE,) * rank, *shape)
        whole = out.add(node._replace(op="update", args=(whole, part), attrs=attrs, params=params))
        start = out.graph.symbols.compact(start + shape[axis])
    return whole


def _rewrite(out: Rewriter, old: Node, spreads: Container[Reducing], is_output: bool) -> int:
    node = out.remapped(old)
    if node.op == "set":
        source = out.nodes[node.args[0]]
        is_ready = source.op == "result" and source.order == node.order  # it lies there already
        return node.args[0] if node.attrs.is_view or is_ready else out.copy_of(node.args[0], node)
    if node.op in ("slice", "reshape") and not node.attrs.is_view:
        return out.copy_of(out.add(node._replace(attrs=node.attrs._replace(is_view=True))))
    if node.op in REDUCTIONS or node.op in _ALONG:
        result = _converted(
            out, _Reducer(out, node).decompose(_reduced(old) in spreads), node.dtype
        )
        return result if out.nodes[result].order == node.order else out.copy_of(result, node)
    if node.op == "cat":
        return _cat(out, node, is_output)
    return out.add(merge_nested(out.nodes, node) if node.op == "update" else node)


def decompose(graph: ConcreteGraph) -> tuple[ConcreteGraph, list[int]]:
    """Also gives each output's old root: merged nodes must still be separate tensors."""
    out = Rewriter(graph, merges_equal_nodes=True)
    spreads = {_reduced(node) for node in graph.nodes if node.op in ("var", "std")}
    roots = {output.root for output in graph.outputs}
    for position, node in enumerate(graph.nodes):
        out.new[position] = _rewrite(out, node, spreads, position in roots)
    return out.finish(), [output.root for output in graph.outputs]
