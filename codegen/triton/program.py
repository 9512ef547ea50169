"""Turns a kernel and a schedule into Triton source, and says how to launch it."""

import re
from typing import Any, NamedTuple

from codegen.kernel.ir import Kernel, Type
from codegen.target import Description
from codegen.triton.alignment import VECTOR_BYTES, Alignment
from codegen.triton.points import product, tiles
from codegen.triton.primitives import FUNCTIONS, SIGNATURE_TYPES
from codegen.triton.schedule import PROGRAMS_PER_PROCESSOR, Device, Schedule, Sweep
from codegen.triton.sweeps import Sweeps

IMPORTS = """\
import triton
import triton.language as tl
from triton.language.extra import libdevice
"""


class Program(NamedTuple):
    """A kernel's source and its calling convention. It fits JSON."""

    name: str
    source: str
    signature: dict[str, str]
    """The kernel's own parameters; then, if it is split, its partial results, `splits` and
    `stage`."""
    divisors: dict[str, int]
    """What the compiler may assume of each parameter."""
    warps: int
    grid: str
    """Python for the number of tiles."""
    split: dict[str, Any] | None
    """Python for the number of `outputs` and of `splits`, the names of the `partials`, and, for
    each of the `stages`, whether it runs in every split or just one."""


def emit(
    kernel: Kernel,
    schedule: Schedule,
    alignment: Alignment,
    wide: bool,
    device: Device,
    about: Description,
) -> Program:
    vector = schedule.peel.length if schedule.peel else max(alignment.sizes.values(), default=1)
    layout = Sweeps(kernel, schedule, Type.INT64 if wide else Type.INT32, vector)
    layout.write()
    names, count = layout.writer.parameters, layout.points.count
    signature = {name: "*" + SIGNATURE_TYPES[t] for name, t in zip(names.pointers, kernel.pointers)}
    signature |= dict.fromkeys(names.sizes, "i64" if wide else "i32")
    signature |= {name: SIGNATURE_TYPES[t] for name, t in zip(names.scalars, kernel.scalars)}
    tested = {names.pointers[number]: n for number, n in alignment.pointers.items()}
    tested |= {names.sizes[number]: n for number, n in alignment.sizes.items()}
    divisors = dict(tested)
    grid = product(tiles(count(group.axes), group.block) for group in schedule.groups)

    split = None
    if schedule.sweep is Sweep.SPLIT:
        partials = {f"{s.name}_parts": "*" + SIGNATURE_TYPES[s.type] for s in layout.partials}
        signature |= partials | {"splits": "i32", "stage": "i32"}
        divisors |= dict.fromkeys(partials, VECTOR_BYTES)
        wanted = PROGRAMS_PER_PROCESSOR * device.processors
        possible = tiles(count(layout.points.inner_axes), 2 * schedule.inner_block)
        split = {
            "outputs": count(layout.points.outer_axes),
            "splits": f"min({schedule.max_splits}, max(1, {wanted} // tiles), {possible})",
            "partials": list(partials),
            "stages": layout.stages,
        }

    stem = re.sub(r"[^A-Za-z0-9]+", "_", about.name)[:80].lstrip("_0123456789").rstrip("_")
    name = f"{stem or 'fused'}_{schedule.name}"
    warps = max(1, schedule.threads // device.warp_size)
    aligned = ", ".join(f"{parameter} % {n}" for parameter, n in tested.items())
    header = [
        *about.header,
        f"Schedule: {schedule.name}, tile {list(layout.writer.tile)}, {warps} warps.",
        *([f"Known to be 0: {aligned}."] if aligned else []),
    ]
    source = _module(name, header, signature, layout.writer.lines)
    return Program(name, source, signature, divisors, warps, grid, split)


def _module(name: str, header: list[str], signature: dict[str, str], lines: list[str]) -> str:
    body = "\n".join(lines)
    used = set(re.findall(r"\w+", body))
    functions = [f"@triton.jit\ndef {f}{text}\n" for f, text in FUNCTIONS.items() if f in used]
    # Nothing but printable characters, so that no text can end its comment.
    comments = ["".join(c if c.isprintable() else " " for c in line) for line in header]
    kernel = [
        *(f"# {comment}".rstrip() for comment in comments),
        "@triton.jit",
        f"def {name}(",
        *(f"    {parameter},  # {type}" for parameter, type in signature.items()),
        "):",
        body + "\n",
    ]
    return "\n\n".join([IMPORTS, *functions, "\n".join(kernel)])
