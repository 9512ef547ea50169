"""LLVM itself: IR to an object file, and an object file to a function in this process."""

import ctypes
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import NamedTuple

import llvmlite
import llvmlite.binding as llvm

from codegen.cpu.binding import BINDING, bind
from codegen.cpu.scratch import KEPT, KEPT_SYMBOL
from codegen.cpu.system import c_functions, thread_functions

LIBRARIES_PER_LINKER = 16
_LIBRARY_NUMBERS = itertools.count()
_MACHINES = threading.local()


class Processor(NamedTuple):
    triple: str
    cpu: str
    features: frozenset[str]

    @staticmethod
    def of(triple: str, cpu: str, features: Iterable[str]) -> "Processor":
        """Every 64-bit Arm has NEON, but LLVM lists no features on a Mac. On Windows, it can load
        only ELF objects."""
        implied = ["neon"] if triple.startswith(("aarch64", "arm64")) else []
        suffix = "-elf" if "windows" in triple else ""
        return Processor(triple + suffix, cpu, frozenset((*features, *implied)))

    @property
    def has_jitlink(self) -> bool:
        """JITLink keeps an object's sections together, so code reaches its constants by 32-bit
        offsets. The older linker maps each on its own, so its code must use whole addresses."""
        return "windows" not in self.triple

    @property
    def fingerprint(self) -> str:
        features = ",".join(sorted(self.features))
        return f"{self.triple} {self.cpu} {features} llvmlite {llvmlite.__version__}"


@cache
def host_processor() -> Processor:
    features = (name for name, present in llvm.get_host_cpu_features().items() if present)
    return Processor.of(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


@cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def _machine(processor: Processor) -> llvm.TargetMachine:
    """One for each thread, since a target machine is not safe to share."""
    machines: dict[Processor, llvm.TargetMachine] = vars(_MACHINES).setdefault("machines", {})
    if processor not in machines:
        _initialize()
        features = ",".join("+" + feature for feature in sorted(processor.features))
        if "sse4a" in processor.features:
            features += ",-sse4a"  # it has no AVX encoding, and stalls amid AVX code
        reloc, codemodel = ("pic", "small") if processor.has_jitlink else ("static", "large")
        machines[processor] = llvm.Target.from_triple(processor.triple).create_target_machine(
            processor.cpu, features, opt=2, reloc=reloc, codemodel=codemodel
        )
    return machines[processor]


def _emit_object(machine: llvm.TargetMachine, module: llvm.ModuleRef) -> bytes:
    """llvmlite holds one lock around all of LLVM. This step is most of a compile, and touches only
    its own machine and context, so it goes around the lock and kernels compile in parallel."""
    library = llvm.ffi.lib
    unlocked = getattr(library.LLVMPY_TargetMachineEmitToMemory, "_cfn", None)
    if unlocked is None:
        return bytes(machine.emit_object(module))
    with llvm.ffi.OutputString() as error:
        buffer = unlocked(machine, module, 1, error)
        if not buffer:
            raise RuntimeError(str(error))
    start, size = library.LLVMPY_GetBufferStart(buffer), library.LLVMPY_GetBufferSize(buffer)
    binary = ctypes.string_at(start, size)
    library.LLVMPY_DisposeMemoryBuffer(buffer)
    return binary


@contextmanager
def _prepared(source: str, processor: Processor) -> Iterator[llvm.ModuleRef]:
    """The IR is vectorised and its invariants are hoisted, so it only needs its variables put in
    registers. The full pipeline would take several times as long."""
    machine, context = _machine(processor), llvm.create_context()
    with llvm.parse_assembly(source, context) as module:
        module.triple = processor.triple
        module.data_layout = str(machine.target_data)
        module.verify()
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_dead_code_elimination_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.PipelineTuningOptions()))
        yield module


def translate(source: str, processor: Processor) -> bytes:
    """To an object file."""
    with _prepared(source, processor) as module:
        return _emit_object(_machine(processor), module)


def assembly(source: str, processor: Processor) -> str:
    with _prepared(source, processor) as module:
        return str(_machine(processor).emit_assembly(module))


@lru_cache(maxsize=1)
def _linker(generation: int) -> llvm.LLJIT:
    """A linker keeps 10 kB of each library that it has unloaded, and slows down with each. So it
    serves a few, and is freed with the last of them."""
    _initialize()
    return llvm.create_lljit_compiler(use_jit_link=host_processor().has_jitlink)


def link(binary: bytes, symbol: str) -> llvm.ResourceTracker:
    """Loads an object file. The result maps `symbol` to its address, and owns the code."""
    builder = llvm.JITLibraryBuilder().add_object_img(binary).add_current_process()
    for name, address in (thread_functions() | c_functions()).items():
        builder.import_symbol(name, address)
    builder.import_symbol(KEPT_SYMBOL, ctypes.addressof(KEPT))
    number = next(_LIBRARY_NUMBERS)
    linker = _linker(number // LIBRARIES_PER_LINKER)
    return builder.export_symbol(symbol).link(linker, f"kernel{number}")


def load(binary: bytes) -> Callable[..., int]:
    """A function from a launch's arguments to a status. It releases the GIL, and owns its code."""
    library = link(binary, BINDING)
    return bind(library[BINDING], library)
