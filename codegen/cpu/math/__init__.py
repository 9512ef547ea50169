"""Math functions for CPU kernels. `docs/math.md` has their accuracy."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from codegen.cpu.llvm import Function, Register
from codegen.cpu.math import (
    arithmetic,
    error_function,
    exponential,
    gamma,
    hyperbolic,
    inverse_trigonometric,
    logarithm,
    trigonometric,
)
from codegen.cpu.math.formula import Formula
from codegen.cpu.math.integer import integer_pow
from codegen.cpu.math.libm import LIBM_SYMBOLS, call_libm

__all__ = ["LIBM_SYMBOLS", "call_math", "is_inlined"]


class _Inline(NamedTuple):
    emit: Callable[..., Formula]
    float32_only: bool = False
    needs_fma: bool = False
    also_float64_with_fma: bool = False


_INLINE = {
    "exp": _Inline(exponential.exp),
    "exp2": _Inline(exponential.exp2),
    "expm1": _Inline(exponential.expm1),
    "log": _Inline(logarithm.log),
    "log2": _Inline(logarithm.log2),
    "log10": _Inline(logarithm.log10),
    "log1p": _Inline(logarithm.log1p),
    "sinh": _Inline(hyperbolic.sinh),
    "cosh": _Inline(hyperbolic.cosh),
    "tanh": _Inline(hyperbolic.tanh),
    "asinh": _Inline(hyperbolic.asinh),
    "acosh": _Inline(hyperbolic.acosh),
    "atanh": _Inline(hyperbolic.atanh),
    "sin": _Inline(trigonometric.sin, needs_fma=True),
    "cos": _Inline(trigonometric.cos, needs_fma=True),
    "tan": _Inline(trigonometric.tan, needs_fma=True),
    "asin": _Inline(inverse_trigonometric.asin),
    "acos": _Inline(inverse_trigonometric.acos),
    "atan": _Inline(inverse_trigonometric.atan),
    "atan2": _Inline(inverse_trigonometric.atan2),
    "erf": _Inline(error_function.erf),
    "erfc": _Inline(error_function.erfc, float32_only=True),
    "lgamma": _Inline(gamma.lgamma, float32_only=True),
    "pow": _Inline(arithmetic.power, float32_only=True, also_float64_with_fma=True),
    "hypot": _Inline(arithmetic.hypot),
    "fmod": _Inline(arithmetic.fmod, needs_fma=True),
}


def is_inlined(name: str, element: str, features: frozenset[str]) -> bool:
    """Whether a float function is vector code, rather than a libm call for each lane."""
    row, has_fma = _INLINE.get(name), "fma" in features or "neon" in features
    if row and row.float32_only and element != "float":
        return row.also_float64_with_fma and has_fma
    return row is not None and (has_fma or not row.needs_fma)


def call_math(f: Function, name: str, args: Sequence[Register]) -> Register:
    """Emits one of `MATH_FUNCTIONS` on operands of one type. It may start new basic blocks."""
    if not args[0].is_float:
        assert name == "pow", name
        return integer_pow(f, *args)
    if is_inlined(name, args[0].element, f.features):
        return _INLINE[name].emit(*(Formula(f, arg) for arg in args)).value
    return call_libm(f, name, args)
