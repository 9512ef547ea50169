"""Reductions over nested loops, each written where its result is needed.

At one point, vectors run along the nested loop. For a vector of points, either each lane is such a
point, or the nested loop is scalar and the lanes accumulate side by side: whichever follows memory.
"""

from copy import copy

from codegen.cpu.access import Linear, Step
from codegen.cpu.accumulate import Accumulator, Fold
from codegen.cpu.frame import ZERO, Frame, Scope
from codegen.cpu.llvm import Register, constant
from codegen.cpu.primitives import IN_REGISTERS
from codegen.cpu.sweep import Sweep, compute_inside, scalars_of


def _at_one_point(frame: Frame, position: int, scope: Scope) -> Register:
    loop, fold = frame.analysis.nested[position].loop, Fold(frame.f, frame.body[position])
    total = Accumulator(fold, frame.width)
    with frame.spans(scope, loop.axes, ZERO, frame.points(loop, scope)) as (inner, low, high):
        sweep = Sweep(frame, inner, loop.axes[-1], fold.instr.args)
        sweep.run(low, high, total.add, total.longest_run, total.end_run)
    return fold.result(total.total())


def _lane_by_lane(frame: Frame, position: int, step: Step) -> Register:
    f, captures = frame.f, frame.analysis.nested[position].captures
    results = f.variable(
        constant(IN_REGISTERS[frame.body[position].type], 0, step.width), "results"
    )

    def in_lane(value: Register | Linear, lane: Register) -> Register:
        if isinstance(value, Linear):
            return f.add(step.first(value), f.mul(lane, value.step))
        return f.extract(value, lane) if value.lanes else value

    with f.loop(0, step.count or step.width, hint="lane") as lane:
        scope = {capture: in_lane(step.values[capture], lane) for capture in captures}
        result = _at_one_point(frame, position, scope)
        results.set(f.insert(results.get(), result, lane))
    return results.get()


def _side_by_side(frame: Frame, position: int, outer: Step) -> Register:
    nested, fold = frame.analysis.nested[position], Fold(frame.f, frame.body[position])
    total, axes = Accumulator(fold, frame.width, each_lane=True), nested.loop.axes
    points = frame.points(nested.loop, scalars_of(outer, nested.captures))
    with frame.count([frame.sizes[axis] for axis in axes], ZERO, points) as at:
        step = copy(outer)
        step.values = {**outer.values, **frame.bind({}, axes, at)}
        compute_inside(frame, step, nested.inside)
        total.add(step)
    return fold.result(total.lanes())


def reduce_nested(frame: Frame, position: int, place: Scope | Step) -> Register:
    if not isinstance(place, Step):
        return _at_one_point(frame, position, place)
    analysis = frame.analysis
    nested = analysis.nested[position]
    loads = [p for p in nested.inside if frame.body[p].op == "load"]
    along, across = (
        analysis.contiguity(loads, axis) for axis in (nested.loop.axes[-1], place.axis)
    )
    is_ragged = nested.loop.bound not in (None, *scalars_of(place, nested.captures))
    write = _lane_by_lane if is_ragged or along > max(0, across) else _side_by_side
    return write(frame, position, place)
