"""Generates the Python function that sizes a module's grid and launches it."""

from collections.abc import Callable, Sequence
from typing import cast

from codegen.triton.module import TritonModule

Launcher = Callable[..., int | None]
"""Takes a stream, then the kernel's pointers, sizes and scalars. Gives the number of a check
that failed, where that is known on return."""

PARTIAL_BYTES = 8
"""Room for one partial result. They are allotted in pairs, which keeps each array aligned."""


def launch_function(
    module: TritonModule, call: str, namespace: dict[str, object], preamble: Sequence[str] = ()
) -> Launcher:
    """`call` is one launch, as a format string over `{x}`, `{y}` and `{arguments}`.

    `namespace` holds the names that it uses, and `allocate`, which makes a tensor of so many bytes.
    """
    names = own = list(module.signature)
    pointers = [name for name, type in module.signature.items() if type.startswith("*")]
    # An empty tensor lies at 0, so a masked read of it may start below. Triton refuses that.
    lines = [f"{name} = abs({name})" for name in pointers if name not in module.partials]
    lines += [f"{name} = {code}" for name, code in module.counts]
    if module.counts:
        partials = module.partials
        own = names[: -len(partials) - 2]
        lines += [
            f"span = (results + 1) // 2 * {2 * PARTIAL_BYTES}",
            # Freed on return, which is safe: the allocator reuses it in this stream's order.
            f"scratch = allocate(span * {len(partials)})",
            "base = scratch.data_ptr()",
            *(f"{name} = base + span * {number}" for number, name in enumerate(partials)),
        ]
    for stage, (x, y) in enumerate(module.grids):
        arguments = [*names[:-1], str(stage)] if module.counts else names
        lines.append(call.format(x=x, y=y, arguments=", ".join(arguments)))
    source = "\n    ".join([f"def launch(stream, {', '.join(own)}):", *preamble, *lines])
    exec(compile(source, f"<launch {module.name}>", "exec"), namespace)
    # Not left among its own globals, so that dropping it frees the kernel at once.
    return cast(Launcher, namespace.pop("launch"))
