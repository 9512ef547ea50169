"""Writes in place, with eager's aliasing."""

import pytest
import torch
import torch.nn.functional as F
from torch import randn
from torch.testing import assert_close

import fuser

WRITES = {}


def writes(function):
    WRITES[function.__name__] = function


@writes
def returns_its_input(x):
    return x.mul_(2)


@writes
def returns_a_view_of_its_input(x):
    row = x[1]
    x += 1
    return row, x[:, 1:].t()


@writes
def reads_before_and_after(x):
    before = x * 2
    x[0] = x[1]
    return before, x * 2


@writes
def through_nested_views(x):
    x.t()[1:][0].unsqueeze(0)[:, ::2].neg_()


@writes
def augmented_subscripts(x):
    x[1:, -1] += 3
    x[torch.tensor([0, 2])] *= 2


@writes
def on_an_intermediate(x):
    y = x + 1
    left, right = y[:, :2], y[:, 1:]
    left.zero_()
    return y, right


@writes
def through_a_reshape_that_may_copy(x):
    x.reshape(-1)[1] = 5
    return x + 1


@writes
def under_a_reshape_that_may_copy(x):
    y = x * 2
    flat = y.flatten()
    y -= 1
    return flat + 1


@writes
def through_contiguous(x):
    return x.contiguous().add_(1)


@writes
def through_parts(x):
    first, second = x.chunk(2, 1)
    first.mul_(2)
    return second.sum() + first.sum()


@writes
def through_the_diagonal(x):
    x.diagonal().fill_(0)


@writes
def through_an_index_of_rank_0(x):
    x[x[:, 0].argmax()][1:] = 2


@writes
def through_an_index_that_moves(x):
    position = torch.tensor(0)
    row = x[position]
    position += 1
    x[position] = row


@writes
def by_mask(x):
    x[x < 0] = 0


@writes
def by_keyword(x):
    y = torch.empty_like(x)
    torch.add(x, 1, out=y)
    return F.relu(y, inplace=True)


@writes
def of_shape(x):
    return (x + 1).unsqueeze_(0).transpose_(1, 2)


@writes
def by_index_copy(x):
    x.index_copy_(0, torch.tensor([2]), x[:1] * 3)


@pytest.mark.parametrize("name", WRITES)
def test_a_write(name):
    function, jitted = WRITES[name], fuser.jit(WRITES[name])
    for layout in (lambda x: x, lambda x: x.t(), lambda x: x[1:, 1:]):
        theirs = randn(5, 4)
        ours = theirs.clone()
        expected, actual = function(layout(theirs)), jitted(layout(ours))
        assert_close(actual, expected, check_stride=True)
        ours += 1  # shows in the results that are views
        theirs += 1
        assert_close((ours, actual), (theirs, expected))


def test_the_input_itself_is_returned():
    x = randn(3)
    assert fuser.jit(lambda x: x.add_(1))(x) is x


def test_a_write_that_nothing_else_sees_needs_no_guard_on_layout(like_eager, traces):
    def function(x):
        flat = x.clone().reshape(-1)
        flat[0] = 1
        return flat

    like_eager(function, lambda: [(randn(3, 4),), (randn(3, 4).t(),)])
    assert traces() == 1


def test_a_write_shows_through_an_input_that_overlaps(like_eager):
    def function(a, b):
        a += 1
        return b * 2

    def make():
        x, y, z = randn(3, 4, 6)
        return [(x, x), (y[1:], y[:-1]), (z[:, :3], z[:, 3:]), (randn(2, 2), randn(2, 2))]

    like_eager(function, make)
    assert fuser.stats().fallback_ops == 2


def test_a_write_is_seen_by_autograd():
    weight, x = randn(3, requires_grad=True), randn(3)
    loss = (weight * x).sum()
    fuser.jit(lambda x: x.zero_())(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    "function",
    [lambda x: x.long().div_(2), lambda x: x[:1].add_(x), lambda x: x[:1].expand(3).add_(1)],
)
def test_a_write_that_eager_refuses(function):
    with pytest.raises(fuser.FuserError):
        fuser.jit(function)(randn(3))
