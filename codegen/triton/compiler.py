"""Compiles a program for a GPU that need not be present."""

import json
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.language.extra import libdevice
from triton.runtime.jit import JITFunction

from codegen.triton.loading import define
from codegen.triton.program import Program
from codegen.triton.schedule import Device

OPTIONS = {
    # Contracting a * b + c in one pass and not in another would give one value two roundings.
    "enable_fp_fusion": False,
    "enable_reflect_ftz": False,
    # Keeps the device asserts, without adding any for integers that wrap.
    "debug": True,
    "sanitize_overflow": False,
    "num_stages": 1,
}


class Binary(NamedTuple):
    code: bytes
    assembly: str
    metadata: dict[str, Any]
    """Triton's own, which its launcher needs."""


def binary_suffix(device: Device) -> str:
    return "cubin" if device.backend == "cuda" else "hsaco"


def ast_source(program: Program) -> Any:
    # `triton.jit` would give an interpreted function if the user had set TRITON_INTERPRET.
    function = define(program, JITFunction, tl, libdevice)
    attributes = {
        (number,): [["tt.divisibility", program.divisors[name]]]
        for number, name in enumerate(program.signature)
        if name in program.divisors
    }
    return ASTSource(function, dict(program.signature), attrs=attributes)


def build(program: Program, device: Device) -> Binary:
    compiled = triton.compile(
        ast_source(program),
        target=GPUTarget(device.backend, device.arch, device.warp_size),
        options={**OPTIONS, "num_warps": program.warps},
    )
    return Binary(
        compiled.asm[binary_suffix(device)],
        compiled.asm.get("ptx" if device.backend == "cuda" else "amdgcn", ""),
        json.loads(json.dumps(compiled.metadata._asdict(), default=vars)),
    )
