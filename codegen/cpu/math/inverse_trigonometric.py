"""asin, acos, atan and atan2. Each is a multiple of pi/2, plus or minus an odd polynomial."""

from codegen.cpu.math.coefficients import ASIN, ATAN, HALF_PI
from codegen.cpu.math.formula import Formula, fma, polynomial


def _turned(quarter_turns: Formula, factor: Formula, x: Formula, tail: Formula) -> Formula:
    """quarter_turns * pi/2 + factor * (x + tail). All the products are exact."""
    high, low, _ = HALF_PI[x.element]
    start = quarter_turns * high
    total = fma(factor, x, start)
    lost = fma(factor, x, start - total)
    return total + fma(factor, tail, fma(quarter_turns, low, lost))


def _arcsine(size: Formula) -> tuple[Formula, Formula, Formula]:
    """Whether size > 1/2, then two terms: of asin(size), or if so of acos(size) / 2."""
    far = size > 0.5
    square = (size * size).where(far, fma(size, -0.5, 0.5))
    root = size.where(far, square.intrinsic("sqrt"))
    return far, root, polynomial(square, ASIN) * square * root


def asin(x: Formula) -> Formula:
    far, root, tail = _arcsine(abs(x))
    return _turned(x.either(far, 1, 0), x.either(far, -2, 1), root, tail).with_sign_of(x)


def acos(x: Formula) -> Formula:
    far, root, tail = _arcsine(abs(x))
    negative = x < 0
    quarter_turns = x.either(negative, 2, 0).where(far ^ 1, 1)
    factor = x.either(far, 2, -1)
    return _turned(quarter_turns, factor.where(negative, -factor), root, tail)


def _arctangent_tail(ratio: Formula) -> Formula:
    square = ratio * ratio
    return polynomial(square, ATAN) * square * ratio


def atan(x: Formula) -> Formula:
    size = abs(x)
    steep = size > 1
    ratio = size.where(steep, 1 / size)
    angle = _turned(x.either(steep, 1, 0), x.either(steep, -1, 1), ratio, _arctangent_tail(ratio))
    return angle.with_sign_of(x)


def atan2(y: Formula, x: Formula) -> Formula:
    rise, run = abs(y), abs(x)
    steep, left = rise > run, x.signbit()
    ratio = rise.where(steep, run) / run.where(steep, rise)
    # 0 / 0 counts as 0, and infinity / infinity as 1.
    ratio = ratio.where(rise.equals(run), x.either(run.equals(0), 0, 1))
    quarter_turns = x.either(left, 2, 0).where(steep, 1)
    factor = x.either(steep ^ left, -1, 1)
    return _turned(quarter_turns, factor, ratio, _arctangent_tail(ratio)).with_sign_of(y)
