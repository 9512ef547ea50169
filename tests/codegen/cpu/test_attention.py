"""Attention as one kernel: its values, what it holds in memory, and what it touches."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fuser
from codegen.cpu.products.tiles import Machine
from codegen.kernel.analysis import Analysis
from codegen.kernel.attention import Attention
from codegen.pipeline import lower_graph
from tests.codegen.cpu.test_products import MACHINES, assert_accurate, two_threads  # noqa: F401
from tests.codegen.test_safety import guarded, needs_mprotect

r, sdpa = torch.randn, F.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def _generated(monkeypatch, _isolated):
    monkeypatch.setenv("FUSER_MATMUL", "generated")


def operands(queries, keys, depth=16, features=None, heads=2, shared=None, dtype=torch.float32):
    shapes = (heads, queries, depth), (shared or heads, keys, depth)
    return [r(1, *s, dtype=dtype) for s in (*shapes, (*shapes[1][:2], features or depth))]


def steps(function, *inputs):
    call = fuser.jit(function).definition(*inputs).concretize(inputs)
    return lower_graph(call.graph, generates=lambda node: True).steps


def attention_of(function, *inputs):
    (launch,) = steps(function, *inputs)
    found = Attention.of(Analysis(launch.bound.kernel))
    assert found and len(launch.stored) == 1
    return found


def causal(q, k, v):
    return sdpa(q, k, v, is_causal=True)


def masked(q, k, v, mask):
    return sdpa(q, k, v, mask)


def written_out(q, k, v):
    return (q @ k.mT * 0.25).softmax(-1) @ v


def capped_with_distances(q, k, v):
    distance = torch.arange(k.shape[2]).flip(0)
    return (30 * torch.tanh(q @ k.mT / 120) - distance / 8).softmax(-1) @ v


def windowed(q, k, v):
    gap = torch.arange(q.shape[2])[:, None] - torch.arange(k.shape[2])
    return (q @ k.mT).masked_fill((gap < 0) | (gap > 200), -math.inf).softmax(-1) @ v


def without_softmax(q, k, v):
    weights = torch.relu(q @ k.mT) ** 2
    return weights / (weights.sum(-1, keepdim=True) + 1) @ v


def with_an_epilogue(q, k, v):
    return written_out(q, k, v).tanh() * q.sigmoid()


def over_int8(q, k, v):
    return sdpa(q, *((x * 20).to(torch.int8).to(q.dtype) / 20 for x in (k, v)))


PROGRAMS = [sdpa, causal, capped_with_distances, windowed, without_softmax, with_an_epilogue]


@pytest.mark.parametrize("function", PROGRAMS, ids=lambda function: function.__name__)
def test_attention_is_one_kernel_that_stores_no_scores(function):
    attention_of(function, *operands(5, 9))
    for sizes in ((5, 9), (70, 230)):
        assert_accurate(function, *operands(*sizes))


# Queries, keys, depth and features, on each side of every tile, block and variant.
SIZES = [
    (2, 2, 2, 2), (7, 193, 9, 17), (16, 700, 33, 5), (17, 15, 200, 50), (101, 400, 20, 200),
    (3, 40, 400, 210), (50, 530, 8, 8),
]  # fmt: skip


@pytest.mark.parametrize("machine", MACHINES)
def test_each_processors_tiles_attend(machine, monkeypatch, fresh, two_threads):  # noqa: F811
    monkeypatch.setattr(Machine, "of", lambda features: MACHINES[machine])
    for sizes in SIZES:
        inputs = operands(*sizes, heads=3)
        assert_close(fuser.jit(causal)(*inputs), causal(*inputs), atol=2e-5, rtol=1e-5)


@needs_mprotect
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_no_load_crosses_a_guard_page(dtype, two_threads):  # noqa: F811
    attend = fuser.jit(masked)
    for sizes, at_end in itertools.product(SIZES, (True, False)):
        inputs = *operands(*sizes, heads=3, dtype=dtype), torch.ones(sizes[:2]).tril().bool()
        assert torch.equal(attend(*(guarded(x, at_end) for x in inputs)), attend(*inputs))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("function", [sdpa, written_out], ids=["sdpa", "written out"])
def test_half_types_are_as_accurate_as_eagers(function, dtype):
    for queries in (3, 40):
        assert_accurate(function, *operands(queries, 300, dtype=dtype))


def test_grouped_heads_of_a_sliced_cache_are_read_in_place_and_together():
    def decode(q, keys, values, length):
        return sdpa(q, keys[:, :, :length], values[:, :, :length], enable_gqa=True)

    def repeated(q, keys, values, length):
        return sdpa(q, *(x[:, :, :length].repeat_interleave(3, 1) for x in (keys, values)))

    for function in (decode, repeated):
        inputs = *operands(1, 50, heads=6, shared=2), 37
        assert len(attention_of(function, *inputs).mix.rows) == 1  # the heads of a group
        assert_close(fuser.jit(function)(*inputs), function(*inputs))


def test_keys_and_values_may_be_dequantized():
    for queries in (2, 30):
        inputs = operands(queries, 50)
        assert_close(fuser.jit(over_int8)(*inputs), over_int8(*inputs))


@pytest.mark.parametrize("threads", [2, 5])
def test_threads_that_split_long_keys_agree_with_eager_and_repeat(threads, two_threads):  # noqa: F811
    torch.set_num_threads(threads)
    for keys in (513, 65_536):
        inputs = operands(2, keys, heads=1)
        assert_accurate(written_out, *inputs)
        assert torch.equal(*(fuser.jit(written_out)(*inputs) for _ in range(2)))


def test_a_row_that_is_wholly_masked_is_as_in_eager():
    def filled(q, k, v, mask):
        return (q @ k.mT).masked_fill(~mask, -math.inf).softmax(-1) @ v

    for queries, function in itertools.product((4, 120), (masked, filled)):
        mask = torch.ones(queries, 70).tril().bool()
        mask[: queries // 2] = False
        inputs = *operands(queries, 70), mask
        assert_close(fuser.jit(function)(*inputs), function(*inputs), equal_nan=True)


def test_only_a_softmax_skips_the_keys_that_are_hidden():
    def over_a_mean(q, k, v, mask):
        scores = (q @ k.mT).masked_fill(mask, -math.inf)
        weights = (scores - scores.amax(-1, keepdim=True)).exp() + 1
        return weights / weights.sum(-1, keepdim=True) @ v

    inputs, mask = operands(20, 40), torch.ones(20, 40).triu(1).bool()
    assert all(attention_of(function, *inputs).hiding for function in (causal, windowed))
    assert attention_of(masked, *inputs, mask).hiding
    assert not attention_of(over_a_mean, *inputs, mask).hiding
    assert_close(fuser.jit(over_a_mean)(*inputs, mask), over_a_mean(*inputs, mask))


@pytest.mark.parametrize("operand", [1, 2], ids=["key", "value"])
def test_a_nan_behind_the_mask_shows_as_in_eager(operand):
    inputs = *operands(20, 90), torch.ones(20, 90).tril().bool()
    inputs[operand][0, 1, -1, 3] = math.nan
    expected = masked(*inputs)
    assert expected.isnan().any()
    assert_close(fuser.jit(masked)(*inputs), expected, equal_nan=True)


def test_a_norm_between_two_layers_is_not_attention():
    def layers(x, first, second):
        return F.rms_norm(x @ first, first.shape[1:]) @ second

    assert len(steps(layers, r(1, 3, 8), r(8, 9), r(9, 10))) == 3


def test_weights_that_are_returned_are_stored():
    def with_weights(q, k, v):
        weights = (q @ k.mT).softmax(-1)
        return weights @ v, weights

    inputs = operands(5, 9)
    assert_close(fuser.jit(with_weights)(*inputs), with_weights(*inputs))


def test_scores_read_a_cache_before_it_is_overwritten():
    def overwriting(q, cache, new):
        weights = (q @ cache.mT).softmax(-1)
        cache[:, :, 1:] = new[:, :, 1:]
        return weights @ cache

    inputs = operands(5, 9)
    expected = overwriting(*(x.clone() for x in inputs))
    assert_close(fuser.jit(overwriting)(*inputs), expected)


def test_caches_are_written_and_then_attended_to():
    def step(q, keys, values, new, at):
        keys[:, :, at : at + 1], values[:, :, at : at + 1] = new, -new
        return sdpa(q, keys[:, :, : at + 1], values[:, :, : at + 1])

    inputs = *operands(1, 9), r(1, 2, 1, 16)
    expected = step(*(x.clone() for x in inputs), 4)
    assert [launch.about.name for launch in steps(step, *inputs, 4)][-1] == "fused_attention"
    assert_close(fuser.jit(step)(*inputs, 4), expected)


@pytest.mark.parametrize("function", [causal, written_out], ids=["sdpa", "written out"])
def test_the_backend_makes_one_kernel_too(function, fresh):
    inputs = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in operands(5, 9)]
    result, expected = torch.compile(function, backend="fuser")(*inputs), function(*inputs)
    assert_close(result, expected, check_stride=True)
    assert fuser.stats().kernels_compiled == 1


@pytest.mark.parametrize("sizes", [(0, 4), (3, 0), (1, 1), (3, 1), (3, 4, 1), (3, 4, 2, 1)])
def test_sizes_of_zero_and_one(sizes):
    inputs = operands(*sizes)
    assert_close(fuser.jit(causal)(*inputs), causal(*inputs))


def test_operands_that_eager_refuses_are_refused():
    q, k, v = operands(3, 4)
    grouped = fuser.jit(lambda q, k, v: sdpa(q, k, v, enable_gqa=True))
    with pytest.raises(RuntimeError, match="must divide the query heads"):
        grouped(*operands(3, 4, heads=3, shared=2))
    with pytest.raises(RuntimeError, match="inner sizes differ"):
        fuser.jit(sdpa)(q, k[..., 1:], v)
    with pytest.raises(RuntimeError, match="same dtype"):
        fuser.jit(sdpa)(q, k.half(), v)
    with pytest.raises(RuntimeError):
        fuser.jit(masked)(q, k, v, r(3, 5))
