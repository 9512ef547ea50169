"""How many lanes a kernel's vectors have."""

from collections.abc import Iterable

from codegen.cpu.reuse import cost_of
from codegen.kernel.analysis import Analysis, Stride
from codegen.kernel.ir import Type

_WIDE = (Type.FLOAT64, Type.INT64)
_BYTES = (Type.BOOL, Type.UINT8, Type.INT8)
_LONG_CHAIN, _MOST_DOUBLED = 8, 120


def width_of(analysis: Analysis, features: frozenset[str]) -> int:
    """Enough to fill two registers of AVX2 with float32, or one with bytes."""
    body = analysis.kernel.body
    types = [instr.type for instr, axes in zip(body, analysis.axes) if axes]
    if analysis.kernel.is_flat and all(type in _BYTES or type is Type.INDEX for type in types):
        return 32
    is_wide = sum(type in _WIDE for type in types) * 3 > len(types)
    return 8 if is_wide and "avx512f" not in features else 16


def doubled(analysis: Analysis, features: frozenset[str], needed: Iterable[int], axis: int) -> bool:
    """Whether a loop that computes these should take two vectors at a time. With AVX-512 a vector
    is one register, so a long formula would be one chain of instructions that wait for each other.
    Its masks also make a tail of any length cheap."""
    body = analysis.kernel.body
    moving = [position for position in needed if analysis.varies(position, axis)]
    accesses = (position for position in moving if body[position].op in ("load", "store"))
    if "avx512bw" not in features or not analysis.kernel.is_flat:
        return False
    if any(analysis.stride(access, axis) is not Stride.UNIT for access in accesses):
        return False
    is_narrow = all(body[position].type not in _WIDE for position in moving)
    return is_narrow and _LONG_CHAIN <= sum(cost_of(body[p]) for p in moving) <= _MOST_DOUBLED
