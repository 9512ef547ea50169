"""Turns an FX graph into a program, in one pass.

An op is lowered if it can be; else it is a call inside the fusion; else Python runs it between two
fusions. Each device has at most one fusion open at a time.
"""

import logging
import operator
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import sympy
import torch
from torch.fx import GraphModule, Node

from concretize.errors import DefinitionError
from fuser.aten import Unsupported
from fuser.aten.matrices import is_library_call
from fuser.backend import private
from fuser.backend.fusion import Fusion
from fuser.backend.mutation import written
from fuser.backend.nodes import (
    NUMBERS,
    escaping,
    example,
    is_plain,
    picks,
    source_of,
    tensors_in,
    viewed,
)
from fuser.backend.program import Launch, Part, Program, Statement, write_source
from fuser.backend.scalars import is_arithmetic
from fuser.backend.snippet import Printer, Snippet
from fuser.backend.strided import STRIDED
from fuser.definition.values import Value

log = logging.getLogger("fuser.backend")
aten = torch.ops.aten

_CHECKED_BY_TRACING = (
    aten._assert_tensor_metadata.default,
    aten.sym_constrain_range.default,
    aten.sym_constrain_range_for_size.default,
)
_GEOMETRY = (aten.sym_size.int, aten.sym_numel.default)
_LAYOUT = (aten.sym_stride.int, aten.sym_storage_offset.default)


def build_program(
    module: GraphModule, name: str, input_names: Mapping[Node, str], autotune: bool
) -> Program:
    splitter = _Splitter(module, name, input_names)
    for node in module.graph.nodes:
        splitter.visit(node)
    return splitter.finish(autotune)


class _Splitter:
    def __init__(self, module: GraphModule, name: str, input_names: Mapping[Node, str]) -> None:
        self._module = module
        self._name = name
        self._input_names = input_names
        self._escaping = escaping(module.graph)
        self._unsized: set[Node] = set()
        """Tensors whose real size may differ from the traced one."""
        self._done: set[Node] = set()
        self._open: dict[torch.device, Fusion] = {}
        self._origins: dict[sympy.Expr, list[tuple[Node, int | None]]] = defaultdict(list)
        self._printer = Printer(_variable)
        self._steps: list[Launch | Statement] = []
        self._parts: list[Part] = []
        self._fallbacks: list[str] = []

    def visit(self, node: Node) -> None:
        if node in self._done or node.op == "output":
            return
        scatters = str(node.target).endswith("_scatter.default")
        if private.is_whole_storage(node) or (scatters and node.args[0] in self._unsized):
            self._unsized.add(node)
        if node.op == "placeholder":
            self._note_origins(node)
        elif node.op == "get_attr":
            constant = operator.attrgetter(str(node.target))(self._module)
            if isinstance(constant, torch.Tensor):
                node.meta.setdefault("val", constant)
            self._assign(node, self._printer.constant(constant), removable=True)
        elif node.target not in _CHECKED_BY_TRACING:
            try:
                self._fuse(node)
            except Unsupported as reason:
                self._run_in_python(node, str(reason))
        self._done.add(node)

    def finish(self, autotune: bool) -> Program:
        for fusion in list(self._open.values()):
            self._close(fusion)
        graph = self._module.graph
        output = graph.output_node()
        reads = tuple(map(_variable, output.all_input_nodes))
        result = Statement(self._printer.argument(list(output.args[0])), reads, (), False)  # type: ignore[arg-type]
        parameters = [_variable(node) for node in graph.nodes if node.op == "placeholder"]
        source = write_source(parameters, self._steps, result)
        code = Snippet(source, self._printer.constants, self._name)
        return Program(code, tuple(self._parts), tuple(self._fallbacks), autotune)

    def _holders(self, node: Node) -> list[Fusion]:
        """The open fusions that compute an operand of `node`."""
        operands = node.all_input_nodes
        return [f for f in self._open.values() if any(x in f.defined for x in operands)]

    def _fuse(self, node: Node) -> None:
        if is_arithmetic(node.target) or node.target in (*_GEOMETRY, aten._assert_scalar.default):
            holders = self._holders(node)
            if len(holders) != 1:
                raise Unsupported("it needs no tensor")
            holders[0].ops._source = source_of(node)
            if node.target is aten._assert_scalar.default:
                holders[0].add_requirement(node)
            else:
                holders[0].add_lowered(node)
            return
        fusion = self._fusion_for(node)
        fusion.ops._source = source_of(node)
        on_device = all(x.device == fusion.device for x in _operand_tensors(node))
        if (write := written(node)) and on_device:
            fusion.add_write(node, *write)
            return
        try:
            self._lower(fusion, node)
        except (Unsupported, DefinitionError) as reason:
            if not on_device or not private.can_be_call(node.target):
                raise Unsupported(str(reason)) from None
            ordered = private.has_effects(node)
            for other in list(self._open.values()) if ordered else ():
                if other is not fusion:
                    self._close(other)
            fusion.add_call(node, pure=not ordered)
            self._count(node, str(reason))
        self._done.update(pick for pick, _ in picks(node))

    def _lower(self, fusion: Fusion, node: Node) -> None:
        if node.target in STRIDED:
            fusion.define(node, STRIDED[node.target](fusion, node, self._escaping))
        else:
            fusion.add_lowered(node)

    def _fusion_for(self, node: Node) -> Fusion:
        if not private.is_op(node.target):
            raise Unsupported("it is not an ATen op")
        if not self._unsized.isdisjoint(node.all_input_nodes):
            raise Unsupported("it works on the memory of inputs that overlap")
        model = example(node)
        if isinstance(model, list | tuple) and len(picks(node)) < len(node.users):
            raise Unsupported("its results are used as a list")
        if not all(isinstance(example(x), (torch.Tensor, *NUMBERS)) for x in node.all_input_nodes):
            raise Unsupported("an operand is neither a tensor nor a number")
        operands, results = _operand_tensors(node), list(tensors_in(model))
        if not all(map(is_plain, operands + results)):
            raise Unsupported("kernels cannot hold a tensor of this type, layout or device")
        # As in eager, a tensor of rank 0 on the CPU may join those of any device.
        devices = {x.device for x in operands if x.ndim or x.device.type != "cpu"}
        devices = devices | {x.device for x in results} or {x.device for x in operands}
        if len(devices) != 1:
            raise Unsupported("its tensors are not on one device")
        (device,) = devices
        for holder in self._holders(node):
            if holder.device != device:
                self._close(holder)
        if device not in self._open:
            self._open[device] = Fusion(device, self._input_names, self._origins)
        return self._open[device]

    def _run_in_python(self, node: Node, reason: str) -> None:
        """An op with no effects and no operand in an open fusion just runs ahead of it."""
        asserts = node.target is aten._assert_scalar.default
        ordered = private.has_effects(node) and not asserts
        splits = list(self._open.values()) if ordered else self._holders(node)
        for fusion in splits:
            self._close(fusion)
        call = self._printer.call(node.target, node.args, node.kwargs)
        self._assign(node, call, removable=is_arithmetic(node.target) or node.target in _GEOMETRY)
        for pick, position in picks(node):
            self._assign(pick, f"{_variable(node)}[{position}]", removable=True)
            self._done.add(pick)
        if viewed(node) is not None:  # it moves no data, so it costs only if it splits a fusion
            costs = bool(splits) and any(user.op != "output" for user in node.users)
        else:
            has_tensors = bool([*tensors_in(example(node)), *_operand_tensors(node)])
            costs = has_tensors and node.target not in (*_GEOMETRY, *_LAYOUT, operator.getitem)
        if costs:
            self._count(node, reason)

    def _assign(self, node: Node, expression: str, removable: bool) -> None:
        reads = tuple(map(_variable, node.all_input_nodes))
        self._steps.append(Statement(expression, reads, (_variable(node),), removable))
        if not is_arithmetic(node.target):
            self._note_origins(node)

    def _note_origins(self, node: Node) -> None:
        model = example(node)
        if isinstance(model, torch.SymInt):
            self._origins[private.expression(model)].append((node, None))
        elif isinstance(model, torch.Tensor) and is_plain(model) and node.op == "placeholder":
            for axis, size in enumerate(() if node in self._unsized else model.shape):
                if isinstance(size, torch.SymInt):
                    self._origins[private.expression(size)].append((node, axis))

    def _count(self, node: Node, reason: str) -> None:
        if not is_library_call(node.target):
            log.info("%s is left to ATen, since %s\n  %s", node.target, reason, source_of(node))
            self._fallbacks.append(str(node.target))

    def _close(self, fusion: Fusion) -> None:
        del self._open[fusion.device]
        builder = fusion.ops._builder
        outputs: list[Node] = []
        aliases: list[Statement] = []
        for node, value in fusion.defined.items():
            if all(user in self._done for user in node.users):
                continue
            if node in fusion.writes and node not in self._escaping:
                target = _variable(fusion.writes[node])
                aliases.append(Statement(target, (target,), (_variable(node),), True))
            elif isinstance(value, Value):
                builder.output(value._position)
                outputs.append(node)
            else:
                aliases.append(Statement(repr(value), (), (_variable(node),), True))
        graph = builder.finish()
        if outputs or graph.writes or any(n.op in ("call", "require") for n in graph.nodes):
            reads = [self._passed(node, fusion.device) for node in fusion.inputs]
            number = len(self._parts)
            self._steps.append(Launch(number, tuple(reads), tuple(map(_variable, outputs))))
            name = f"{self._name}, part {number + 1}" if number else self._name
            traced = tuple(private.shaped(example(node)) for node in fusion.inputs)
            self._parts.append(Part(graph, name, fusion.device, traced))
        self._steps += aliases

    def _passed(self, node: Node, device: torch.device) -> str:
        """The variable that holds a fusion's input."""
        model, name = example(node), _variable(node)
        if isinstance(model, torch.Tensor) and model.device != device:
            self._steps.append(Statement(f"{name}.item()", (name,), (f"item_{name}",), True))
            return f"item_{name}"
        return name


def _variable(node: Node) -> str:
    """FX's names are unique identifiers. The prefix keeps them apart from the program's own."""
    return f"v_{node.name}"


def _operand_tensors(node: Node) -> list[Any]:
    return [x for operand in node.all_input_nodes for x in tensors_in(example(operand))]
