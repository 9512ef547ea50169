"""The logarithm of the gamma function."""

import math

from codegen.cpu.math.formula import Formula, fma, polynomial
from codegen.cpu.math.libm import libm_where
from codegen.cpu.math.logarithm import log

_SHIFT = 8
_STIRLING = {"double": (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360)}
_SINC = {"double": [(-(math.pi**2)) ** n / math.factorial(2 * n + 1) for n in range(10)]}
"""sin(pi r) / (pi r), in powers of r^2."""
_CANCELLED = 1e-5


def lgamma(narrow: Formula) -> Formula:
    """On float32 only: Stirling's series at |x| + 8 cancels against the shift, so it runs in
    float64. A negative x is reflected."""
    x = narrow.widen()
    size = abs(x)
    is_small, rising = size < _SHIFT, size
    for step in range(1, _SHIFT):
        rising *= size + step
    y = size.where(is_small, size + _SHIFT)
    inverse = 1 / y
    series = fma(polynomial(inverse * inverse, _STIRLING), inverse, math.log(2 * math.pi) / 2)
    stirling = fma(y - 0.5, log(y), series - y)

    r = x - x.intrinsic("roundeven")
    reflection = abs(polynomial(r * r, _SINC) * r * x).where(x.compare("oge", 0), 1)
    result = stirling - log(rising.where(is_small ^ 1, 1) / reflection)
    result = result.where(x < 0, -result)
    is_root = x.equals(1) | x.equals(2)
    is_hard = abs(result).compare("ult", _CANCELLED) & (is_root ^ 1)
    return libm_where(is_hard, "lgamma", [x], result.where(is_root, 0)).narrow()
