"""Puts many tiny intermediates in one buffer, as the norms of a model's gradients are.

Allocating one costs several times what the launch that fills it does.
"""

from collections import defaultdict

import torch

from codegen.plan.ir import Allocate, Buffer, Geometry, Launch, Plan, Pointer, Step
from codegen.plan.memory import needed_as_tensors
from concretize.symbolic.expr import constant

_SLOT = 16
"""In bytes. Every buffer is aligned to that."""
_FEWEST = 16


def pool_tiny_buffers(plan: Plan) -> Plan:
    as_tensors = needed_as_tensors(plan)
    groups: dict[tuple[torch.dtype, torch.device | None], list[int]] = defaultdict(list)
    for number in (step.buffer for step in plan.steps if isinstance(step, Allocate)):
        dtype, device, _, size, _ = plan.buffers[number]
        if number not in as_tensors and size is not None and 0 < (size.integer or 0) <= _SLOT:
            groups[dtype, device].append(number)
    buffers, places = list(plan.buffers), dict[int, tuple[int, int]]()
    for (dtype, device), members in groups.items():
        if len(members) >= _FEWEST:
            pool, room = members[0], _SLOT * len(members)
            geometry = Geometry((constant(room // dtype.itemsize),), (constant(1),))
            buffers[pool] = Buffer(dtype, device, geometry, constant(room))
            places |= {member: (pool, _SLOT * slot) for slot, member in enumerate(members)}
    if not places:
        return plan

    def moved(pointer: Pointer) -> Pointer:
        pool, start = places.get(pointer.buffer, (pointer.buffer, 0))
        return Pointer(pool, pointer.offset + start) if start else pointer

    steps: list[Step] = []
    for step in plan.steps:
        if isinstance(step, Launch):
            steps.append(step._replace(pointers=tuple(map(moved, step.pointers))))
        elif not (isinstance(step, Allocate) and places.get(step.buffer, (0, 0))[1]):
            steps.append(step)
    return plan._replace(buffers=tuple(buffers), steps=tuple(steps))
