"""Programs that stock AOTAutograd traces into something other than what eager computes."""

import logging

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fuser
from tests.fuser.backend.oracle import assert_matches, check, fallbacks, graphs_traced

UNROUNDED = 2**24 + 1
"""The first int that float32 cannot hold."""


def exactly(compiled, function, *arguments):
    assert_close(compiled(*arguments), function(*arguments), rtol=0, atol=0)


def test_a_float_that_changes_is_used_as_eager_uses_it():
    def uses(x, counts, s):
        compared = x[0] == s, counts == s * 0 + 2.0**24
        return x.add(s, alpha=2), x.sub(s, alpha=4), x * (s % 2), x.clamp(max=s), compared

    compiled = torch.compile(uses, backend="fuser", dynamic=True)
    for s in (0.1, 0.3, -0.7):
        exactly(compiled, uses, torch.tensor([s, 2.0]), torch.tensor([UNROUNDED, 3, 4]), s)
    assert (graphs_traced(), fallbacks()) == (1, 0)


def test_an_int_is_not_rounded_to_float32_on_its_way_to_a_float():
    def uses(x, n, s):
        return x * (n * s), x + n * 0.5

    compiled = torch.compile(uses, backend="fuser", dynamic=True)
    exactly(compiled, uses, torch.ones(3, dtype=torch.float64), UNROUNDED, 0.1)


def test_the_backward_pass_takes_a_float_that_changes():
    def scaled(x, s):
        return (x * s).sin().clamp(max=s) / (1 + s)

    x = torch.randn(5, requires_grad=True)
    compiled = check(scaled, x, 0.5, dynamic=True)
    assert_matches(compiled, scaled, x, 0.25)
    assert (graphs_traced(), fallbacks()) == (1, 0)


def test_a_float_that_dynamo_has_fixed_is_no_input_and_costs_no_second_trace(programs):
    check(lambda x, eps: F.layer_norm(x, (5,), eps=eps), torch.randn(5), 0.5, dynamic=True)
    assert counters["aot_autograd"]["total"] == 1
    assert "float" not in programs[0].code.source


BY_STRIDES = {
    "a write": lambda x: x.as_strided((2,), (1,)).mul_(2) + 1,
    "a read after a write": lambda x: x.add_(1).as_strided((2,), (2,)) * 2,
    "a diagonal": lambda x: x.fill_diagonal_(9) + 1,
}


@pytest.mark.parametrize("name", BY_STRIDES)
@pytest.mark.parametrize("part", [slice(None), slice(None, None, 2), slice(1, None)])
def test_a_written_view_that_is_addressed_by_strides_runs_in_eager(name, part):
    ours, eager = torch.arange(24.0).view(4, 6), torch.arange(24.0).view(4, 6)
    with fuser.watch() as report:
        result = torch.compile(BY_STRIDES[name], backend="fuser")(ours[:, part])
    assert_close((result, ours), (BY_STRIDES[name](eager[:, part]), eager))
    assert ("by strides" in str(report)) == (part != slice(None))


WRITES = {
    "windows with gaps": lambda x: x.unfold(1, 2, 4).mul_(3),
    "one of overlapping windows": lambda x: x.unfold(1, 3, 1)[:, 1].add_(3),
    "a repeated row": lambda x: x[:1].expand(3, -1).fill_(3),
    "one copy of a row": lambda x: torch.neg(x[1], out=x[0].broadcast_to(3, 7)[1]),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_through_a_view_that_repeats_or_skips_runs_in_eager(name, caplog):
    def write(x):
        WRITES[name](x)
        return x + 1

    with caplog.at_level(logging.INFO, "fuser.backend"):
        check(write, torch.randn(2, 7))
    assert fallbacks() == 1
    assert "runs in eager, since it writes through" in caplog.text


def test_such_views_still_fuse_beside_a_write():
    def update(x):
        x.add_(1)
        whole = (x * 1e10).expand(2, -1).contiguous()
        return x.unfold(1, 2, 4).sum(-1), x[:1].expand(3, -1) * 2, whole.fill_(3)

    check(update, torch.randn(2, 7))
    assert not fallbacks()


@pytest.mark.parametrize(
    ("part", "in_eager"),
    [(lambda x: x[1:], False), (lambda x: x.t()[1:].t(), True), (lambda x: x[:, ::2], True)],
    ids=["offset", "gaps", "step"],
)
def test_a_written_input_with_a_gradient_keeps_its_layout(part, in_eager):
    def bump(x, stop):
        flat = x.flatten()
        return x.add_(1)[:, 0:stop], flat * 2

    runs = []
    for function in (torch.compile(bump, backend="fuser", dynamic=True), bump):
        leaf = torch.arange(24.0).view(4, 6).requires_grad_()
        view, flat = function(part(leaf.clone()), 2)
        loss = view.square().sum() + flat.sum()
        runs.append((view, view.stride(), flat, torch.autograd.grad(loss, leaf)))
    assert_close(*runs)
    assert fallbacks() == in_eager


@pytest.mark.parametrize(
    ("mode", "scale", "shape", "dtype", "in_eager"),
    [
        ("nearest", 1.1, (6, 30), torch.float32, True),
        ("nearest", 2.05, (6, 30), torch.float32, True),
        ("bilinear", 1.1, (6, 30), torch.float32, True),
        ("nearest", 3.35, (345,), torch.float64, True),
        ("nearest", 1.7, (6, 30), torch.float32, False),
        ("nearest", 2.0, (6, 30), torch.float64, False),
    ],
)
def test_interpolation_reads_the_elements_that_eager_reads(mode, scale, shape, dtype, in_eager):
    x = torch.randn(1, 2, *shape, dtype=dtype)
    check(lambda x: F.interpolate(x, scale_factor=scale, mode=mode), x)
    assert fallbacks() == in_eager


@pytest.mark.parametrize(("tracked", "recompute"), [(False, True), (True, True), (True, False)])
def test_each_random_op_draws_once_even_if_it_is_unused_or_repeated(tracked, recompute):
    def noisy(x):
        torch.rand(3)
        F.dropout(x)
        return x * torch.randn_like(x) + x.sin() * torch.randn_like(x)

    runs = []
    for function in (
        torch.compile(noisy, backend="fuser", options={"recompute": recompute}),
        noisy,
    ):
        torch.manual_seed(0)
        x = torch.randn(5, requires_grad=tracked)
        y = function(x)
        runs.append((y, torch.autograd.grad(y.sum(), x) if tracked else (), torch.rand(3)))
    assert_close(*runs)


@pytest.mark.parametrize(("p", "training"), [(0.5, False), (0.0, True), (1.0, True)])
def test_a_dropout_that_draws_nothing_in_eager_does_the_same(p, training):
    def dropped(x):
        return F.dropout(x, p, training).add_(1), torch.rand(2)

    check(dropped, torch.randn(5))


def test_a_hook_that_is_added_after_the_first_call_runs():
    model = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.ReLU())
    compiled = check(model, torch.randn(5))
    model[0].register_forward_hook(lambda module, given, result: result + 1)
    assert_matches(compiled, model, torch.randn(5))


def test_numbers_that_change_can_be_in_a_power_with_a_gradient():
    def power(x, s, n):
        return (s + 1) ** x + x ** (n + 1)

    x = torch.randn(5, requires_grad=True)
    assert_matches(check(power, x, 0.5, 2, dynamic=True), power, x, 1.5, 3)


def test_dropout_under_checkpoint_needs_no_gradient():
    check(lambda x: checkpoint(F.dropout, x, use_reentrant=False), torch.randn(9))


def test_a_view_of_an_input_that_overlaps_a_written_one_is_taken_of_the_right_tensor():
    def update(x, y):
        y.add_(1)
        return x.diagonal()

    memory = torch.randn(12)
    check(update, memory[:9].view(3, 3), memory[3:].view(3, 3), dynamic=True)
    assert fallbacks() == 1


def test_so_is_a_view_of_another_result():
    def update(x, y):
        old, other = x.clone(), y + 1
        x.zero_()
        return old, other, old[1:]

    def outcome(run):
        p, q = (torch.arange(n, n + 12.0, requires_grad=True) * 1 for n in (0, 50))
        run(p[:9].view(3, 3), q[:9].view(3, 3))
        p = torch.arange(12.0, requires_grad=True) * 1
        return run(p[:9].view(3, 3).t(), p[3:].view(3, 3))

    torch.testing.assert_close(outcome(torch.compile(update, backend="fuser")), outcome(update))


def test_an_expanded_input_can_be_filled():
    check(lambda x: x.fill_(2) + 1, torch.randn(3).expand(2, 3))
    assert fallbacks() == 1


def test_identity_matrices_are_fused_at_any_size():
    check(lambda x: (x + torch.eye(300), torch.eye(2, 70_000, dtype=torch.bool)), torch.ones(300))
    assert not fallbacks()


@pytest.mark.parametrize(
    "view", [lambda x: x, lambda x: x[:, :6], lambda x: x.t(), lambda x: x[:, ::2].t()]
)
@pytest.mark.parametrize("draw", ["normal_", "uniform_", "exponential_", "bernoulli_"])
def test_a_draw_into_a_strided_tensor_gives_eagers_numbers(view, draw):
    def function(x, y):
        return getattr(x.add_(1), draw)() + 1, getattr(view(y + 1), draw)() + 1

    check(function, view(torch.randn(6, 9)), torch.randn(6, 9))


@pytest.mark.parametrize("shape", [(1, 0), (3, 0), (1, 3), (3, 1)])
def test_a_view_in_another_type_ignores_strides_that_reach_no_element(shape):
    check(lambda x: x.neg().view(torch.int16).view(x.dtype), torch.randn(shape))


@pytest.mark.parametrize("base", [lambda y: y, lambda y: y * 2], ids=["input", "intermediate"])
def test_a_detached_view_keeps_the_gradient_of_a_write(base):
    def function(x, y):
        whole = base(y)
        detached = whole.detach().sub_(x)
        return detached[1:], detached[:1], whole[1:]

    check(function, *(torch.randn(3, 4, requires_grad=True) for _ in "xy"))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
@pytest.mark.parametrize("part", [lambda x: x.chunk(2, 1)[1], lambda x: x.unbind()[1][1:]])
def test_a_part_of_a_written_input_stays_a_view_of_it(part, mode):
    def function(x):
        with mode():
            x.mul_(2)
        return part(x)

    x = torch.ones(3, 4, requires_grad=True).clone()
    result = torch.compile(function, backend="fuser")(x)
    assert result.data_ptr() == part(x).data_ptr() and result.requires_grad


def test_a_write_to_an_input_whose_rows_overlap_shows_in_each():
    def function(x):
        x[1].add_(1)
        x[2].mul_(3)
        return x * 2

    compiled = torch.compile(function, backend="fuser", dynamic=True)
    for step in (6, 2):
        assert_matches(compiled, function, torch.randn(40).as_strided((5, 3), (step, 1)))
    assert fallbacks() == 1


@pytest.mark.parametrize("recompute", [True, False])
def test_gradients_use_the_value_that_an_input_had_before_it_was_written(recompute):
    def function(x, average):
        scaled = x[1:] * (average[1:] + 1)
        with torch.no_grad():
            average.lerp_(x, 0.5)
        return (scaled + 1).square()

    x = torch.randn(5, requires_grad=True)
    check(function, x, torch.randn(5), options={"recompute": recompute})
    check(lambda x: ((x + 1).square(), x.detach().mul_(2))[0], x, options={"recompute": recompute})


def test_dropout_that_is_off_keeps_its_operands_strides():
    def function(x):
        return x + F.dropout(x, training=False).is_contiguous()

    check(function, torch.randn(3, 9)[:, :4])


@pytest.mark.parametrize("op", [lambda x: x // 2, lambda x: x.exp().add_(1)])
def test_a_backward_pass_that_fails_raises_only_if_the_loss_needs_it(op):
    x = torch.tensor([3.0, 5.0], requires_grad=True)
    square, other = torch.compile(lambda x: (x * x, op(x)), backend="fuser")(x)
    assert_close((other, *torch.autograd.grad(square.sum(), x)), (op(x), 2 * x))
    with pytest.raises(RuntimeError, match=r"derivative for|inplace operation"):
        other.sum().backward()


@pytest.mark.parametrize("checks", ["0", "1"])
@pytest.mark.parametrize("runs_eagerly", [False, True])
def test_a_graph_that_is_run_as_it_is_draws_one_mask_under_checkpoint(
    runs_eagerly, checks, monkeypatch
):
    def block(x):
        return F.dropout(checkpoint(F.dropout, x, use_reentrant=False))

    def function(x, y):
        if runs_eagerly:
            y.unfold(0, 2, 3).add_(1)
        return checkpoint(block, x, use_reentrant=False)

    monkeypatch.setenv("FUSER_CHECK", checks)
    check(function, torch.randn(50, requires_grad=True), torch.randn(6))


def test_a_half_type_does_not_overflow_inside_one_op():
    def steps(x, g, s):
        moved = [x * -6e4]
        torch._foreach_lerp_(moved, [g * 100], s)
        in_place = x.clone().addcmul_(g, g, value=s), x.clone().addcdiv_(g, 1 / g, value=s)
        return moved, in_place, torch.addcdiv(x, g, 1 / g, value=s)

    x, g = torch.ones(3).half(), torch.full((3,), 400).half()
    assert_close(torch.compile(steps, backend="fuser")(x, g, 0.001), steps(x, g, 0.001))


def test_a_step_of_adam_is_one_kernel_for_any_rate():
    def step(weight, square, grad, rate):
        square.mul_(0.99).addcmul_(grad, grad, value=0.01)
        return weight.addcdiv_(grad, square.sqrt() + 1, value=-rate)

    compiled = torch.compile(step, backend="fuser", dynamic=True)
    for rate in (0.1, 0.2, 0.3):
        assert_matches(compiled, step, *(torch.rand(5) for _ in range(3)), rate)
    assert (graphs_traced(), fallbacks(), fuser.stats().kernels_compiled) == (1, 0, 1)


def test_full_takes_its_dtype_from_a_tensor():
    def filled(n):
        return torch.full((2,), n), torch.full((2,), n > 0), torch.full((2,), n, dtype=torch.half)

    exactly(torch.compile(filled, backend="fuser"), filled, torch.tensor(7, dtype=torch.int32))


@pytest.mark.parametrize("tracked", [False, True])
def test_a_written_tensor_keeps_the_order_of_its_axes(tracked):
    def written(x, y):
        whole, viewed = x * 2, y * 2
        whole.masked_fill_(y > 0, 1)
        viewed.t().tril_()
        return whole + 1, viewed + 1, x.lerp(y, 0.75), torch.randn_like(whole)

    x, y = (torch.randn(5, 5, requires_grad=tracked) for _ in "xy")
    assert_matches(torch.compile(written, backend="fuser"), written, x.t(), y)
