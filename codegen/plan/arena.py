"""Lays a plan's temporaries out in one block, for the calls in which they are small.

An allocation takes as long as a small kernel, and a model makes the same few in each layer.
"""

from collections import Counter, defaultdict
from typing import NamedTuple

from codegen.plan.ir import Allocate, Free, Plan, Reuse
from codegen.plan.memory import needed_as_tensors
from concretize.symbolic.expr import Expr, constant

LARGEST = 1 << 20
"""In bytes. Beyond that, holding every size at once matters more than the time."""
_MANY = 16
_ALIGNMENT = 64


class Arena(NamedTuple):
    size: Expr
    offsets: dict[int, Expr]
    """By the buffer of each `Allocate` that it replaces."""


def _temporaries(plan: Plan) -> dict[int, int]:
    """The buffers whose memory only CPU kernels see, each with the one that allocated it."""
    origins: dict[int, int] = {}
    for step in plan.steps:
        if isinstance(step, Allocate):
            buffer = plan.buffers[step.buffer]
            if buffer.size is not None and buffer.device and buffer.device.type == "cpu":
                origins[step.buffer] = step.buffer
        elif isinstance(step, Reuse) and step.old in origins:
            origins[step.buffer] = origins[step.old]
    seen = {origins.get(buffer) for buffer in needed_as_tensors(plan)}
    return {buffer: origin for buffer, origin in origins.items() if origin not in seen}


def arena_of(plan: Plan) -> Arena | None:
    """None if it would save only a few allocations, or for a backward pass, which frees its
    inputs as it goes so that its peak is no higher than eager's."""
    if plan.owns_inputs:
        return None
    origins = _temporaries(plan)
    tenants, slots = Counter(origins.values()), dict[int, int]()
    sizes: list[Expr] = []
    vacant: dict[Expr, list[int]] = defaultdict(list)
    for step in plan.steps:
        if isinstance(step, Allocate) and step.buffer in origins:
            size = plan.buffers[step.buffer].size
            assert size is not None
            if not vacant[size]:
                vacant[size].append(len(sizes))
                sizes.append(size)
            slots[step.buffer] = vacant[size].pop()
        for buffer in step.buffers if isinstance(step, Free) else ():
            if (origin := origins.get(buffer)) is not None:
                tenants[origin] -= 1
                if not tenants[origin]:
                    vacant[sizes[slots[origin]]].append(slots[origin])
    starts, end = {}, constant(0)
    for slot, uses in Counter(slots.values()).items():
        if uses > 1:
            starts[slot], end = (
                end,
                end + (sizes[slot] + (_ALIGNMENT - 1)) // _ALIGNMENT * _ALIGNMENT,
            )
    offsets = {buffer: starts[slot] for buffer, slot in slots.items() if slot in starts}
    return Arena(end, offsets) if len(offsets) >= _MANY else None
