"""The cost of a call itself: a tiny one, one with a new shape, and one with a new key."""

import statistics
import time
from functools import partial

import torch

import fuser
from benchmarks.cold import from_cold
from benchmarks.contenders import CONTENDERS, prepare
from benchmarks.kernels import arguments
from benchmarks.measure import check, synchronize, take_turns
from benchmarks.workloads import WORKLOADS, window_softmax

ONE_KERNEL_CALLS = ("window_softmax", "bias_gelu", "residual_rms_norm", "rope")


def _timed(call, *args):
    synchronize()
    start = time.perf_counter()
    call(*args)
    synchronize()
    return time.perf_counter() - start


def tiny_softmax(device):
    args = [torch.randn(2, 64, device=device), 2, -2]
    runners = {name: prepare(name, window_softmax) for name in ("eager", "fuser_jit")}
    check(runners, window_softmax, args)
    return take_turns({name: partial(run, *args) for name, run in runners.items()}, 1)


def prepare_host_time(name, device):
    """A small workload, called back to back, so that a GPU is always waiting for the host."""
    function, args = WORKLOADS[name][0], arguments(name, "small", 1, device)
    runners = {contender: prepare(contender, function) for contender in CONTENDERS}
    check(runners, function, args)
    return partial(take_turns, {c: partial(run, *args) for c, run in runners.items()}, 0.5)


def new_shapes(device):
    """Each of 600 small shapes on its first call, and on its third."""
    memory, results = torch.randn(1 << 16, device=device), {}

    def call(run, rows, columns, start):
        x = memory[: rows * columns].view(rows, columns)
        x.sum()  # so that the data is in cache for the first call too
        return _timed(run, x, start, -2)

    for name in ("fuser", "fuser_jit"):
        run = prepare(name, window_softmax)
        run(torch.randn(3, 40, device=device), 3, -2)
        times = []
        for number in range(600):
            rows, columns = 4 + number % 12, 100 + number
            times.append([call(run, rows, columns, 3 + number % 7) for _ in range(3)])
        first, _, third = map(statistics.median, zip(*times))
        results[name] = {"new": first, "repeated": third}
    return results


def _twenty_ops():
    with fuser.FusionDefinition() as fd:
        x, weight = fd.define_tensor([-1, -1]), fd.define_tensor([-1])
        start, stop = (fd.define_scalar(dtype=torch.int64) for _ in range(2))
        ops, part = fd.ops, x[:, start:stop]
        centred = part - ops.mean(part, -1, True)
        normal = centred * ops.rsqrt(ops.mean(centred * centred, -1, True) + 1e-5)
        scaled = normal * weight[start:stop] + 1
        gated = ops.silu(scaled) * ops.tanh(part) + ops.abs(part) * 0.5
        fd.add_output(ops.softmax(ops.relu(gated) * 0.125, -1))
    return fd


def new_key(device):
    """A call that moves a bound to another branch, in a fusion whose kernel is compiled."""
    tensors, times = [torch.randn(8, 64, device=device), torch.randn(64, device=device)], []
    for _ in range(15):
        fd = _twenty_ops()
        fd.execute([*tensors, 1, 40])
        before = fuser.stats()
        times.append(_timed(fd.execute, [*tensors, -50, 40]))
        assert fuser.stats().concretizations == before.concretizations + 1
        assert fuser.stats().kernels_compiled == before.kernels_compiled
    return {"ops": len(fd.concretize([*tensors, 1, 40]).ops), "seconds": statistics.median(times)}


def measure_calls(device):
    return {
        "tiny_softmax": tiny_softmax(device),
        "new_shapes": new_shapes(device),
        "new_key": new_key(device),
        "definition": from_cold("sliced_softmax", device)[0],
    }
