"""Programs of the kinds that broke other compilers, and the benchmark's workloads."""

import pytest
import torch

import fuser
from benchmarks.workloads import SCALES, WORKLOADS
from tests.fuser.backend.oracle import assert_as_accurate, assert_matches, fallbacks
from tests.fuser.backend.reported_cases import CASES

ILL_CONDITIONED = {"variance_large_mean"}


@pytest.mark.parametrize("name", CASES)
def test_a_reported_case_is_traced_once_for_each_rank_and_dtype(name, traces):
    _, function, make = CASES[name]
    jitted, kinds = fuser.jit(function), set()
    compare = assert_as_accurate if name in ILL_CONDITIONED else assert_matches
    for arguments in make():
        compare(jitted, function, *arguments)
        kinds.add(tuple((x.ndim, x.dtype) for x in arguments if isinstance(x, torch.Tensor)))
    assert (traces(), fallbacks()) == (len(kinds), 0)


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_is_traced_once_for_every_size(name, traces):
    function, make = WORKLOADS[name]
    jitted = fuser.jit(function)
    for step in (0, 1, 5):
        assert_as_accurate(jitted, function, *make(SCALES["small"], step))
    assert (traces(), fallbacks()) == (1, 0)
