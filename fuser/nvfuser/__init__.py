"""nvFuser's Python API, with its names, argument orders and meanings, on top of `fd.ops`.

values       tensors and scalars, which unlike the builder's have nvFuser's types
promotion    the type that an op computes in
transcript   the calls so far, as source
base         what every op does with its operands and results
scalars      C's arithmetic on the host
pointwise, movement, reductions, draws, ops    the ops; `Ops` has them all
descriptors  `contiguity` and `stride_order`, from sizes and strides
tolerance    the comparison with outputs that the user gives
definition   `FusionDefinition`
"""

from fuser.definition.fusion import DataType
from fuser.nvfuser.definition import FusionDefinition
from fuser.nvfuser.descriptors import compute_tensor_descriptor
from fuser.nvfuser.values import TensorView, Val

__all__ = ["DataType", "FusionDefinition", "TensorView", "Val", "compute_tensor_descriptor"]
