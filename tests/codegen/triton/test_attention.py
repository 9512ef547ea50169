"""Attention with `tl.dot`, in the interpreter and on a GPU, and its compiled code."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fuser
from codegen.triton.builder import Builder
from codegen.triton.resources import resources

sdpa = F.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def _generated(monkeypatch, _isolated):
    monkeypatch.setenv("FUSER_MATMUL", "generated")


@pytest.fixture
def operands(device):
    def make(queries, keys, depth=16, features=None, heads=1, shared=None, dtype=torch.float32):
        shapes = (heads, queries, depth), (shared or heads, keys, depth)
        shapes += ((shared or heads, keys, features or depth),)
        return [torch.randn(1, *shape).to(device, dtype) for shape in shapes]

    return make


@pytest.fixture
def run(kernels_of):
    """Checks that a function is one kernel of attention, whose error is at most twice eager's and
    a few ulps of the largest result. Its NaNs must be those of eager on the CPU."""

    def check(function, *inputs):
        def on_cpu(dtype):
            tensors = [x.cpu() if isinstance(x, torch.Tensor) else x for x in inputs]
            floats = [isinstance(x, torch.Tensor) and x.is_floating_point() for x in tensors]
            return function(*(x.to(dtype) if f else x for x, f in zip(tensors, floats)))

        fused = fuser.jit(function)
        ours, eager, wide = fused(*inputs).cpu(), on_cpu(inputs[0].dtype), on_cpu(torch.float64)
        assert (ours.shape, ours.dtype) == (eager.shape, eager.dtype)
        assert torch.equal(ours.isnan(), eager.isnan())
        error, own, size = (x.nan_to_num(0).abs().max() for x in (ours - wide, eager - wide, wide))
        assert error <= 2 * own + 2 * torch.finfo(eager.dtype).eps * size
        (kernel,) = kernels_of(fused, *inputs)
        assert kernel.name.endswith("attention") and "tl.dot(" in kernel.source
        return kernel

    return check


def causal(q, k, v):
    return sdpa(q, k, v, is_causal=True)


def masked(q, k, v, mask):
    return sdpa(q, k, v, mask)


def filled(q, k, v, mask):
    return (q @ k.mT).masked_fill(~mask, -math.inf).softmax(-1) @ v


def written_out(q, k, v):
    return (q @ k.mT * 0.25).softmax(-1) @ v


def capped_with_distances(q, k, v):
    distance = torch.arange(k.shape[2], device=q.device).flip(0)
    return (30 * torch.tanh(q @ k.mT / 120) - distance / 8).softmax(-1) @ v


def windowed(q, k, v):
    queries, keys = (torch.arange(x.shape[2], device=q.device) for x in (q, k))
    gap = queries[:, None] - keys
    return (q @ k.mT).masked_fill((gap < 0) | (gap > 20), -math.inf).softmax(-1) @ v


def with_an_epilogue(q, k, v):
    return written_out(q, k, v).tanh() * q.sigmoid()


def without_softmax(q, k, v):
    weights = torch.relu(q @ k.mT) ** 2
    return weights / (weights.sum(-1, keepdim=True) + 1) @ v


def with_small_weights_raised(q, k, v):
    return (q @ k.mT).softmax(-1).clamp(min=0.01) @ v


PASSES = {causal: 1, capped_with_distances: 1, windowed: 1, with_an_epilogue: 1}
PASSES |= {without_softmax: 2, with_small_weights_raised: 3}


@pytest.mark.parametrize("function", PASSES, ids=lambda function: function.__name__)
def test_a_softmax_takes_one_pass_over_the_keys_and_other_weights_take_more(
    run, operands, function
):
    kernel = run(function, *operands(35, 41))
    assert kernel.source.count("for start in") == PASSES[function]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("sizes", [(70, 130, 64), (3, 70, 100, 9), (17, 20, 136, 130)], ids=str)
def test_half_types_multiply_as_such_at_each_head_width(run, operands, sizes, dtype):
    function = causal if dtype is torch.bfloat16 else written_out
    assert "input_precision" not in run(function, *operands(*sizes, dtype=dtype)).source


def test_grouped_heads_share_the_long_keys_of_a_sliced_cache(run, operands):
    def decode(q, keys, values, length):
        return sdpa(q, keys[:, :, :length], values[:, :, :length], enable_gqa=True)

    inputs = operands(1, 600, heads=6, shared=2, dtype=torch.float16)
    assert run(decode, *inputs, 531).name.endswith("split_attention")


def test_keys_and_values_may_be_dequantized(run, operands):
    def over_int8(q, k, v):
        return sdpa(q, k.to(q.dtype) / 16, v.to(q.dtype) / 16)

    q, *cache = operands(3, 40, heads=2)
    run(over_int8, q, *((x * 16).to(torch.int8) for x in cache))


@pytest.mark.parametrize("function", [masked, filled], ids=["zeros", "NaN"])
@pytest.mark.parametrize("sizes", [(70, 70), (4, 520)], ids=["whole", "split"])
def test_a_row_that_is_wholly_masked_is_as_in_eager(run, operands, device, function, sizes):
    mask = torch.ones(sizes, device=device).tril(sizes[1] - sizes[0] - 3).bool()
    mask[: sizes[0] - 2], mask[:, : sizes[1] // 2] = False, False
    run(function, *operands(*sizes, dtype=torch.bfloat16), mask)


@pytest.mark.parametrize("operand", [1, 2], ids=["key", "value"])
def test_a_nan_behind_the_mask_shows_as_in_eager(run, operands, device, operand):
    inputs = *operands(5, 40), torch.ones(5, 40, device=device).tril().bool()
    inputs[operand][0, 0, -1, 3] = math.nan
    assert masked(*(x.cpu() for x in inputs)).isnan().any()
    run(masked, *inputs)


def test_tiles_that_a_mask_hides_are_not_multiplied(monkeypatch):
    products, multiply = [], Builder.create_dot
    monkeypatch.setattr(Builder, "create_dot", lambda *all: products.append(1) or multiply(*all))
    inputs, counts = [torch.randn(1, 1, 256, 16).bfloat16() for _ in range(3)], []
    for function in (written_out, causal, windowed):
        products.clear()
        fuser.jit(function)(*inputs)
        counts.append(len(products) // 2)
    assert counts == [4 * 4, 1 + 2 + 3 + 4, 1 + 2 + 2 + 2]


def test_the_backend_makes_one_kernel_too(operands):
    inputs = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in operands(5, 9, heads=2)]
    assert_close(torch.compile(written_out, backend="fuser")(*inputs), written_out(*inputs))
    assert fuser.stats().kernels_compiled == 1


@pytest.mark.parametrize("target", ["cuda:sm_80", "cuda:sm_90", "hip:gfx942"])
def test_tensor_cores_multiply_and_nothing_spills(kernels_of, target):
    inputs = [torch.empty(2, 8, 1001, 64, dtype=torch.bfloat16, device="meta") for _ in range(3)]
    (kernel,) = kernels_of(fuser.jit(windowed), *inputs, target=target)
    used = resources(kernel)
    assert used.matrix_instructions and not used.local_bytes
    assert used.load_bits == 128


def test_tiles_that_would_spill_give_way_to_smaller_ones(kernels_of):
    def biased(q, k, v, bias):
        return (q @ k.mT * 0.1 + bias).float().softmax(-1).to(q.dtype) @ v

    shapes = [(2, 8, 333, 128)] * 3 + [(8, 333, 333)]
    inputs = [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes]
    (kernel,) = kernels_of(fuser.jit(biased), *inputs, target="cuda:sm_90")
    used = resources(kernel)
    assert used.matrix_instructions and not used.local_bytes
