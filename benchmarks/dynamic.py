"""Streams of calls whose bounds are random, or whose sizes come from data."""

import random
from functools import partial

import torch

import fuser
from benchmarks.contenders import prepare
from benchmarks.dynamic_workloads import BRANCHING, FROM_DATA
from benchmarks.measure import take_turns

_SETTLING_CALLS, _TIMED_CALLS = 500, 50


def _run_all(function, calls):
    for arguments in calls:
        function(*arguments)


def _measure(function, draw, contenders, seconds):
    """The timed calls are new ones. Plans are counted through `jit` alone."""
    source = random.Random(0)
    torch.manual_seed(0)
    runners = {name: prepare(name, function) for name in contenders}
    before = fuser.stats().concretizations
    _run_all(runners["fuser_jit"], (draw(source) for _ in range(_SETTLING_CALLS)))
    plans = fuser.stats().concretizations - before
    calls = [draw(source) for _ in range(_TIMED_CALLS)]
    for runner in runners.values():
        for arguments in calls:
            torch.testing.assert_close(runner(*arguments), function(*arguments))
    times = take_turns({name: partial(_run_all, f, calls) for name, f in runners.items()}, seconds)
    return {"plans": plans, "seconds": {name: t / _TIMED_CALLS for name, t in times.items()}}


def measure_dynamic(seconds):
    """Dynamo's own graphs multiply with free bounds, so those run only through `jit`."""
    cases = {name: (*case, ("eager", "fuser_jit")) for name, case in BRANCHING.items()}
    cases |= {name: (*case, ("eager", "fuser_jit", "fuser")) for name, case in FROM_DATA.items()}
    return {name: _measure(*cases[name], seconds) for name in cases}
