"""Programs of the kinds that broke other compilers, and the benchmark's workloads."""

import pytest
import torch

from benchmarks.workloads import SCALES, WORKLOADS
from tests.fuser.backend.oracle import assert_as_accurate, assert_matches, fallbacks, graphs_traced
from tests.fuser.backend.reported_cases import CASES

ILL_CONDITIONED = {"variance_large_mean"}


@pytest.mark.parametrize("name", CASES)
def test_a_reported_case_matches_eager_with_no_fallback(name):
    _, function, make = CASES[name]
    compiled = torch.compile(function, backend="fuser", fullgraph=True)
    compare = assert_as_accurate if name in ILL_CONDITIONED else assert_matches
    for arguments in make():
        compare(compiled, function, *arguments)
    assert not fallbacks()


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_is_one_fusion_for_every_size(name, programs):
    function, make = WORKLOADS[name]
    compiled = torch.compile(function, backend="fuser", fullgraph=True, dynamic=True)
    for step in (0, 1, 5):
        assert_as_accurate(compiled, function, *make(SCALES["small"], step))
    assert not fallbacks()
    assert graphs_traced() <= 2  # the second, if two sizes happened to be equal in the first
    assert {len(program.parts) for program in programs} == {1}
