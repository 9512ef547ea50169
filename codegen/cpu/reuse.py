"""Keeps costly values between the passes of a reduction, so that a softmax computes `exp` once.

A value is kept in the output that holds it anyway, or else in an output that a later pass will
overwrite, or else in a row of scratch memory.
"""

from typing import NamedTuple

from codegen.kernel.analysis import Analysis, Stride
from codegen.kernel.ir import Instr, Type
from concretize.graph.pointwise import POINTWISE

_WORTH_KEEPING = 6
_FREE = ("const", "size", "scalar", "axis", "part", "affine", "within", "quotient")


def cost_of(instr: Instr) -> int:
    if instr.op in POINTWISE:
        return POINTWISE[instr.op].cost
    return 0 if instr.op in _FREE else 4 if instr.op == "narrow" else 1


class Kept(NamedTuple):
    saved_in: int | None
    """The pass that saves it, or None if `store` writes this very value."""
    read_in: tuple[int, ...]
    store: int | None
    """The store whose memory it uses, or None for scratch."""


def pass_roots(analysis: Analysis, number: int) -> list[int]:
    sweep = analysis.passes[number]
    return [
        *(arg for r in sweep.reductions for arg in analysis.kernel.body[r].args),
        *sweep.effects,
    ]


def plan_reuse(analysis: Analysis, vector_axis: int, has_scratch: bool) -> dict[int, Kept]:
    body, pointers = analysis.kernel.body, analysis.kernel.pointers
    stores = {
        position: number
        for number, sweep in enumerate(analysis.passes)
        for position in sweep.effects
        if body[position].op == "store"
        and not (how := body[position].store).in_place
        and not (how.scattered or how.partial)
        and analysis.stride(position, vector_axis) is Stride.UNIT
    }
    holders = {body[store].args[1]: store for store in stores}
    computed_in: dict[int, int] = {}
    read_in: dict[int, list[int]] = {}

    def is_held(value: int, number: int) -> bool:
        return value in holders and stores[holders[value]] < number

    def is_worth_reading(value: int, number: int) -> bool:
        if value in read_in:
            return True
        if value not in computed_in or body[value].type in (Type.INDEX, Type.BOOL):
            return False
        needed = [p for p in analysis.needed([value], read_in) if analysis.per_element(p)]
        slow = [
            p
            for p in needed
            if p in analysis.nested
            or (body[p].op == "load" and analysis.stride(p, vector_axis) is Stride.OTHER)
        ]
        cost = sum(cost_of(body[p]) for p in needed) + _WORTH_KEEPING * len(slow)
        return cost >= (2 if is_held(value, number) else _WORTH_KEEPING)

    for number in range(len(analysis.passes)):
        pending, seen = pass_roots(analysis, number), set()
        while pending:
            value = pending.pop()
            if value not in seen and analysis.per_element(value):
                seen.add(value)
                if is_worth_reading(value, number):
                    read_in.setdefault(value, []).append(number)
                else:
                    pending += analysis.operands(value)
        computed_in = dict.fromkeys(seen, number) | computed_in

    kept, free = {}, dict(stores)
    for value, numbers in read_in.items():
        if is_held(value, numbers[0]):
            kept[value] = Kept(None, tuple(numbers), holders[value])
            continue
        fitting = (
            s
            for s, n in free.items()
            if n >= numbers[-1] and pointers[body[s].pointer] is body[value].type
        )
        store = next(fitting, None)
        if store is not None:
            del free[store]
        if store is not None or has_scratch:
            kept[value] = Kept(computed_in[value], tuple(numbers), store)
    return kept
