"""Writes the straight-line Python that runs several fusions, and the statements between them."""

from collections.abc import Sequence
from typing import NamedTuple


class FusionCall(NamedTuple):
    part: int
    """The source calls its plans `plans0`, `plans1` and so on."""
    reads: tuple[str, ...]
    defines: tuple[str, ...]


class Statement(NamedTuple):
    expression: str
    reads: tuple[str, ...]
    defines: tuple[str, ...]
    """At most one variable."""
    removable: bool


def _targets(names: Sequence[str]) -> str:
    return f"[{', '.join(names)}]"


def write_source(
    parameters: Sequence[str],
    steps: Sequence[FusionCall | Statement],
    result: Statement,
    owns_arguments: bool = True,
) -> str:
    """Each variable is deleted after its last use, so that its memory is free as early as in
    eager. The steps are visited last first, which is how the last use is known."""
    live = set(result.reads)
    blocks = [[f"return {result.expression}"]]
    for step in reversed(steps):
        defined = [name for name in step.defines if name in live]
        if isinstance(step, Statement) and step.removable and not defined:
            continue
        dying = [name for name in dict.fromkeys(step.reads) if name not in live]
        release = [f"del {', '.join(dying)}"] if dying else []
        live = live.difference(step.defines).union(step.reads)
        if isinstance(step, Statement):
            blocks.append(["".join(f"{name} = " for name in defined) + step.expression, *release])
            continue
        blocks.append(
            [
                f"inputs = {_targets(step.reads)}",
                *release,
                f"outputs = plans{step.part}.recent(inputs)",
                f"if type(outputs) is not list: outputs = plans{step.part}.run(inputs)",
                f"{_targets(step.defines)} = outputs",
                "del outputs",
            ]
        )
    unpack = f"{_targets([name if name in live else '_' for name in parameters])} = arguments"
    blocks.append([unpack, "arguments.clear()", "_ = None"] if owns_arguments else [unpack])
    lines = [line for block in reversed(blocks) for line in block]
    return "\n    ".join(["def run(arguments):", *lines]) + "\n"
