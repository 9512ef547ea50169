"""One fusion, while FX nodes are being added to it."""

from collections.abc import Container, Mapping, Sequence
from functools import partial
from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.fx.node import map_arg

from concretize.errors import DefinitionError
from concretize.graph.calls import Returns
from concretize.graph.ir import OPAQUE, Device
from concretize.symbolic.operations import SCALAR_OPS
from fuser.aten import Unsupported, library, lower
from fuser.aten.attention import FLASH_ON_CPU
from fuser.aten.devices import Devices
from fuser.aten.matrices import is_library_call
from fuser.aten.normalization import takes_moments
from fuser.backend.nodes import NUMBERS, dense_order, example, picks, reads_dense, tensors_in
from fuser.backend.scalars import is_arithmetic, lower_arithmetic, lower_expression
from fuser.builder.ops import Ops
from fuser.builder.values import GraphValue, Integer, Scalar, Tensor
from fuser.torch_private.compiler import symbols
from fuser.torch_private.schemas import OpOverload

Origins = Mapping[sympy.Expr, Sequence[tuple[Node, int | None]]]
"""For each symbol, the values outside any fusion that hold it: a tensor's axis, or a number."""

_SCALAR_TYPES = (
    ((bool, torch.SymBool), torch.bool),
    ((int, torch.SymInt), torch.int64),
    ((float, torch.SymFloat), torch.float64),
)


class Fusion:
    def __init__(
        self,
        device: torch.device,
        names: Mapping[Node, str],
        origins: Origins,
        opaque: Container[Node],
        repeatable: Container[Node],
    ) -> None:
        """`repeatable` has the arithmetic on CPU tensors of rank 0 that Python has run so far."""
        self.ops = Ops()
        self.devices = Devices(self.ops, device)
        self.defined: dict[Node, Any] = {}
        """The nodes that it computes."""
        self.inputs: list[Node] = []
        self.writes: dict[Node, Node] = {}
        """The input that each of these values is written to."""
        self._names = names
        self._origins = origins
        self._opaque, self._repeatable = opaque, repeatable
        self._imported: dict[Node, Any] = {}
        self._sizes: dict[sympy.Expr, tuple[Tensor, int]] = {}
        self._items: dict[sympy.Expr, Scalar] = {}
        """The numbers that it reads from tensors."""
        self._examples: dict[int, Any] = {}

    def value(self, node: Node) -> Any:
        if node in self.defined:
            return self.defined[node]
        # Arithmetic from outside is repeated here, so that bounds are seen as they were written.
        pending = [node]
        while pending:
            top = pending.pop()
            if top in self._imported:
                continue
            repeats = is_arithmetic(top.target) or top in self._repeatable
            if not repeats or symbols.literal(example(top)) is not None:
                self._imported[top] = self._note(self._import(top), example(top))
            elif missing := [x for x in top.all_input_nodes if x not in self._imported]:
                pending += [top, *missing]
            else:
                self._imported[top] = self._note(self._repeat(top), example(top))
        return self._imported[node]

    def _repeat(self, node: Node) -> Any:
        if node not in self._repeatable:
            return self.lowered(node, node.target)
        try:
            return self.ops.cast(self.lowered(node, node.target), example(node).dtype)
        except (Unsupported, DefinitionError):
            return self._import(node)

    def device_of(self, node: Node) -> Device:
        """Of its tensor, as the graph names it."""
        return OPAQUE if node in self._opaque else self.devices.in_graph(example(node).device)

    def _import(self, node: Node) -> Any:
        model = example(node)
        if not isinstance(model, torch.Tensor):
            if (literal := symbols.literal(model)) is not None:
                return literal
            size = self._size(symbols.expression(model))
            return self._scalar_input(node, model) if size is None else size
        sizes = [symbols.literal(size) for size in model.shape]
        return self._input(node, model.dtype, tuple(-1 if s is None else int(s) for s in sizes))

    def _scalar_input(self, node: Node, model: object) -> GraphValue:
        dtype = next(dtype for types, dtype in _SCALAR_TYPES if isinstance(model, types))
        return self._input(node, dtype, None)

    def _input(self, node: Node, dtype: torch.dtype, shape: tuple[int, ...] | None) -> GraphValue:
        self.inputs.append(node)
        name = self._names.get(node, node.name)
        if shape is None:
            return self.ops.recorder.scalar_input(name, dtype)
        with self.ops.recorder.on(self.device_of(node)):
            return self.ops.recorder.tensor_input(name, dtype, shape)

    def _note(self, value: object, model: Any) -> Any:
        if isinstance(value, GraphValue):
            self._examples[value.position] = model
        if isinstance(value, Scalar) and value.node.op == "item":
            self._items.setdefault(symbols.expression(model), value)
        if isinstance(value, Tensor):
            for axis, size in enumerate(model.shape):
                if isinstance(size, torch.SymInt):
                    self._sizes.setdefault(symbols.expression(size), (value, axis))
        return value

    def _size(self, expression: sympy.Expr) -> Scalar | None:
        """A tensor's size is better than an equal int input: it is known to be that size."""
        if expression not in self._sizes:
            for node, axis in self._origins.get(expression, ()):
                if axis is not None:
                    return self.ops.size(self.value(node), axis)
            return None
        return self.ops.size(*self._sizes[expression])

    def _known(self, expression: sympy.Expr) -> object:
        if (size := self._size(expression)) is not None:
            return size
        if expression in self._items:
            return self._items[expression]
        numbers = [node for node, axis in self._origins.get(expression, ()) if axis is None]
        return self.value(numbers[0]) if numbers else None

    def _decide(self, scalar: Scalar) -> int:
        """Tracing has guarded on whatever chose the number or the rank of an op's results."""
        node = scalar.node
        if scalar.position in self._examples:
            value = symbols.hint(self._examples[scalar.position])
        elif node.op == "size":
            value = symbols.hint(self._examples[node.args[0]].shape[node.attrs.axis])
        elif node.op == "constant":
            value = node.attrs.value
        else:  # this descends only through the few nodes that the lowering itself has added
            operands = [self._decide(self.ops.recorder.wrap(position)) for position in node.args]
            value = SCALAR_OPS[node.attrs.function].evaluate(*operands)
        if value is None:
            raise Unsupported("the shape of its result depends on data")
        return int(value)

    def define(self, node: Node, result: Any) -> None:
        many = isinstance(result, list | tuple)
        parts = {pick: result[position] for pick, position in picks(node)} if many else {}
        for target, value in parts.items() if many else [(node, result)]:
            model = example(target)
            if isinstance(value, Tensor):  # the types of a norm's statistics depend on the device
                value = self.ops.cast(value, model.dtype)
            elif isinstance(value, Scalar) and (literal := symbols.literal(model)) is not None:
                value = literal
            self.defined[target] = self._note(value, model)

    def lowered(self, node: Node, op: Any) -> Any:
        """The result of `op` on the node's operands."""
        args, kwargs = map_arg((node.args, node.kwargs), self.value)
        if is_arithmetic(op):
            return lower_arithmetic(self.ops, op, args)
        result = next(tensors_in(example(node)), None)
        if result is None:  # a size
            return lower(self.ops, op, args, kwargs, self._decide)
        if takes_moments(op, node.meta.get("original_aten"), partial(reads_dense, node)):
            kwargs = {**kwargs, "of_norm": True}
        if op is FLASH_ON_CPU and not any(n and pick.users for pick, n in picks(node)):
            kwargs = {**kwargs, "order": dense_order(result)}
        return self.devices.lower(op, args, kwargs, self._decide, result.device)

    def add_lowered(self, node: Node) -> None:
        self.define(node, self.lowered(node, node.target))

    def add_call(self, node: Node, op: OpOverload, pure: bool) -> None:
        """Leaves the op to ATen, and keeps the fusion whole."""
        args, kwargs = map_arg(node.args, self.value), map_arg(node.kwargs, self.value)
        invoked = library.invocation(op, args, kwargs, pure=pure)
        if invoked.call.returns is Returns.NESTED:
            raise Unsupported("it returns a list among its results")
        model = example(node)
        many = isinstance(model, list | tuple)
        results = picks(node) if many else [] if model is None else [(node, 0)]
        results = [(target, position) for target, position in results if target.users]
        numbers = [target for target, _ in results if isinstance(example(target), NUMBERS)]
        if numbers and not is_library_call(op):
            raise Unsupported("it returns a number")
        lengths = {target: self.extent(example(target)) for target in numbers}  # attention's
        tensors = {target: p for target, p in results if isinstance(example(target), torch.Tensor)}
        declared = list(map(self._declared, tensors))
        call = library.add_call(self.ops.recorder, invoked)
        self.defined.update(dict.fromkeys(target for target, _ in results))
        self.defined.update(lengths)
        for (target, position), expected in zip(tensors.items(), declared):
            value = library.add_result(self.ops.recorder, call, position, expected)
            self.defined[target] = self._note(value, example(target))

    def _declared(self, node: Node) -> library.ExpectedTensor:
        model = example(node)
        sizes = [self.extent(size) for size in model.shape]
        return library.ExpectedTensor(model.dtype, sizes, dense_order(model), self.device_of(node))

    def extent(self, size: int | torch.SymInt) -> Integer:
        if isinstance(size, int):
            return size
        extent: Integer = lower_expression(self.ops, symbols.expression(size), self._known)
        return extent

    def add_write(self, node: Node, target: Node, value: Node) -> None:
        new = self.devices.moved(self.value(value), example(target).device)
        self.ops.recorder.write(self.value(target), new)
        self.writes[value] = target

    def add_requirement(self, node: Node) -> None:
        given: Any = map_arg(node.args, self.value)
        condition, message = given
        self.ops.recorder.require(condition, str(message))
