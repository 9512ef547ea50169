"""Ops with no lowering stay inside the fusion, as calls to ATen."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from concretize.graph.calls import TensorLiteral
from concretize.graph.ir import OPAQUE
from fuser.aten import library
from fuser.aten.complexes import VIEWS_OF_PAIRS
from fuser.aten.devices import Devices, opaque_results
from fuser.aten.draws import is_key_draw
from fuser.aten.matrices import is_library_call
from fuser.builder.ops import Ops
from fuser.builder.values import Integer, Tensor
from fuser.events.bus import emit
from fuser.events.notices import LeftToATen
from fuser.torch_private import modes, pytree
from fuser.torch_private.schemas import OpOverload, schema_of
from fuser.tracing.call_results import CallResults, order_of
from fuser.tracing.layouts import Layouts
from fuser.tracing.sizes import Sizes


class Results(NamedTuple):
    returned: Any
    """As the op returns them, with values of the graph for its tensors and symbolic sizes."""
    written: list[Tensor]
    """The new value of each tensor that the op changes."""


def _layouts_for(op: OpOverload, channels_last: bool) -> library.Prepare:
    """A composite op takes a traced tensor for contiguous, and so leaves out the copy that its
    kernel counts on. The call makes it instead."""
    schema = schema_of(op)
    # The order of random numbers follows the real layout.
    takes_strides = is_library_call(op) or library.is_random(op)
    is_attention = "attention" in op.name() and not schema.composite
    pads_mask = is_attention and "efficient" in op.name()

    def prepare(name: str, x: Tensor) -> tuple[str, ...]:
        if op is torch.ops.aten.view_as_real_copy.default:
            return "unconjugated", "contiguous"
        if not takes_strides:
            return ("channels_last" if channels_last and name == schema.names[0] else "contiguous",)
        rows = ("dense_rows",) if is_attention and x.ndim == 4 else ()
        return (*rows, "aligned_rows") if pads_mask and name == "attn_bias" else rows

    return prepare


class Calls(Devices):
    def __init__(self, ops: Ops, sizes: Sizes, layouts: Layouts, device: torch.device) -> None:
        super().__init__(ops, device)
        self._recorder, self._sizes = ops.recorder, sizes
        self._results = CallResults(ops.recorder, sizes, layouts)
        self._constants: dict[int, tuple[TensorLiteral, tuple[int, ...]]] = {}
        """By node, each with the order of its axes in memory."""
        self.seeds: set[int] = set()
        """The default generator's seed at each random op."""

    def constant(self, tensor: torch.Tensor) -> Tensor:
        """A tensor that the function makes from Python data."""
        if not tensor.ndim and not tensor.is_complex():
            with self._recorder.on(self.in_graph(tensor.device)):
                return self._ops.full([], tensor.item(), tensor.dtype)
        with modes.untraced():
            return self._literal(TensorLiteral.of(tensor), order_of(tensor.clone()))

    def _literal(self, literal: TensorLiteral, order: tuple[int, ...]) -> Tensor:
        invoked = library.invocation(torch.ops.aten.clone.default, [literal], {})
        declared = library.ExpectedTensor(
            literal.dtype, literal.shape, order, self.in_graph(literal.device)
        )
        value = library.add_result(
            self._recorder, library.add_call(self._recorder, invoked), 0, declared
        )
        self._constants[value.position] = literal, order
        return value

    def moved(self, x: Tensor, device: torch.device, non_blocking: bool = False) -> Tensor:
        """A constant is sent once, since each copy would wait for the GPU."""
        nodes, position = self._recorder.nodes, x.position
        while nodes[position].op == "slice" and len(nodes[position].args) == 1:  # an alias
            (position,) = nodes[position].args
        if position in self._constants and self.of(x) not in (device, torch.device("meta")):
            literal, order = self._constants[position]
            return self._literal(replace(literal, device=device), order)
        return super().moved(x, device, non_blocking)

    def add(
        self,
        op: OpOverload,
        args: Sequence[object],
        kwargs: dict[str, object],
        device: torch.device,
        strides: Sequence[Integer] = (),
    ) -> Results:
        """`strides`, if given, are those that the tensor which the op writes has in eager."""
        if torch.Tag.data_dependent_output in op.tags:
            raise self._recorder.refuse(
                f"jit cannot trace {op}: what it gives to Python depends on a tensor's data. "
                "Use `torch.where`, or compute it outside the function"
            )
        if kwargs.get("device"):  # "cuda" may mean another later
            kwargs = kwargs | {"device": device}
        example, shapes, channels_last = self._results.of(op, args, kwargs)
        leaves, structure = pytree.tree_flatten(example)
        if library.is_random(op):
            self.seeds.add(torch.initial_seed())
        pure = not library.is_random(op) and any(leaf is not None for leaf in leaves)
        prepare = _layouts_for(op, channels_last)
        invoked = library.invocation(op, args, kwargs, pure=pure, prepare=prepare, strides=strides)
        call = library.add_call(self._recorder, invoked)
        for position, (leaf, shape) in enumerate(zip(leaves, shapes)):
            placed = OPAQUE if position in opaque_results(op) else self.in_graph(device)
            if isinstance(leaf, torch.Tensor) and shape is None:
                with self._recorder.on(placed):
                    kind = position, leaf.dtype, leaf.ndim
                    leaves[position] = self._recorder.tensor("unsized", [call], *kind)
                self._recorder.read["unsized", call.position] = None
            elif isinstance(leaf, torch.Tensor):
                sizes = [self._sizes.operand(size) for size in shape]
                declared = library.ExpectedTensor(leaf.dtype, sizes, order_of(leaf), placed)
                leaves[position] = library.add_result(self._recorder, call, position, declared)
            elif leaf is not None:
                leaves[position] = self._sizes.operand(shape)
        if not (is_library_call(op) or is_key_draw(op, args) or op in VIEWS_OF_PAIRS):
            emit(
                LeftToATen(str(op), "no lowering of it takes these operands", self._recorder.line())
            )
        return Results(*pytree.tree_unflatten(leaves, structure))
