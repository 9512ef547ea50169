"""Turns a kernel and a schedule into Triton source, and says how to launch it."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from codegen.kernel.analysis import Analysis, Pass
from codegen.kernel.ir import Kernel, Type
from codegen.target import Description
from codegen.triton.alignment import Alignment
from codegen.triton.facts import product
from codegen.triton.online import OnlineAnalysis
from codegen.triton.primitives import FUNCTIONS, SIGNATURE_TYPES, constant, literal
from codegen.triton.reductions import OnlineSoftmax, Reduction, State
from codegen.triton.schedule import PROGRAMS_PER_PROCESSOR, Device, Group, Schedule, Sweep
from codegen.triton.writer import Shape, Value, Writer, broadcast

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
    layout = _Layout(kernel, schedule, Type.INT64 if wide else Type.INT32)
    layout.write()
    names = layout.writer.parameters
    signature = {name: "*" + SIGNATURE_TYPES[t] for name, t in zip(names.pointers, kernel.pointers)}
    signature |= dict.fromkeys(names.sizes, "i64" if wide else "i32")
    signature |= {name: SIGNATURE_TYPES[t] for name, t in zip(names.scalars, kernel.scalars)}
    divisors = {names.pointers[number]: n for number, n in alignment.pointers.items()}
    divisors |= {names.sizes[number]: n for number, n in alignment.sizes.items()}
    grid = product(_tiles(layout.count(group.axes), group.block) for group in schedule.groups)

    split = None
    if schedule.sweep is Sweep.SPLIT:
        partials = {f"{s.name}_parts": "*" + SIGNATURE_TYPES[s.type] for s in layout.partials}
        signature |= partials | {"splits": "i32", "stage": "i32"}
        wanted = PROGRAMS_PER_PROCESSOR * device.processors
        possible = _tiles(layout.count(layout.inner_axes), 2 * schedule.inner_block)
        split = {
            "outputs": layout.count(schedule.groups[0].axes),
            "splits": f"min({schedule.max_splits}, -(-{wanted} // tiles), {possible})",
            "partials": list(partials),
            "stages": layout.stages,
        }

    stem = re.sub(r"[^A-Za-z0-9]+", "_", about.name)[:80].lstrip("_0123456789").rstrip("_")
    name = f"{stem or 'fused'}_{schedule.name}"
    warps = max(1, schedule.threads // device.warp_size)
    aligned = ", ".join(f"{parameter} % {n}" for parameter, n in divisors.items())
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


def _tiles(count: str, block: int) -> str:
    return count if block == 1 else f"(({count} + {block - 1}) // {block})"


class _Layout:
    """Maps programs and lanes to points, and lays the passes out."""

    def __init__(self, kernel: Kernel, schedule: Schedule, index_type: Type) -> None:
        self.schedule = schedule
        loops = schedule.sweep in (Sweep.LOOPED, Sweep.SPLIT)
        self.analysis = analysis = OnlineAnalysis(kernel) if loops else Analysis(kernel)
        self.inner_axes = tuple(range(kernel.outer, kernel.outer + kernel.inner))
        self.writer = Writer(analysis, schedule, index_type)
        self._widen = ".to(tl.int64)" if index_type is Type.INT64 else ""

        self.reductions = {p: Reduction(self.writer, p) for p in analysis.find("reduce")}
        if isinstance(analysis, OnlineAnalysis):
            for peak, total in analysis.online.items():
                self.reductions[peak] = OnlineSoftmax(self.writer, peak, total)
                del self.reductions[total]
        self.partials = [state for r in self.reductions.values() for state in r.states]
        self.stages = [True] * len(analysis.passes) + [False] * bool(analysis.epilogue)

    def count(self, axes: Sequence[int]) -> str:
        return product(self.writer.parameters.sizes[axis] for axis in axes)

    def write(self) -> None:
        writer, analysis = self.writer, self.analysis
        self._place_program()
        for scan in analysis.find("scan"):
            # A float32 carry would gain a rounding error with every tile.
            carried = Type.FLOAT64 if writer.type_of(scan).is_float else writer.type_of(scan)
            writer.assign(f"carry_{scan}", constant(0, carried, writer.reduced))
        match self.schedule.sweep:
            case Sweep.NONE:
                writer.perform(analysis.epilogue)
            case Sweep.PERSISTENT:
                self._persistent()
            case Sweep.LOOPED:
                self._looped()
            case Sweep.SPLIT:
                self._split()

    def _place_program(self) -> None:
        writer, groups = self.writer, self.schedule.groups
        writer.assign("program", f"tl.program_id(0){self._widen}")
        dimensions = list(range(len(writer.tile)))
        if self.inner_axes:
            dimensions.remove(writer.inner_dimension)
        for number, group in reversed(list(enumerate(groups))):
            name = "outer" if len(groups) == 1 else f"outer{number}"
            tile = "program"
            if number:
                tiles = _tiles(self.count(group.axes), group.block)
                writer.assign(f"{name}_tiles", tiles[1:-1] if group.block > 1 else tiles)
                tile = writer.assign(f"{name}_tile", f"program % {name}_tiles").code
                writer.assign("program", f"program // {name}_tiles")
            if group.block == 1:
                self._unravel(writer.assign(name, tile), group.axes)
            else:
                self._place(name, f"{tile} * {group.block}", group, dimensions.pop())

    def _lanes(self, block: int, dimension: int) -> Value:
        rank = len(self.writer.tile)
        shape: Shape = tuple(block if d == dimension else 1 for d in range(rank))
        subscript = "" if rank == 1 else "[None, :]" if dimension else "[:, None]"
        return Value(f"tl.arange(0, {block}){subscript}", shape)

    def _place(self, name: str, start: str, group: Group, dimension: int) -> None:
        """Spreads a group's points, from `start`, along a dimension of the tile."""
        writer = self.writer
        lanes = self._lanes(group.block, dimension)
        code = f"{start} + {lanes.code}" if start else lanes.code + self._widen
        point = writer.assign(name, code, lanes.shape)
        in_range = f"{name} < {self.count(group.axes)}"
        writer.in_range[dimension] = writer.assign(f"{name}_mask", in_range, lanes.shape)
        self._unravel(point, group.axes)

    def _unravel(self, point: Value, axes: Sequence[int]) -> None:
        writer = self.writer
        for axis in reversed(axes[1:]):
            extent = writer.parameters.sizes[axis]
            writer.axes[axis] = writer.assign(f"i{axis}", f"{point.code} % {extent}", point.shape)
            name = f"i{axes[0]}" if axis == axes[1] else f"before{axis}"
            point = writer.assign(name, f"{point.code} // {extent}", point.shape)
        writer.axes[axes[0]] = point

    def _place_inner(self, start: str) -> None:
        group = Group(self.inner_axes, self.schedule.inner_block)
        self._place("inner", start, group, self.writer.inner_dimension)

    def _reductions_of(self, sweep: Pass) -> list[Reduction]:
        return [self.reductions[p] for p in sweep.reductions if p in self.reductions]

    def _roots(self, sweep: Pass) -> list[int]:
        operands = [reduction.operand for reduction in self._reductions_of(sweep)]
        return operands + [arg for p in sweep.effects for arg in self.writer.body[p].args]

    def _persistent(self) -> None:
        writer = self.writer
        self._place_inner("")
        inner_shape = writer.in_range[writer.inner_dimension].shape
        # Loads go first where they can: one that follows a reduction would wait for its barrier.
        writer.compute(p for p in self.analysis.find("load") if not self.analysis.depth[p])
        for sweep in self.analysis.passes:
            writer.compute(self._roots(sweep))
            for reduction in self._reductions_of(sweep):
                shapes = writer.values[reduction.operand].shape, inner_shape
                element = reduction.element()
                if broadcast(shapes) != writer.tile:
                    element = f"tl.broadcast_to({element}, {list(writer.tile)})"
                reduction.merge([element], final=True)
                reduction.publish()
            writer.perform(sweep.effects)
        del writer.in_range[writer.inner_dimension]
        writer.perform(self.analysis.epilogue)

    def _looped(self) -> None:
        for sweep in self.analysis.passes:
            self.writer.line("")
            self._loop(sweep, "0", str(self.schedule.inner_block), final=True)
            for reduction in self._reductions_of(sweep):
                reduction.publish()
        self.writer.perform(self.analysis.epilogue)

    def _loop(self, sweep: Pass, start: str, step: str, final: bool) -> None:
        writer, analysis = self.writer, self.analysis
        roots = self._roots(sweep)
        writer.compute(p for p in analysis.needed(roots) if not analysis.per_element(p))
        lanes = {
            reduction: [
                writer.assign(f"{s.name}_lanes", constant(s.initial, s.type, writer.tile)).code
                for s in (*reduction.states, *reduction.aids)
            ]
            for reduction in self._reductions_of(sweep)
        }
        if len(analysis.passes) > 1:
            writer.eviction = "evict_first" if sweep is analysis.passes[-1] else "evict_last"
        with writer.block(
            f"for start in tl.range({start}, {self.count(self.inner_axes)}, {step}):"
        ):
            self._place_inner("start")
            writer.compute(roots)
            for reduction, names in lanes.items():
                reduction.update(names)
            writer.perform(sweep.effects)
            for scan in (p for p in analysis.find("scan") if p in writer.values):
                last = f"inner == start + {self.schedule.inner_block - 1}"
                chosen = f"tl.where({last}, partial_{scan}, {literal(0, writer.type_of(scan))})"
                writer.assign(f"carry_{scan}", f"carry_{scan} + {writer.reduce(chosen, 'add')}")
        for reduction, names in lanes.items():
            reduction.merge(names, final)

    def _split(self) -> None:
        writer, analysis, block = self.writer, self.analysis, self.schedule.inner_block
        writer.assign("split", f"tl.program_id(1){self._widen}")
        mask = ", mask=outer_mask" if writer.in_range else ""
        for stage, sweep in enumerate(analysis.passes):
            writer.line("")
            with writer.block(f"if stage == {stage}:"):
                self._merge_partials(self._roots(sweep))
                self._loop(sweep, f"split * {block}", f"splits * {block}", final=False)
                for state in (s for r in self._reductions_of(sweep) for s in r.states):
                    pointer = f"{state.name}_parts + outer * splits + split"
                    if not writer.in_range:
                        pointer = f"tl.broadcast_to({pointer}, [1, 1])"
                    writer.line(f"tl.store({pointer}, {state.name}{mask})")
        if analysis.epilogue:
            writer.line("")
            with writer.block(f"if stage == {len(analysis.passes)}:"):
                self._merge_partials([a for p in analysis.epilogue for a in writer.body[p].args])
                writer.perform(analysis.epilogue)

    def _merge_partials(self, roots: list[int]) -> None:
        """Finishes the reductions that `roots` need. The order is fixed, and so are the bits."""
        writer = self.writer
        used = {*roots, *(arg for p in self.analysis.needed(roots) for arg in writer.body[p].args)}
        reductions = [r for r in self.reductions.values() if not used.isdisjoint(r.positions)]
        if reductions:
            writer.assign(
                "part", self._lanes(self.schedule.max_splits, writer.inner_dimension).code
            )
            writer.assign("part_mask", "(part < splits)" + " & outer_mask" * bool(writer.in_range))
        for reduction in reductions:
            reduction.merge([self._load_partials(state) for state in reduction.states], final=True)
            reduction.publish()

    def _load_partials(self, state: State) -> str:
        pointer = f"{state.name}_parts + outer * splits + part"
        code = f"tl.load({pointer}, mask=part_mask, other={literal(state.initial, state.type)})"
        return self.writer.assign(f"{state.name}_splits", code).code
