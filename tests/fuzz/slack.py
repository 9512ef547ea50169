"""A running error analysis: how far each element of a rough value may lie from eager's.

Each rule takes the step as a function, its operands, their slacks (None where exact) and eager's
result. A slack is float64, and is infinite where rounding alone could give any answer.
"""

import itertools
import math

import torch

from fuser.reference.summation import accurately, along_rows

ULPS = 4
HALVES = (torch.float16, torch.bfloat16)


def _eps(dtype):
    """Of the type that `dtype` is computed in."""
    return torch.finfo(torch.float32 if dtype in HALVES else dtype).eps


def _finite(x):
    return x.double().abs().nan_to_num(0, 0, 0)


def _distance(a, b):
    same = (a == b) | ((a != a) & (b != b))
    return (a - b).abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0)


def _or_zeros(slack, x):
    return torch.zeros(x.shape, dtype=torch.float64) if slack is None else slack


def _rounded(slack, result, exact):
    """Adds the last rounding, and gives up at the edge of overflow."""
    info, magnitude = torch.finfo(result.dtype), _finite(exact)
    slack = slack.nan_to_num(math.inf, math.inf)
    slack = (
        slack + info.eps * (magnitude + slack) + info.tiny * (info.eps if info.bits == 16 else 1)
    )
    at_the_edge = (magnitude + slack > info.max / 2) & (magnitude - slack < info.max * 2.0)
    return slack.masked_fill(at_the_edge, math.inf)


def _eager_error(result, exact):
    return 2 * _finite(result.double() - exact)


def moved(count):
    """For an op that only moves the elements of its first `count` operands."""

    def rule(function, operands, slacks, result):
        data = [
            _or_zeros(slack, x) if torch.is_tensor(x) else 0.0
            for x, slack in zip(operands[:count], slacks)
        ]
        return function(*data, *operands[count:])

    return rule


def pointwise(singular=False, cancels=False, conditions=0):
    """Evaluates in float64 at the corners of the operands' bounds. The op must be monotonic or
    gentle there, except near a zero operand if it is `singular`."""

    def rule(function, operands, slacks, result):
        centres, radii = list(operands[:conditions]), [None] * conditions
        for x, slack in zip(operands[conditions:], slacks[conditions:]):
            if torch.is_tensor(x):
                wide, converts = x.double(), x.dtype is not result.dtype
            else:
                wide, converts = torch.tensor(float(x), dtype=torch.float64), True
            if converts and (slack is not None or not (wide.to(result.dtype) == wide).all()):
                slack = _rounded(_or_zeros(slack, wide), result, wide)
                slack = slack.masked_fill(_finite(wide) > torch.finfo(result.dtype).max, math.inf)
            keeps_number = not torch.is_tensor(x) and slack is None
            centres.append(float(x) if keeps_number else wide)
            radii.append(slack)
        exact = function(*centres).double()
        spread = torch.zeros_like(exact)
        corners = [(x,) if r is None else (x - r, x + r) for x, r in zip(centres, radii)]
        for corner in itertools.product(*corners):
            spread = spread.maximum(_distance(function(*corner).double(), exact))
        for x, radius in zip(centres, radii):
            if radius is not None:
                unknown = (radius * 2 >= x.abs()) if singular else radius.isinf()
                spread = spread.masked_fill(unknown, math.inf)
        scale = _finite(exact) + (_finite(centres[0]) if cancels else 0)
        own = ULPS * _eps(result.dtype) * scale + _eager_error(result, exact)
        return _rounded(spread + own, result, exact)

    return rule


def summed(count, axes=None):
    """For an op that is linear in each of its first `count` operands, with positive weights.
    `axes` are those of a plain sum."""

    def rule(function, operands, slacks, result):
        data, rest = [torch.as_tensor(x).double() for x in operands[:count]], operands[count:]
        sizes = [_finite(x) for x in data]
        terms = function(*sizes, *rest)
        widest = function(*(x + _or_zeros(s, x) for x, s in zip(sizes, slacks)), *rest)
        info = torch.finfo(result.dtype)
        exact = function(*data, *rest) if axes is None else accurately(function, *data, axes)
        slack = (widest - terms) + 4 * ULPS * _eps(result.dtype) * widest
        largest = torch.finfo(torch.promote_types(result.dtype, torch.float32)).max
        unknown = (terms > info.max / 2) | (sum(x.sum() for x in sizes) > largest / 2)
        if count > 1 and any(radius is not None for radius in slacks):
            unknown |= ~exact.isfinite()  # an infinity may meet a zero that is only nearly one
        slack = slack.masked_fill(unknown, math.inf)
        return _rounded(slack + _eager_error(result, exact), result, exact)

    return rule


def accumulated(function, operands, slacks, result):
    """A scattered sum is rounded to its type after each term."""
    base, values, *rest = operands
    ones = torch.ones_like(values, dtype=torch.float64)
    counts = function(torch.zeros_like(base, dtype=torch.float64), ones, *rest)
    terms = function(_finite(base), _finite(values), *rest)
    rounding = counts * terms * torch.finfo(result.dtype).eps
    return summed(2)(function, operands, slacks, result) + rounding


def extreme(axes, keepdim):
    def rule(function, operands, slacks, result):
        return slacks[0].amax(axes, keepdim)

    return rule


def product(axes, keepdim):
    def rule(function, operands, slacks, result):
        x, info = operands[0].double(), torch.finfo(result.dtype)
        exact, count = function(x), x.numel() // max(result.numel(), 1)
        slack = count * _eps(result.dtype) * _finite(exact) + _eager_error(result, exact)
        # A partial product may overflow or underflow in one order and not in another.
        reach = _finite(x.abs().log()).sum(axes, keepdim)
        return _rounded(slack.masked_fill(reach > -math.log(info.tiny), math.inf), result, exact)

    return rule


def variance(axes, keepdim, root):
    def rule(function, operands, slacks, result):
        x, eps = operands[0].double(), _eps(result.dtype)
        squares = _finite(x).square().sum(axes, keepdim)
        rows = x.movedim(list(axes), list(range(-len(axes), 0)))
        rows = rows.flatten(x.ndim - len(axes)) if axes else rows[..., None]
        exact = along_rows("var", rows, operands[1]).reshape(result.shape)
        exact = exact.sqrt() if root else exact
        floor = ULPS * eps * (squares.sqrt() if root else eps * squares)
        slack = 4 * ULPS * eps * _finite(exact) + floor + _eager_error(result, exact)
        overflows = squares > torch.finfo(torch.float64).max / 4
        return _rounded(slack.masked_fill(overflows, math.inf), result, exact)

    return rule


def softmax(axis, logarithm):
    def rule(function, operands, slacks, result):
        x = operands[0].double()
        if not x.numel():
            return x
        rows = torch.atleast_1d(x).movedim(axis, -1)
        exact = along_rows("log_softmax" if logarithm else "softmax", rows)
        exact = exact.movedim(-1, axis).reshape(x.shape)
        shift = 2 * _or_zeros(slacks[0], x).amax(axis, True)
        shift = shift + _eps(result.dtype) * (4 * ULPS + _finite(x - x.amax(axis, True)))
        slack = shift if logarithm else shift.expm1() * (_finite(exact) + 1e-300)
        return _rounded(slack + _eager_error(result, exact), result, exact)

    return rule
