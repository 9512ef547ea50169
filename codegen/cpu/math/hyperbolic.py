"""Hyperbolic functions and their inverses."""

import math

from codegen.cpu.math.coefficients import SINH, TANH
from codegen.cpu.math.exponential import exp_reduced, reduce
from codegen.cpu.math.formula import Formula, fma, keep_tiny, odd_series
from codegen.cpu.math.logarithm import log_of_sum


def _half_exp(size: Formula) -> Formula:
    """exp(size) / 2, which is finite a little further than exp(size)."""
    quarter, r = reduce(size.at_most((size.format.bias + 2.25) * math.log(2)), -2)
    result = exp_reduced(r) * quarter
    return result + result


def sinh(x: Formula) -> Formula:
    size = abs(x)
    half = _half_exp(size)
    return (half - 0.25 / half).where(size < 1, odd_series(size, SINH)).with_sign_of(x)


def cosh(x: Formula) -> Formula:
    half = _half_exp(abs(x))
    return half + 0.25 / half


def tanh(x: Formula) -> Formula:
    size = abs(x).at_most(20)
    power, r = reduce(size + size)
    far = 1 - 2 / fma(exp_reduced(r), power, 1)
    return far.where(size < 0.625, odd_series(size, TANH)).with_sign_of(x)


def _log1p_of_sum(a: Formula, b: Formula, huge: Formula | None = None) -> Formula:
    """log(1 + a + b), where a >= |b|, keeping both additions' errors. Doubles where `huge`."""
    inner = a + b
    total = inner + 1
    rest = (inner - (total - 1)) + (b - (inner - a))
    return log_of_sum(total, rest, None if huge is None else a.either(huge, 1, 0))


def _is_huge(x: Formula) -> Formula:
    """Whether sqrt(x^2 ± 1) is as good as x. The square may overflow there."""
    return x > 2.0**30


def asinh(x: Formula) -> Formula:
    size = abs(x)
    huge = _is_huge(size)
    excess = size * size / (fma(size, size, 1).intrinsic("sqrt") + 1)
    result = _log1p_of_sum(size, excess.where(huge, -1), huge)
    return keep_tiny(x, result.with_sign_of(x))


def acosh(x: Formula) -> Formula:
    huge = _is_huge(x)
    above = x - 1
    root = fma(above, above, above + above).intrinsic("sqrt")
    return _log1p_of_sum(root.where(huge, x), above.where(huge, -1), huge).where(x < 1, math.nan)


def atanh(x: Formula) -> Formula:
    size = abs(x)
    twice = size + size
    # (1 + x) / (1 - x) = 1 + 2x + 2x^2 / (1 - x), and the last term leads from x = 1/2 on.
    excess = twice * size / (1 - size)
    leads = size > 0.5
    result = _log1p_of_sum(twice.where(leads, excess), excess.where(leads, twice)) * 0.5
    return keep_tiny(x, result.where(size > 1, math.nan).with_sign_of(x))
