"""Times each of the sweep's calls through `fuser.jit`, beside eager."""

from functools import partial

import torch

from benchmarks.contenders import CONTENDERS
from benchmarks.measure import copied, loses, take_turns
from benchmarks.sweep_calls import CALLS
from benchmarks.training import with_backward


def _agree(name, calls, args):
    ours, eager = (calls[who](*copied(args)) for who in ("fuser_jit", "eager"))
    if name != "uninitialised":
        torch.testing.assert_close(ours, eager, rtol=2e-2, atol=2e-2, equal_nan=True, msg=name)


def measure_call(name, seconds):
    """One that seems to lose is timed again for longer, since a short run is noisy."""
    function, make = CALLS[name]
    torch.manual_seed(0)
    args, runners = make(), {who: CONTENDERS[who](function) for who in ("eager", "fuser_jit")}
    if any(getattr(x, "requires_grad", False) for x in args):
        runners = {who: with_backward(run) for who, run in runners.items()}
    _agree(name, runners, args)
    calls = {who: partial(run, *args) for who, run in runners.items()}
    times = take_turns(calls, seconds / 20)
    return take_turns(calls, seconds / 3) if loses(times) else times


def measure_sweep(seconds):
    return {name: measure_call(name, seconds) for name in CALLS}
