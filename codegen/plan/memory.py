"""Plans memory: frees each buffer after its last use, or hands its memory to a new buffer.

A new buffer takes the memory of one that has the same device and size, and that

- its own kernel reads for the last time, and only at the points that it writes (in place); or
- the step before used for the last time.

A dead buffer waits no longer than that, so the plan never holds more memory than it would without
this pass. What is returned lives to the end, so it is never overwritten. Nor is anything that a
library call has seen or made, since the call may have kept it.
"""

from collections.abc import Iterable, Iterator

from codegen.kernel.ir import Kernel
from codegen.kernel.overwriting import marked_in_place, may_overwrite
from codegen.plan.ir import (
    Allocate,
    Free,
    Invoke,
    Launch,
    Matmul,
    Plan,
    Proviso,
    Reuse,
    Step,
    TensorInput,
    Transfer,
    buffers_of,
    made_by,
    used_by,
)


def provisos(plan: Plan) -> dict[int, Proviso]:
    """The buffers whose memory can pass to another, each with what must be true for that."""
    found = {}
    for number, buffer in enumerate(plan.buffers):
        if buffer.size is None or buffer.device is None:
            continue
        if buffer.input is None:
            found[number] = Proviso.NONE
        elif buffer.device.type == "cpu":  # on a GPU, another stream may still be reading it
            found[number] = Proviso.UNSHARED
    kept = [*buffers_of(plan.outputs), *_written_inputs(plan)]
    for step in plan.steps:
        if isinstance(step, Invoke):
            kept += used_by(step) + made_by(step)
        elif isinstance(step, Matmul | Transfer):
            seen = used_by(step) + made_by(step)
            found |= {b: Proviso.UNOBSERVED for b in seen if found.get(b) is Proviso.NONE}
            if isinstance(step, Transfer):  # the copy may still be running
                kept.append(step.operand.buffer)
    for number in kept:
        found.pop(number, None)
    return found


def _written_inputs(plan: Plan) -> Iterator[int]:
    for number, buffer in enumerate(plan.buffers):
        spec = None if buffer.input is None else plan.inputs[buffer.input]
        if isinstance(spec, TensorInput) and spec.written:
            yield number


def needed_as_tensors(plan: Plan) -> set[int]:
    """The buffers for which an address is not enough."""
    calls = (step for step in plan.steps if not isinstance(step, Launch))
    return {*buffers_of(plan.outputs), *(buffer for step in calls for buffer in used_by(step))}


def overwriting_pointer(launch: Launch, buffer: int, old: int) -> int | None:
    """The pointer to `buffer`, if the launch could fill it in the memory of `old`."""
    stored, loaded = (
        [number for number, pointer in enumerate(launch.pointers) if pointer.buffer == wanted]
        for wanted in (buffer, old)
    )
    if len(stored) != 1 or len(loaded) != 1:
        return None
    if any(launch.pointers[number].offset.integer != 0 for number in stored + loaded):
        return None
    single = [axis for axis in range(launch.kernel.rank) if launch.sizes[axis].integer == 1]
    return stored[0] if may_overwrite(launch.kernel, stored[0], loaded[0], single) else None


def _with_allocations(steps: Iterable[Step]) -> Iterator[tuple[list[int], Step | None]]:
    """Each step that does work, with the buffers that are allocated for it."""
    fresh: list[int] = []
    for step in steps:
        if isinstance(step, Allocate):
            fresh.append(step.buffer)
        else:
            yield fresh, step
            fresh = []
    if fresh:
        yield fresh, None


class _Planner:
    def __init__(self, plan: Plan) -> None:
        self._buffers = plan.buffers
        self._provisos = provisos(plan)
        self._as_tensors = needed_as_tensors(plan)
        self._retyped: set[int] = set()
        """The buffers that may lie in a tensor of another type."""
        self.in_place: dict[Kernel, set[int]] = {}
        """The pointers through which any launch of a kernel overwrites what it reads."""

    def _fits(self, buffer: int, old: int) -> bool:
        new, dead = self._buffers[buffer], self._buffers[old]
        if old not in self._provisos or new.size is not dead.size or new.device != dead.device:
            return False
        same_type = new.dtype is dead.dtype and old not in self._retyped
        return same_type or buffer not in self._as_tensors

    def _take(self, buffer: int, old: int, in_place: bool) -> Reuse:
        if old in self._retyped or self._buffers[old].dtype is not self._buffers[buffer].dtype:
            self._retyped.add(buffer)
        return Reuse(buffer, old, in_place, self._provisos.pop(old))

    def _overwrite(self, launch: Launch, buffer: int, old: int) -> Reuse | None:
        pointer = overwriting_pointer(launch, buffer, old) if self._fits(buffer, old) else None
        if pointer is None:
            return None
        self.in_place.setdefault(launch.kernel, set()).add(pointer)
        return self._take(buffer, old, in_place=True)

    def place(self, buffer: int, step: Step | None, dying: list[int], dead: list[int]) -> Step:
        """`dying` are used for the last time by `step`, and `dead` by the step before."""
        inputs = [old for old in dying if self._buffers[old].input is not None]
        if isinstance(step, Launch):
            for old in dying:
                if old not in inputs and (reuse := self._overwrite(step, buffer, old)):
                    return reuse
        for old in dead:
            if self._buffers[old].input is None and self._fits(buffer, old):
                return self._take(buffer, old, in_place=False)
        # Most inputs turn out to be shared, so they are tried last, and only by the kernels that
        # lose nothing by being ready for it.
        if isinstance(step, Launch) and not step.kernel.inner:
            for old in inputs:
                if reuse := self._overwrite(step, buffer, old):
                    return reuse
        return Allocate(buffer)


def plan_memory(plan: Plan) -> Plan:
    groups = list(_with_allocations(plan.steps))
    last_use: dict[int, int] = {}
    for number, (fresh, step) in enumerate(groups):
        last_use |= dict.fromkeys(fresh + (used_by(step) + made_by(step) if step else []), number)
    survivors = {*buffers_of(plan.outputs), *_written_inputs(plan)}
    dying: list[list[int]] = [[] for _ in groups]
    for buffer, number in last_use.items():
        if buffer not in survivors and (plan.owns_inputs or plan.buffers[buffer].input is None):
            dying[number].append(buffer)

    planner, steps, dead = _Planner(plan), list[Step](), list[int]()
    for (fresh, step), last_used in zip(groups, dying):
        read_last = [buffer for buffer in last_used if buffer not in fresh]
        placed = [planner.place(buffer, step, read_last, dead) for buffer in fresh]
        recycled = [made for made in placed if isinstance(made, Reuse) and not made.in_place]
        steps += recycled
        steps += [Free(tuple(dead))] if dead else []
        steps += [made for made in placed if made not in recycled]
        steps += [step] if step else []
        dead = last_used

    # Every launch of a kernel gets the marks, so that equal layers still share one kernel.
    marked = {k: marked_in_place(k, pointers) for k, pointers in planner.in_place.items()}
    for number, made in enumerate(steps if marked else ()):
        if isinstance(made, Launch) and made.kernel in marked:
            steps[number] = made._replace(kernel=marked[made.kernel])
    return plan._replace(steps=tuple(steps))
