"""A kernel's LLVM module: the body that each thread runs, and the entry point that starts them.

`i32 entry_point(ptr arguments)` takes the pointers, the sizes and the scalars in 8-byte slots.
It gives 0, the number of a check that failed, or -1 if memory ran out.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from codegen.cpu.access import ZEROS_DEFINITION
from codegen.cpu.binding import write_binding, write_binding_of_many
from codegen.cpu.frame import (
    ARGUMENTS,
    ONE,
    PARAMETERS,
    ZERO,
    Frame,
    argument,
    parts_of_a_thread,
    product,
)
from codegen.cpu.llvm import NULL, Function, Register, constant
from codegen.cpu.many import ManyLaunches
from codegen.cpu.nested import reduce_nested
from codegen.cpu.openmp import definitions
from codegen.cpu.products.choice import Tiled, product_schedule, tiled
from codegen.cpu.products.tiles import Machine
from codegen.cpu.reuse import cost_of
from codegen.cpu.schedules.columns import Columns
from codegen.cpu.schedules.pointwise import Pointwise, RowBlocks, ShortRows
from codegen.cpu.schedules.rows import Rows
from codegen.cpu.schedules.scatters import Scatters, unscattered_axis
from codegen.cpu.schedules.schedule import Schedule
from codegen.cpu.schedules.transpose import Transpose, transposed_loads
from codegen.cpu.scratch import leave, take
from codegen.kernel.analysis import Analysis
from codegen.kernel.apart import apart
from codegen.kernel.ir import Kernel
from codegen.kernel.liveness import checks_only
from codegen.kernel.partials import Partition, Piece, partition
from codegen.kernel.products import as_sums
from codegen.kernel.verify import verify
from codegen.target import Description, Variant

_ENTRY = "entry_point"
_WORK_FOR_THREADS = 300_000
"""In additions. Below this, waking the other threads costs more than they save."""
_SPLIT_LENGTH = 16_384
_ACCESS_COST = 2
_CONTEXT = ("ptr", "ptr", "ptr", "i64", "i1")
_CONTROL = dict.fromkeys(range(32), " ")
"""Control characters, which could end a comment."""


def _schedule(analysis: Analysis, short_axes: int) -> tuple[Analysis, Schedule]:
    """Vectors follow memory, unless its rows are so short that they must go across them. Also
    gives the analysis of the kernel as the schedule has rewritten it."""
    if analysis.kernel.inner and bool(short_axes) != analysis.reduces_columns:
        columns = Columns(analysis)
        return columns.analysis, columns
    if analysis.kernel.inner:
        rows = Rows(analysis)
        return rows.analysis, rows
    if (shared := unscattered_axis(analysis)) is not None:
        return analysis, Scatters(shared)
    if short_axes:
        return analysis, ShortRows(short_axes)
    if transposed := transposed_loads(analysis):
        return analysis, Transpose(*transposed)
    return analysis, RowBlocks() if RowBlocks.pays(analysis) else Pointwise()


class Choice(NamedTuple):
    """A variant, by the names of its facts. A kernel may lack the later ones."""

    short_axes: int = 0
    """How many of the last axes are too short for vectors, which then go across the rows."""
    columns_apart: int = 0


class _Module:
    def __init__(self, features: frozenset[str]) -> None:
        self.features = features
        self.functions: list[str] = []
        self.declarations: dict[str, str] = {"zeros": ZEROS_DEFINITION, **definitions(features)}

    def function(self) -> Function:
        f = Function(self.features)
        f.declarations = self.declarations
        return f

    def add_body(self, name: str, analysis: Analysis, schedule: Schedule) -> None:
        f = self.function()
        schedule.write(Frame(f, analysis, reduce_nested))
        f.do("ret void")
        self.functions.append(f.text(f"internal void @{name}({PARAMETERS})"))

    def add_worker(self, name: str) -> None:
        f, context = self.function(), Register("ptr", 0, "%context")
        shared = [
            f.load(f.offset(context, "i64", slot), type) for slot, type in enumerate(_CONTEXT)
        ]
        team = [f.call(query, "i32", 0) for query in ("omp_get_thread_num", "omp_get_num_threads")]
        _call(f, name, *shared, *(f.convert("sext", number, "i64") for number in team))
        f.do("ret void")
        self.functions.append(f.text(f"internal void @{name}.worker(ptr %context)"))


def _call(f: Function, name: str, *arguments: Register) -> None:
    f.do(f"call void @{name}({', '.join(map(str, arguments))})")


def _cost_of_a_point(analysis: Analysis) -> int:
    varying = (instr for instr, axes in zip(analysis.kernel.body, analysis.axes) if axes)
    return sum(cost_of(i) + _ACCESS_COST * (i.op in ("load", "store")) for i in varying)


def _threads(f: Function, analysis: Analysis, elements: Register) -> Register:
    return _threads_for(f, elements, _cost_of_a_point(analysis))


def _threads_for(f: Function, elements: Register, cost: int) -> Register:
    threads = f.variable(ONE, "threads")
    with f.when(f.compare("sgt", elements, _WORK_FOR_THREADS // max(cost, 1))):
        threads.set(f.convert("sext", f.call("torch_threads", "i32", 0), "i64"))
    return threads.get()


def _is_threaded(f: Function, analysis: Analysis) -> bool:
    """Writes to one element must keep their order."""
    may_collide = analysis.scatters and unscattered_axis(analysis) is None
    return "openmp" in f.features and not may_collide and bool(analysis.find("store"))


def _extents(f: Function, kernel: Kernel, slots: Register = ARGUMENTS) -> list[Register]:
    first = len(kernel.pointers)
    return [argument(f, first + axis, "i64", "extent", slots) for axis in range(kernel.rank)]


def _points(f: Function, analysis: Analysis, extents: Sequence[Register]) -> Register:
    """About how many it runs. Rows that each have their own bound are taken to share the inner
    extent, as segments do."""
    sharing = [axis for axis in analysis.kernel.outer_axes if analysis.varies(analysis.bound, axis)]
    return product(f, (extent for axis, extent in enumerate(extents) if axis not in sharing[-1:]))


class _Setting(NamedTuple):
    """What the entry point runs a kernel with."""

    status: Register
    short_axes: int = 0
    slots: Register = ARGUMENTS
    threads: Register | None = None
    """If they are chosen already."""
    held: Register | None = None


def _run(module: _Module, f: Function, name: str, kernel: Kernel, setting: _Setting) -> None:
    if pieces := partition(kernel):
        _run_in_parts(module, f, name, kernel, pieces, setting.status)
        return
    analysis, schedule = _schedule(Analysis(kernel), setting.short_axes)
    _run_scheduled(module, f, name, analysis, schedule, setting)


def _run_products(
    module: _Module, f: Function, name: str, products: Tiled, variant: Variant, status: Register
) -> None:
    analysis, extents = products.analysis, _extents(f, products.analysis.kernel)
    schedule = product_schedule(products, variant, Machine.of(f.features))
    threads = _threads_for(f, schedule.work(f, extents), 1) if _is_threaded(f, analysis) else ONE
    _run_scheduled(module, f, name, analysis, schedule, _Setting(status, threads=threads))


def _run_scheduled(
    module: _Module,
    f: Function,
    name: str,
    analysis: Analysis,
    schedule: Schedule,
    setting: _Setting,
) -> None:
    kernel = analysis.kernel
    module.add_body(name, analysis, schedule)
    extents, threaded = _extents(f, kernel, setting.slots), _is_threaded(f, analysis)
    elements = _points(f, analysis, extents)
    threads = setting.threads or (_threads(f, analysis, elements) if threaded else ONE)
    several = f.compare("sgt", threads, 1)
    split, units = constant("i1", False), schedule.units(f, extents)
    if units is not None:
        few = f.compare("slt", units, f.mul(threads, 4))
        uneven = f.compare("ne", f.binary("urem", units, threads), 0)
        long = f.compare("sge", elements, f.mul(units, _SPLIT_LENGTH))
        split = f.binary("and", f.binary("and", few, uneven), long)
    room = schedule.room(f, extents)
    memory = scratch = NULL
    if room != 0:
        memory, scratch = take(f, f.mul(threads, room), setting.held)
    shared = (setting.slots, setting.status, scratch, f.add(ZERO, room), split)
    if threaded:
        module.add_worker(name)
        with f.when(several):
            context = f.stack(f"[{len(_CONTEXT)} x i64]", "context")
            for slot, value in enumerate(shared):
                f.store(f.offset(context, "i64", slot), value)
            worker, count = (
                Register("ptr", 0, f"@{name}.worker"),
                f.convert("trunc", threads, "i32"),
            )
            f.call("GOMP_parallel", "void", 0, worker, context, count, constant("i32", 0))
    with f.when(f.binary("xor", several, 1)):
        _call(f, name, *shared, ZERO, ONE)
    if room != 0:
        leave(f, memory)


def _slots(
    f: Function,
    whole: Kernel,
    piece: Piece,
    partials: Sequence[Register] = (),
    parts: Register = ONE,
) -> Register:
    """The arguments of a piece of the kernel that the entry point was called for."""
    first = len(whole.pointers)

    def given(slots: Iterable[int]) -> list[Register]:
        return [argument(f, slot, "i64", "argument") for slot in slots]

    values = [*given(range(first)), *partials]
    for size in piece.sizes:
        values += [parts] if size is None else given([first + size])
    values += given(first + whole.sizes + number for number in range(len(whole.scalars)))
    slots = f.stack(f"[{len(values)} x i64]", "arguments")
    for slot, value in enumerate(values):
        f.store(f.offset(slots, "i64", slot), value)
    return slots


def _run_in_parts(
    module: _Module, f: Function, name: str, kernel: Kernel, pieces: Partition, status: Register
) -> None:
    """A kernel with column reductions. Each thread's rows are a part."""
    analysis, extents = Analysis(pieces.rows.kernel), _extents(f, kernel)
    threads = _threads(f, analysis, product(f, extents)) if _is_threaded(f, analysis) else ONE
    parts = f.mul(threads, parts_of_a_thread(f, kernel, extents))
    span = f.mul(product(f, [parts, *(extents[axis] for axis in kernel.inner_axes)]), 8)
    memory, start = take(f, f.mul(span, len(pieces.partials)))
    partials = [f.offset(start, "i8", f.mul(span, n)) for n in range(len(pieces.partials))]
    for role, piece in (("clear", pieces.clear), ("rows", pieces.rows), ("merge", pieces.merge)):
        slots = _slots(f, kernel, piece, partials, parts)
        setting = _Setting(status, 0, slots, threads if piece is pieces.rows else None, memory)
        _run(module, f, f"{name}.{role}", piece.kernel, setting)
    leave(f, memory)


def _binding(module: _Module, kernel: Kernel) -> str:
    if not kernel.takes_many:
        return write_binding(module.function(), kernel, _ENTRY)
    most_alone = _WORK_FOR_THREADS // max(_cost_of_a_point(Analysis(kernel)), 1)
    many = ManyLaunches(kernel, _ENTRY, most_alone)
    module.functions.append(many.entry(module.function()))
    if "openmp" in module.features:
        module.functions.append(many.worker(module.function()))
    return write_binding_of_many(module.function(), kernel)


def write_module(
    kernel: Kernel, variant: Variant, about: Description, features: frozenset[str]
) -> str:
    products = tiled(Analysis(verify(kernel)))
    choice = Choice() if products else Choice(*variant)
    module = _Module(features)
    binding = _binding(module, kernel)
    f = module.function()
    status = f.stack("i32", "status")
    f.store(status, constant("i32", 0))
    setting, ops = _Setting(status, choice.short_axes), {instr.op for instr in kernel.body}
    if "check" in ops and any(store.in_place for store in kernel.stores):
        # A bad index must not leave the caller's tensor half written.
        _run(module, f, "checks", checks_only(as_sums(kernel)), setting)
        failure = f.load(status, "i32")
        with f.when(f.compare("ne", failure, 0), rarely=True):
            f.do(f"ret {failure}")
    kernel = as_sums(kernel)
    if products:
        _run_products(module, f, about.name, products, variant, status)
    elif choice.columns_apart and (pieces := apart(kernel)):
        for role, piece in zip(("rows", "columns"), pieces):
            own = setting._replace(slots=_slots(f, kernel, piece))
            _run(module, f, f"{about.name}.{role}", piece.kernel, own)
    else:
        _run(module, f, about.name, kernel, setting)
    f.do(f"ret {f.load(status, 'i32')}")
    header = [
        "; " + line.encode("ascii", "replace").decode().translate(_CONTROL) for line in about.header
    ]
    entry = f.text(f"internal i32 @{_ENTRY}(ptr %arguments)")
    return "\n".join(
        [*header, *module.functions, entry, binding, *module.declarations.values(), ""]
    )
