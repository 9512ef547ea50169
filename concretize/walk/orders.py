"""The memory order that eager gives to each kind of fresh result."""

from collections.abc import Sequence

from concretize.concrete.layout import Order, elementwise_order, row_major
from concretize.symbolic.poly import ONE, Shape
from concretize.walk.state import Tensor


def pointwise_order(shape: Shape, operands: Sequence[Tensor]) -> Order:
    rank = len(shape)
    if all(x.order == row_major(len(x.order)) for x in operands):
        return row_major(rank)
    moving = [[axis + rank - len(x.shape) for axis in x.moving_axes] for x in operands]
    return elementwise_order(shape, moving)


def preserved_order(x: Tensor) -> Order:
    return pointwise_order(x.shape, [x])


def suggested_order(operands: Sequence[Tensor]) -> Order:
    """Channels-last if every operand clearly is, and otherwise row-major."""
    rank = max(len(x.shape) for x in operands)
    channels_last = (0, *range(2, rank), 1)

    def is_channels_last(x: Tensor) -> bool:
        if x.is_empty:
            return False
        moving = x.moving_axes
        full_size = [axis for axis in channels_last if x.shape[axis] != ONE]
        return moving == full_size and moving != sorted(moving)

    return (
        channels_last
        if rank in (4, 5) and all(map(is_channels_last, operands))
        else row_major(rank)
    )
