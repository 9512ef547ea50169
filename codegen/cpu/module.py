"""A kernel's LLVM module: the body that each thread runs, and the entry point that starts them.

`i32 entry_point(ptr arguments)` takes the pointers, the sizes and the scalars in 8-byte slots.
It gives 0, the number of a check that failed, or -1 if memory ran out.
"""

from codegen.cpu.access import ZEROS_DEFINITION
from codegen.cpu.binding import write_binding
from codegen.cpu.frame import ARGUMENTS, ONE, PARAMETERS, ZERO, Frame, argument, product
from codegen.cpu.llvm import Function, Value, constant
from codegen.cpu.reuse import cost_of
from codegen.cpu.schedules.columns import Columns
from codegen.cpu.schedules.pointwise import Pointwise, ShortRows
from codegen.cpu.schedules.rows import Rows
from codegen.cpu.schedules.schedule import Schedule
from codegen.cpu.schedules.transpose import Transpose, transposed_loads
from codegen.kernel.analysis import Analysis
from codegen.kernel.ir import Kernel
from codegen.kernel.liveness import checks_only
from codegen.target import Description

_ENTRY = "entry_point"
_WORK_FOR_THREADS = 300_000
"""In additions. Below this, waking the other threads costs more than they save."""
_SPLIT_LENGTH = 16_384
_ACCESS_COST = 2
_CONTEXT = ("ptr", "ptr", "ptr", "i64", "i1")
_NULL = Value("ptr", 0, "null")
_CONTROL = dict.fromkeys(range(32), " ")
"""Control characters, which could end a comment."""


def _schedule(analysis: Analysis, across_rows: bool) -> Schedule:
    """Vectors follow memory, unless its rows are so short that they must go `across_rows`."""
    if analysis.kernel.inner:
        return Columns(analysis) if across_rows != analysis.reduces_columns else Rows(analysis)
    if across_rows:
        return ShortRows()
    transposed = transposed_loads(analysis)
    return Transpose(*transposed) if transposed else Pointwise()


class _Module:
    def __init__(self, features: frozenset[str]) -> None:
        self.features = features
        self.functions: list[str] = []
        self.declarations: dict[str, str] = {"zeros": ZEROS_DEFINITION}

    def function(self) -> Function:
        f = Function(self.features)
        f.declarations = self.declarations
        return f

    def add_body(self, name: str, analysis: Analysis, schedule: Schedule) -> None:
        f = self.function()
        schedule.write(Frame(f, analysis))
        f.do("ret void")
        self.functions.append(f.text(f"internal void @{name}({PARAMETERS})"))

    def add_worker(self, name: str) -> None:
        f, context = self.function(), Value("ptr", 0, "%context")
        shared = [
            f.load(f.offset(context, "i64", slot), type) for slot, type in enumerate(_CONTEXT)
        ]
        team = [f.call(query, "i32", 0) for query in ("omp_get_thread_num", "omp_get_num_threads")]
        _call(f, name, *shared, *(f.convert("sext", number, "i64") for number in team))
        f.do("ret void")
        self.functions.append(f.text(f"internal void @{name}.worker(ptr %context)"))


def _call(f: Function, name: str, *arguments: Value) -> None:
    f.do(f"call void @{name}({', '.join(map(str, arguments))})")


def _threads(f: Function, analysis: Analysis, elements: Value) -> Value:
    body = analysis.kernel.body
    varying = (instr for instr, axes in zip(body, analysis.axes) if axes)
    cost = sum(cost_of(i) + _ACCESS_COST * (i.op in ("load", "store")) for i in varying)
    threads = f.variable(ONE, "threads")
    with f.when(f.compare("sgt", elements, _WORK_FOR_THREADS // max(cost, 1))):
        threads.set(f.convert("sext", f.call("torch_threads", "i32", 0), "i64"))
    return threads.get()


def _run(
    module: _Module, f: Function, name: str, kernel: Kernel, across_rows: bool, status: Value
) -> None:
    analysis = Analysis(kernel)
    schedule = _schedule(analysis, across_rows)
    module.add_body(name, analysis, schedule)
    first = len(kernel.pointers)
    extents = [
        argument(f, first + axis, "i64", "extent") for axis in range(kernel.outer + kernel.inner)
    ]
    # Writes to one element must keep their order.
    threaded = "openmp" in f.features and not analysis.scatters and bool(analysis.find("store"))
    elements = product(f, extents)
    threads = _threads(f, analysis, elements) if threaded else ONE
    several = f.compare("sgt", threads, 1)
    split, units = constant("i1", False), schedule.units(f, extents)
    if units is not None:
        few = f.compare("slt", units, f.mul(threads, 4))
        uneven = f.compare("ne", f.binary("urem", units, threads), 0)
        long = f.compare("sge", elements, f.mul(units, _SPLIT_LENGTH))
        split = f.binary("and", f.binary("and", few, uneven), long)
    room = schedule.room(f, extents)
    memory = scratch = _NULL
    if room != 0:
        memory = f.call("malloc", "ptr", 0, f.add(f.mul(threads, room), 64))
        with f.when(f.compare("eq", memory, _NULL), rarely=True):
            f.do("ret i32 -1")
        scratch = f.offset(
            memory, "i8", f.binary("and", f.sub(0, f.convert("ptrtoint", memory, "i64")), 63)
        )
    shared = (ARGUMENTS, status, scratch, f.add(ZERO, room), split)
    if threaded:
        module.add_worker(name)
        with f.when(several):
            context = f.stack(f"[{len(_CONTEXT)} x i64]", "context")
            for slot, value in enumerate(shared):
                f.store(f.offset(context, "i64", slot), value)
            worker, count = Value("ptr", 0, f"@{name}.worker"), f.convert("trunc", threads, "i32")
            f.call("GOMP_parallel", "void", 0, worker, context, count, constant("i32", 0))
    with f.when(f.binary("xor", several, 1)):
        _call(f, name, *shared, ZERO, ONE)
    if room != 0:
        f.call("free", "void", 0, memory)


def write_module(
    kernel: Kernel, across_rows: bool, about: Description, features: frozenset[str]
) -> str:
    module = _Module(features)
    f = module.function()
    status = f.stack("i32", "status")
    f.store(status, constant("i32", 0))
    ops = {instr.op for instr in kernel.body}
    if "check" in ops and any(i.op == "store" and i.attr.in_place for i in kernel.body):
        # A bad index must not leave the caller's tensor half written.
        _run(module, f, "checks", checks_only(kernel), across_rows, status)
        failure = f.load(status, "i32")
        with f.when(f.compare("ne", failure, 0), rarely=True):
            f.do(f"ret {failure}")
    _run(module, f, about.name, kernel, across_rows, status)
    f.do(f"ret {f.load(status, 'i32')}")
    header = [
        "; " + line.encode("ascii", "replace").decode().translate(_CONTROL) for line in about.header
    ]
    entry = f.text(f"internal i32 @{_ENTRY}(ptr %arguments)")
    binding = write_binding(module.function(), kernel, _ENTRY)
    return "\n".join(
        [*header, *module.functions, entry, binding, *module.declarations.values(), ""]
    )
