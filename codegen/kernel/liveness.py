"""Dead code in a list of instructions."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Protocol

from codegen.kernel.ir import Kernel


class HasOperands(Protocol):
    @property
    def args(self) -> tuple[int, ...]: ...


def live_positions(body: Sequence[HasOperands], roots: Iterable[int]) -> list[int]:
    """The roots and all that they are computed from, in order."""
    live = [False] * len(body)
    for root in roots:
        live[root] = True
    for position in reversed(range(len(body))):
        if live[position]:
            for arg in body[position].args:
                live[arg] = True
    return [position for position, is_live in enumerate(live) if is_live]


def keeping(kernel: Kernel, effects: Iterable[int]) -> Kernel:
    """A kernel with the same loops and parameters, and of its checks and stores only these."""
    live = live_positions(kernel.body, [*effects, *kernel.bounds])
    new = {old: new for new, old in enumerate(live)}
    body = (kernel.body[old] for old in new)
    return replace(
        kernel,
        loops=kernel.loops_with(new),
        body=tuple(instr._replace(args=tuple(new[arg] for arg in instr.args)) for instr in body),
    )


def checks_only(kernel: Kernel) -> Kernel:
    """It fails where `kernel` does, and writes nothing."""
    return keeping(kernel, (p for p, instr in enumerate(kernel.body) if instr.op == "check"))
