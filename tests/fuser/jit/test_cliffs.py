"""Calls that have a plain way to run, and a much slower one."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fuser
from tests.fuser.backend.oracle import assert_matches

FORMATS = (torch.contiguous_format, torch.channels_last)


def aten_calls(call):
    call()
    with torch.profiler.profile() as profile:
        call()
    return [event.name for event in profile.events() if event.name.startswith("aten::")]


@pytest.mark.parametrize("form", FORMATS, ids=str)
def test_group_norm_and_its_gradient_are_fused(form):
    def norm(x, weight, bias):
        return F.group_norm(x, 3, weight, bias)

    x = torch.randn(2, 6, 5, 7, dtype=torch.float64).contiguous(memory_format=form)
    inputs = [x, *torch.randn(2, 6, dtype=torch.float64)]
    assert_matches(fuser.jit(norm), norm, *inputs)
    assert_matches(fuser.jit(norm), norm, *(item.clone().requires_grad_() for item in inputs))
    assert fuser.stats().fallback_ops == 0


@pytest.mark.parametrize("form", FORMATS, ids=str)
def test_a_convolutions_gradients_are_not_copied_into_another_format(form):
    model = torch.nn.Sequential(torch.nn.Conv2d(4, 8, 3), torch.nn.Tanh(), torch.nn.Conv2d(8, 8, 3))
    x, seed = (torch.randn(2, *s).contiguous(memory_format=form) for s in ((4, 9, 9), (8, 5, 5)))
    leaves = [x.requires_grad_(), *model.to(memory_format=form).parameters()]
    ours, eager = (
        lambda run=run: torch.autograd.grad(run(x), leaves, seed)
        for run in (fuser.jit(model), model)
    )
    assert_close(ours(), eager(), check_stride=True)
    assert aten_calls(ours).count("aten::copy_") <= aten_calls(eager).count("aten::copy_")


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_threads_share_a_scatter_and_the_last_write_still_wins(axis):
    def scatters(x, index, values):
        return x.scatter(axis, index, values), x.scatter_add(axis, index, values)

    x, values = torch.randint(9, (2, 37, 50, 90)).float()
    index, threads = torch.randint(5, x.shape), torch.get_num_threads()
    fast = fuser.jit(scatters)
    try:
        torch.set_num_threads(3)
        assert_close(fast(x, index, values), scatters(x, index, values), rtol=0, atol=0)
    finally:
        torch.set_num_threads(threads)
    kernels = fast.definition(x, index, values).compile([x, index, values])
    assert all("call void @GOMP_parallel" in kernel.source for kernel in kernels)


def test_one_kernel_serves_the_usual_exponents_and_the_others():
    power = fuser.jit(lambda x, p: x**p)
    x = torch.tensor([0.0, -0.0, 0.3, -2.0, 7.0, torch.inf, -torch.inf, torch.nan] * 9)
    for exponent in (2.0, 3.0, -1.0, 0.5, -0.5, 1.0, 1.7, 0.0):
        assert_close(power(x, exponent), x**exponent, equal_nan=True)
    assert fuser.stats().kernels_compiled == 1
    for exponent in torch.tensor([0.5, -0.5]):  # as a tensor, it has no square root's rules
        assert_close(power(x, exponent), x ** exponent.expand_as(x).clone(), equal_nan=True)


def test_an_uninitialised_result_takes_no_kernel():
    x = torch.randn(5, 7).T
    assert fuser.jit(torch.empty_like)(x).stride() == x.stride()
    assert fuser.stats().kernels_compiled == 0
    blank, copy = fuser.jit(lambda x: (y := torch.empty_like(x), y.clone()))(x)
    assert blank.equal(copy)


def test_filling_a_diagonal_copies_nothing(like_eager):
    def fill(x):
        return x.fill_diagonal_(2)

    like_eager(fill, lambda: [(torch.randn(4, 4),), (torch.randn(7, 3).T,), (torch.randn(7, 3),)])
    assert fuser.stats().fallback_ops == 0


def test_a_view_as_another_type_is_not_copied():
    bits, x = fuser.jit(lambda x: x.view(torch.int32) >> 1), torch.randn(40)
    assert bits(x).equal(x.view(torch.int32) >> 1)
    assert "aten::copy_" not in aten_calls(lambda: bits(x))


def test_a_part_whose_whole_was_written_is_refused():
    def stale(x):
        y = x * 2
        part = y.unbind()[0]
        y *= 2
        return part

    with pytest.raises(fuser.FuserError, match="Return a `clone`"):
        fuser.jit(stale)(torch.ones(2, 3, requires_grad=True))


def test_a_filled_diagonal_has_no_gradient():
    def similarities(x):
        return (x @ x.T).fill_diagonal_(0)

    assert_matches(fuser.jit(similarities), similarities, torch.rand(4, 3, requires_grad=True))


@pytest.mark.parametrize("compiled", [fuser.jit, torch.compile(backend="fuser")])
def test_group_norm_keeps_float32_statistics_for_float32_parameters(compiled):
    def norm(x, weight, bias):
        return F.group_norm(x, 2, weight, bias)

    x, seed = torch.randn(2, 2, 8, 5, 5).bfloat16()
    leaves = [x.clone().requires_grad_(), *(torch.randn(8, requires_grad=True) for _ in "wb")]
    ours, eager = (torch.autograd.grad(f(*leaves), leaves, seed) for f in (compiled(norm), norm))
    assert_close(ours, eager)
