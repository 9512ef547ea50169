"""sin, cos and tan: x = n pi/2 + r. The reduction is only accurate with FMA."""

import math
from typing import NamedTuple

from codegen.cpu.llvm import BITS
from codegen.cpu.math.coefficients import COS, HALF_PI, SIN, TAN
from codegen.cpu.math.formula import Formula, fma, keep_tiny, polynomial
from codegen.cpu.math.libm import libm_where

_LIMIT = {"float": 2.0**17, "double": 2.0**30}


class _Reduced(NamedTuple):
    quadrant: Formula
    """An integer whose low bits are those of n."""
    r: Formula
    rest: Formula
    """What r lacks."""

    def bit(self, position: int) -> Formula:
        """A bit of n, moved to the place of the sign."""
        return self.quadrant << BITS[self.quadrant.element] - 1 - position

    def is_odd(self) -> Formula:
        return self.bit(0).compare("slt", 0)


def _reduce(x: Formula, quarter_turns: int = 0) -> _Reduced:
    first, second, third = HALF_PI[x.element]
    rounder = x.format.rounder + quarter_turns
    shifted = fma(x, 2 / math.pi, rounder)
    n = shifted - rounder
    coarse = fma(n, -first, x)
    product = n * second
    r = coarse - product
    rest = (coarse - r - product) - fma(n, second, -product)
    return _Reduced(shifted.bitcast(), r, fma(n, -third, rest))


def _sine(x: Formula, quarter_turns: int) -> Formula:
    reduced = _reduce(x, quarter_turns)
    _, r, rest = reduced
    square = r * r
    sine = r + fma(polynomial(square, SIN), square * r, rest)
    cosine = fma(polynomial(square, COS), square, -(r * rest)) + 1
    sign = reduced.bit(1) & 1 << BITS[x.element] - 1
    return (sine.where(reduced.is_odd(), cosine).bitcast() ^ sign).bitcast()


def _libm_if_huge(name: str, x: Formula, result: Formula) -> Formula:
    return libm_where(abs(x) > _LIMIT[x.element], name, [x], result)


def sin(x: Formula) -> Formula:
    return _libm_if_huge("sin", x, keep_tiny(x, _sine(x, 0)))


def cos(x: Formula) -> Formula:
    return _libm_if_huge("cos", x, _sine(x, 1))


def tan(x: Formula) -> Formula:
    reduced = _reduce(x)
    _, r, rest = reduced
    square = r * r
    tail = fma(fma(polynomial(square, TAN), r, rest), square, rest)
    tangent = r + tail
    # One Newton step gives -1 / (r + tail) without the sum's rounding error.
    inverse = -1 / tangent
    error = fma(inverse, r - tangent + tail, fma(inverse, tangent, 1))
    result = tangent.where(reduced.is_odd(), fma(inverse, error, inverse))
    return _libm_if_huge("tan", x, keep_tiny(x, result))
