"""The lowerings of ATen ops onto `fd.ops`, which `torch.compile` and `fuser.jit` share."""

from fuser.aten import (  # noqa: F401  (each adds its rows to the table)
    activations,
    attention,
    composites,
    creation,
    draws,
    from_data,
    group_norm,
    indexing,
    interpolation,
    losses,
    matrices,
    movement,
    normalization,
    padding,
    patches,
    pointwise,
    pooling,
    ragged,
    reductions,
)
from fuser.aten.table import LOWERINGS, Decide, Unsupported, lower

__all__ = ["LOWERINGS", "Decide", "Unsupported", "lower"]
