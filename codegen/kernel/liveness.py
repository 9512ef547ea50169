"""Dead code in a list of instructions."""

from collections.abc import Sequence
from dataclasses import replace

from codegen.kernel.ir import Instr, Kernel


def live_positions(
    body: Sequence[Instr], effects: tuple[str, ...] = ("check", "store")
) -> list[int]:
    live = [instr.op in effects for instr in body]
    for position in reversed(range(len(body))):
        if live[position]:
            for arg in body[position].args:
                live[arg] = True
    return [position for position, is_live in enumerate(live) if is_live]


def checks_only(kernel: Kernel) -> Kernel:
    """A kernel with the same parameters that fails where this one does, and writes nothing."""
    new = {old: new for new, old in enumerate(live_positions(kernel.body, ("check",)))}
    body = (kernel.body[old] for old in new)
    return replace(kernel, body=tuple(i._replace(args=tuple(new[a] for a in i.args)) for i in body))
