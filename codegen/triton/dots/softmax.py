"""Whether attention's weights can be applied in the same pass that finds the largest score."""

from typing import NamedTuple

from codegen.kernel.analysis import Analysis
from codegen.kernel.attention import Attention
from codegen.kernel.online import exponent_of


class Softmax(NamedTuple):
    """The weights are `power`, which is `exp(score - peak)`, times something for each row."""

    score: int
    peak: int
    power: int
    totals: tuple[int, ...]
    """The sums of `power`."""
    scalings: tuple[int, ...]
    """The instructions from `power` to the weights, in order. They can wait for the product."""


def _scaled(analysis: Analysis, position: int) -> int | None:
    """The operand that an instruction rounds, or multiplies by something for each row."""
    body = analysis.kernel.body
    op, _, args, _ = body[position]
    own = [arg for arg in args if analysis.per_element(arg)]
    if len(own) != 1:
        return None
    if op == "where":
        zeros = [arg for arg in args[1:] if body[arg].op == "const" and body[arg].literal == 0]
        return own[0] if zeros and own[0] != args[0] else None
    return own[0] if op in ("narrow", "mul") or (op == "div" and own[0] == args[0]) else None


def softmax_of(attention: Attention) -> Softmax | None:
    analysis, (mix,) = attention.analysis, attention.mix.dots
    body, power, scalings = analysis.kernel.body, mix.left, []
    while (operand := _scaled(analysis, power)) is not None:
        scalings.append(power)
        power = operand
    found = exponent_of(analysis, power)
    if found is None or analysis.depth[found[0]] or not analysis.per_element(power):
        return None
    later = [p for p in analysis.reductions if analysis.depth[p] > 1 and p != mix.position]
    if any((body[p].reduction.kind, body[p].args) != ("sum", (power,)) for p in later):
        return None
    return Softmax(*found, power, tuple(later), tuple(reversed(scalings)))
