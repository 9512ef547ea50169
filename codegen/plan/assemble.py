"""Writes down a lowered graph as a plan, in which every buffer has memory of its own."""

import torch

from codegen.fuse import lower
from codegen.fuse.finish import Bound
from codegen.fuse.lowered import Lowered
from codegen.plan.ir import (
    Allocate,
    Buffer,
    Geometry,
    Invoke,
    Launch,
    Matmul,
    Number,
    NumberInput,
    Operand,
    Plan,
    Pointer,
    Result,
    Step,
    TensorInput,
    Transfer,
    View,
    Whole,
)
from concretize.concrete.concretization import Concretization
from concretize.concrete.ir import Layout, Node, Output
from concretize.concrete.layout import fills_its_span, same_layout
from concretize.graph.ir import OPAQUE, Device
from concretize.symbolic.expr import Expr, all_of
from concretize.symbolic.poly import Shape


def _placed(device: Device, own: torch.device) -> torch.device | None:
    return None if device is OPAQUE else device or own


def _inputs(call: Concretization, own: torch.device) -> tuple[NumberInput | TensorInput, ...]:
    graph = call.dynamic
    written = {write.input for write in graph.writes}
    read = {n.attrs.number for n in call.graph.nodes if n.op == "input" and not n.is_empty}
    nodes = [graph.nodes[spec.node] for spec in graph.inputs]
    return tuple(
        NumberInput(node.dtype)
        if spec.shape is None
        else TensorInput(node.dtype, spec.shape, _placed(node.device, own), n in read, n in written)
        for n, (spec, node) in enumerate(zip(graph.inputs, nodes))
    )


class _Assembler:
    def __init__(self, lowered: Lowered, own: torch.device, owns_inputs: bool) -> None:
        self._nodes, self._locations = lowered.graph.nodes, lowered.memory.locations
        self._symbols, self._expr = lowered.graph.symbols, lowered.graph.symbols.expr
        self._own, self._owns_inputs = own, owns_inputs
        self.buffers: list[Buffer] = []
        self._numbers: dict[int, int] = {}
        """The buffer of each node that has storage."""
        self._results: dict[int, list[int]] = {}
        for position, node in enumerate(self._nodes):
            if node.op == "result":
                self._results.setdefault(node.args[0], []).append(position)

    def _geometry(self, shape: Shape, layout: Layout) -> Geometry:
        return Geometry(tuple(map(self._expr, shape)), tuple(map(self._expr, layout.strides)))

    def _fills_own_memory(self, node: Node) -> bool:
        if node.op == "result" or node.is_empty or (node.op == "input" and not self._owns_inputs):
            return False
        if node.op not in ("input", "copy") or not node.params:
            return True
        return fills_its_span(node, self._symbols)

    def _buffer(self, storage: int) -> int:
        if storage not in self._numbers:
            node, layout = self._nodes[storage], self._locations[storage].layout
            size = None
            if self._fills_own_memory(node):
                count = self._symbols.facts.resolve(self._symbols.product(node.shape))
                size = self._expr(count * node.dtype.itemsize)
            device, geometry = _placed(node.device, self._own), self._geometry(node.shape, layout)
            number = node.attrs.number if node.op == "input" else None
            self._numbers[storage] = len(self.buffers)
            self.buffers.append(Buffer(node.dtype, device, geometry, size, number))
        return self._numbers[storage]

    def _tensor(self, position: int) -> Whole | View:
        shape, (_, storage, layout) = self._nodes[position].shape, self._locations[position]
        own = self._locations[storage].layout
        if shape == self._nodes[storage].shape and same_layout(shape, layout, own, self._symbols):
            return Whole(self._buffer(storage))
        return View(self._buffer(storage), self._geometry(shape, layout), self._expr(layout.offset))

    def _operand(self, position: int) -> Operand:
        node = self._nodes[position]
        if node.op == "scalar":
            return Number(self._expr(node.params[0]), node.dtype)
        return self._tensor(position)

    def _have_points(self, extents: Shape) -> Expr:
        return all_of(self._expr(n) > 0 for n in extents if self._symbols.may_be_empty(n))

    def _bound(self, bound: Bound, launch: lower.LoweredSegment) -> Launch:
        expr = self._expr
        pointers = tuple(
            Pointer(self._buffer(p.storage), expr(p.offset * p.element.dtype.itemsize))
            for p in bound.pointers
        )
        device = self.buffers[pointers[0].buffer].device or self._own
        arguments = pointers, tuple(map(expr, bound.sizes)), tuple(map(expr, bound.scalars))
        about = launch.about, launch.source, self._have_points(bound.extents)
        return Launch(bound.kernel, device, *arguments, bound.failures, *about)

    def _launch(self, launch: lower.LoweredSegment) -> list[Step]:
        made = [self._bound(launch.bound, launch)]
        if launch.over_nothing:
            other, name = self._bound(launch.over_nothing, launch), launch.about.name
            reduces = self._have_points(launch.bound.extents[launch.bound.kernel.outer :])
            about = launch.about._replace(name=f"{name}_of_nothing")
            made.append(other._replace(about=about, when=~reduces & other.when))
        fresh = [stage for stage in launch.stored if self._locations[stage].storage == stage]
        return [*(Allocate(self._buffer(stage)) for stage in fresh), *made]

    def _matmul(self, position: int) -> Matmul:
        args = self._nodes[position].args
        a, b, *bias = map(self._operand, args)
        left, right = (self._nodes[arg].shape for arg in args[:2])
        if bias:
            op = "addmm"
        elif len(left) == len(right) in (2, 3) and left[:-2] == right[:-2]:
            op = "mm" if len(left) == 2 else "bmm"
        else:
            op = "matmul"
        return Matmul(op, (*bias, a, b), self._buffer(position))

    def _invoke(self, position: int) -> Invoke:
        node = self._nodes[position]
        operands = tuple(map(self._operand, node.args))
        results = tuple(
            Result(self._nodes[p].attrs.position, self._buffer(p), self._nodes[p].source)
            for p in self._results.get(position, ())
        )
        return Invoke(node.attrs.call, operands, results)

    def steps(self, step: lower.LoweredSegment | int) -> list[Step]:
        if isinstance(step, lower.LoweredSegment):
            return self._launch(step)
        node = self._nodes[step]
        match node.op:
            case "matmul":
                return [self._matmul(step)]
            case "call":
                return [self._invoke(step)]
            case "transfer":
                operand, buffer = self._tensor(node.args[0]), self._buffer(step)
                return [Allocate(buffer), Transfer(operand, buffer, node.attrs.non_blocking)]
        return [Allocate(self._buffer(step))]

    def output(self, output: Output) -> Operand:
        if self._nodes[output.root].op == "scalar":
            return self._operand(output.root)
        buffer = self._buffer(self._locations[output.root].storage)
        if output.view is None:
            return Whole(buffer)
        shape, layout = output.view
        return View(buffer, self._geometry(shape, layout), self._expr(layout.offset), output.dtype)


def assemble(call: Concretization, lowered: Lowered, own: torch.device, owns_inputs: bool) -> Plan:
    assembler = _Assembler(lowered, own, owns_inputs)
    guard = tuple(map(lowered.graph.symbols.clause, call.key.guard))
    steps = tuple(step for made in lowered.steps for step in assembler.steps(made))
    outputs = tuple(map(assembler.output, lowered.graph.outputs))
    buffers = tuple(assembler.buffers)
    return Plan(own, _inputs(call, own), guard, buffers, steps, outputs, owns_inputs)
