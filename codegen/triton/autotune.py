"""Times a variant's candidate schedules at its first launch, and keeps the fastest."""

import hashlib
import threading
from collections.abc import Callable, Sequence
from functools import partial

import torch

from codegen.kernel.ir import Kernel, Type
from codegen.triton.alignment import VECTOR_BYTES
from codegen.triton.calls import Launcher
from codegen.triton.facts import magnitudes
from concretize.symbolic.expr import constant

_WINNER_FILE = "fuser_winner"


def _repeatable(kernel: Kernel) -> bool:
    """Whether launching it twice is the same as launching it once."""
    return not any(store.in_place or store.accumulate for store in kernel.stores)


def tunable(kernel: Kernel) -> bool:
    """Whether it can be tried with no lasting effect: as it is, or on stand-in outputs, whose size
    must then follow from the arguments."""
    if _repeatable(kernel):
        return True
    from_data = any(i.op == "check" or (i.op, i.type) == ("cast", Type.INDEX) for i in kernel.body)
    return not from_data and magnitudes(kernel, [constant(1)] * kernel.sizes) is not None


def trial_arguments(
    kernel: Kernel, arguments: Sequence[int | float], device: torch.device
) -> tuple[list[int | float], list[torch.Tensor]]:
    """Arguments with which any number of launches is harmless, and the buffers that they need."""
    trial = list(arguments)
    buffers: list[torch.Tensor] = []
    if _repeatable(kernel):
        return trial, buffers
    sizes = arguments[len(kernel.pointers) :][: kernel.sizes]
    bounds = magnitudes(kernel, [constant(size) for size in sizes])
    assert bounds is not None
    for pointer in {store.pointer for store in kernel.stores}:
        elements = max(
            bounds[instr.args[0]].integer or 0
            for instr in kernel.body
            if instr.op in ("load", "store") and instr.pointer == pointer
        )
        # Addresses may be negative, and the stand-in must be aligned as the real buffer is.
        reach = (
            elements * kernel.pointers[pointer].dtype.itemsize // VECTOR_BYTES + 2
        ) * VECTOR_BYTES
        buffers.append(torch.zeros(2 * reach, dtype=torch.uint8, device=device))
        trial[pointer] = buffers[-1].data_ptr() + reach + arguments[pointer] % VECTOR_BYTES
    return trial, buffers


class Contest:
    """Which way to do a job is the fastest. Triton's cache directory keeps the winner."""

    def __init__(self, job: str, ways: int) -> None:
        from triton.runtime.cache import get_cache_manager

        self._cache = get_cache_manager(hashlib.sha256(job.encode()).hexdigest())
        self.winner: int | None = None
        if path := self._cache.get_file(_WINNER_FILE):
            with open(path, "rb") as file:
                self.winner = {str(way).encode(): way for way in range(ways)}.get(file.read())

    def hold(self, prepare: Callable[[], Sequence[Callable[[], object]]]) -> int | None:
        """Times the calls that `prepare` gives, unless that would synchronize during a capture.
        If there is no memory for them, the first wins, and that is not stored."""
        from triton import testing

        if torch.cuda.is_current_stream_capturing():
            return None
        try:
            times = [
                testing.do_bench(call, warmup=5, rep=20, return_mode="median") for call in prepare()
            ]
        except torch.OutOfMemoryError:
            self.winner = 0
        else:
            self.winner = times.index(min(times))
            self._cache.put(str(self.winner), _WINNER_FILE, binary=False)
        return self.winner


class Tuner:
    """A launch that chooses among candidates, the first of which is the untuned one."""

    def __init__(
        self, kernel: Kernel, candidates: Sequence[Launcher], job: str, device: torch.device
    ) -> None:
        self._kernel, self._candidates, self._device = kernel, candidates, device
        self._lock = threading.Lock()
        self._contest = Contest(job, len(candidates))

    def __call__(self, stream: int, *arguments: int | float) -> int | None:
        if torch.are_deterministic_algorithms_enabled():  # Another run may have another winner.
            return self._candidates[0](stream, *arguments)
        if self._contest.winner is None:
            self._choose(stream, arguments)
        return self._candidates[self._contest.winner or 0](stream, *arguments)

    def _choose(self, stream: int, arguments: Sequence[int | float]) -> None:
        kept: list[torch.Tensor] = []

        def prepare() -> list[Callable[[], object]]:
            trial, buffers = trial_arguments(self._kernel, arguments, self._device)
            kept.extend(buffers)
            return [partial(launch, stream, *trial) for launch in self._candidates]

        with self._lock:
            if self._contest.winner is None:
                self._contest.hold(prepare)
