"""Moving a slice's bounds does not make Dynamo trace again for each branch."""

import itertools

import pytest
import torch
from torch._dynamo.utils import counters

from tests.fuser.backend.oracle import assert_matches, fallbacks, graphs_traced

BOUNDS = list(
    itertools.product((2, 0, 1, 7, 8, 20, -1, -3, -8, -20), (5, 0, 1, 3, 8, 9, 20, -1, -2, -7, -20))
)


def window(x, a, b):
    return x[:, a:b].softmax(-1)


@pytest.mark.parametrize(("dynamic", "tracked"), [(None, False), (None, True), (True, False)])
def test_a_sweep_of_bounds_takes_few_graphs(dynamic, tracked):
    compiled = torch.compile(window, backend="fuser", dynamic=dynamic)
    for number, (a, b) in enumerate(BOUNDS):
        x = torch.randn(3 + number // 50, 8, requires_grad=tracked)
        assert_matches(compiled, window, x, a, b)
    assert graphs_traced() <= 5
    assert not fallbacks()


def test_a_slice_of_length_one_broadcasts():
    def shifted(x, y, a, b):
        return x[a:b] + y

    compiled = torch.compile(shifted, backend="fuser", dynamic=True)
    x, y = torch.randn(9, requires_grad=True), torch.randn(3, requires_grad=True)
    for a, b in [(2, 5), (4, 5), (-4, -1), (-1, 50)]:
        assert_matches(compiled, shifted, x, y, a, b)


def test_a_call_is_given_the_length_of_a_slice():
    def ordered(x, a, b):
        return x[:, a:b].sort(-1).values + 1

    compiled = torch.compile(ordered, backend="fuser", dynamic=True)
    for a, b in [(2, 5), (-5, -1), (3, 4), (5, 2), (-20, 20), (1, 50)]:
        assert_matches(compiled, ordered, torch.randn(3, 8), a, b)


def test_slices_of_slices_take_one_graph():
    def nested(x, a, b):
        return x[a:][:b][a // 2 :][: b + 1] * 2

    compiled = torch.compile(nested, backend="fuser", dynamic=True)
    for a, b in [(2, 9), (3, 11), (-19, -3)]:
        assert_matches(compiled, nested, torch.randn(30), a, b)
    assert graphs_traced() == 1


def test_assignments_to_moving_slices_have_eagers_gradients():
    def assigned(x, a, b):
        y = x * 2
        y[:, a:b] = y[:, a:b].exp()
        return y

    compiled = torch.compile(assigned, backend="fuser", dynamic=True)
    for a, b in [(2, 9), (-9, -2), (3, 4), (5, 2)]:
        assert_matches(compiled, assigned, torch.randn(3, 12, requires_grad=True), a, b)


def test_other_backends_still_guard_on_each_branch():
    def count(backend):
        torch.compiler.reset()
        counters.clear()
        compiled = torch.compile(window, backend=backend, dynamic=True)
        for a, b in [(2, 5), (-6, 5), (2, -3), (-6, -3)]:
            compiled(torch.randn(3, 8), a, b)
        return graphs_traced()

    assert [count("fuser"), count("eager")] == [1, 4]


def at_position(cache, key, position):
    cache[:, position] = key
    return cache[None, ..., position, :] * 2


def in_a_ring(cache, key, position):
    cache[:, position % 64] = key
    return cache[[1, 0], position % 64]


@pytest.mark.parametrize("function", [at_position, in_a_ring])
def test_an_int_among_several_indices_stays_symbolic(function):
    before = counters["stats"]["unique_graphs"]
    compiled, ours, eager = torch.compile(function, backend="fuser"), *torch.zeros(2, 2, 64, 8)
    for position in (*range(10), 63, -1, -64):
        key = torch.randn(2, 8)
        torch.testing.assert_close(compiled(ours, key, position), function(eager, key, position))
        assert torch.equal(ours, eager)
    assert counters["stats"]["unique_graphs"] - before <= 3
