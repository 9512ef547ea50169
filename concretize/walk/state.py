"""The state of one walk, and the ways in which a rule adds to the concrete graph."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from concretize.concrete.attributes import Taken
from concretize.concrete.ir import Node
from concretize.concrete.key import Question
from concretize.concrete.layout import Layout, Order, dense, row_major, view_layout
from concretize.graph.ir import Device, Graph, kind_of
from concretize.graph.ops import NUMBER_TYPES
from concretize.symbolic.poly import ONE, ZERO, Poly, Shape
from concretize.walk.fills import check_int, checked_fill
from concretize.walk.openings import Openings, Origin


class Tensor(NamedTuple):
    """A value, and how it would lie in memory in eager. Rewrites change only the first."""

    node: int
    dtype: torch.dtype
    shape: Shape
    order: Order
    root: int
    """The input or fresh tensor that it views, or else `node`."""
    layout: Layout | None = None
    """None for a fresh tensor, which is dense."""

    @property
    def is_empty(self) -> bool:
        return ZERO in self.shape

    @property
    def moving_axes(self) -> list[int]:
        """The axes that are neither of extent 1 nor broadcast, outermost first."""
        strides = self.layout.strides if self.layout else self.shape
        return [a for a in self.order if self.shape[a] != ONE and strides[a] != ZERO]


class Number(NamedTuple):
    poly: Poly
    dtype: torch.dtype


Rule = Callable[..., Tensor | Number | None]
"""Takes the walk, the dynamic node, and its operands' values."""
RULES: dict[str, Rule] = {}
NEED_EMPTINESS: set[str] = set()
"""The families whose operands must be known to be empty or not, even in a general plan."""


def rule(*families: str, needs_emptiness: bool = False) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        NEED_EMPTINESS.update(families if needs_emptiness else ())
        RULES.update(dict.fromkeys(families, function))
        return function

    return register


class Walk(Openings):
    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[object],
        opened: frozenset[Question] = frozenset(),
        decided: frozenset[Origin] = frozenset(),
    ) -> None:
        super().__init__(graph, inputs, opened, decided)
        self.nodes: list[Node] = []
        self.own_device: torch.device | None = None
        self.repeated: dict[tuple[int, Device], int] = {}
        """For a CPU node of rank 0, the node that holds its value on another device."""

    def resolved(self, polys: Sequence[Poly]) -> Shape:
        return tuple(map(self.resolve, polys))

    def current(self, x: Tensor) -> Tensor:
        """`x` in terms of the symbols that are left after the latest decisions."""
        layout = x.layout and Layout(self.resolved(x.layout.strides), self.resolve(x.layout.offset))
        return Tensor(x.node, x.dtype, self.resolved(x.shape), x.order, x.root, layout)

    def layout(self, x: Tensor) -> Layout:
        return x.layout or dense(x.shape, x.order, self.symbols)

    def fresh(
        self,
        op: str,
        args: Sequence[int],
        dtype: torch.dtype,
        shape: Sequence[Poly],
        order: Order | None = None,
        attrs: tuple[object, ...] = (),
        params: Sequence[Poly] = (),
    ) -> Tensor:
        """A new tensor, row-major by default. An empty one is a `full`, whatever the op."""
        extents = self.resolved(shape)
        if ZERO in extents and op not in ("full", "input"):
            return self.full(0, dtype, extents)
        order = row_major(len(extents)) if order is None else order
        origin = self.dynamic.nodes[self.position]
        where = origin.source, None if op == "scalar" else origin.device
        node = Node(op, tuple(args), dtype, extents, order, attrs, self.resolved(params), *where)
        self.nodes.append(node)
        return Tensor(len(self.nodes) - 1, dtype, extents, order, len(self.nodes) - 1)

    def view(
        self,
        op: str,
        x: Tensor,
        shape: Sequence[Poly],
        order: Order,
        attrs: tuple[object, ...] = (),
        params: Sequence[Poly] = (),
    ) -> Tensor:
        result = self.fresh(op, [x.node], x.dtype, shape, order, attrs, params)
        if result.is_empty:
            return result
        x = self.current(x)
        layout = view_layout(self.nodes[result.node], x.shape, self.layout(x), self.symbols)
        return result._replace(root=x.root, layout=layout)

    def alias(self, x: Tensor) -> Tensor:
        return self.view("set", x, x.shape, x.order, Taken(is_view=True))

    def copy(self, x: Tensor, order: Order) -> Tensor:
        return self.fresh("set", [x.node], x.dtype, x.shape, order, Taken(is_view=False))

    def number(self, value: bool | int | float) -> Number:
        kind = "b" if isinstance(value, bool) else "i" if isinstance(value, int) else "f"
        return Number(self.symbols.number(value), NUMBER_TYPES[kind])

    def scalar_node(self, number: Number) -> int:
        return self.fresh("scalar", (), number.dtype, (), params=[number.poly]).node

    def operand(self, value: Tensor | Number) -> int:
        """The node through which a kernel reads `value`."""
        if isinstance(value, Tensor):
            return value.node
        if value.dtype is torch.int64:
            check_int(self, value.poly, torch.int64)
        return self.scalar_node(value)

    def fill(self, value: Number, dtype: torch.dtype, shape: Sequence[Poly]) -> int:
        """The node of a number that becomes the elements of a tensor."""
        is_float = value.dtype is torch.float64
        if value.dtype is not torch.bool:
            value = Number(checked_fill(self, value.poly, is_float, dtype, shape), value.dtype)
        if is_float and kind_of(dtype) == "i":
            return self.scalar_node(Number(self.symbols.apply("trunc", value.poly), torch.int64))
        return self.operand(value)

    def full(
        self,
        value: Number | bool | int | float,
        dtype: torch.dtype,
        shape: Sequence[Poly],
        order: Order | None = None,
    ) -> Tensor:
        number = value if isinstance(value, Number) else self.number(value)
        return self.fresh(
            "full", [self.fill(number, dtype, self.resolved(shape))], dtype, shape, order
        )
