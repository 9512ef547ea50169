"""Steady-state time of each workload, for each contender."""

from functools import partial

import torch
from torch.utils._pytree import tree_leaves

from benchmarks.contenders import prepare
from benchmarks.measure import check, copied, copy_bandwidth, take_turns
from benchmarks.training import TRAINING, with_backward
from benchmarks.workloads import SCALES, WORKLOADS

ALL_SCALES = SCALES | {"huge": 1 << 27}
NAMES = [*WORKLOADS, *TRAINING]
_WARM_STEPS, _TIMED_STEP = (0, 1), 2


def arguments(name, scale, step, device):
    args = (WORKLOADS | TRAINING)[name][1](ALL_SCALES[scale], step)
    args = [arg.to(device) if torch.is_tensor(arg) else arg for arg in args]
    for arg in args:
        if name in TRAINING and torch.is_tensor(arg) and arg.is_floating_point():
            arg.requires_grad_()
    return args


def _least_bytes(function, args):
    """Each input read and each output written once. Of a written input, the changed part."""
    after = copied(args)
    total = sum(x.nbytes for x in tree_leaves(function(*after)))
    for old, new in zip(args, after):
        if torch.is_tensor(old):
            total += int((old != new).sum()) * old.itemsize or old.nbytes
    return total


def measure_workload(name, scale, contenders, device, seconds):
    torch.compiler.reset()
    function = (WORKLOADS | TRAINING)[name][0]
    wrap = with_backward if name in TRAINING else lambda f: f
    runners = {contender: wrap(prepare(contender, function)) for contender in contenders}
    for step in _WARM_STEPS:  # so that dynamic code is timed on a shape it was not compiled for
        args = arguments(name, scale, step, device)
        for contender, runner in runners.items():
            if contender not in ("eager", "inductor_static"):
                runner(*copied(args))
    args = arguments(name, scale, _TIMED_STEP, device)
    check(runners, wrap(function), args)
    size = _least_bytes(wrap(function), args)
    times = take_turns({c: partial(runner, *args) for c, runner in runners.items()}, seconds)
    copy_seconds = size / copy_bandwidth(size, device)
    return {"workload": name, "scale": scale, "seconds": times, "copy_seconds": copy_seconds}
