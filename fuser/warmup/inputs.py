"""A fusion's inputs and outputs, as `Expr`s over the ranges."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch

from concretize.concrete.ir import ConcreteGraph, Output
from concretize.concrete.layout import dense, packed_strides, row_major
from concretize.errors import ArgumentError
from concretize.graph.ir import Graph
from concretize.symbolic import expr
from concretize.symbolic.conditions import Condition
from concretize.symbolic.expr import Expr, all_of, any_of, constant, evaluate, substitute
from concretize.symbolic.poly import Poly
from concretize.symbolic.symbols import Symbols
from fuser.warmup.ranges import Point, TensorSpec, Varying, expr_of

_ANY_SPAN = 1 << 60


class RangedTensor(NamedTuple):
    """All that a plan can know of a tensor."""

    dtype: torch.dtype
    sizes: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    offset: Expr = constant(0)
    """In elements, from the start of a storage, which is aligned."""
    storage: int = 0
    """The same for tensors that share one, and otherwise 0."""

    @staticmethod
    def of_tensor(tensor: torch.Tensor) -> "RangedTensor":
        sizes, strides = (tuple(map(constant, x)) for x in (tensor.shape, tensor.stride()))
        offset, storage = constant(tensor.storage_offset()), tensor.untyped_storage().data_ptr()
        return RangedTensor(tensor.dtype, sizes, strides, offset, storage)

    @staticmethod
    def of_spec(spec: TensorSpec) -> "RangedTensor":
        sizes = tuple(map(expr_of, spec.shape))
        if spec.strides is None:
            return RangedTensor(spec.dtype, sizes, dense_strides(sizes))
        return RangedTensor(spec.dtype, sizes, tuple(map(expr_of, spec.strides)))

    @property
    def is_contiguous(self) -> Expr:
        axes = zip(self.sizes, self.strides, dense_strides(self.sizes))
        packed = all_of(n.eq(1) | stride.eq(step) for n, stride, step in axes if stride is not step)
        return any_of([packed, *(size.eq(0) for size in self.sizes)])

    def at(self, point: Point) -> tuple[list[int], list[int], int]:
        """Its sizes, strides and offset."""
        *values, offset = evaluate([*self.sizes, *self.strides, self.offset], point)
        return values[: len(self.sizes)], values[len(self.sizes) :], offset


Input = RangedTensor | Expr


def dense_strides(sizes: Sequence[Expr]) -> tuple[Expr, ...]:
    return packed_strides(sizes, row_major(len(sizes)), constant(1), Expr.__mul__)


def fixed(value: object) -> Expr:
    """The same at every point."""
    if isinstance(value, bool | None):
        return constant(value)
    if isinstance(value, numbers.Real):
        return constant(int(value) if isinstance(value, numbers.Integral) else float(value))
    return Expr("python", (), lambda: value)  # it need not be hashable


def input_of(leaf: object) -> Input:
    if isinstance(leaf, TensorSpec):
        return RangedTensor.of_spec(leaf)
    if isinstance(leaf, torch.Tensor) and leaf.layout is torch.strided and not leaf.is_nested:
        return RangedTensor.of_tensor(leaf)
    return leaf.expr if isinstance(leaf, Varying) else fixed(leaf)


def exists(given: Input) -> Expr:
    """That no size or stride is negative."""
    parts = (*given.sizes, *given.strides) if isinstance(given, RangedTensor) else ()
    return all_of(part >= 0 for part in parts)


def on_meta(inputs: Sequence[Input], point: Point) -> list[object]:
    storages: dict[int, torch.UntypedStorage] = {}
    values = []
    for number, given in enumerate(inputs):
        if isinstance(given, Expr):
            values += evaluate([given], point)
            continue
        storage = torch.UntypedStorage(_ANY_SPAN, device="meta")
        storage = storages.setdefault(given.storage or -number, storage)
        sizes, strides, offset = given.at(point)
        tensor = torch.empty(0, dtype=given.dtype, device="meta")
        values.append(tensor.set_(storage, offset, sizes, strides))
    return values


def _replacements(inputs: Mapping[int, Input] | Mapping[str, Input]) -> dict[Expr, Expr]:
    found = {}
    for which, given in inputs.items():
        if isinstance(given, Expr):
            found[expr.given(which)] = given
            continue
        for what, values in (("size", given.sizes), ("stride", given.strides)):
            found |= {expr.read(what, which, axis): value for axis, value in enumerate(values)}
        found[expr.read("contiguous", which)] = given.is_contiguous
        found[expr.read("address", which)] = given.offset * given.dtype.itemsize
    return found


def substitution(
    inputs: Mapping[int, Input] | Mapping[str, Input],
) -> Callable[[Sequence[Expr]], list[Expr]]:
    """Rewrites `Expr`s over these named inputs as `Expr`s over the ranges."""
    return partial(substitute, replacements=_replacements(inputs))


class Reader:
    """Rewrites `Expr`s over a fusion's inputs as `Expr`s over the ranges."""

    def __init__(self, graph: Graph, inputs: Sequence[Input]) -> None:
        self._inputs, converted = inputs, dict(enumerate(inputs))
        for number, (spec, given) in enumerate(zip(graph.inputs, inputs)):
            if isinstance(given, Expr) and graph.nodes[spec.node].dtype is torch.float64:
                converted[number] = given if given.op == "constant" else expr.apply("float", given)
        self._known = _replacements(converted)

    def settle(self, symbols: Symbols) -> None:
        """Takes from a walk at any point what the ranges cannot change: nothing depends on a
        tensor's `item`, and only tensors of fixed sizes can `overlap`."""
        for symbol, definition in enumerate(symbols.definitions):
            if definition.op in ("item", "overlap"):
                self._known[symbols.expr(Poly.symbol(symbol))] = constant(symbols.values[symbol])

    def read(self, roots: Sequence[Expr]) -> list[Expr]:
        return substitute(roots, self._known)

    def condition(self, symbols: Symbols, condition: Condition) -> Expr:
        return all_of(self.read([symbols.clause(clause) for clause in condition]))

    def _output(self, graph: ConcreteGraph, output: Output) -> Input:
        def read(*polys: Poly) -> tuple[Expr, ...]:
            return tuple(self.read([graph.symbols.expr(poly) for poly in polys]))

        node, root = graph.nodes[output.node], graph.nodes[output.root]
        if node.op == "scalar":
            (number,) = read(node.params[0])
            return number.ne(0) if node.dtype is torch.bool else number
        base = self._inputs[root.attrs.number] if root.op == "input" else None
        if output.view is None and isinstance(base, RangedTensor):
            return base
        shape, layout = output.view or (node.shape, dense(node.shape, node.order, graph.symbols))
        offset = read(layout.offset)[0] + (base.offset if isinstance(base, RangedTensor) else 0)
        return RangedTensor(output.dtype or node.dtype, read(*shape), read(*layout.strides), offset)

    def outputs(self, graph: ConcreteGraph) -> list[Input]:
        return [self._output(graph, output) for output in graph.outputs]


def device_of(leaf: TensorSpec | torch.Tensor) -> torch.device:
    """A meta tensor stands for one on the default device."""
    device = torch.device(leaf.device or "meta")
    if device.type not in ("cpu", "cuda", "meta"):
        raise ArgumentError(f"warm_up builds kernels for cpu and cuda, not for {device}.")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ArgumentError(
            f"warm_up loads kernels on their device, but torch cannot use {device} here. "
            "`FusionDefinition.compile` takes a target that is absent."
        )
    return torch.get_default_device() if device.type == "meta" else device
