"""Turns an FX graph into a program, in one pass.

An op is lowered if it can be; else it is a call inside the fusion; else Python runs it between two
fusions. A fusion may span devices.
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
from fuser.aten.devices import opaque_results
from fuser.aten.draws import is_key_draw
from fuser.aten.matrices import is_library_call
from fuser.backend.fusion import Fusion
from fuser.backend.mutation import written
from fuser.backend.nodes import (
    NUMBERS,
    can_be_call,
    escaping,
    example,
    has_effects,
    is_plain,
    number_arithmetic,
    opaque,
    own_device,
    picks,
    source_of,
    tensors_in,
    viewed,
)
from fuser.backend.pairs import as_pairs
from fuser.backend.program import Part, SplitGraph
from fuser.backend.scalars import is_arithmetic
from fuser.backend.snippet import ArgumentPrinter, Snippet
from fuser.backend.strided import STRIDED, retyped
from fuser.builder.values import GraphValue
from fuser.events.notices import LeftToATen
from fuser.service.programs import FusionCall, Statement, write_source
from fuser.torch_private import schemas
from fuser.torch_private.compiler import aot, symbols
from fuser.torch_private.compiler.regions import shaped

log = logging.getLogger("fuser.backend")
aten = torch.ops.aten

_CHECKED_BY_TRACING = (
    aten._assert_tensor_metadata.default,
    aten.sym_constrain_range.default,
    aten.sym_constrain_range_for_size.default,
)
_GEOMETRY = (aten.sym_size.int, aten.sym_numel.default)
_LAYOUT = (aten.sym_stride.int, aten.sym_storage_offset.default)
_FREE = (*_GEOMETRY, *_LAYOUT, operator.getitem, float)
"""They compute nothing. `float` reads a number that Dynamo has passed in a tensor."""
_STAND_INS: dict[object, Any] = {aten.view.dtype: retyped, aten.view_as_real.default: as_pairs}


def build_program(
    module: GraphModule, name: str, input_names: Mapping[Node, str], autotune: bool
) -> SplitGraph:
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
        self._device, self._opaque = own_device(module.graph), opaque(module.graph)
        self._arithmetic = set() if self._device.type == "cpu" else number_arithmetic(module.graph)
        self._repeatable: set[Node] = set()
        self._open: Fusion | None = None
        self._origins: dict[sympy.Expr, list[tuple[Node, int | None]]] = defaultdict(list)
        self._printer = ArgumentPrinter(_variable)
        self._steps: list[FusionCall | Statement] = []
        self._parts: list[Part] = []
        self._fallbacks: list[LeftToATen] = []
        self._runs_ops = False
        """Whether Python does more than work out numbers."""

    def visit(self, node: Node) -> None:
        if node in self._done or node.op == "output":
            return
        scatters = str(node.target).endswith("_scatter.default")
        if aot.is_whole_storage(node) or (scatters and node.args[0] in self._unsized):
            self._unsized.add(node)
        if node.op == "placeholder":
            self._note_origins(node)
        elif node.op == "get_attr":
            constant = operator.attrgetter(str(node.target))(self._module)
            if isinstance(constant, torch.Tensor):
                node.meta.setdefault("val", constant)
            self._assign(node, self._printer.constant(constant), removable=True)
        elif node in self._arithmetic and not self._reads_open_fusion(node):
            # The kernels that read it compute it again, so Python does only if it is an output.
            call = self._printer.call(node.target, node.args, node.kwargs)
            self._assign(node, call, removable=True)
            self._repeatable.add(node)
        elif node.target not in _CHECKED_BY_TRACING:
            try:
                self._fuse(node)
            except Unsupported as reason:
                self._run_in_python(node, str(reason))
        self._done.add(node)

    def finish(self, autotune: bool) -> SplitGraph:
        self._close()
        graph = self._module.graph
        output = graph.output_node()
        reads = tuple(map(_variable, output.all_input_nodes))
        result = Statement(self._printer.argument(list(output.args[0])), reads, (), False)  # type: ignore[arg-type]
        parameters = [_variable(node) for node in graph.nodes if node.op == "placeholder"]
        source = write_source(parameters, self._steps, result)
        code = Snippet(source, self._printer.constants, self._name)
        is_one = len(self._parts) == 1 and not self._runs_ops
        return SplitGraph(code, tuple(self._parts), tuple(self._fallbacks), autotune, is_one)

    def _reads_open_fusion(self, node: Node) -> bool:
        return self._open is not None and any(x in self._open.defined for x in node.all_input_nodes)

    def _fuse(self, node: Node) -> None:
        if is_arithmetic(node.target) or node.target in (*_GEOMETRY, aten._assert_scalar.default):
            if self._open is None or not self._reads_open_fusion(node):
                raise Unsupported("it needs no tensor")
            self._open.ops.recorder.source = source_of(node)
            if node.target is aten._assert_scalar.default:
                self._open.add_requirement(node)
            else:
                self._open.add_lowered(node)
            return
        fusion = self._fusion_for(node)
        fusion.ops.recorder.source = source_of(node)
        if write := written(node):
            fusion.add_write(node, *write)
            return
        try:
            self._lower(fusion, node)
        except (Unsupported, DefinitionError) as reason:
            if not can_be_call(node.target):
                raise Unsupported(str(reason)) from None
            fusion.add_call(node, node.target, pure=not has_effects(node))
            if not (is_library_call(node.target) or is_key_draw(node.target, node.args)):
                self._count(node, str(reason))
        self._done.update(pick for pick, _ in picks(node))

    def _lower(self, fusion: Fusion, node: Node) -> None:
        if node.target in STRIDED:
            with fusion.ops.recorder.on(fusion.device_of(node)):
                fusion.define(node, STRIDED[node.target](fusion, node, self._escaping))
        else:
            fusion.add_lowered(node)

    def _fusion_for(self, node: Node) -> Fusion:
        if not schemas.is_op(node.target):
            raise Unsupported("it is not an ATen op")
        if not self._unsized.isdisjoint(node.all_input_nodes):
            raise Unsupported("it works on the memory of inputs that overlap")
        model = example(node)
        if isinstance(model, list | tuple) and len(picks(node)) < len(node.users):
            raise Unsupported("its results are used as a list")
        if not all(isinstance(example(x), (torch.Tensor, *NUMBERS)) for x in node.all_input_nodes):
            raise Unsupported("an operand is neither a tensor nor a number")
        seeds = opaque_results(node.target)
        results = [x for n, x in enumerate(model) if n not in seeds] if seeds else model
        operands = [example(x) for x in node.all_input_nodes if x not in self._opaque]
        tensors = [*tensors_in(operands), *tensors_in(() if node in self._opaque else results)]
        if not all(map(is_plain, tensors)):
            raise Unsupported("kernels cannot hold a tensor of this type, layout or device")
        if not tensors and node not in self._opaque:
            raise Unsupported("it needs no tensor")
        self._open = self._open or Fusion(
            self._device, self._input_names, self._origins, self._opaque, self._repeatable
        )
        return self._open

    def _run_in_python(self, node: Node, reason: str) -> None:
        """An op with no effects and no operand in an open fusion just runs ahead of it."""
        asserts = node.target is aten._assert_scalar.default
        ordered = has_effects(node) and not asserts
        splits = self._open is not None if ordered else self._reads_open_fusion(node)
        if splits:
            self._close()
        self._runs_ops |= not (asserts or is_arithmetic(node.target) or node.target in _FREE)
        target = _STAND_INS.get(node.target, node.target)
        call = self._printer.call(target, node.args, node.kwargs)
        self._assign(node, call, removable=is_arithmetic(node.target) or node.target in _GEOMETRY)
        for pick, position in picks(node):
            self._assign(pick, f"{_variable(node)}[{position}]", removable=True)
            self._done.add(pick)
        if viewed(node) is not None:  # it moves no data, so it costs only if it splits a fusion
            costs = splits and any(user.op != "output" for user in node.users)
        else:
            has_tensors = bool([*tensors_in(example(node)), *_operand_tensors(node)])
            costs = has_tensors and node.target not in _FREE
        if costs and (splits or not is_library_call(node.target)):
            self._count(node, reason)

    def _assign(self, node: Node, expression: str, removable: bool) -> None:
        reads = tuple(map(_variable, node.all_input_nodes))
        self._steps.append(Statement(expression, reads, (_variable(node),), removable))
        if not is_arithmetic(node.target):
            self._note_origins(node)

    def _note_origins(self, node: Node) -> None:
        model = example(node)
        if isinstance(model, torch.SymInt):
            self._origins[symbols.expression(model)].append((node, None))
        elif isinstance(model, torch.Tensor) and is_plain(model) and node.op == "placeholder":
            for axis, size in enumerate(() if node in self._unsized else model.shape):
                if isinstance(size, torch.SymInt):
                    self._origins[symbols.expression(size)].append((node, axis))

    def _count(self, node: Node, reason: str) -> None:
        log.info("%s is left to ATen, since %s\n  %s", node.target, reason, source_of(node))
        self._fallbacks.append(LeftToATen(str(node.target), reason, source_of(node), self._name))

    def _close(self) -> None:
        fusion, self._open = self._open, None
        if fusion is None:
            return
        recorder = fusion.ops.recorder
        outputs: list[Node] = []
        aliases: list[Statement] = []
        for node, value in fusion.defined.items():
            if all(user in self._done for user in node.users):
                continue
            if node in fusion.writes and node not in self._escaping:
                target = _variable(fusion.writes[node])
                aliases.append(Statement(target, (target,), (_variable(node),), True))
            elif isinstance(value, GraphValue):
                recorder.output(value)
                outputs.append(node)
            else:
                aliases.append(Statement(repr(value), (), (_variable(node),), True))
        graph = recorder.finish()
        if outputs or graph.writes or any(n.op in ("call", "require") for n in graph.nodes):
            reads = [_variable(node) for node in fusion.inputs]
            number = len(self._parts)
            self._steps.append(FusionCall(number, tuple(reads), tuple(map(_variable, outputs))))
            name = f"{self._name}, part {number + 1}" if number else self._name
            traced = tuple(shaped(example(node)) for node in fusion.inputs)
            self._parts.append(Part(graph, name, self._device, traced))
        self._steps += aliases


def _variable(node: Node) -> str:
    """FX's names are unique identifiers. The prefix keeps them apart from the program's own."""
    return f"v_{node.name}"


def _operand_tensors(node: Node) -> list[torch.Tensor]:
    return [x for operand in node.all_input_nodes for x in tensors_in(example(operand))]
