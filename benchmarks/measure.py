"""Checking a result, and timing contenders in turns."""

import random
import statistics
import time

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

_SAMPLE_SECONDS = 0.004
_MIN_ROUNDS = 7
_ULPS = 8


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


def copy_bandwidth(size, device):
    """Bytes read and written in a second by a copy that moves `size` bytes, into warm memory."""
    source = torch.ones(max(size // 8, 1), device=device)
    target = torch.zeros_like(source)
    return size / take_turns({"copy": lambda: target.copy_(source)}, 0.1)["copy"]
