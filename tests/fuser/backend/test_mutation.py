"""Writes to inputs: they match eager, and touch only what the user's code wrote."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tests.fuser.backend.oracle import assert_matches, check, fallbacks


def by_slice(cache, key, position):
    cache[:, position : position + key.shape[1]] = key * 2
    return cache[:, position - 2 : position + 2].sum(1)


def by_row(cache, key, position):
    cache[1, position] = key[0, 0].exp()
    return cache[1, position] + 1


def by_index_copy(cache, key, position):
    cache.index_copy_(1, position, key.tanh())
    return cache.index_select(1, position - 1) * 2


def by_index_put(cache, key, position):
    cache[:, position] = key + 1
    return cache


def returning_a_view(cache, key, position):
    cache[:, position : position + key.shape[1]] = key
    return cache[:, : position + key.shape[1]]


def before_attention(cache, key, position):
    end = position + key.shape[1]
    cache[:, position:end] = key
    seen = cache[None, :, :end]
    return F.scaled_dot_product_attention(key[None], seen, seen)


def before_a_split(cache, key, position):
    cache[:, position : position + key.shape[1]] = key
    return torch.view_as_real(torch.fft.fft(key * 2)) + cache[:, position].sum()


def paged(cache, key, position):
    blocks = cache.view(2, -1, 4, cache.shape[-1])
    blocks.flatten(1, 2)[:, position] = key
    return blocks[:, position // 4].flatten(1, 2).sum(1)


WRITES = {
    by_slice: 5,
    by_row: 5,
    by_index_copy: torch.tensor([4, 9, 6]),
    by_index_put: torch.tensor([4, 9, 6]),
    returning_a_view: 5,
    before_attention: 5,
    before_a_split: 5,
    paged: torch.tensor([4, 9, 6]),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("function", WRITES, ids=lambda function: function.__name__)
def test_a_cache_update_matches_eager(function, dynamic):
    check(function, torch.randn(2, 16, 8), torch.randn(2, 3, 8), WRITES[function], dynamic=dynamic)
    assert bool(fallbacks()) == (function is before_a_split)


@pytest.mark.parametrize("function", WRITES, ids=lambda function: function.__name__)
def test_a_cache_update_does_not_touch_the_rest(function, tmp_path):
    """The cache is a sparse file, in which only pages that are written take up blocks."""
    path, rows = tmp_path / "cache", 1 << 20
    with path.open("wb") as file:
        file.truncate(2 * rows * 8 * 4)
    cache = torch.from_file(str(path), shared=True, size=2 * rows * 8).view(2, rows, 8)
    compiled = torch.compile(function, backend="fuser", dynamic=True)
    compiled(cache, torch.randn(2, 3, 8), WRITES[function])
    with torch.profiler.profile(profile_memory=True) as profile:
        compiled(cache, torch.randn(2, 3, 8), WRITES[function])
    assert max(event.cpu_memory_usage for event in profile.events()) < cache.nbytes // 100
    assert path.stat().st_blocks * 512 < cache.nbytes // 4


def test_a_write_is_seen_by_autograd():
    x, weight = torch.randn(4), torch.randn(4, requires_grad=True)
    loss = (x * weight).sum()
    torch.compile(lambda x: x.add_(1), backend="fuser")(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inputs_that_overlap_see_each_others_writes():
    def update(a, b):
        a.mul_(2)
        return b + 1

    base = torch.randn(10)
    check(update, base[:6], base[3:9])


@pytest.mark.parametrize("first", ["apart", "overlapping", "taking turns"])
def test_a_trace_is_not_used_for_inputs_that_share_memory_in_another_way(first):
    def update(a, b):
        a.mul_(2)
        return b + 1

    base = torch.randn(20)
    pairs = {
        "apart": (base[:12:2], base.clone()[:12:2]),
        "overlapping": (base[:12:2], base[2:14:2]),
        "overlapping less": (base[:12:2], base[6:18:2]),
        "taking turns": (base[:12:2], base[1:13:2]),
    }
    compiled = check(update, *pairs[first])
    counted = fallbacks()
    assert_matches(compiled, update, *pairs[first])
    assert fallbacks() == counted
    for pair in pairs.values():
        assert_matches(compiled, update, *pair)


def test_parts_of_one_buffer_that_are_written_stay_fused():
    def append(keys, values, x):
        keys[1], values[1] = x[:-1] * 2, x[1:]

    compiled, caches = torch.compile(append, backend="fuser"), torch.zeros(3, 2, 4, 5)
    for layer in caches:
        assert_matches(compiled, append, layer[0], layer[1], torch.randn(6))
    assert not fallbacks()


def test_two_inputs_swap():
    def swap(a, b):
        old = a.clone()
        a.copy_(b)
        b.copy_(old)
        return old

    check(swap, torch.randn(3, 5), torch.randn(5, 3).t())


def test_batch_norm_updates_its_statistics_twice_before_a_backward_pass():
    def run(wrap):
        torch.manual_seed(0)
        norm, x = torch.nn.BatchNorm1d(6), torch.randn(5, 6)
        forward = wrap(lambda x: norm(x))
        (forward(x).exp().mean() + forward(x * 2).exp().mean()).backward()
        return norm.state_dict(), norm.weight.grad, norm.bias.grad

    assert_close(run(lambda f: torch.compile(f, backend="fuser")), run(lambda f: f))
    assert not fallbacks()
