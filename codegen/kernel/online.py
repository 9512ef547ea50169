"""Online softmax: sums of `exp(x - amax(x))` in the same pass as the maximum.

Such a sum need not wait for the maximum. A back end keeps it relative to the largest `x` so far,
and rescales it when that moves. That costs more for each element and saves a pass, so each back end
says where it pays.
"""

from collections.abc import Callable
from dataclasses import replace

from codegen.kernel.analysis import Analysis
from codegen.kernel.ir import Instr, Kernel, Reduction


def _is_peak(analysis: Analysis, position: int, value: int) -> bool:
    instr = analysis.kernel.body[position]
    return (instr.op, instr.args, instr.attr) == (
        "reduce",
        (value,),
        Reduction("amax", analysis.kernel.inner_axes),
    )


def peak_of(analysis: Analysis, total: int) -> int | None:
    """The maximum that an `exp_sum` is relative to."""
    value = analysis.kernel.body[total].args[0]
    found = (p for p in analysis.reductions if _is_peak(analysis, p, value))
    return next(found, None) if total in analysis.reductions else None


def online_sums(analysis: Analysis) -> dict[int, list[int]]:
    """For each maximum that has any, its `exp_sum`s."""
    sums: dict[int, list[int]] = {}
    for total in analysis.reductions:
        is_online = analysis.kernel.body[total].reduction.kind == "exp_sum"
        if is_online and (peak := peak_of(analysis, total)) is not None:
            sums.setdefault(peak, []).append(total)
    return sums


def takes_a_loop(analysis: Analysis, value: int) -> bool:
    """Whether each element takes a nested loop to compute, as attention's scores do."""
    return any(p in analysis.nested and analysis.per_element(p) for p in analysis.needed([value]))


def exponent_of(analysis: Analysis, position: int) -> tuple[int, int] | None:
    """Of `exp(x - amax(x))`, the positions of `x` and of its maximum."""
    body = analysis.kernel.body
    if body[position].op != "exp" or body[body[position].args[0]].op != "sub":
        return None
    value, peak = body[body[position].args[0]].args
    return (value, peak) if _is_peak(analysis, peak, value) else None


def _as_online(analysis: Analysis, total: int, pays: Callable[[int], bool]) -> Instr:
    body, instr = analysis.kernel.body, analysis.kernel.body[total]
    if instr.reduction.kind != "sum":
        return instr
    term = instr.args[0]
    factors = body[term].args
    for power, *weight in (factors, factors[::-1]) if body[term].op == "mul" else [(term,)]:
        if (found := exponent_of(analysis, power)) and pays(found[1]):
            value, peak = found
            # A weighted sum has a state of its own to rescale, which only costly elements repay.
            if not weight or (
                analysis.depth[weight[0]] < analysis.depth[peak] and takes_a_loop(analysis, value)
            ):
                kind = instr.reduction._replace(kind="exp_sum")
                return instr._replace(args=(value, *weight), attr=kind)
    return instr


def with_online_softmax(analysis: Analysis, pays: Callable[[int], bool] = lambda _: True) -> Kernel:
    """Rewrites the sums whose maximum `pays`. Every instruction keeps its position."""
    body = list(analysis.kernel.body)
    for total in analysis.reductions:
        body[total] = _as_online(analysis, total, pays)
    return replace(analysis.kernel, body=tuple(body))
