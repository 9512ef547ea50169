"""erf and erfc."""

import math

from codegen.cpu.math.coefficients import ERF_DOUBLE, ERF_FLOAT, ERFC
from codegen.cpu.math.exponential import exp2_short, expm1_reduced, reduce
from codegen.cpu.math.formula import Formula, fma, polynomial


def erf(x: Formula) -> Formula:
    """-expm1(log(erfc(x))), for which one polynomial covers the whole range."""
    size = abs(x).at_most(4 if x.element == "float" else 6)
    exponent = -fma(polynomial(size, ERF_FLOAT | ERF_DOUBLE), size, size)
    power, r = reduce(exponent, precise=False)
    return fma(expm1_reduced(r), power, power - 1).with_sign_of(x)


def erfc(x: Formula) -> Formula:
    """On float32 only: x^2 must be exact, so it runs in float64."""
    size = abs(x).at_most(10.5).widen()
    t = 2 / (size + 2)
    result = (polynomial(t, ERFC) * t * exp2_short(size * size * -math.log2(math.e))).narrow()
    return result.where(x < 0, 2 - result)
