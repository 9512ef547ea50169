"""Logarithms: x = 2^k (1 + u), so log(x) = k log(2) + log(1 + u), where |u| is under 0.42."""

import math
import struct

from codegen.cpu.math.coefficients import LN_2, LOG, LOG2_E, LOG10_2, LOG10_E, LOG_RATIO
from codegen.cpu.math.formula import Formula, fma, keep_tiny, polynomial


def _bits(number: float, element: str) -> int:
    return int.from_bytes(struct.pack(">f" if element == "float" else ">d", number))


def _reduce_normal(x: Formula) -> tuple[Formula, Formula]:
    fraction, bias = x.format
    lowest = _bits(math.sqrt(0.5), x.element)
    moved = x.bitcast() + (_bits(1, x.element) - lowest)
    significand = ((moved & (1 << fraction) - 1) + lowest).bitcast()
    # AVX2 cannot convert an int64, so the exponent goes into the low bits of a float.
    exponent = (moved >> fraction | _bits(x.format.rounder, x.element)).bitcast()
    return exponent - (x.format.rounder + bias), significand - 1


def reduce(x: Formula) -> tuple[Formula, Formula]:
    """Returns k and u, both exact, for a positive and finite x."""
    fraction, bias = x.format
    subnormal = x < 2.0 ** (1 - bias)
    k, u = _reduce_normal(x.where(subnormal, x * 2.0**fraction))
    return k - x.either(subnormal, fraction, 0), u


def _tail(u: Formula) -> Formula:
    """log(1 + u) - u."""
    if u.element == "float":
        return polynomial(u, LOG) * (u * u)
    # 1 + u = (1 + s) / (1 - s), and 2s = u - su.
    s = u / (u + 2)
    square = s * s
    return fma(polynomial(square, LOG_RATIO), square, -u) * s


def _natural(k: Formula, u: Formula, tail: Formula) -> Formula:
    high, low = LN_2[u.element]
    return fma(k, high, u + fma(k, low, tail))


def with_special_values(x: Formula, result: Formula) -> Formula:
    """Corrects a logarithm where x is not positive and finite."""
    result = result.where(x.compare("ueq", math.inf), x)
    return result.where(x.compare("ole", 0), x.either(x.equals(0), -math.inf, math.nan))


def log(x: Formula) -> Formula:
    k, u = reduce(x)
    return with_special_values(x, _natural(k, u, _tail(u)))


def log_as_pair(x: Formula) -> tuple[Formula, Formula]:
    """On float64, with FMA: the logarithm, and most of what its rounding lost."""
    k, u = reduce(x)
    below = u + 2
    s = u / below
    twice_lost = fma(-s, (2 - below) + u, fma(-s, below, u)) / (s + 1)
    square, (high, low) = s * s, LN_2[x.element]
    small = fma(polynomial(square, LOG_RATIO) * square, s, fma(k, low, twice_lost))
    large = fma(k, high, s + s)
    small += fma(k, high, -large) + (s + s)
    total = large + small
    return with_special_values(x, total), (large - total) + small


def log2(x: Formula) -> Formula:
    k, u = reduce(x)
    high, low = LOG2_E[x.element]
    return with_special_values(x, k + fma(u, high, fma(_tail(u), high, u * low)))


def log10(x: Formula) -> Formula:
    k, u = reduce(x)
    high, low = LOG10_E[x.element]
    two_high, two_low = LOG10_2[x.element]
    small = fma(_tail(u), high, fma(u, low, k * two_low))
    return with_special_values(x, fma(k, two_high, fma(u, high, small)))


def log_of_sum(x: Formula, rest: Formula, doublings: Formula | None = None) -> Formula:
    """log((x + rest) * 2^doublings), where `rest` is a rounding error and x is not subnormal."""
    k, u = _reduce_normal(x)
    if doublings is not None:
        k += doublings
    return with_special_values(x, _natural(k, u, _tail(u) + rest / x))


def log1p(x: Formula) -> Formula:
    total = x + 1
    return keep_tiny(x, log_of_sum(total, x - (total - 1)))
