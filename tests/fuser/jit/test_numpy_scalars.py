"""A NumPy scalar keeps its type and its arithmetic inside a trace, and stays symbolic."""

import numpy
import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import fuser

FLOATS = (numpy.float16, numpy.float32, numpy.float64)
INTS = (numpy.uint8, numpy.int32, numpy.int64)


def assert_same_in_one_trace(function, calls):
    traces = []
    jitted = fuser.jit(function)
    for arguments in calls:
        ours, eagers = (tree_leaves(f(*arguments)) for f in (jitted, function))
        assert [type(x) for x in ours] == [type(x) for x in eagers]
        assert_close(ours, eagers, rtol=0, atol=0)
        traces.append(jitted.definition(*arguments))
    assert all(trace is traces[0] for trace in traces)


@pytest.mark.parametrize("kind", FLOATS)
def test_a_float_rounds_as_numpy_rounds_it(kind):
    def uses(x, s):
        operands = x * s, s * x, x.long() * s, x[0] + s, x.clamp(max=s)
        computed = x * (1 - s / 3), x * numpy.sqrt(s), x * (s.item() / 3), x + -s * x.shape[0]
        return operands, computed, torch.tensor(s), s * 2, x if isinstance(s, float) else -x

    x = torch.tensor([1.0, 2.0, 5.0], dtype=torch.float64)
    assert_same_in_one_trace(uses, [(x, kind(s)) for s in (0.9, 2.7)])


@pytest.mark.parametrize("kind", INTS)
@pytest.mark.filterwarnings("ignore:overflow encountered")
def test_an_int_indexes_and_wraps_as_numpy_does(kind):
    def uses(x, n):
        return x[n], x[n : n + 2], x * (n * 100), x * (n / 4), torch.tensor([n, n]), n - 1

    assert_same_in_one_trace(uses, [(torch.arange(9), kind(n)) for n in (2, 5)])


def test_python_numbers_and_sizes_meet_numpy_constants_as_in_eager():
    def uses(x, s):
        third = numpy.float32(1 / 3)
        return x * (third * s), x * (s * third), x / numpy.sqrt(x.shape[0]), third + s

    calls = [(torch.ones(n, dtype=torch.float64), s) for n, s in ((4, 0.1), (16, 0.7))]
    assert_same_in_one_trace(uses, calls)


def test_a_comparison_is_made_in_numpys_type_and_guarded():
    def choose(x, s):
        return x + 1 if s == 0.1 else x - 1

    jitted, x = fuser.jit(choose), torch.ones(2)
    for s in (numpy.float32(0.1), numpy.float32(0.2), numpy.float64(0.1), numpy.longdouble(0.1)):
        assert_close(jitted(x, s), choose(x, s))


def test_the_gradient_of_a_power_does_not_round_its_exponent():
    x, exponent = (
        torch.tensor([1.5, 9.0], dtype=torch.float64, requires_grad=True),
        numpy.float16(0.05),
    )
    powers = (run(x, exponent).sum() for run in (fuser.jit(lambda x, n: x**n), torch.pow))
    assert_close(*(torch.autograd.grad(power, x) for power in powers))
