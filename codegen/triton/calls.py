"""Generates the Python function that sizes a program's grid and launches it."""

from collections.abc import Callable, Sequence
from typing import Any

from codegen.triton.program import Program

Launch = Callable[..., Any]
"""Takes a stream, then the kernel's pointers, sizes and scalars."""

PARTIAL_BYTES = 8
"""Room for one partial result. They are allotted in pairs, which keeps each array aligned."""


def launch_function(
    program: Program, call: str, namespace: dict[str, Any], preamble: Sequence[str] = ()
) -> Launch:
    """`call` is one launch, as a format string over `{x}`, `{y}` and `{arguments}`.

    `namespace` holds the names that it uses, and `allocate`, which makes a tensor of so many bytes.
    """
    names, split = list(program.signature), program.split
    if split is None:
        own = names
        lines = [call.format(x=program.grid, y=1, arguments=", ".join(names))]
    else:
        partials = split["partials"]
        own = names[: -len(partials) - 2]
        lines = [
            f"tiles = {program.grid}",
            f"splits = {split['splits']}",
            f"span = ({split['outputs']} * splits + 1) // 2 * {2 * PARTIAL_BYTES}",
            # Freed on return, which is safe: the allocator reuses it in this stream's order.
            f"scratch = allocate(span * {len(partials)})",
            "base = scratch.data_ptr()",
            *(f"{name} = base + span * {number}" for number, name in enumerate(partials)),
        ]
        for stage, shared in enumerate(split["stages"]):
            arguments = ", ".join([*names[:-1], str(stage)])
            lines.append(call.format(x="tiles", y="splits" if shared else 1, arguments=arguments))
    source = "\n    ".join([f"def launch(stream, {', '.join(own)}):", *preamble, *lines])
    exec(compile(source, f"<launch {program.name}>", "exec"), namespace)
    # Not left among its own globals, so that dropping it frees the kernel at once.
    launch: Launch = namespace.pop("launch")
    return launch
