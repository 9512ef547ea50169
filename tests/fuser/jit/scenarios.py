"""Compares a scenario under `jit` with the same scenario in eager.

A scenario takes `fast`, which compiles a function or leaves it alone, and yields what to compare.
"""

import copy
import functools

import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import fuser


def _results(scenario, fast):
    torch.manual_seed(0)
    leaves = (leaf for result in scenario(fast) for leaf in tree_leaves(result))
    return [x.detach().clone() if torch.is_tensor(x) else copy.deepcopy(x) for x in leaves]


def like_eager(traces):
    """Makes a test of a scenario, which must need exactly this many traces."""

    def decorate(scenario):
        def test():
            expected = _results(scenario, lambda function: function)
            with fuser.watch() as report:
                actual = _results(scenario, fuser.jit)
            for got, wanted in zip(actual, expected, strict=True):
                assert type(got) is type(wanted)
                if torch.is_tensor(wanted):
                    assert_close(got, wanted)
                else:
                    assert got == wanted
            assert sum(event.level == "jit trace" for event in report.events) == traces

        functools.update_wrapper(test, scenario)
        del test.__wrapped__  # or pytest would take `fast` for a fixture
        return test

    return decorate
