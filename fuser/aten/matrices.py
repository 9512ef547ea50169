"""Matrix products, which the plan hands to the library."""

from typing import Any

from fuser.aten.table import Unsupported, lowers
from fuser.definition.ops import Ops
from fuser.definition.values import Number, Tensor

lowers("mm", "bmm", "mv", "dot")(Ops.matmul)


@lowers("addmm")
def _addmm(ops: Ops, bias: Tensor, a: Tensor, b: Tensor, **scales: Number) -> Any:
    if not all(isinstance(scale, int | float) and scale == 1 for scale in scales.values()):
        raise Unsupported("the library scales a product for free")
    return ops.addmm(bias, a, b)
