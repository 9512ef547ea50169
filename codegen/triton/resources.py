"""Reads from a GPU binary what it needs and how wide its accesses are."""

import re
import subprocess
import tempfile
from typing import NamedTuple

from codegen.target import CompiledKernel


class Resources(NamedTuple):
    registers: int
    """For each thread."""
    local_bytes: int
    """Each thread's stack and local memory, which is where spills go."""
    load_bits: int
    """The widest global load, copies to shared memory included, or 0 if there is none."""
    store_bits: int
    barriers: int
    instructions: tuple[int, ...] = ()
    """In each loop that accesses global memory, or in all of a kernel that has none. Only for
    NVIDIA: AMD's listing jumps backwards for more than loops."""
    matrix_instructions: int = 0
    """Those that run on tensor cores, or on AMD's matrix cores."""


_SASS_BITS = {"U8": 8, "S8": 8, "U16": 16, "S16": 16, "64": 64, "128": 128, "256": 256}
_GCN_BITS = {"byte": 8, "short": 16, "dword": 32}


def resources(compiled: CompiledKernel) -> Resources:
    if compiled.target.name.startswith("cuda"):
        return _of_cubin(compiled.binary)
    return _of_amdgcn(compiled.assembly)


def local_bytes(compiled: CompiledKernel) -> int:
    """That one of its `resources`, without the time that disassembling takes."""
    if compiled.target.name.startswith("cuda"):
        return _usage(compiled.binary)[1]
    return _of_amdgcn(compiled.assembly).local_bytes


def _number(pattern: str, text: str) -> int:
    found = re.search(pattern, text)
    if found is None:
        raise ValueError(f"the binary's description has nothing like {pattern!r}")
    return int(found[1])


def _listing(binary: bytes, *command: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary)
        file.flush()
        run = subprocess.run([*command, file.name], capture_output=True, text=True, check=True)
    return run.stdout


def _usage(binary: bytes) -> tuple[int, int]:
    """A cubin's registers and local bytes."""
    from triton import knobs

    usage = _listing(binary, knobs.nvidia.cuobjdump.path, "--dump-resource-usage")
    local = _number(r"STACK:(\d+)", usage) + _number(r"LOCAL:(\d+)", usage)
    return _number(r"REG:(\d+)", usage), local


def _of_cubin(binary: bytes) -> Resources:
    from triton import knobs

    sass = _listing(binary, knobs.nvidia.nvdisasm.path, "-c")

    def widest(opcode: str) -> int:
        accesses = [found.split(".") for found in re.findall(rf"\b{opcode}(\.[\w.]+)", sass)]
        widths = [next((_SASS_BITS[s] for s in a if s in _SASS_BITS), 32) for a in accesses]
        return max(widths, default=0)

    # What follows the last exit is padding, and the slow paths of division and the like.
    code = re.sub(r"/\*[0-9a-f]+\*/", "", sass[: sass.rindex("EXIT")])
    lines = [line.strip() for line in code.splitlines() if line.endswith((";", ":"))]
    counts = code.count("BAR.SYNC"), _instructions(lines), len(re.findall(r"\bHG?MMA\b", code))
    registers, local = _usage(binary)
    return Resources(registers, local, widest("LDG(?:STS)?"), widest("STG"), *counts)


def _instructions(lines: list[str]) -> tuple[int, ...]:
    """Of a listing of SASS instructions and labels."""
    instructions: list[str] = []
    labels: dict[str, int] = {}
    loops = []
    for line in lines:
        if line.endswith(":"):
            labels[line[:-1]] = len(instructions)
            continue
        instructions.append(line)
        if (jump := re.search(r"\bBRA\b.*\((\.L\w+)\)", line)) and jump[1] in labels:
            body = instructions[labels[jump[1]] :]
            loops += [len(body)] if re.search(r"\b(LDG|STG)\b", "\n".join(body)) else []
    return tuple(loops or [len(instructions)])


def _of_amdgcn(assembly: str) -> Resources:
    def widest(kind: str) -> int:
        accesses = re.findall(rf"(?:global|buffer)_{kind}_[us]?(byte|short|dword)x?(\d?)", assembly)
        return max((_GCN_BITS[unit] * int(count or 1) for unit, count in accesses), default=0)

    return Resources(
        _number(r"\.vgpr_count:\s+(\d+)", assembly),
        _number(r"\.private_segment_fixed_size:\s+(\d+)", assembly),
        widest("load"),
        widest("store"),
        assembly.count("s_barrier"),
        matrix_instructions=len(re.findall(r"\bv_(mfma|wmma)_", assembly)),
    )
