"""`argmax` and `argmin` in the same pass as their extreme.

Lowering gives the least position that holds the extreme, which waits for that. Instead each lane
can keep the position of its own best element, so that only the lanes are searched afterwards.
"""

from dataclasses import replace

from codegen.kernel.analysis import Analysis
from codegen.kernel.ir import Instr, Kernel, Reduction, Type, identity

EXTREMES = {"argmax": "amax", "argmin": "amin"}
NOWHERE = identity("amin", Type.INT64)


def extreme_of(analysis: Analysis, position: int) -> int | None:
    """The `amax` beside an `argmax`, or the `amin` beside an `argmin`."""
    body = analysis.kernel.body
    kind, axes = body[position].reduction
    wanted = body[position].args[:1], Reduction(EXTREMES[kind], axes)
    return next((p for p in analysis.reductions if (body[p].args, body[p].attr) == wanted), None)


def located(analysis: Analysis) -> dict[int, int]:
    """For each `argmax` and `argmin`, its extreme."""
    body = analysis.kernel.body
    found = (p for p in analysis.reductions if body[p].reduction.kind in EXTREMES)
    return {p: extreme for p in found if (extreme := extreme_of(analysis, p)) is not None}


def _is_constant(instr: Instr, number: int | float) -> bool:
    return instr.op == "const" and instr.literal == number


def _counts_the_row(kernel: Kernel, position: int) -> bool:
    body = kernel.body
    if body[position].op != "cast" or (index := body[body[position].args[0]]).op != "affine":
        return False
    start, *terms = (body[arg] for arg in index.args)
    is_axis = len(terms) == 2 and terms[0].op == "axis" and terms[0].number == kernel.outer
    return is_axis and _is_constant(start, 0) and _is_constant(terms[1], 1)


def _sought(analysis: Analysis, test: Instr) -> Instr | None:
    """The extreme, if this tests whether an element is that or a NaN."""
    body = analysis.kernel.body
    equal, *is_nan = [body[arg] for arg in test.args] if test.op == "bitwise_or" else [test]
    if equal.op != "eq" or equal.args[1] not in analysis.reductions:
        return None
    value, extreme = equal.args[0], body[equal.args[1]]
    wanted = [Instr("ne", Type.BOOL, (value, value))] * extreme.type.is_float
    is_extreme = extreme.args == (value,) and extreme.reduction.kind in EXTREMES.values()
    return extreme if is_extreme and is_nan == wanted and extreme.type is not Type.BOOL else None


def _in_one_pass(analysis: Analysis, instr: Instr) -> Instr:
    kernel, chosen = analysis.kernel, analysis.kernel.body[instr.args[0]]
    if (instr.reduction.kind, instr.type, chosen.op) != ("amin", Type.INT64, "where"):
        return instr
    test, place, otherwise = chosen.args
    is_search = _counts_the_row(kernel, place) and _is_constant(kernel.body[otherwise], NOWHERE)
    if not is_search or (extreme := _sought(analysis, kernel.body[test])) is None:
        return instr
    kind = "argmax" if extreme.reduction.kind == "amax" else "argmin"
    return instr._replace(args=(*extreme.args, place), attr=instr.reduction._replace(kind=kind))


def with_positions_in_one_pass(analysis: Analysis) -> Kernel:
    """For rows of one axis. Every instruction keeps its position."""
    kernel, body = analysis.kernel, list(analysis.kernel.body)
    for position in analysis.reductions if kernel.is_flat and kernel.inner == 1 else ():
        body[position] = _in_one_pass(analysis, body[position])
    return kernel if tuple(body) == kernel.body else replace(kernel, body=tuple(body))
