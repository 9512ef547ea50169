"""Matrix products. The plan generates each, or hands it to the library."""

import re

from fuser.aten.table import Unsupported, lowers
from fuser.builder.ops import Ops
from fuser.builder.values import Number, Tensor

_LIBRARY = re.compile(
    r"aten\.(_?(add|badd|scaled_|int_|grouped_)?b?m[mv](_v2|_activation)?|v?dot"
    r"|\w*(convolution|conv_|scaled_dot_product|_attention_(forward|backward))\w*)\."
)


def is_library_call(target: object) -> bool:
    """Matmul, convolution or attention, forward or backward."""
    return bool(_LIBRARY.match(str(target)))


lowers("mm", "bmm", "mv", "dot")(Ops.matmul)


@lowers("addmm")
def _addmm(ops: Ops, bias: Tensor, a: Tensor, b: Tensor, **scales: Number) -> Tensor:
    if not all(isinstance(scale, int | float) and scale == 1 for scale in scales.values()):
        raise Unsupported("the library scales a product for free")
    return ops.addmm(bias, a, b)
