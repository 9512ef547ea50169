"""Keeps a graph and its terms in step: the term of any size or scalar, and the reverse.

The rules here assume that the ops' requirements hold. Concretization checks those on each call.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from concretize.graph.ir import Node
from concretize.graph.ops import OPS
from concretize.graph.scalars import SCALAR_OPS
from fuser.builder.ops import Ops
from fuser.builder.values import GraphValue, Scalar, Tensor
from fuser.tracing.terms import Term, Terms, needed_for

Shape = tuple[Term, ...]
_NUMBER_TYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}
_AS_FIRST_OPERAND = (
    *("cast", "set", "aliased", "transfer", "along"),
    *("index_put", "scatter", "slice_scatter"),
)


class Sizes:
    def __init__(self, ops: Ops, terms: Terms) -> None:
        self._ops, self.terms = ops, terms
        self._nodes = ops.recorder.nodes
        self._found: list[Any] = []
        self._given: dict[int, Term | Shape] = {}
        self._scalars: dict[Term, Scalar] = {}
        self._origins: dict[Term, tuple[int, int]] = {}
        self._broadcast: dict[Term, frozenset[Term]] = {}
        self.computed: dict[int, Term] = {}
        """The graph's scalar inputs, by node, each with the term that a call passes for it."""

    def declare(self, tensor: Tensor, shape: Shape) -> None:
        self._given[tensor.position] = shape

    def define_scalar(self, term: Term) -> Scalar:
        scalar = self._ops.recorder.scalar_input(term.text, _NUMBER_TYPES[type(term.value)])
        self._given[scalar.position] = self.computed[scalar.position] = term
        self._scalars[term] = scalar
        return scalar

    def of(self, value: GraphValue) -> Any:
        """A tensor's shape, or a scalar's term."""
        for position in range(len(self._found), value.position + 1):
            node = self._nodes[position]
            found: Any = self._given[position] if node.op == "input" else self._infer(node)
            self._found.append(found)
            for axis, size in enumerate(found if node.rank else ()):
                self._origins.setdefault(size, (position, axis))
        return self._found[value.position]

    def operand(self, term: Term) -> Any:
        """The term in the graph. A size is read from its tensor, which keeps extents simple."""

        def is_direct(item: Term) -> bool:
            return item in self._scalars or item in self._origins or item.op not in SCALAR_OPS

        for step in needed_for(term, is_direct):
            operands = [self._direct(operand) for operand in step.operands]
            self._scalars[step] = self._ops.recorder.pointwise(step.op, *operands)
        return self._direct(term)

    def _direct(self, term: Term) -> Any:
        if term.op == "constant":
            return term.value
        if term not in self._scalars and term in self._origins:
            position, axis = self._origins[term]
            self._scalars[term] = self._ops.size(self._ops.recorder.wrap(position), axis)
        return self._scalars[term] if term in self._scalars else self.define_scalar(term)

    def _infer(self, node: Node) -> Any:
        family = OPS[node.op].family
        operands = [self._found[arg] for arg in node.args]
        if family in _AS_FIRST_OPERAND:
            return operands[0]
        if family in ("require", "call"):
            return None
        rule: Callable[..., Any] = getattr(self, f"_of_{family}")
        found = rule(operands, *node.attrs)
        return found if node.rank is None else tuple(found)

    def broadcast(self, shapes: Sequence[Shape]) -> Shape:
        rank = max(map(len, shapes), default=0)
        result = [self.terms.constant(1)] * rank
        for shape in shapes:
            for axis, size in enumerate(shape, rank - len(shape)):
                result[axis] = self._wider(result[axis], size)
        return tuple(result)

    def _wider(self, a: Term, b: Term) -> Term:
        left, right = (self._broadcast.get(size, frozenset([size])) for size in (a, b))
        if b.equals(1) or right <= left or (a.op == "constant" and not a.equals(1)):
            return a
        if a.equals(1) or left <= right or b.op == "constant":
            return b
        wider = self._natural(self.terms("where", self.terms("eq", a, 1), b, a))
        self._broadcast[wider] = left | right
        return wider

    @staticmethod
    def _natural(size: Term) -> Term:
        size.natural = size.natural or size.op != "constant"
        return size

    def _unless_minus_one(self, size: Term, inferred: Callable[[], Term]) -> Term:
        if size.natural:
            return size
        if size.op == "constant":
            return inferred()
        return self._natural(self.terms("where", self.terms("eq", size, -1), inferred(), size))

    def _of_constant(self, operands: list[Any], value: Any) -> Term:
        return self.terms.constant(value)

    def _of_size(self, operands: list[Any], axis: int) -> Any:
        return operands[0][axis]

    def _of_scalar(self, operands: list[Any], function: str) -> Term:
        return self.terms(function, *operands)

    def _of_pointwise(self, operands: list[Any], dtype: torch.dtype) -> Shape:
        return self.broadcast([shape for shape in operands if isinstance(shape, tuple)])

    def _of_full(self, operands: list[Any], *attrs: Any) -> Any:
        return operands[1:]

    _of_result = _of_full

    def _of_iota(self, operands: list[Any], dtype: torch.dtype) -> Any:
        return operands[:1]

    def _of_gather(self, operands: list[Any], axis: int) -> Any:
        return operands[1]

    def _of_slice(self, operands: list[Any], axes: tuple[int, ...]) -> Any:
        shape = list(operands[0])
        for first, axis in zip(range(1, len(operands), 3), axes):
            bounds = operands[first : first + 3]
            shape[axis] = self._natural(self.terms("slice_length", *bounds, shape[axis]))
        return shape

    def _of_select(self, operands: list[Any], axis: int) -> Any:
        return self._of_squeeze(operands, (axis,))

    def _of_reshape(self, operands: list[Any]) -> Any:
        old, *new = operands
        terms = self.terms

        def inferred(axis: int) -> Term:
            unmatched, others = list(old), []
            for size in new[:axis] + new[axis + 1 :]:
                unmatched.remove(size) if size in unmatched else others.append(size)
            if all(size.equals(1) for size in others):
                return terms.product(unmatched)
            return terms.product(unmatched) // terms("maximum", terms.product(others), 1)

        return [self._unless_minus_one(s, partial(inferred, a)) for a, s in enumerate(new)]

    def _of_expand(self, operands: list[Any]) -> Any:
        old, *new = operands
        added = len(new) - len(old)
        kept = [partial(old.__getitem__, axis) for axis in range(len(old))]
        return new[:added] + list(map(self._unless_minus_one, new[added:], kept))

    def _of_permute(self, operands: list[Any], order: tuple[int, ...]) -> Any:
        return [operands[0][axis] for axis in order]

    def _of_squeeze(self, operands: list[Any], axes: tuple[int, ...]) -> Any:
        return [size for axis, size in enumerate(operands[0]) if axis not in axes]

    def _of_unsqueeze(self, operands: list[Any], axes: tuple[int, ...]) -> Any:
        shape = list(operands[0])
        for axis in sorted(axes):
            shape.insert(axis, self.terms.constant(1))
        return shape

    def _of_pad(self, operands: list[Any]) -> Any:
        shape, widths = list(operands[0]), operands[2:]
        for back, (before, after) in enumerate(zip(widths[::2], widths[1::2]), 1):
            shape[-back] = shape[-back] + before + after
        return shape

    def _of_cat(self, operands: list[Any], axis: int) -> Any:
        rank = max(map(len, operands))
        first, *others = (shape for shape in operands if len(shape) == rank)
        total = sum((shape[axis] for shape in others), first[axis])
        return [*first[:axis], total, *first[axis + 1 :]]

    def _of_reduction(self, operands: list[Any], axes: tuple[int, ...], keepdim: bool) -> Any:
        kept = self._of_squeeze(operands, axes)
        return self._of_unsqueeze([kept], axes) if keepdim else kept

    def _of_matmul(self, operands: list[Any]) -> Any:
        a, b = operands[:2]
        return [*self.broadcast([a[:-2], b[:-2]]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ())]

    def _of_index(self, operands: list[Any], axes: tuple[int, ...], wraps: bool) -> Any:
        kept = self._of_squeeze(operands, axes)
        first = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
        return [*kept[:first], *self.broadcast(operands[1:]), *kept[first:]]
