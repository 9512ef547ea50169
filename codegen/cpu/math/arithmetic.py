"""pow, hypot and fmod."""

import math

from codegen.cpu.math.coefficients import LOG2_RATIO_SHORT
from codegen.cpu.math.exponential import exp2_short
from codegen.cpu.math.formula import Formula, fma, polynomial
from codegen.cpu.math.libm import libm_where
from codegen.cpu.math.logarithm import reduce, with_special_values


def _is_whole(x: Formula) -> Formula:
    return x.intrinsic("trunc").equals(x)


def power(x: Formula, y: Formula) -> Formula:
    """On float32 only: y magnifies the error of log(x), so both steps run in float64."""
    size = abs(x)
    k, u = reduce(size)
    u = u.widen()
    s = u / (u + 2)
    log2 = fma(polynomial(s * s, LOG2_RATIO_SHORT), s, with_special_values(size, k).widen())
    result = exp2_short(log2 * y.widen()).narrow()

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
