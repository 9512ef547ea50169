"""Runs many launches of one kernel in one call.

`i32 many_launches(ptr arguments, i64 launches, i1 in_any_order)` takes their arguments one set
after another. If their order is free, the threads divide the small launches by their work, always
in the same way, so each finds its tensors in its own cache. A large one uses the threads itself.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from codegen.cpu.frame import ARGUMENTS, ZERO, argument, product
from codegen.cpu.llvm import Function, Register, constant
from codegen.kernel.ir import Kernel

MANY = "many_launches"
_LAUNCHES, _IN_ANY_ORDER = Register("i64", 0, "%launches"), Register("i1", 0, "%in_any_order")
_CONTEXT = ("ptr", "i64", "i64", "ptr")
_FEWEST_REDUCED = 4096
"""The mean number of elements from which reductions repay a block of scratch for each thread."""


def slot_count(kernel: Kernel) -> int:
    return len(kernel.pointers) + kernel.sizes + len(kernel.scalars)


class ManyLaunches:
    def __init__(self, kernel: Kernel, entry: str, most_alone: int) -> None:
        """A launch of up to `most_alone` elements would run on one thread."""
        self._kernel, self._entry, self._most_alone = kernel, entry, most_alone

    @contextmanager
    def _each(
        self, f: Function, arguments: Register, launches: Register
    ) -> Iterator[tuple[Register, Register]]:
        """The arguments of each launch, and its elements if it is small, or else 0."""
        kernel, first = self._kernel, len(self._kernel.pointers)
        with f.loop(0, launches, hint="launch") as number:
            own = f.offset(arguments, "i64", f.mul(number, slot_count(kernel)))
            extents = (argument(f, first + n, "i64", "extent", own) for n in range(kernel.rank))
            elements = product(f, extents)
            yield own, f.select(f.compare("sgt", elements, self._most_alone), 0, elements)

    def _launch(self, f: Function, arguments: Register, status: Register) -> None:
        failure = f.emit("i32", 0, f"call i32 @{self._entry}({arguments})", "failure")
        with f.when(f.compare("ne", failure, 0), rarely=True):
            f.do(f"store atomic {failure}, {status} monotonic, align 4")

    def worker(self, f: Function) -> str:
        context = Register("ptr", 0, "%context")
        arguments, launches, total, status = (
            f.load(f.offset(context, "i64", slot), type) for slot, type in enumerate(_CONTEXT)
        )
        thread, threads = (
            f.convert("sext", f.call(query, "i32", 0), "i64")
            for query in ("omp_get_thread_num", "omp_get_num_threads")
        )
        each, passed = f.add(f.binary("udiv", total, threads), 1), f.variable(ZERO, "passed")
        with self._each(f, arguments, launches) as (own, small):
            middle = f.add(passed.get(), f.binary("lshr", small, 1))
            passed.set(f.add(passed.get(), small))
            is_mine = f.compare("eq", f.binary("udiv", middle, each), thread)
            with f.when(f.binary("and", is_mine, f.compare("ne", small, 0))):
                self._launch(f, own, status)
        f.do("ret void")
        return f.text(f"internal void @{MANY}.worker(ptr %context)")

    def _share_small(self, f: Function, status: Register) -> Register:
        """Gives whether the threads have run them."""
        total = f.variable(ZERO, "total")
        with self._each(f, ARGUMENTS, _LAUNCHES) as (_, small):
            total.set(f.add(total.get(), small))
        least = f.mul(_LAUNCHES, _FEWEST_REDUCED if self._kernel.inner else 0)
        pays = f.compare("sgt", total.get(), f.intrinsic("smax", least, self._most_alone))
        shares = f.binary("and", pays, _IN_ANY_ORDER)
        with f.when(shares):
            context = f.stack(f"[{len(_CONTEXT)} x i64]", "context")
            for slot, value in enumerate((ARGUMENTS, _LAUNCHES, total.get(), status)):
                f.store(f.offset(context, "i64", slot), value)
            worker = Register("ptr", 0, f"@{MANY}.worker")
            threads = f.call("torch_threads", "i32", 0)
            f.call("GOMP_parallel", "void", 0, worker, context, threads, constant("i32", 0))
        return shares

    def entry(self, f: Function) -> str:
        status = f.stack("i32", "status")
        f.store(status, constant("i32", 0))
        shared = self._share_small(f, status) if "openmp" in f.features else constant("i1", False)
        with self._each(f, ARGUMENTS, _LAUNCHES) as (own, small):
            is_done = f.binary("and", shared, f.compare("ne", small, 0))
            with f.when(f.binary("xor", is_done, 1)):
                self._launch(f, own, status)
        f.do(f"ret {f.load(status, 'i32')}")
        return f.text(f"internal i32 @{MANY}({ARGUMENTS}, {_LAUNCHES}, {_IN_ANY_ORDER})")
