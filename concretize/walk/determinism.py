"""`torch.use_deterministic_algorithms`. A GPU's scatter writes in no fixed order, so while that
setting is on it is left to ATen, which sorts the indices first."""

from collections.abc import Sequence

import torch

from concretize.concrete.attributes import Returned
from concretize.concrete.key import Kind
from concretize.concrete.layout import Order
from concretize.graph.attributes import Called
from concretize.graph.calls import LibraryCall, Slot
from concretize.symbolic.conditions import Clause, eq, ne
from concretize.symbolic.poly import ONE
from concretize.symbolic.symbols import Definition, Symbols
from concretize.walk.state import Tensor, Walk

SETTING = "torch.are_deterministic_algorithms_enabled()"


def setting_now(symbols: Symbols) -> tuple[str, Clause]:
    """Its outcome as a field, and the test that it still is."""
    enabled = torch.are_deterministic_algorithms_enabled()
    flag = symbols.define(Definition("deterministic"), enabled, SETTING)
    return ("on", ne(flag, 0)) if enabled else ("off", eq(flag, 0))


def needs_order(walk: Walk, values: Tensor, indices: Sequence[Tensor], accumulate: bool) -> bool:
    """Whether the order of these writes could show, and the user has asked that it not vary."""
    device = walk.dynamic.nodes[walk.position].device or walk.own_device
    on_gpu = isinstance(device, torch.device) and device.type == "cuda"
    one_write = all(extent == ONE for index in indices for extent in index.shape)
    commutes = accumulate and not values.dtype.is_floating_point
    if not on_gpu or values.is_empty or one_write or commutes:
        return False
    outcome, holds = setting_now(walk.symbols)
    walk.record(Kind.DETERMINISM, None, outcome, [holds])
    return outcome == "on"


def in_order(walk: Walk, call: LibraryCall, operands: Sequence[Tensor], order: Order) -> Tensor:
    """A call whose result is like its first operand."""
    x = operands[0]
    nodes = [operand.node for operand in operands]
    node = walk.fresh("call", nodes, x.dtype, (), attrs=Called(call))
    return walk.fresh("result", [node.node], x.dtype, x.shape, order, Returned(0))


def index_put(axes: tuple[int, ...], wraps: bool, accumulate: bool) -> LibraryCall:
    """Of (x, values, *indices)."""
    checks = () if wraps else ("never_negative",)
    slots = {axis: Slot(operand, checks) for operand, axis in enumerate(axes, 2)}
    indices = tuple(slots.get(axis) for axis in range(axes[-1] + 1))
    return LibraryCall("aten.index_put.default", (Slot(0), indices, Slot(1), accumulate))


def scatter(axis: int, accumulate: bool, kind: str) -> LibraryCall:
    """Of (x, values, index)."""
    operands = Slot(0), axis, Slot(2, ("int64",)), Slot(1)
    if kind != "sum":
        return LibraryCall("aten.scatter_reduce.two", (*operands, kind))
    name = "aten.scatter_add.default" if accumulate else "aten.scatter.src"
    return LibraryCall(name, operands)
