"""Math functions for CPU kernels. `docs/math.md` has their accuracy."""

from collections.abc import Sequence

from codegen.cpu.llvm import Function, Value
from codegen.cpu.math.integer import integer_pow
from codegen.cpu.math.libm import LIBM_SYMBOLS, call_libm

__all__ = ["LIBM_SYMBOLS", "call_math"]


def call_math(f: Function, name: str, args: Sequence[Value]) -> Value:
    """Emits one of `MATH_FUNCTIONS` on operands of one type. It may start new basic blocks."""
    if not args[0].is_float:
        assert name == "pow", name
        return integer_pow(f, *args)
    return call_libm(f, name, args)
