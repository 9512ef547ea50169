"""Checks what `ir.py` says of a plan. A plan that broke it would read freed or foreign memory."""

from typing import NoReturn

from codegen.plan.ir import (
    Free,
    Launch,
    Plan,
    Reuse,
    Step,
    TensorInput,
    buffers_of,
    made_by,
    used_by,
)
from codegen.plan.memory import needed_as_tensors, overwriting_pointer, provisos
from concretize.errors import CompileError, located


def _fail(problem: str, step: Step | None = None) -> NoReturn:
    if isinstance(step, Launch):
        raise CompileError(located(f"internal error: `{step.about.name}` {problem}.", step.source))
    subject = "a plan" if step is None else f"a plan's {type(step).__name__} step"
    raise CompileError(f"internal error: {subject} {problem}.")


def _check_launch(plan: Plan, launch: Launch) -> None:
    kernel = launch.kernel
    given = len(launch.pointers), len(launch.sizes), len(launch.scalars)
    if given != (len(kernel.pointers), kernel.sizes, len(kernel.scalars)):
        _fail("has the wrong number of arguments", launch)
    for pointer, element in zip(launch.pointers, kernel.pointers):
        buffer = plan.buffers[pointer.buffer]
        if buffer.device != launch.device:
            _fail("reads memory of another device", launch)
        if buffer.dtype is not element.dtype:
            _fail("reads a buffer of another type", launch)
    for store in kernel.stores:
        number = plan.buffers[launch.pointers[store.pointer].buffer].input
        spec = None if number is None else plan.inputs[number]
        if isinstance(spec, TensorInput) and not spec.written:
            _fail("writes an input that the plan only reads", launch)


def _check_overwrite(reuse: Reuse, step: Step) -> None:
    if not isinstance(step, Launch):
        _fail("follows a reuse in place, but is no launch", step)
    pointer = overwriting_pointer(step, reuse.buffer, reuse.old)
    if not any(store.in_place for store in step.kernel.stores if store.pointer == pointer):
        _fail("overwrites elements that it may still have to read", step)


def _check_reuses(plan: Plan, reuses: list[Reuse]) -> None:
    allowed, as_tensors = provisos(plan), needed_as_tensors(plan)
    types: dict[int, set[object]] = {}
    """Those that the tensor under a buffer may have."""
    for reuse in reuses:
        new, old = plan.buffers[reuse.buffer], plan.buffers[reuse.old]
        if allowed.pop(reuse.old, None) is not reuse.proviso:
            _fail("takes memory that something else may refer to", reuse)
        if new.size is not old.size or new.device != old.device:
            _fail("takes memory of another size or device", reuse)
        types[reuse.buffer] = types.get(reuse.old, {old.dtype}) | {new.dtype}
        if len(types[reuse.buffer]) > 1 and reuse.buffer in as_tensors:
            _fail("makes a tensor in the memory of another type", reuse)


def verify(plan: Plan) -> Plan:
    held = {number for number, buffer in enumerate(plan.buffers) if buffer.input is not None}
    made, intact = set(held), set(held)
    overwrites: list[Reuse] = []
    for step in plan.steps:
        used = used_by(step)
        if not intact.issuperset(used):
            _fail("uses a buffer that is not live", step)
        if isinstance(step, Launch):
            _check_launch(plan, step)
        if used:
            for reuse in overwrites:
                _check_overwrite(reuse, step)
                intact.remove(reuse.old)
            overwrites.clear()
        if isinstance(step, Reuse):
            if step.old not in intact:
                _fail("takes the memory of a buffer that is not live", step)
            if step.in_place:
                overwrites.append(step)
            else:
                intact.remove(step.old)
        elif isinstance(step, Free):
            if not held.issuperset(step.buffers):
                _fail("frees a buffer that it does not hold", step)
            held.difference_update(step.buffers)
            intact.difference_update(step.buffers)
        for buffer in made_by(step):
            if buffer in made:
                _fail("makes a buffer twice", step)
            for buffers in (made, held, intact):
                buffers.add(buffer)
    if overwrites:
        _fail("ends before the launch that overwrites a buffer")
    if not intact.issuperset(buffers_of(plan.outputs)):
        _fail("returns a buffer that is not live")
    if reuses := [step for step in plan.steps if isinstance(step, Reuse)]:
        _check_reuses(plan, reuses)
    return plan
