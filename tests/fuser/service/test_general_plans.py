"""Decisions that keep changing are left to the host, so a graph's plans do not multiply."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fuser
from fuser.service import generality
from tests.fuzz.check import in_general

pytestmark = pytest.mark.usefixtures("fresh")


def splice(x, a, b, c, d, e, f):
    return torch.cat([x[:, a:b].exp(), x[:, c:d] * 2, x[:, e:f].tanh()], -1).softmax(-1)


def crop_and_pad(x, a, b, c, d, e, f):
    return F.pad(x[a:b, c:d], (e % 3, f % 3, e % 2, 0), value=7.0) * 0.5


def spans(x, *bounds):
    return sum(x[a:b].sum(0) for a, b in zip(bounds[::2], bounds[1::2]))


def statistics(x, a, b, c, d, e, f):
    rows, columns = x[a:b], x[:, c:d]
    centred = columns - columns.mean(-1, keepdim=True)
    return rows.prod(0), (rows > 0).all(0), centred, columns.mean(-1), x[e:f].var(0)


def broadcast(x, a, b, c, d, e, f):
    return x[a : a + 1 + 2 * (b % 2)] + x[c % 3 : c % 3 + 1 + 2 * (d % 2)] * x[e % 8, None, f % 8]


def flattened(x, a, b, c, d, e, f):
    return torch.cat([x[:, a:b].reshape(-1), x[c:d].flatten(), x[:, e:f].contiguous().view(-1)])


def multiplied(x, a, b, c, d, e, f):
    return (x[a:b, c:d] @ x[c:d, e:f]).relu()


def attended(x, a, b, c, d, e, f):
    return (x[a:b] @ x[c:d].T).softmax(-1) @ x[c:d] + (x[a:b, e:f] @ x[:, e:f].T).softmax(-1) @ x


def picked(x, a, b, c, d, e, f):
    rows = torch.arange(8).flip(0)
    return x[rows[a:b]][:, c : d : 1 + e % 3] + x[f // 2, e // 2]


def assigned(x, a, b, c, d, e, f):
    y = x.clone()
    y[a:b] = x[a:b] * 2
    y[:, c:d] += 1
    y[e:f] = 0
    return y


def viewed(x, a, b, c, d, e, f):
    return x[a:b, c:d], (x * 2)[e:f].T


def greatest(x, a, b, c, d, e, f):
    return x[a:b].amax(0)[c:d].sum() + x[e:f].sum()


def sweep(function, calls, run=None):
    source, run = random.Random(0), run or fuser.jit(function)
    for _ in range(calls):
        arguments = torch.randn(8, 8), *(source.randint(-10, 10) for _ in range(6))
        try:
            expected = function(*arguments)
        except (IndexError, RuntimeError) as error:
            with pytest.raises(type(error)) as raised:
                run(*arguments)
            assert isinstance(raised.value, fuser.FuserError)
        else:
            assert_close(run(*arguments), expected, equal_nan=True)


@pytest.fixture
def few_exact_plans(monkeypatch):
    monkeypatch.setattr(generality, "EXACT_PLANS", 2)


def test_three_free_slices_settle_on_one_plan():
    run = fuser.jit(splice)
    sweep(splice, 300, run)
    assert fuser.stats().concretizations == generality.EXACT_PLANS + 1


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize(
    "function",
    [
        *(crop_and_pad, spans, statistics, broadcast, flattened),
        *(multiplied, attended, picked, assigned, viewed, greatest),
    ],
)
def test_general_plans_agree_with_eager_and_are_few(function, few_exact_plans):
    sweep(function, 250)
    assert fuser.stats().concretizations <= 12


def test_a_masked_read_may_start_before_an_empty_tensor(device, monkeypatch):
    def joined(x, y, a):
        return torch.cat([x[a:], y, x[:a]]) * 2

    monkeypatch.setattr(generality, "EXACT_PLANS", 2)
    run, x = fuser.jit(joined), torch.randn(4, device=device)
    for a, length in [(1, 2), (0, 0), (4, 3), (2, 0), (-1, 1), (1, 0)]:
        y = torch.randn(length, device=device)
        assert_close(run(x, y, a), joined(x, y, a))


def test_empty_launches_are_skipped_on_every_back_end(device, few_exact_plans):
    run = fuser.jit(spans)
    sweep(spans, 25, lambda x, *bounds: run(x.to(device), *bounds).cpu())
    assert fuser.stats().concretizations <= 5


def test_the_backward_pass_is_general_too(few_exact_plans):
    def gradient(function):
        def run(x, *bounds):
            return torch.autograd.grad(function(x.requires_grad_(), *bounds).square().sum(), x)

        return run

    sweep(gradient(splice), 200, gradient(fuser.jit(splice)))
    assert fuser.stats().concretizations <= 16


def test_one_slice_keeps_its_exact_plans():
    window, x = fuser.jit(lambda x, a, b: x[:, a:b].exp()), torch.randn(2, 4)
    bounds = [(a, b) for a in range(-5, 6) for b in range(-5, 6)]
    keys = {window.definition(x, 1, 2).concretize([x, a, b]).key for a, b in bounds}
    for a, b in bounds:
        window(x, a, b)
    assert fuser.stats().concretizations == len(keys) > 10


def test_concretize_still_decides_everything(few_exact_plans):
    run, x = fuser.jit(spans), torch.randn(8, 8)
    sweep(spans, 30, run)
    call = run.definition(x, *range(6)).concretize([x, 3, 1, 3, 1, 3, 1])
    assert "sum" not in call.ops and not call.key.left_open


def test_only_what_has_changed_is_left_open_and_is_reported(few_exact_plans):
    @fuser.jit
    def halves(x, a, b, c):
        steady = x[:c].sum()
        moving = x[a:b].sum()
        return steady + moving

    with fuser.watch() as report:
        for a, b in ((1, 5), (-6, 5), (1, -2)):
            halves(torch.randn(8), a, b, 4)
    note = report.events[-1].note
    assert "general" in note and "moving = x[a:b]" in note and "steady" not in note


def test_slices_with_the_same_open_bounds_share_a_kernel(few_exact_plans):
    run, x = fuser.jit(lambda x, y, a, b: (x[a:b].exp() * y[a:b]).softmax(-1)), torch.randn(8, 4)
    for a, b in ((1, 5), (-6, 5), (1, -2)):
        run(x, x + 1, a, b)
    with fuser.no_recompiles(), torch.profiler.profile() as profile:
        assert_close(run(x, x + 1, -3, 99), (x[-3:].exp() * (x + 1)[-3:]).softmax(-1))
    assert sum(event.name.startswith("fused_") for event in profile.events()) == 1


def test_a_pad_that_only_crops_ignores_a_value_that_does_not_fit(few_exact_plans):
    run = fuser.jit(lambda x, a, b, value: F.pad(x, (a, b), value=value))
    x = torch.arange(6, dtype=torch.int8)
    for a, b in ((1, 1), (0, 0), (-1, -1), (2, -6)):
        assert_close(run(x, a, b, 3), F.pad(x, (a, b), value=3))
    assert_close(run(x, -1, 0, 1000), x[1:])
    with pytest.raises(fuser.FuserError, match="does not fit"):
        run(x, 1, 0, 1000)


@pytest.mark.parametrize("function", [splice, crop_and_pad, spans, greatest])
def test_warm_up_covers_free_bounds_with_general_plans(function):
    run, bounds = fuser.jit(function), [fuser.Range(-10, 10) for _ in range(6)]
    run(torch.randn(8, 8), *range(1, 7))
    assert fuser.warm_up(run, fuser.TensorSpec([8, 8]), *bounds).plans <= 3
    with fuser.no_recompiles():
        sweep(function, 200, run)


def test_an_open_reduction_whose_extent_a_later_op_decides_to_be_one(few_exact_plans):
    def function(x, y):
        return x.sum(1) + x.sum(0).sum() + (x * y).amax(1), x.cumsum(1)

    run = fuser.jit(function)
    for widths in ((3, 3), (1, 3), (1, 1), (3, 1), (1, 2)):
        x, y = (torch.randn(4, width) for width in widths)
        assert_close(run(x, y), function(x, y))


def test_a_cat_keeps_the_width_of_a_part_that_it_finds_to_be_empty():
    with fuser.FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1])
        fd.add_output(fd.ops.cat([fd.ops.full([0, 3], 1.0), x], 1) + fd.ops.full([5], 1.0))
    for seed in range(4):
        (result,) = in_general(fd, seed).execute([torch.ones(0, 2)])
        assert result.shape == (0, 5)


@pytest.mark.parametrize("rows", [1, 2])
def test_a_write_to_an_empty_slice_of_a_view_changes_nothing(rows):
    with fuser.FusionDefinition() as fd:
        x, a, b = (
            fd.define_tensor([rows, 2, -1]),
            *(fd.define_scalar(dtype=torch.int64) for _ in range(2)),
        )
        row = fd.ops.slice_scatter(x[:, 1], fd.ops.full([], 0.5), 0, a, b, 1)
        fd.add_output(fd.ops.slice_scatter(x, row[:, None], 1, 1, 2, 1))
    for seed, start, stop in itertools.product(range(4), range(2), range(2)):
        x, expected = torch.ones(2, rows, 2, 4)
        expected[start:stop, 1] = 0.5
        assert_close(in_general(fd, seed).execute([x, start, stop]), [expected])


def test_an_open_index_beside_an_empty_one_picks_nothing():
    with fuser.FusionDefinition() as fd:
        x, rows, columns = (fd.define_tensor([-1] * rank, dtype=torch.int64) for rank in (2, 2, 1))
        fd.add_output(
            fd.ops.index(x, [fd.ops.reshape(rows, [rows.size(0) * rows.size(1)]), columns])
        )
    inputs = [torch.zeros(shape, dtype=torch.int64) for shape in ((2, 2), (0, 1), (0,))]
    for seed in range(24):
        (result,) = in_general(fd, seed).execute(inputs)
        assert result.shape == (0,)
