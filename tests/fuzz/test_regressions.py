"""Faults that the fuzzer or a reading of the compiler found, each with its right value."""

import pytest
import torch
from torch.testing import assert_close

import fuser
from tests.eager import check


def define(body, *ranks):
    """A fusion of float tensors with these ranks, and an int scalar for each None."""
    with fuser.FusionDefinition() as fd:
        inputs = [
            fd.define_scalar(dtype=torch.int64) if rank is None else fd.define_tensor([-1] * rank)
            for rank in ranks
        ]
        fd.add_output(body(fd.ops, *inputs))
    return fd


@pytest.mark.parametrize(
    "unit",
    [
        lambda ops, x, k: ops.reshape(x, [-1]),
        lambda ops, x, k: ops.reshape(ops.pad(x, [k, k]), [-1]),
        lambda ops, x, k: ops.full([2 * x.size(0) - 1], 1.0) * ops.sum(x),
    ],
)
def test_a_product_of_sizes_that_is_one_broadcasts(device, unit):
    x, y = torch.tensor([[3.0]], device=device), torch.arange(5.0, device=device)
    added = define(lambda ops, x, k, y: unit(ops, x, k) + y, 2, None, 1)
    assert_close(added.execute([x, 0, y]), [y + 3])
    expanded = define(lambda ops, x, k: ops.expand(unit(ops, x, k), [4]), 2, None)
    assert_close(expanded.execute([x, 0]), [x[0].expand(4)], check_stride=True)


def test_a_product_stays_one_after_its_factors_are_unified(device):
    def body(ops, z, x, y):
        return ops.reshape(x, [-1]) + y + ops.sum(x @ z)

    x, y = torch.tensor([[3.0]], device=device), torch.arange(5.0, device=device)
    assert_close(define(body, 1, 2, 1).execute([x[0], x, y]), [y + 12])


def test_an_updated_row_that_is_written_into_a_column_is_not_merged(device):
    def body(ops, x):
        row = ops.slice_scatter(ops.reshape(x[:1, :3], [3, 1]), -1.0, 0, 0, 1)
        return ops.slice_scatter(x, row, 1, 0, 1)

    x = torch.arange(12.0, device=device).view(3, 4)
    expected = x.clone()
    expected[:, 0] = torch.tensor([-1.0, 1.0, 2.0])
    assert_close(define(body, 2).execute([x]), [expected])


def test_the_bounds_of_many_sizes_do_not_overflow_a_float():
    x = torch.arange(8.0).view(*[1] * 21, 2, 2, 2)
    fd = define(lambda ops, x, a: ops.reshape(x, [-1])[a:] * 2, 24, None)
    assert_close(fd.execute([x, -3]), [x.flatten()[-3:] * 2])


def test_a_size_that_bounds_alone_prove_to_be_one_broadcasts(device):
    with fuser.FusionDefinition() as fd:
        x, y = fd.define_tensor([1, -1]), fd.define_tensor([-1, -1])
        index = fd.define_tensor([-1, -1], dtype=torch.int64)
        fd.add_output(fd.ops.gather(x, 1, index) + y)
    x, y = torch.randn(1, 4, device=device), torch.randn(3, 2, device=device)
    index = torch.tensor([[3, 0]], device=device)
    assert_close(fd.execute([x, y, index]), [x.gather(1, index) + y])


def assert_same_bits(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual.nan_to_num().signbit(), expected.nan_to_num().signbit())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("exponent", [0.5, -0.5])
def test_a_number_exponent_of_a_half_takes_a_root_and_a_tensor_does_not(device, dtype, exponent):
    with fuser.FusionDefinition() as fd:
        x, e = fd.define_tensor([-1], dtype=dtype), fd.define_scalar(dtype=torch.float64)
        for power in (exponent, e, fd.ops.full(x.shape, exponent, dtype)):
            fd.add_output(x**power)
    x = torch.tensor([-torch.inf, -1, -0.0, 0, 4, torch.inf], dtype=dtype, device=device)
    constant, given, tensor = fd.execute([x, exponent])
    assert_same_bits(constant, x**exponent)
    assert_same_bits(given, x**exponent)
    assert_same_bits(tensor, x ** torch.full_like(x, exponent))


@pytest.mark.parametrize("name", ["sum", "mean", "cumsum"])
def test_the_sum_of_one_negative_zero_is_zero(device, name):
    x = -torch.zeros(3, 1, device=device)
    (result,) = define(lambda ops, x: getattr(ops, name)(x, 1), 2).execute([x])
    assert not result.signbit().any()


def test_a_half_outer_product_with_a_bias_is_rounded_once(device):
    with fuser.FusionDefinition() as fd:
        a, bias = (fd.define_tensor([-1, -1], dtype=torch.float16) for _ in range(2))
        fd.add_output(fd.ops.addmm(bias, a, a))
    a = torch.full([1, 1], 1 + 2**-10, dtype=torch.float16, device=device)
    assert fd.execute([a, -(a * a)])[0].item() == 2**-20


@pytest.mark.parametrize("wrong", [torch.nan, torch.inf, 300.5])
def test_a_float_fill_that_no_integer_holds_is_refused_as_in_eager(wrong):
    with fuser.FusionDefinition() as fd:
        x, fill = fd.define_tensor([-1], dtype=torch.int8), fd.define_scalar(dtype=torch.float64)
        fd.add_output(fd.ops.pad(x, [1, 0], fill))
    x = torch.ones(2, dtype=torch.int8)
    assert fd.execute([x, -2.7])[0].tolist() == [-2, 1, 1]
    with pytest.raises(RuntimeError, match="does not fit int8"):
        fd.execute([x, wrong])


def test_an_undecided_axis_of_size_one_does_not_upset_the_strides():
    fd = define(lambda ops, x, y: x + y, 5, 5)
    x = torch.randn(1, 4, 7, 8, 8).permute(4, 3, 0, 1, 2)
    for size in (1, 3, 1):
        y = torch.randn(8, 8, size, 4, 7)
        (result,) = fd.execute([x, y])
        assert_close(result.squeeze(2), (x + y).squeeze(2), check_stride=True)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_long_float64_sum_is_within_a_few_ulps(axis):
    with fuser.FusionDefinition() as fd:
        fd.add_output(fd.ops.sum(fd.define_tensor([-1, -1], dtype=torch.float64), axis))
    x = torch.full([19, 2**16], 0.1, dtype=torch.float64)
    x[1, 7], x[2, 9] = torch.inf, torch.nan
    expected = torch.full([19], 0.1 * 2**16, dtype=torch.float64)
    expected[1], expected[2] = torch.inf, torch.nan
    (result,) = fd.execute([x if axis else x.T.contiguous()])
    assert_close(result, expected, rtol=2**-50, atol=0, equal_nan=True)


@pytest.mark.parametrize("cut", [0, 1, 4])
def test_an_empty_operand_makes_a_cat_or_a_pad_of_channels_last_contiguous(cut):
    def program(o, x, nothing, cut):
        head, tail = x[:, :, :cut], x[:, :, cut:]
        return o.cat([tail, head], 2), o.cat([nothing, x], 1), o.pad(head, [0, 0, 1, 1])

    x = torch.randn(3, 2, 4, 5).contiguous(memory_format=torch.channels_last)
    check(program, x, torch.empty(0), cut)
