"""Ops with no lowering run through ATen, in the right order, and are counted."""

import logging

import pytest
import torch
import torch.nn.functional as F

from tests.fuser.backend.oracle import assert_matches, check, fallbacks

seen = []


@torch.library.custom_op("fuser_tests::noted", mutates_args=())
def noted(x: torch.Tensor, label: int) -> torch.Tensor:
    seen.append(label)
    return x.flip(0)


@noted.register_fake
def _(x, label):
    return torch.empty_like(x)


@torch.library.custom_op("fuser_tests::double_", mutates_args=("x",))
def double_(x: torch.Tensor) -> None:
    x.mul_(2)


def test_an_op_with_no_lowering_is_counted_and_explained(caplog, programs):
    with caplog.at_level(logging.INFO, "fuser.backend"):
        check(lambda x: (x * 2).sort(-1).values + 1, torch.randn(4, 7), dynamic=True)
    assert fallbacks() == 1
    assert len(programs[0].parts) == 1
    assert "aten.sort" in caplog.text
    assert "test_fallbacks.py" in caplog.text


def test_library_calls_are_not_counted():
    def layers(x, filters, bias):
        y = F.conv1d(x, filters).relu()
        y = torch.baddbmm(bias, y, y.mT, alpha=0.5)[None]
        return F.scaled_dot_product_attention(y, y, y)

    arguments = torch.randn(2, 3, 9), torch.randn(4, 3, 2) / 4, torch.randn(4)
    check(layers, *(x.double().requires_grad_() for x in arguments))
    assert not fallbacks()


def test_random_ops_draw_eagers_numbers():
    def noisy(x):
        first, second = torch.rand_like(x), torch.randn(x.shape)
        return F.dropout(second * x, 0.5) + first

    check(noisy, torch.randn(5, 40, requires_grad=True), dynamic=True)
    assert fallbacks() == 3


def test_custom_ops_run_in_order():
    seen.clear()

    def twice(x):
        first, second = noted(x + 1, 1), noted(x, 2)
        return second * 2 - first

    check(twice, torch.randn(6))
    assert seen == [1, 2, 1, 2]


def test_a_custom_op_may_write_its_operand():
    def doubled(x):
        y = x + 1
        double_(y)
        double_(x)
        return y * x

    check(doubled, torch.randn(6))


def test_a_shape_that_only_aten_can_find_splits_the_fusion(programs):
    def positive(x):
        chosen = (x * 2).round().unique()
        return chosen.exp() / (chosen.shape[0] + 1)

    compiled = check(positive, torch.randn(20), fullgraph=True)
    for x in (-torch.ones(20), torch.arange(20.0) - 18):
        assert_matches(compiled, positive, x)
    assert [len(program.parts) for program in programs] == [2]


def test_a_number_read_from_a_tensor_becomes_an_input():
    def scaled(x, count):
        return x * (count + 1).item()

    check(scaled, torch.randn(5), torch.tensor(3), fullgraph=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.fft.rfft(x + 1).abs() * 2,
        lambda x: (x * 2).to(torch.float8_e4m3fn).float() + 1,
        lambda x: (x + 1).view(torch.int32) >> 3,
        lambda x: (x.t() + 1).as_strided((3, 3), (2, 1), 1) * 2,
        lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x * 2,)) + 1,
        lambda x: x + torch.ones_like(x, device="meta").shape[0],
    ],
    ids=["complex", "float8", "bits", "as_strided", "cond", "meta"],
)
def test_what_kernels_cannot_hold_runs_between_fusions(function):
    check(function, torch.randn(4, 6))


def test_a_failed_check_in_aten_still_raises():
    compiled = torch.compile(lambda x: torch.linalg.cholesky(x * 2) + 1, backend="fuser")
    with pytest.raises(torch.linalg.LinAlgError):
        compiled(-torch.eye(3))


def test_an_index_out_of_range_raises():
    compiled = torch.compile(lambda table, index: F.embedding(index, table) * 2, backend="fuser")
    with pytest.raises(IndexError):
        compiled(torch.randn(4, 3), torch.tensor([1, 4]))
