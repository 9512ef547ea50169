"""Steady-state time of each workload, for each contender."""

from functools import partial

import torch
from torch.utils._pytree import tree_leaves

import fuser
from benchmarks.contenders import CONTENDERS, own_copy
from benchmarks.measure import check, copied, copy_seconds, require_compiled, time_kernels
from benchmarks.training import TRAINING, with_backward
from benchmarks.workloads import SCALES, WORKLOADS

ALL_SCALES = SCALES | {"huge": 1 << 27}
NAMES = [*WORKLOADS, *TRAINING]
_WARM_STEPS, _TIMED_STEP = (0, 1), 2


def arguments(name, scale, step, device):
    with torch.device(device):
        args = (WORKLOADS | TRAINING)[name][1](ALL_SCALES[scale], step)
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


def prepare_workload(name, scale, device, seconds):
    """Compiles it for each contender, and gives the function that checks and times them."""
    function = (WORKLOADS | TRAINING)[name][0]
    wrap = with_backward if name in TRAINING else lambda f: f
    copies = {contender: own_copy(function) for contender in CONTENDERS}
    runners = {contender: wrap(CONTENDERS[contender](own)) for contender, own in copies.items()}
    fallbacks = fuser.stats().fallback_ops
    # Dynamic code is timed on a shape that it was not compiled for.
    for step in (*_WARM_STEPS, _TIMED_STEP):
        args = arguments(name, scale, step, device)
        for contender, runner in runners.items():
            if contender != "eager" and (contender != "inductor_static" or step == _TIMED_STEP):
                runner(*copied(args))
    assert fuser.stats().fallback_ops == fallbacks, f"fuser left a part of {name} to eager"

    def measure():
        args = arguments(name, scale, _TIMED_STEP, device)
        check(runners, wrap(function), args)
        size = _least_bytes(wrap(function), args)
        calls = {contender: partial(runner, *args) for contender, runner in runners.items()}
        times = time_kernels(calls, seconds, device)
        # jit counts what it gives up on, and runs a lone op as it is where that is faster.
        for contender in calls.keys() - {"eager", "fuser_jit"}:
            require_compiled(contender, calls[contender], [copies[contender].__code__])
        copy = copy_seconds(size, device)
        return {"workload": name, "scale": scale, "seconds": times, "copy_seconds": copy}

    return measure
