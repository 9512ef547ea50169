"""Keeps a graph and its terms in step: the term of any size or scalar, and the reverse."""

from collections.abc import Sequence
from typing import Any, overload

import torch

from concretize.graph.ir import Node
from concretize.symbolic.expr import Expr, fold
from concretize.symbolic.operations import SCALAR_OPS
from concretize.symbolic.poly import Poly
from concretize.walk.open_shapes import OpenShapes
from fuser.builder.ops import Ops
from fuser.builder.values import GraphValue, Scalar, Tensor
from fuser.torch_private import modes
from fuser.tracing.terms import Term, Terms

Shape = tuple[Term, ...]
Operand = Scalar | bool | int | float
_NUMBER_TYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


def _normal_form(found: Shape | Term | None) -> tuple[Poly, ...] | Poly | None:
    if isinstance(found, tuple):
        return tuple(size.poly for size in found)
    return None if found is None or found.value is None else found.poly


class Sizes:
    def __init__(self, ops: Ops, terms: Terms) -> None:
        self._ops, self.terms = ops, terms
        self._nodes = ops.recorder.nodes
        self._shapes = OpenShapes(terms.symbols)
        self._found: list[Any] = []
        self._given: dict[int, Term | Shape] = {}
        self._scalars: dict[Expr, Operand] = {}
        self._origins: dict[Expr, tuple[int, int]] = {}
        """The first node that has each extent, and its axis."""
        self.computed: dict[int, Term] = {}
        """The graph's scalar inputs, by node, each with the term that a call passes for it."""
        self.assumed: list[int] = []
        """The nodes that check what torch's own code has assumed of sizes from data."""
        self._has_no_call = False
        """If so, whatever is not from data follows from constants."""
        terms.require = self._require

    def _require(self, term: Term) -> None:
        message = f"the sizes from data must be such that `{term.text}`"
        if formula := modes.autograd_node():
            message += f", as {formula} was traced for large sizes that do not broadcast"
        self._ops.recorder.require(self.operand(term), message)
        self.assumed.append(len(self._nodes) - 1)

    def declare(self, tensor: Tensor, shape: Shape) -> None:
        self._given[tensor.position] = shape

    def adopt_inputs(self) -> None:
        """For a graph whose inputs are defined with no call at hand. Like numbers from data, their
        scalars and open sizes have no value."""
        terms, recorder, self._has_no_call = self.terms, self._ops.recorder, True
        for position, name, shape in recorder.graph.inputs[len(self._given) :]:
            if shape is None:
                self._given[position] = self._without_value(position, name)
            else:
                self._given[position] = tuple(
                    terms.constant(n) if n >= 0 else terms.read(int, f"{name}.size({axis})", True)
                    for axis, n in enumerate(shape)
                )

    def _without_value(self, position: int, text: str) -> Term:
        dtype = self._nodes[position].dtype
        term = self.terms.read(next(k for k, d in _NUMBER_TYPES.items() if d is dtype), text)
        self._scalars[term.expression] = self._ops.recorder.wrap(position)
        return term

    def define_scalar(self, term: Term) -> Scalar:
        scalar = self._ops.recorder.scalar_input(term.text, _NUMBER_TYPES[type(term.value)])
        self._given[scalar.position] = self.computed[scalar.position] = term
        self._scalars[term.expression] = scalar
        return scalar

    @overload
    def of(self, value: Tensor) -> Shape: ...

    @overload
    def of(self, value: Scalar) -> Term: ...

    @overload
    def of(self, value: GraphValue) -> Any: ...

    def of(self, value: GraphValue) -> Any:
        """A tensor's shape, or a scalar's term."""
        for position in range(len(self._found), value.position + 1):
            node = self._nodes[position]
            found: Any = (
                self._given[position] if node.op == "input" else self._infer(position, node)
            )
            self._found.append(found)
            for axis, size in enumerate(found if node.rank else ()):
                self._origins.setdefault(size.expression, (position, axis))
        return self._found[value.position]

    def operand(self, term: Term) -> Any:
        """The term in the graph. A size is read from its tensor, which keeps extents simple."""
        return fold([term.expression], self._in_graph, self._scalars, self._is_direct)[0]

    def _is_direct(self, part: Expr) -> bool:
        return part in self._origins or part.op not in SCALAR_OPS

    def _in_graph(self, part: Expr, operands: list[Operand]) -> Operand:
        if part.op == "constant":
            value: Operand = part.attr
            return value
        if part in self._origins:
            position, axis = self._origins[part]
            return self._ops.size(self._ops.recorder.wrap(position), axis)
        if part.op not in SCALAR_OPS:
            term = self.terms.opaque[part]
            return term.value if self._has_no_call else self.define_scalar(term)
        computed: Scalar = self._ops.recorder.pointwise(part.op, *operands)
        return computed

    def _infer(self, position: int, node: Node) -> Shape | Term | None:
        operands = [self._found[arg] for arg in node.args]
        match node.op:
            case "require" | "call":
                return None
            case "constant":
                return self.terms.constant(node.attrs.value)
            case "size":
                size: Term = operands[0][node.attrs.axis]
                return size
            case "item":
                return self._without_value(position, f"<number from {node.source.place}>")
            case "unsized":
                text = f"<size from {node.source.place}>"
                return tuple(self.terms.read(int, text, True) for _ in range(node.attrs.rank))
            case "scalar":
                return self.terms(node.attrs.function, *operands)
        return self._as_terms(self._shapes.of(node, list(map(_normal_form, operands))))

    def broadcast(self, shapes: Sequence[Shape]) -> Shape:
        return self._as_terms(self._shapes.broadcast([tuple(n.poly for n in s) for s in shapes]))

    def _as_terms(self, shape: Sequence[Poly]) -> Shape:
        return tuple(map(self.terms.integer, shape))
