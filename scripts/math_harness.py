"""Compiles one CPU math function alone, for any instruction set and vector width."""

import ctypes
from collections.abc import Callable
from functools import cache

import torch

from codegen.cpu import native
from codegen.cpu.llvm import Function, Register
from codegen.cpu.math import call_math
from codegen.cpu.native import Processor

ELEMENTS = {torch.float32: "float", torch.float64: "double", torch.uint8: "i8", torch.int8: "i8"}
ELEMENTS |= {torch.int16: "i16", torch.int32: "i32", torch.int64: "i64"}
BINARY = ("atan2", "fmod", "hypot", "pow")


HOST = native.host_processor()
WITHOUT_FMA = Processor(HOST.triple, "x86-64", frozenset({"sse2"}))


def source(name: str, element: str, lanes: int, machine: Processor) -> str:
    """LLVM IR whose function `apply` maps `name` over arrays of whole vectors."""
    f = Function(machine.features)
    output, *inputs = (Register("ptr", 0, text) for text in ("%output", "%x", "%y"))
    with f.loop(0, Register("i64", 0, "%count"), lanes or 1) as index:
        args = [f.load(f.offset(x, element, index), element, lanes) for x in inputs]
        result = call_math(f, name, args if name in BINARY else args[:1])
        f.store(f.offset(output, element, index), result)
    f.do("ret void")
    text = f.text("void @apply(i64 %count, ptr %output, ptr %x, ptr %y)")
    return text + "\n".join(f.declarations.values())


@cache
def compiled(
    name: str, dtype: torch.dtype, lanes: int = 16, machine: Processor = HOST
) -> Callable[..., torch.Tensor]:
    """`name` as a function of equally long one-dimensional tensors."""
    binary = native.translate(source(name, ELEMENTS[dtype], lanes, machine), machine)
    library = native.link(binary, "apply")
    signature = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * 3)

    def apply(*args: torch.Tensor) -> torch.Tensor:
        count = len(args[0])
        spare = -count % (lanes or 1)
        inputs = [torch.cat([x, x.new_ones(spare)]) if spare else x.contiguous() for x in args]
        output = torch.empty_like(inputs[0])
        pointers = (x.data_ptr() for x in (output, inputs[0], inputs[-1]))
        signature(library["apply"])(len(output), *pointers)
        return output[:count]

    return apply
