"""The length of a slice as one opaque SymPy function.

Written with `min` and `max`, one length takes SymPy about a second to reason about, and nests of
them far longer. A function that it cannot see into costs nothing, and is as exact.
"""

from functools import partial
from typing import Any

import sympy
import torch

from fuser.torch_private.compiler.optional import find
from fuser.torch_private.compiler.symbols import expression, hint

Index = int | torch.SymInt
MORE_TRACES = "slices will be traced more often"
_NAME = "fuser_slice_length"


class SliceLength(sympy.Function):  # type: ignore[misc]
    """`len(range(extent)[start:stop])`"""

    nargs = (3,)
    is_integer = True
    is_nonnegative = True
    _torch_handler_name = _NAME

    @classmethod
    def eval(cls, start: sympy.Expr, stop: sympy.Expr, extent: sympy.Expr) -> sympy.Expr | None:
        if start == stop or stop == 0 or extent == 0:
            return sympy.S.Zero
        if start.is_Integer and stop.is_Integer and extent.is_Integer:
            return sympy.Integer(slice_length(int(start), int(stop), int(extent)))
        return None


def slice_length(start: Index, stop: Index, extent: Index) -> Any:
    """Guards call this with ints on each call, and with symbolic ints on a hit of the cache."""
    if type(start) is type(stop) is type(extent) is int:
        return len(range(extent)[start:stop])
    operands = (start, stop, extent)
    node = next(x.node for x in operands if isinstance(x, torch.SymInt))
    length = SliceLength(*map(expression, operands))
    if length.is_Integer:
        return int(length)
    hints = list(map(hint, operands))
    traced = None if None in hints else slice_length(*hints)
    return torch.SymInt(type(node)(length, node.shape_env, int, traced))


def _range_of_length(ranges: Any, start: object, stop: object, extent: Any) -> object:
    return ranges(0, max(ranges.wrap(extent).upper, 0))


def _written_out(start: object, stop: object, extent: object) -> object:
    """For the passes that turn an expression back into FX nodes."""

    def position(bound: Any) -> Any:
        negative = torch.sym_min(torch.sym_max(-bound, 0), 1)
        return torch.sym_min(torch.sym_max(bound + negative * extent, 0), extent)

    return torch.sym_max(position(stop) - position(start), 0)


def teach_slice_length() -> bool:
    """Adds the function to torch's evaluators, and says whether this torch has them all."""
    names = find("torch.fx.experimental.symbolic_shapes:SYMPY_INTERP", MORE_TRACES)
    ranges = find("torch.utils._sympy.value_ranges:ValueRanges", MORE_TRACES)
    bounds = find("torch.utils._sympy.value_ranges:SymPyValueRangeAnalysis", MORE_TRACES)
    graphs = find("torch.utils._sympy.reference:PythonReferenceAnalysis", MORE_TRACES)
    if None in (names, ranges, bounds, graphs):
        return False
    names[SliceLength.__name__] = slice_length
    setattr(bounds, _NAME, staticmethod(partial(_range_of_length, ranges)))
    setattr(graphs, _NAME, staticmethod(_written_out))
    return True
