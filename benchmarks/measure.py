"""Checking a result, and timing contenders in turns."""

import itertools
import random
import statistics
import sys
import time

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

_SAMPLE_SECONDS = 0.004
_MIN_ROUNDS = 7
_ULPS = 8
_FLUSHED_BYTES = 256 << 20
_CYCLES_IN_A_SECOND = 2e9


def synchronize():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def copied(args, widen=False):
    def copy(x):
        dtype = torch.float64 if widen and x.is_floating_point() else x.dtype
        return x.detach().to(dtype, copy=True).requires_grad_(x.requires_grad)

    return tree_map_only(torch.Tensor, copy, args)


def _outcome(function, args):
    """The results, and the inputs in case they were written."""
    return [x.detach() for x in tree_leaves((function(*args), args)) if torch.is_tensor(x)]


def check(contenders, oracle, args):
    """Each result must be no further from float64 than twice eager's error plus a few ulps. That
    is fuser's own rule, so the peers get ten times as much."""
    exact, eager = _outcome(oracle, copied(args, widen=True)), _outcome(oracle, copied(args))
    for name, function in contenders.items():
        for got, expected, truth in zip(
            _outcome(function, copied(args)), eager, exact, strict=True
        ):
            assert (got.shape, got.dtype) == (expected.shape, expected.dtype), name
            ulp = torch.finfo(got.dtype).eps * truth.abs().max() if got.is_floating_point() else 0
            allowed = 2 * (expected.double() - truth.double()).abs().max() + _ULPS * ulp
            error = (got.double() - truth.double()).abs().max()
            slack = 1 if name.startswith("fuser") else 10
            assert error <= slack * allowed, f"{name} is off by {error}, against {allowed}"


def require_compiled(name, call, codes):
    """Fails if Python itself runs one of these code objects, as it does where a compiler has given
    up. A compiled call runs other code in their place."""
    ran = set()
    sys.setprofile(lambda frame, event, argument: ran.add(id(frame.f_code)))
    try:
        call()
    finally:
        sys.setprofile(None)
    for code in codes:
        assert id(code) not in ran, f"{name} ran {code.co_qualname} in eager"


def _sample(call, count):
    synchronize()
    start = time.perf_counter()
    for _ in range(count):
        call()
    synchronize()
    return (time.perf_counter() - start) / count


def take_turns(calls, seconds):
    """Median seconds for each call. The order is shuffled in every round, because each call
    inherits the heap and the caches that the one before left."""
    counts = {}
    for name, call in calls.items():
        call()
        counts[name] = max(1, int(_SAMPLE_SECONDS / _sample(call, 2)))
    samples, order = {name: [] for name in calls}, list(calls)
    deadline = time.perf_counter() + seconds
    while len(samples[order[0]]) < _MIN_ROUNDS or time.perf_counter() < deadline:
        random.shuffle(order)
        for name in order:
            samples[name].append(_sample(calls[name], counts[name]))
    return {name: statistics.median(times) for name, times in samples.items()}


def time_on_gpu(calls, seconds):
    """Median seconds that the GPU spends on each call, between CUDA events and with a flushed L2.
    The GPU is held back while the host queues the call, so the host's time does not count."""
    flushed = torch.empty(_FLUSHED_BYTES, dtype=torch.uint8, device="cuda")
    waits = {name: 2 * _sample(call, 2) for name, call in calls.items()}
    samples, order = {name: [] for name in calls}, list(calls)
    deadline = time.perf_counter() + seconds
    while len(samples[order[0]]) < _MIN_ROUNDS or time.perf_counter() < deadline:
        random.shuffle(order)
        for name in order:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            torch.cuda._sleep(int(waits[name] * _CYCLES_IN_A_SECOND))
            flushed.zero_()
            start.record()
            calls[name]()
            end.record()
            end.synchronize()
            samples[name].append(start.elapsed_time(end) / 1000)
    return {name: statistics.median(times) for name, times in samples.items()}


def time_kernels(calls, seconds, device):
    return (time_on_gpu if device == "cuda" else take_turns)(calls, seconds)


def copy_seconds(size, device):
    """The time of a copy that reads and writes `size` bytes in all, into warm memory."""
    source = torch.rand(max(size // 8, 1), device=device)
    target = torch.zeros_like(source)
    return time_kernels({"copy": lambda: target.copy_(source)}, 0.1, device)["copy"]


def peak_bytes(call):
    """The most that torch's allocators hold during the call, beyond what they held before it."""
    with torch.profiler.profile(profile_memory=True) as profile:
        call()
    events = profile.profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    return max(itertools.accumulate(change for _, change in changes), default=0)


def loses(times):
    """Whether `jit` takes more than 1.25 times eager's time plus 5 µs."""
    return times["fuser_jit"] > 1.25 * times["eager"] + 5e-6
