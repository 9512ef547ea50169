"""One op runs in ATen where a plan would take longer."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fuser

pytestmark = pytest.mark.usefixtures("fresh")


def parts(count, size=4):
    return [torch.randn(size) for _ in range(count)]


def images(side, form=torch.contiguous_format):
    return torch.randn(2, 4, side, side).contiguous(memory_format=form)


def reflect(x):
    return F.pad(x, (1, 1, 1, 1), "reflect")


def is_fused(function, *arguments):
    before = fuser.stats().concretizations
    assert_close(fuser.jit(function)(*arguments), function(*arguments))
    return fuser.stats().concretizations > before


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (torch.stack, [parts(64)]),
        (torch._foreach_mul, [parts(20), parts(20)]),
        (lambda x: x.split(2), [torch.randn(100)]),
        (torch.tanh, [torch.randn(8, requires_grad=True)]),
        (reflect, [images(64)]),
        (lambda x: F.pad(x, (1, 1, 1, 1), "replicate"), [images(64)]),
        (lambda x: F.pixel_shuffle(x, 2), [images(64, torch.channels_last)]),
        (lambda x: F.adaptive_avg_pool2d(x, 7), [images(64).requires_grad_()]),
        (lambda x: F.adaptive_max_pool2d(x, 7), [images(64, torch.channels_last).requires_grad_()]),
        (lambda x: x.flip(3), [images(64, torch.channels_last)]),
        (lambda x: F.pixel_unshuffle(x, 2), [images(64, torch.channels_last)]),
        (torch.scatter, [images(64), 3, images(64).argsort(3), images(64)]),
        (torch.erfc, [images(64).double()]),
    ],
)
def test_a_lone_op_needs_no_plan(function, arguments):
    assert not is_fused(function, *arguments)


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (torch.stack, [parts(4)]),
        (torch.stack, [parts(24, 20_000)]),
        (lambda xs: torch.stack(xs) * 2, [parts(64)]),
        (torch.tanh, [torch.randn(8)]),
        (reflect, [images(8)]),
        (reflect, [images(64, torch.channels_last)]),
        (lambda x: reflect(x) * 2, [images(64)]),
        (torch.tanh, [torch.randn(20_000, requires_grad=True)]),
        (lambda x: x[1:].tanh(), [torch.randn(8, requires_grad=True)]),
    ],
)
def test_all_else_is_fused(function, arguments):
    assert is_fused(function, *arguments)


def test_each_call_is_judged_by_its_own_layout():
    run = fuser.jit(reflect)
    run(images(64)), run(images(64))
    assert fuser.stats().concretizations == 0
    x = images(64, torch.channels_last)
    assert_close(run(x), reflect(x))
    assert fuser.stats().concretizations == 1


def test_tensors_that_the_function_must_find_are_left_to_the_trace():
    held = parts(64)
    assert is_fused(lambda: torch.stack(held))


def test_a_trace_from_meta_tensors_serves_real_ones():
    stack, given = fuser.jit(torch.stack), parts(30)
    stack.definition([x.to("meta") for x in given])
    assert_close(stack(given), torch.stack(given))


def test_later_calls_give_eagers_results_and_errors():
    stack, given = fuser.jit(torch.stack), parts(30)
    stack(given)
    given[7] = given[7].double().requires_grad_()
    assert_close(stack(given), torch.stack(given))
    assert stack(given).requires_grad
    with pytest.raises(RuntimeError, match="equal size"):
        stack([*given[1:], torch.ones(3)])


def test_the_function_is_fused_again_when_it_does_more():
    scales, given = [], parts(30)

    def function(xs):
        return torch.stack(xs) * scales[0] if scales else torch.stack(xs)

    run = fuser.jit(function)
    run(given)
    scales.append(2)
    assert_close(run(given), function(given))
    assert fuser.stats().concretizations == 1


def test_writes_and_effects_happen_once():
    calls, given = [], [torch.zeros(2) for _ in range(30)]

    @fuser.jit
    def step(xs):
        calls.append(1)
        torch._foreach_add_(xs, 1)

    step(given), step(given)
    assert calls == [1, 1]
    assert torch.stack(given).eq(2).all()


def test_a_call_without_gradients_is_fused_after_one_with():
    run, x = fuser.jit(torch.tanh), torch.randn(8, requires_grad=True)
    assert_close(*(torch.autograd.grad(f(x).sum(), x) for f in (run, torch.tanh)))
    with torch.no_grad():
        assert_close(run(x), x.tanh())
    assert fuser.stats().concretizations == 1
