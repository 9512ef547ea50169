"""Exponentials: x = n log(2) + r, so exp(x) = 2^n exp(r), with a polynomial for exp(r)."""

import math

from codegen.cpu.math.coefficients import EXP, EXP2, EXP2_SHORT, EXPM1, LN_2
from codegen.cpu.math.formula import Formula, fma, keep_tiny, polynomial

_LN_2 = math.log(2)
_TAYLOR_FROM_CUBE = {"double": [1 / math.factorial(n) for n in range(3, 15)]}


def reduce(x: Formula, offset: int = 0, precise: bool = True) -> tuple[Formula, Formula]:
    """Returns 2^(n + offset), which wraps outside the normal range, and r."""
    rounder = x.format.rounder + x.format.bias + offset
    shifted = fma(x, 1 / _LN_2, rounder)
    n = shifted - rounder
    # The first part is short, so its product with n is exact even without FMA.
    for part in LN_2[x.element] if precise else (_LN_2,):
        x = fma(n, -part, x)
    return _power_of_two(shifted), x


def exp_reduced(r: Formula) -> Formula:
    return fma(fma(polynomial(r, EXP), r, 1), r, 1)


def expm1_reduced(r: Formula) -> Formula:
    return fma(polynomial(r, EXPM1), r * r, r)


def exp_of_pair(x: Formula, rest: Formula) -> Formula:
    """On float64, with FMA: exp(x + rest) for a tiny `rest` and a normal result. It is all but
    correctly rounded, so a result that a float64 can hold is exact."""
    rounder, (high, low) = x.format.rounder + x.format.bias, LN_2[x.element]
    shifted = fma(x, 1 / _LN_2, rounder)
    n = shifted - rounder
    r, rest = fma(n, -high, x), fma(n, -low, rest)
    linear, half_square = r + 1, r * r * 0.5
    large = linear + half_square
    lost = ((1 - linear) + r) + ((linear - large) + half_square) + fma(r * 0.5, r, -half_square)
    small = fma(polynomial(r, _TAYLOR_FROM_CUBE) * r, r * r, lost)
    return (large + fma(large + small, rest, small)) * _power_of_two(shifted)


def _power_of_two(shifted: Formula) -> Formula:
    return (shifted.bitcast() << shifted.format.fraction).bitcast()


def _clamp(x: Formula, unit: float) -> Formula:
    """Limits n to the range of `_scale`, whose ends give 0 and infinity."""
    fraction, bias = x.format
    return x.at_least(-(bias + fraction + 1) * unit).at_most((bias + 1.25) * unit)


def _scale(value: Formula, power: Formula, x: Formula) -> Formula:
    """value * 2^n, given the wrapped `power` 2^(n + bias).

    It takes two factors to reach both the subnormals and infinity. At the lowest n the second is
    exactly 0, so masked-out inputs do not underflow, which is slow on many CPUs.
    """
    first = x.either(x.signbit(), 2.0 ** -(x.format.fraction + 1), 2)
    second = (power.bitcast() - first.bitcast()).bitcast()
    return value * first * second


def exp(x: Formula) -> Formula:
    x = _clamp(x, _LN_2)
    power, r = reduce(x, x.format.bias)
    return _scale(exp_reduced(r), power, x)


def _reduce_base_2(x: Formula, offset: int = 0) -> tuple[Formula, Formula]:
    rounder = x.format.rounder + x.format.bias + offset
    shifted = x + rounder
    return _power_of_two(shifted), x - (shifted - rounder)


def exp2(x: Formula) -> Formula:
    x = _clamp(x, 1)
    power, r = _reduce_base_2(x, x.format.bias)
    return _scale(fma(polynomial(r, EXP2), r, 1), power, x)


def exp2_short(x: Formula) -> Formula:
    """2^x in float64, but only to the range and precision that a float32 result needs."""
    power, r = _reduce_base_2(x.at_least(-200).at_most(200))
    return fma(polynomial(r, EXP2_SHORT), r, 1) * power


def expm1(x: Formula) -> Formula:
    fraction, bias = x.format
    # Half the result is computed, since 2^n itself may overflow.
    half, r = reduce(x.at_least(-fraction).at_most((bias + 1.25) * _LN_2), -1)
    result = fma(expm1_reduced(r), half, half - 0.5)
    return keep_tiny(x, result + result)
