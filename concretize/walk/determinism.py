"""`torch.use_deterministic_algorithms`. A GPU's scatter writes in no fixed order, so while that
setting is on it is left to ATen, which sorts the indices first."""

from collections.abc import Callable, Sequence

import torch

from concretize.concrete.attributes import Returned
from concretize.concrete.key import Kind
from concretize.concrete.layout import Order
from concretize.graph.attributes import Called
from concretize.graph.calls import PythonCall
from concretize.symbolic.conditions import eq, ne
from concretize.symbolic.poly import ONE
from concretize.symbolic.symbols import Definition
from concretize.walk.state import Tensor, Walk

SETTING = "torch.are_deterministic_algorithms_enabled()"


def needs_order(walk: Walk, values: Tensor, indices: Sequence[Tensor], accumulate: bool) -> bool:
    """Whether the order of these writes could show, and the user has asked that it not vary."""
    device = walk.dynamic.nodes[walk.position].device or walk.own_device
    on_gpu = isinstance(device, torch.device) and device.type == "cuda"
    one_write = all(extent == ONE for index in indices for extent in index.shape)
    commutes = accumulate and not values.dtype.is_floating_point
    if not on_gpu or values.is_empty or one_write or commutes:
        return False
    enabled = torch.are_deterministic_algorithms_enabled()
    flag = walk.symbols.define(Definition("deterministic"), enabled, SETTING)
    walk.record(
        Kind.DETERMINISM, None, "on" if enabled else "off", [(ne if enabled else eq)(flag, 0)]
    )
    return enabled


def in_order(
    walk: Walk, function: Callable[..., torch.Tensor], operands: Sequence[Tensor], order: Order
) -> Tensor:
    """A call whose result is like its first operand."""
    x, name = operands[0], walk.dynamic.nodes[walk.position].op
    call = PythonCall(f"deterministic {name}", lambda *given: [function(*given)])
    node = walk.fresh(
        "call", [operand.node for operand in operands], x.dtype, (), attrs=Called(call)
    )
    return walk.fresh("result", [node.node], x.dtype, x.shape, order, Returned(0))


def index_put(
    axes: tuple[int, ...],
    wraps: bool,
    accumulate: bool,
    x: torch.Tensor,
    values: torch.Tensor,
    *indices: torch.Tensor,
) -> torch.Tensor:
    by_axis = dict(zip(axes, indices))
    if not wraps:  # ATen wraps, so a negative index is moved out of range
        by_axis = {a: index.where(index >= 0, x.size(a)) for a, index in by_axis.items()}
    listed = [by_axis.get(axis) for axis in range(axes[-1] + 1)]
    result: torch.Tensor = torch.ops.aten.index_put(x, listed, values, accumulate)
    return result


def scatter(
    axis: int, accumulate: bool, x: torch.Tensor, values: torch.Tensor, index: torch.Tensor
) -> torch.Tensor:
    return (x.scatter_add if accumulate else x.scatter)(axis, index.long(), values)
