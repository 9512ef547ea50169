"""pow, hypot and fmod."""

import math

from codegen.cpu.math.coefficients import LOG2_RATIO_SHORT
from codegen.cpu.math.exponential import exp2_short, exp_of_pair
from codegen.cpu.math.formula import Formula, fma, polynomial
from codegen.cpu.math.libm import libm_where
from codegen.cpu.math.logarithm import log_as_pair, reduce, with_special_values

_LARGEST_EXPONENT = 12
"""A larger one would bring the error of even a pair into the last bit."""


def _is_whole(x: Formula) -> Formula:
    return x.intrinsic("trunc").equals(x)


def _power_of_float32(size: Formula, y: Formula) -> Formula:
    """y magnifies the error of the logarithm, so both steps run in float64."""
    k, u = reduce(size)
    u = u.widen()
    s = u / (u + 2)
    log2 = fma(polynomial(s * s, LOG2_RATIO_SHORT), s, with_special_values(size, k).widen())
    return exp2_short(log2 * y.widen()).narrow()


def _power_of_float64(size: Formula, y: Formula) -> Formula:
    """The logarithm and its product with y are each a pair of numbers."""
    high, low = log_as_pair(size)
    product = y * high
    result = exp_of_pair(product, fma(y, low, fma(y, high, -product)))
    is_plain = (abs(y) < _LARGEST_EXPONENT) & (abs(product) < 700)
    is_zero = size.equals(0) & (y > 0)
    return libm_where((is_plain | is_zero) ^ 1, "pow", [size, y], result.where(is_zero, 0))


def power(x: Formula, y: Formula) -> Formula:
    size = abs(x)
    result = (_power_of_float32 if x.element == "float" else _power_of_float64)(size, y)
    whole, even = _is_whole(y), _is_whole(y * 0.5)
    result = result.where(whole & (even ^ 1), result.with_sign_of(x))
    result = result.where((x < 0) & (x > -math.inf) & (whole ^ 1), math.nan)
    return result.where(y.equals(0) | x.equals(1) | size.equals(1) & whole & even, 1)


def _norm(a: Formula, b: Formula) -> Formula:
    return fma(a, a, b * b).intrinsic("sqrt")


def hypot(x: Formula, y: Formula) -> Formula:
    if x.element == "float":
        result = _norm(x.widen(), y.widen()).narrow()
    else:
        size = abs(x) + abs(y)
        scale = x.either(size > 2.0**400, 2.0**-800, 1).where(size < 2.0**-400, 2.0**800)
        result = _norm(x * scale, y * scale) / scale
    return result.where(abs(x).equals(math.inf) | abs(y).equals(math.inf), math.inf)


def fmod(x: Formula, y: Formula) -> Formula:
    """With FMA the remainder is exact, as long as the quotient is off by one at most."""
    a, b = abs(x), abs(y)
    quotient = (a / b).intrinsic("trunc")
    rest = fma(-quotient, b, a)
    result = rest.where(rest < 0, rest + b).with_sign_of(x)
    hard = (quotient > 2.0**x.format.fraction) | b.equals(math.inf)
    return libm_where(hard, "fmod", [x, y], result)
