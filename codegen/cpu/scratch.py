"""A launch's scratch memory.

The process keeps one block between launches. If it were freed, `malloc` could hand its pages back
to the system, and faulting them in again can take longer than the kernel. A launch that finds the
block in use, or too small, allocates its own. A new block is cleared, so that all its pages are
mapped: to prefetch from one that is not takes a walk of the page tables, every time.
"""

import ctypes

from codegen.cpu.llvm import NULL, Function, Register

KEPT_SYMBOL = "kept_scratch"
KEPT = ctypes.c_void_p()
"""The block, or null. Its first word is its size."""
_MOST_KEPT = 64 << 20
_HEADER, _LINE = 8, 64
_FETCHED_BEYOND = 32 << 10

_DEFINITIONS = f"""
@{KEPT_SYMBOL} = external global ptr
declare ptr @malloc(i64)
declare ptr @memset(ptr, i32, i64)
declare void @free(ptr)

define internal ptr @take_scratch(i64 %size) nounwind {{
  %kept = atomicrmw xchg ptr @{KEPT_SYMBOL}, ptr null acq_rel
  %none = icmp eq ptr %kept, null
  br i1 %none, label %allocate, label %measure
measure:
  %room = load i64, ptr %kept
  %fits = icmp ule i64 %size, %room
  br i1 %fits, label %reuse, label %allocate
reuse:
  ret ptr %kept
allocate:
  call void @free(ptr %kept)
  %bytes = add i64 %size, {_HEADER + _LINE + _FETCHED_BEYOND}
  %block = call ptr @malloc(i64 %bytes)
  %failed = icmp eq ptr %block, null
  br i1 %failed, label %done, label %mark
mark:
  call ptr @memset(ptr %block, i32 0, i64 %bytes)
  store i64 %size, ptr %block
  br label %done
done:
  ret ptr %block
}}

define internal void @leave_scratch(ptr %block) nounwind {{
  %room = load i64, ptr %block
  %small = icmp ule i64 %room, {_MOST_KEPT}
  br i1 %small, label %keep, label %done
keep:
  %other = atomicrmw xchg ptr @{KEPT_SYMBOL}, ptr %block acq_rel
  br label %done
done:
  %spare = phi ptr [%block, %0], [%other, %keep]
  call void @free(ptr %spare)
  ret void
}}
"""


def leave(f: Function, block: Register) -> None:
    f.do(f"call void @leave_scratch({block})")


def take(f: Function, size: Register, held: Register | None = None) -> tuple[Register, Register]:
    """A block, and the first cache line that is free in it. Returns from the entry point if there
    is no memory, after leaving the block that is `held`."""
    f.declarations[KEPT_SYMBOL] = _DEFINITIONS
    block = f.emit("ptr", 0, f"call ptr @take_scratch({size})")
    with f.when(f.compare("eq", block, NULL), rarely=True):
        if held:
            leave(f, held)
        f.do("ret i32 -1")
    start = f.offset(block, "i8", _HEADER)
    gap = f.binary("and", f.sub(0, f.convert("ptrtoint", start, "i64")), _LINE - 1)
    return block, f.offset(start, "i8", gap)
