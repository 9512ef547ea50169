"""Compiles one CPU math function alone, for any instruction set and vector width."""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import llvmlite.binding as llvm
import torch

from codegen.cpu.llvm import Function, Value
from codegen.cpu.math import call_math

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()

ELEMENTS = {torch.float32: "float", torch.float64: "double", torch.uint8: "i8", torch.int8: "i8"}
ELEMENTS |= {torch.int16: "i16", torch.int32: "i32", torch.int64: "i64"}
BINARY = ("atan2", "fmod", "hypot", "pow")


class Machine(NamedTuple):
    triple: str
    cpu: str
    features: frozenset[str]

    def create(self) -> llvm.TargetMachine:
        features = ",".join("+" + feature for feature in sorted(self.features))
        return llvm.Target.from_triple(self.triple).create_target_machine(self.cpu, features, 2)


HOST = Machine(
    llvm.get_process_triple(),
    llvm.get_host_cpu_name(),
    frozenset(name for name, present in llvm.get_host_cpu_features().items() if present),
)
WITHOUT_FMA = Machine(HOST.triple, "x86-64", frozenset({"sse2"}))


def build(name: str, element: str, lanes: int, machine: Machine) -> llvm.ModuleRef:
    """A module whose function `apply` maps `name` over arrays of whole vectors."""
    f = Function(machine.features)
    output, *inputs = (Value("ptr", 0, text) for text in ("%output", "%x", "%y"))
    with f.loop(0, Value("i64", 0, "%count"), lanes or 1) as index:
        args = [f.load(f.offset(x, element, index), element, lanes) for x in inputs]
        result = call_math(f, name, args if name in BINARY else args[:1])
        f.store(f.offset(output, element, index), result)
    f.do("ret void")
    text = f.text("void @apply(i64 %count, ptr %output, ptr %x, ptr %y)")
    module = llvm.parse_assembly(text + "\n".join(f.declarations.values()))
    module.triple = machine.triple
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.run(module, llvm.create_pass_builder(machine.create(), llvm.PipelineTuningOptions()))
    return module


@cache
def compiled(
    name: str, dtype: torch.dtype, lanes: int = 16, machine: Machine = HOST
) -> Callable[..., torch.Tensor]:
    """`name` as a function of equally long one-dimensional tensors."""
    module = build(name, ELEMENTS[dtype], lanes, machine)
    engine = llvm.create_mcjit_compiler(module, machine.create())
    engine.finalize_object()
    signature = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * 3)
    native = signature(engine.get_function_address("apply"))
    native.engine = engine  # type: ignore[attr-defined]  # It owns the code.

    def apply(*args: torch.Tensor) -> torch.Tensor:
        count = len(args[0])
        spare = -count % (lanes or 1)
        inputs = [torch.cat([x, x.new_ones(spare)]) if spare else x.contiguous() for x in args]
        output = torch.empty_like(inputs[0])
        pointers = (x.data_ptr() for x in (output, inputs[0], inputs[-1]))
        native(len(output), *pointers)
        return output[:count]

    return apply
