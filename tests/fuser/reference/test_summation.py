import itertools
import math
from fractions import Fraction

import pytest
import torch
from torch.testing import assert_close

import fuser
from fuser.reference.summation import along_rows
from fuser.reference.validate import validate

EPS = torch.finfo(torch.float64).eps


def long_rows():
    torch.manual_seed(0)
    noise = torch.randn(5001, dtype=torch.float64)
    return [torch.full_like(noise, 0.1), noise, noise + 1e9, noise * 1e-200]


@pytest.mark.parametrize("row", long_rows())
def test_sums_and_variances_are_within_an_ulp_of_exact_arithmetic(row):
    terms = [Fraction(x) for x in row.tolist()]
    running = list(itertools.accumulate(terms))
    mean = running[-1] / len(terms)
    variance = sum((x - mean) ** 2 for x in terms) / (len(terms) - 1)
    expected = {"sum": running[-1], "mean": mean, "var": variance}
    for op, value in expected.items():
        assert along_rows(op, row, 1).item() == pytest.approx(float(value), rel=2 * EPS, abs=0)
    assert along_rows("cumsum", row).tolist() == pytest.approx(
        [float(x) for x in running], rel=EPS, abs=0
    )


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("op", ["sum", "mean", "cumsum", "var", "softmax", "log_softmax"])
def test_special_values_and_short_rows_are_as_in_eager(op):
    values = [[1, math.inf], [1, -math.inf], [math.nan, 1], [1e308, 1], [0, 0], [2, 3]]
    rows = torch.tensor(values, dtype=torch.float64)
    for length in (0, 1, 2):
        expected = getattr(torch, op)(rows[:, :length], -1)
        assert_close(along_rows(op, rows[:, :length], 1), expected, equal_nan=True)


def test_a_softmax_better_than_eagers_passes_and_a_worse_one_does_not():
    with fuser.FusionDefinition() as fd:
        fd.add_output(fd.ops.softmax(fd.define_tensor([-1], dtype=torch.float64), 0))
    x = torch.zeros(40_001, dtype=torch.float64)
    x[0] = 0.7
    fd.validate([x])
    with pytest.raises(fuser.FuserError, match="differs in"):
        validate(fd._graph, [x], lambda inputs: [x.softmax(0) * (1 + 1e-11)])
