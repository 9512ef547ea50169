"""Compiles a module for a GPU that need not be present."""

import json
from typing import NamedTuple

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.language.extra import libdevice
from triton.runtime.jit import JITFunction

from codegen.triton.loading import define
from codegen.triton.module import TritonModule
from codegen.triton.schedule import Device

OPTIONS: dict[str, object] = {
    # Contracting a * b + c in one pass and not in another would give one value two roundings.
    "enable_fp_fusion": False,
    "enable_reflect_ftz": False,
    # Keeps the device asserts, without adding any for integers that wrap.
    "debug": True,
    "sanitize_overflow": False,
}


class Binary(NamedTuple):
    code: bytes
    assembly: str
    metadata: dict[str, object]
    """Triton's own, which its launcher needs."""


def binary_suffix(device: Device) -> str:
    return "cubin" if device.backend == "cuda" else "hsaco"


def ast_source(module: TritonModule) -> ASTSource:
    # `triton.jit` would give an interpreted function if the user had set TRITON_INTERPRET.
    function = define(module, JITFunction, tl, libdevice)
    attributes = {
        (number,): [["tt.divisibility", module.divisors[name]]]
        for number, name in enumerate(module.signature)
        if name in module.divisors
    }
    return ASTSource(function, dict(module.signature), attrs=attributes)


def build(module: TritonModule, device: Device) -> Binary:
    options = {**OPTIONS, "num_warps": module.warps, "num_stages": module.stages}
    if device.backend == "cuda":
        options["maxnreg"] = module.registers
    compiled = triton.compile(
        ast_source(module),
        target=GPUTarget(device.backend, device.arch, device.warp_size),
        options=options,
    )
    return Binary(
        compiled.asm[binary_suffix(device)],
        compiled.asm.get("ptx" if device.backend == "cuda" else "amdgcn", ""),
        json.loads(json.dumps(compiled.metadata._asdict(), default=vars)),
    )
