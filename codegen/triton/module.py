"""Turns a kernel and a schedule into Triton source, and says how to launch it."""

import re
from typing import NamedTuple

from codegen.kernel.ir import Type
from codegen.kernel.partials import Partition
from codegen.target import Description
from codegen.triton.alignment import VECTOR_BYTES, Alignment
from codegen.triton.points import product, tiles
from codegen.triton.primitives import FUNCTIONS, NEEDS, SIGNATURE_TYPES
from codegen.triton.schedule import PROGRAMS_PER_PROCESSOR, Device, Schedule, Sweep, SweepFamily
from codegen.triton.sweeps import Sweeps
from codegen.triton.writer import Writer

IMPORTS = """\
import triton
import triton.language as tl
from triton.language.extra import libdevice
"""


class TritonModule(NamedTuple):
    """A kernel's source and its calling convention. It fits JSON."""

    name: str
    source: str
    signature: dict[str, str]
    """The kernel's own parameters. If it has stages, then come its `partials`, the one of its
    `counts` that it needs, and `stage`."""
    divisors: dict[str, int]
    """What the compiler may assume of each parameter."""
    warps: int
    counts: list[list[str]]
    """Names, each with the Python that computes it before the launches."""
    partials: list[str]
    """Arrays of scratch memory. The count `results` is the length of each."""
    grids: list[list[str]]
    """Python for the width and the height of each stage's grid."""
    stages: int = 1
    """Triton's `num_stages`: how many turns of a loop have their loads in flight at once."""
    registers: int | None = None
    """What a thread may use. Left to itself, NVIDIA's assembler spills to fit more programs in."""


class Code(NamedTuple):
    """What differs between the ways to launch. `extra` follows the kernel's own parameters."""

    lines: list[str]
    grids: list[list[str]]
    extra: dict[str, str]
    counts: list[list[str]]
    functions: list[str]


def _signature(writer: Writer) -> dict[str, str]:
    names, kernel = writer.parameters, writer.analysis.kernel
    signature = {name: "*" + SIGNATURE_TYPES[t] for name, t in zip(names.pointers, kernel.pointers)}
    signature |= dict.fromkeys(names.sizes, SIGNATURE_TYPES[writer.index_type])
    return signature | {name: SIGNATURE_TYPES[t] for name, t in zip(names.scalars, kernel.scalars)}


def _function(name: str, signature: dict[str, str], lines: list[str]) -> str:
    parameters = (f"    {parameter},  # {type}" for parameter, type in signature.items())
    return "\n".join(["@triton.jit", f"def {name}(", *parameters, "):", *lines, ""])


def _split(layout: Sweeps, device: Device) -> Code:
    """Each pass is a stage, in which several programs share a row."""
    points, schedule = layout.points, layout.schedule
    wanted = PROGRAMS_PER_PROCESSOR * device.processors
    possible = tiles(points.count(points.inner_axes), 2 * schedule.inner_block)
    counts = [
        ["tiles", points.tile_count],
        ["splits", f"min({schedule.max_splits}, max(1, {wanted} // tiles), {possible})"],
        ["results", f"{points.count(points.outer_axes)} * splits"],
    ]
    extra = {f"{state.name}_parts": "*" + SIGNATURE_TYPES[state.type] for state in layout.partials}
    grids = [["tiles", "splits" if shared else "1"] for shared in layout.stages]
    return Code(layout.writer.lines, grids, extra | {"splits": "i32", "stage": "i32"}, counts, [])


def _in_parts(rows: Sweeps, pieces: Partition, device: Device) -> Code:
    """Each piece of a kernel with column reductions is a function, and a stage calls it."""
    names, points, outputs = rows.writer.parameters, rows.points, rows.schedule.outputs
    programs = f"min({points.tile_count}, {PROGRAMS_PER_PROCESSOR * device.processors})"
    counts = [
        ["parts", f"{programs} * {outputs}"],
        ["results", f"parts * {points.count(points.inner_axes)}"],
    ]
    partials = names.pointers[-len(pieces.partials) :]
    extra = {name: "*" + SIGNATURE_TYPES[type] for name, type in zip(partials, pieces.partials)}
    code = Code([], [], extra | {"parts": "i32", "stage": "i32"}, counts, [])
    roles = {"clear_parts": pieces.clear, "sweep_rows": pieces.rows, "merge_parts": pieces.merge}
    for stage, (role, piece) in enumerate(roles.items()):
        sizes = ["parts" if size is None else names.sizes[size] for size in piece.sizes]
        arguments = [*names.pointers, *sizes, *names.scalars]
        if piece is pieces.rows:
            layout, signature = rows, _signature(rows.writer) | {"parts": "i32"}
            arguments.append("parts")
            grid = f"parts // {outputs}"
        else:
            schedule = SweepFamily(piece.kernel, device).buckets[-1].schedule
            layout = Sweeps(piece.kernel, schedule, Type.INT64, 1)
            layout.write()
            signature = _signature(layout.writer)
            arguments[len(names.pointers) : len(names.pointers) + len(sizes)] = (
                f"{size}.to(tl.int64)" for size in sizes
            )
            counted = ((product(sizes[axis] for axis in axes), n) for axes, n in schedule.groups)
            grid = product(tiles(count, block) for count, block in counted)
        code.functions.append(_function(role, signature, layout.writer.lines))
        code.lines.extend([f"    if stage == {stage}:", f"        {role}({', '.join(arguments)})"])
        code.grids.append([grid, "1"])
    return code


def emit(
    family: SweepFamily,
    schedule: Schedule,
    alignment: Alignment,
    wide: bool,
    device: Device,
    about: Description,
) -> TritonModule:
    vector = schedule.peel.length if schedule.peel else max(alignment.sizes.values(), default=1)
    layout = Sweeps(family.analysis.kernel, schedule, Type.INT64 if wide else Type.INT32, vector)
    layout.write()
    if family.pieces:
        code = _in_parts(layout, family.pieces, device)
    elif schedule.sweep is Sweep.SPLIT:
        code = _split(layout, device)
    else:
        code = Code(layout.writer.lines, [[layout.points.tile_count, "1"]], {}, [], [])
    warps = max(1, schedule.threads // device.warp_size)
    return as_module(layout.writer, code, alignment, schedule.name, warps, about)


def as_module(
    writer: Writer, code: Code, alignment: Alignment, schedule: str, warps: int, about: Description
) -> TritonModule:
    own = {name: type for name, type in _signature(writer).items() if name not in code.extra}
    signature, partials, names = own | code.extra, list(code.extra)[:-2], writer.parameters
    tested = {names.pointers[number]: n for number, n in alignment.pointers.items()}
    tested |= {names.sizes[number]: n for number, n in alignment.sizes.items()}
    divisors = tested | dict.fromkeys(partials, VECTOR_BYTES)

    stem = re.sub(r"[^A-Za-z0-9]+", "_", about.name)[:80].lstrip("_0123456789").rstrip("_")
    name = f"{stem or 'fused'}_{schedule}"
    aligned = ", ".join(f"{parameter} % {n}" for parameter, n in tested.items())
    header = [
        *about.header,
        f"Schedule: {schedule}, tile {list(writer.tile)}, {warps} warps.",
        *([f"Known to be 0: {aligned}."] if aligned else []),
    ]
    # Nothing but printable characters, so that no text can end its comment.
    comments = ("".join(c if c.isprintable() else " " for c in line) for line in header)
    kernel = "\n".join(
        [*(f"# {comment}".rstrip() for comment in comments), _function(name, signature, code.lines)]
    )
    used = set(re.findall(r"\w+", "\n".join([*code.functions, *code.lines])))
    used |= {NEEDS[name] for name in used & NEEDS.keys()}
    functions = [f"@triton.jit\ndef {f}{text}\n" for f, text in FUNCTIONS.items() if f in used]
    source = "\n\n".join([IMPORTS, *functions, *code.functions, kernel])
    return TritonModule(name, source, signature, divisors, warps, code.counts, partials, code.grids)
