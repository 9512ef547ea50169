"""NaN, infinities, signed zeros, ties, cancellation and wrapping."""

from math import inf, nan

import pytest
import torch

from codegen.kernel.ir import to_float32
from concretize.graph.ir import FLOATS, INTEGERS
from concretize.graph.pointwise import OF_TORCH
from tests.eager import EAGER, assert_like_eager, check, define

SPECIAL = [nan, inf, -inf, 0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 2.0, -2.5, 3.0, 1.5, 100.0, -100.0]
# Of two zeros, eager's vector and scalar code pick different ones.
PICK_EITHER_ZERO = ("maximum", "minimum", "fmax", "fmin")


def _ops(arity, kind):
    rows = OF_TORCH.values()
    names = [row.name for row in rows if row.arity == arity and kind in row.accepts]
    return [name for name in names if name not in ("trunc_div", "gelu_tanh")]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("op", _ops(1, "f") + _ops(2, "f"))
def test_special_values_and_the_signs_of_zeros(op, dtype, device):
    values = torch.tensor(SPECIAL, dtype=dtype)
    inputs = [grid.contiguous() for grid in torch.meshgrid(values, values, indexing="ij")]
    inputs = inputs[: OF_TORCH[op].arity]
    # In float64, since eager's float32 gelu of infinity is NaN on some processors only.
    expected = getattr(EAGER, op)(*(x.double() for x in inputs))
    fd = define(lambda o, *xs: getattr(o, op)(*xs), *inputs)
    actual = fd.execute([x.to(device) for x in inputs])[0].cpu()
    expected = expected.to(actual.dtype)
    torch.testing.assert_close(actual, expected, equal_nan=True)
    if op not in PICK_EITHER_ZERO:
        zeros = (expected == 0) & (actual == 0)
        assert torch.equal(actual[zeros].signbit(), expected[zeros].signbit())


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize(
    "op",
    [
        "sum",
        "prod",
        "amax",
        "amin",
        "argmax",
        "argmin",
        "var",
        "any",
        "softmax",
        "log_softmax",
        "cumsum",
    ],
)
def test_reductions_of_special_values(op, dim, device):
    rows = torch.ones(8, 37)
    rows[0, 20] = rows[0, 36] = rows[5, 9] = nan
    rows[1, 36] = rows[3, 0] = rows[5, 2] = inf
    rows[2, 5] = rows[3, 17] = rows[4] = -inf
    rows[6] = -0.0
    check(lambda o, x: getattr(o, op)(x, dim), rows if dim else rows.T.contiguous(), device=device)


@pytest.mark.parametrize("dims", [0, 1, None])
def test_the_first_of_equal_extremes_wins(dims, device):
    x = torch.randint(3, (70, 300)).float()
    check(lambda o, x: [o.argmax(x, dims), o.argmin(x, dims)], x, device=device)
    check(lambda o, x: o.argmax(x, dims), x.T, device=device)


def assert_as_accurate_as_eager(program, x, device):
    """No further from float64 than twice eager's error, plus a few ulps."""
    exact = program(EAGER, x.double())
    (actual,) = define(program, x).execute([x.to(device)])
    ours, eagers = ((y.cpu() - exact).abs().max() for y in (actual, program(EAGER, x)))
    assert ours <= 2 * eagers + 4 * torch.finfo(x.dtype).eps * exact.abs().max()


@pytest.mark.parametrize("dim", [0, 1])
def test_a_variance_around_a_large_mean(dim, device):
    assert_as_accurate_as_eager(lambda o, x: o.var(x, dim), torch.randn(300, 200) + 1e6, device)


@pytest.mark.parametrize("dtype", FLOATS[:3], ids=str)
@pytest.mark.parametrize("op", ["mean", "cumsum"])
@pytest.mark.parametrize("shape", [(100_000,), (30_000, 3)], ids=str)
def test_a_long_sum_does_not_drift(op, shape, dtype, device):
    x = torch.full(shape, 0.1, dtype=dtype)
    assert_as_accurate_as_eager(lambda o, x: getattr(o, op)(x, 0), x, device)


def test_a_sum_of_more_ones_than_float32_can_count():
    x = torch.ones(1).expand(2**25 + 4)
    assert define(lambda o, x: o.sum(x), x).execute([x])[0].item() == 2**25 + 4


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers_wrap_and_round_as_eagers_do(dtype, device):
    def program(o, a, b):
        shift = b & 7
        arithmetic = [a + b, a - b, a * b, -a, abs(a), a**shift, a << shift, a >> shift, a << b]
        return [*arithmetic, a // b, a % b, o.fmod(a, b), (a + b) > a, o.sum(a * b, 0)]

    limits = torch.iinfo(dtype)
    a = torch.tensor([limits.min, limits.max, limits.max - 1, 0, 1, -1, 7, -7]).to(dtype)
    b = torch.tensor([limits.max, 1, 2, -2, 3, -3, 7, 64]).to(dtype)
    check(program, a[:, None], b, device=device)


def test_float_floor_division_follows_python_where_the_quotient_rounds_up(device):
    a, b = torch.tensor([1.0, -1.0, 6.0, 1e20])[:, None], torch.tensor([0.1, -0.1, 0.3, 3.0])
    check(lambda o, a, b: [a // b, a % b], a.double(), b.double(), device=device)
    check(lambda o, a, b: [a // b], a, b, device=device)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.uint8, torch.int32], ids=str)
def test_a_fill_is_refused_in_just_the_calls_where_eager_refuses_it(dtype):
    def program(o, n, value):
        return o.full([n], value, dtype)

    fd = define(program, 2, 1.0)
    for value in (1.0, 255.5, -0.5, 65504.0, 65505.0, -3.39e38, 1e39, inf, -inf, nan):
        for length in (1, 2):
            try:
                program(EAGER, length, value)
            except RuntimeError:
                with pytest.raises(RuntimeError, match="does not fit"):
                    fd.execute([length, value])
            else:
                assert_like_eager(fd, program, length, value)


@pytest.mark.parametrize("number", [2**60 + 2**36 + 1, -(2**60) - 2**36 - 1, 2**60 + 2**36, 1e39])
def test_a_constant_is_rounded_to_float32_once(number):
    assert to_float32(number) == (torch.zeros(1) + number).item()


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_rounding_to_a_half_type_is_exact(dtype, device):
    halves = torch.arange(-(2**15), 2**15, 37, dtype=torch.int16).view(dtype).float()
    x = torch.cat([halves, halves * (1 + torch.finfo(dtype).eps / 2), torch.tensor([1e38, 3.4e38])])
    (actual,) = define(lambda o, x: o.cast(x, dtype), x).execute([x.to(device)])
    torch.testing.assert_close(actual.cpu(), x.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_a_large_int_constant_is_rounded_to_float32_once(device):
    x, number = torch.zeros(3), 2**60 + 2**36 + 1
    (result,) = define(lambda o, x: x + number, x).execute([x.to(device)])
    assert torch.equal(result.cpu(), x + number)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8], ids=str)
@pytest.mark.parametrize("bounds", [(-300, 50), (-1, None), (None, 300), (300, None), (2, 300)])
def test_a_clamp_bound_outside_the_type_is_taken_as_eager_takes_it(dtype, bounds):
    def program(o, x):
        return o.clamp(x, *bounds)

    x = torch.tensor([0, 1, 60, 127], dtype=dtype)
    try:
        program(EAGER, x)
    except RuntimeError:
        with pytest.raises(RuntimeError, match="does not fit"):
            define(program, x).execute([x])
    else:
        check(program, x)


@pytest.mark.parametrize("divisor", [8.0, -0.25, 2.0**-126, 2.0**127, 2.0**-149, 3.0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_constant_divisor_gives_the_bits_of_a_division(dtype, divisor, device):
    x = torch.tensor([1e-45, 7e-45, 3e-38, -0.0, 0.1, 5.0, 3e38, torch.inf], dtype=dtype)
    (result,) = define(lambda o, x: x / divisor, x).execute([x.to(device)])
    expected = x / torch.full_like(x, divisor)
    assert result.cpu().view(torch.uint8).equal(expected.view(torch.uint8))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_int64_converts_on_each_side_of_32_bits(dtype, device):
    edges = torch.tensor([0, 1 << 31, -1 << 31, 1 << 32, -1 << 32, 1 << 62, (1 << 63) - 1])
    x = edges[:, None, None] + torch.tensor([-32, -16, -15, 0])[:, None] + torch.arange(16)
    fd = define(lambda ops, x: ops.cast(x, dtype), x)
    assert torch.equal(fd.execute([x.to(device)])[0].cpu(), x.to(dtype))
