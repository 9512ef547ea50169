"""A trace that writes an input holds only while the inputs share memory as they did in tracing.
Dynamo has no guard for that, so each call checks."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NoReturn

import torch

from concretize.symbolic.overlap import overlapping_pairs, overlaps_itself, shared_storages
from concretize.walk.inputs import PLAIN_TENSORS
from fuser.events.bus import emit
from fuser.events.notices import RanInEager
from fuser.service.plans import PlanCache

Runner = Callable[..., Any]


class MayOverlap(Exception):
    """No plan's guard has shown that a call's written inputs lie apart. Nothing has been done."""


class OnlyApart:
    """Stands for a fusion's plans, in a program that leaves the check to their guards."""

    def __init__(self, plans: PlanCache) -> None:
        self._plans = plans

    def recent(self, inputs: Sequence[object]) -> object:
        return self._plans.recent_apart(inputs)

    def run(self, inputs: Sequence[object]) -> NoReturn:
        raise MayOverlap


def _with_memory(inputs: Sequence[Any]) -> list[int]:
    return [
        number
        for number, x in enumerate(inputs)
        if type(x) in PLAIN_TENSORS and x.layout is torch.strided and not x.is_nested
    ]


def sharing(inputs: Sequence[Any]) -> list[list[tuple[int, int]]]:
    """For each storage that several inputs lie in, their numbers and offsets."""
    numbers = _with_memory(inputs)
    return [
        [(numbers[at], inputs[numbers[at]].storage_offset()) for at in group]
        for group in shared_storages([inputs[number] for number in numbers])
    ]


def checked(
    run: Runner,
    if_apart: Runner | None,
    eager: Runner,
    examples: Sequence[Any],
    written: Collection[int] | None,
    notice: RanInEager,
) -> Runner:
    """`run` where its trace holds, and otherwise `eager`, with `notice`. `written` is None if the
    trace has put one input in the place of several that overlap."""
    numbers, traced = _with_memory(examples), sharing(examples)
    # Dynamo guards on whether an input is contiguous, but not on whether its rows overlap.
    strided = [n for n in numbers if n in (written or ()) and not examples[n].is_contiguous()]
    if written is not None and not (strided or (written and len(numbers) > 1)):
        return run
    targets = sum(1 << at for at, number in enumerate(numbers) if number in (written or ()))

    def holds(inputs: Sequence[Any]) -> bool:
        if written is None:
            return sharing(inputs) == traced
        for number in strided:
            if overlaps_itself(inputs[number].shape, inputs[number].stride()):
                return False
        return not overlapping_pairs([inputs[number] for number in numbers], targets)

    def run_or_eager(*inputs: object) -> object:
        if if_apart:
            try:
                return if_apart([*inputs])
            except MayOverlap:
                pass
        if holds(inputs):
            return run(*inputs)
        emit(notice)
        return eager(*inputs)

    vars(run_or_eager).update(getattr(run, "__dict__", {}))
    return run_or_eager
