"""CUDA's three attention kernels, with their demands on operands and their places for seeds."""

import math

import torch

aten = torch.ops.aten
_LIBRARY = torch.library.Library("aten", "IMPL")


def _weights(query, key, bias, dropout, causal, scale, seed):
    """The probabilities, what dropout multiplies them by, and the scale."""
    assert query.stride(-1) == key.stride(-1) == 1
    scale = query.size(-1) ** -0.5 if scale is None else scale
    scores = query.float() @ _for_each_head(key, query).mT * scale
    if bias is not None:
        scores = scores + bias
    if causal:
        scores = scores.masked_fill(~torch.ones_like(scores, dtype=torch.bool).tril(), -math.inf)
    kept = 1
    if dropout:
        draws = torch.rand(scores.shape, generator=torch.Generator().manual_seed(seed))
        kept = (draws.to(query.device, non_blocking=True) >= dropout) / (1 - dropout)
    return aten._safe_softmax(scores, -1), kept, scale


def _for_each_head(x, query):
    return x.float().repeat_interleave(query.size(1) // x.size(1), 1)


def _forward(query, key, value, bias, dropout, causal, scale):
    seed = int(torch.randint(2**31, ())) if dropout else 0
    weights, kept, _ = _weights(query, key, bias, dropout, causal, scale, seed)
    return ((weights * kept) @ _for_each_head(value, query)).to(query.dtype), seed


def _backward(grad, query, key, value, bias, dropout, causal, scale, seed):
    seed = int(seed.view(torch.int64).flatten()[0]) if dropout else 0
    weights, kept, scale = _weights(query, key, bias, dropout, causal, scale, seed)
    of_weights = grad.float() @ _for_each_head(value, query).mT * kept
    of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True))
    of_query = of_scores @ _for_each_head(key, query) * scale
    shared = of_scores.mT @ query.float() * scale, (weights * kept).mT @ grad.float()
    of_key, of_value = (x.unflatten(1, (key.size(1), -1)).sum(2) for x in shared)
    pairs = (query, of_query), (key, of_key), (value, of_value)
    return *(torch.empty_like(x).copy_(found) for x, found in pairs), of_scores.to(query.dtype)


def _flash(query, key, value, dropout=0.0, causal=False, debug=False, *, scale=None):
    output, seed = _forward(query, key, value, None, dropout, causal, scale)
    state = torch.full((2,), seed, device=query.device).view(torch.uint64)
    sums = query.new_zeros(query.shape[:3], dtype=torch.float32)
    lengths = query.size(2), key.size(2)
    output = torch.empty_like(query).copy_(output)
    return output, sums, None, None, *lengths, state, state.new_empty(()), query.new_empty(0)


def _flash_backward(grad, query, key, value, *rest, scale=None):
    *_, max_query, max_key, dropout, causal, state, unused = rest
    assert (max_query, max_key) == (query.size(2), key.size(2))
    assert state.is_cuda and state.dtype is unused.dtype is torch.uint64
    return _backward(grad, query, key, value, None, dropout, causal, scale, state)[:3]


def _check_alignment(bias):
    if bias is not None:
        unit = 16 // bias.element_size()
        assert bias.is_cuda and bias.stride(-1) == 1 and not bias.data_ptr() % 16
        assert all(n == 1 or not step % unit for n, step in zip(bias.shape[:3], bias.stride()))


def _efficient(query, key, value, bias, keeps_sums, dropout=0.0, causal=False, *, scale=None):
    _check_alignment(bias)
    output, seed = _forward(query, key, value, bias, dropout, causal, scale)
    rows = -(-query.size(2) // 32) * 32 if keeps_sums else 0
    sums = query.new_zeros(*query.shape[:2], rows, dtype=torch.float32)
    output = output.transpose(1, 2).contiguous().transpose(1, 2)
    return output, sums, torch.tensor(seed), torch.tensor(0)


def _efficient_backward(grad, query, key, value, bias, *rest, scale=None):
    _, sums, seed, offset, dropout, wanted, *causal = rest
    _check_alignment(bias)
    assert seed.is_cpu and offset.is_cpu and sums.numel()
    *grads, of_bias = _backward(grad, query, key, value, bias, dropout, any(causal), scale, seed)
    return *grads, of_bias if wanted[3] else None


def _cudnn(query, key, value, bias, _, dropout=0.0, causal=False, debug=False, *, scale=None):
    output, seed = _forward(query, key, value, bias, dropout, causal, scale)
    seeds = (torch.full((), n, device=query.device) for n in (seed, 0))
    sums = query.new_zeros(*query.shape[:3], 1, dtype=torch.float32)
    output = torch.empty_like(query).copy_(output)
    return output, sums, None, None, query.size(2), key.size(2), *seeds, None


def _cudnn_backward(grad, query, key, value, *rest, scale=None):
    _, _, seed, _, bias, *_, dropout, causal = rest
    assert seed.is_cuda
    return _backward(grad, query, key, value, bias, dropout, causal, scale, seed)[:3]


def _below_autocast(kernel):
    def run(*args, **kwargs):
        with torch._C._DisableAutocast(), torch.no_grad():
            return kernel(*args, **kwargs)

    return torch.compiler.disable(run)


def install():
    kernels = {
        "flash": (_flash, _flash_backward),
        "efficient": (_efficient, _efficient_backward),
        "cudnn": (_cudnn, _cudnn_backward),
    }
    for name, pair in kernels.items():
        for suffix, kernel in zip(("", "_backward"), pair):
            op = f"_scaled_dot_product_{name}_attention{suffix}"
            _LIBRARY.impl(op, _below_autocast(kernel), "CUDA", allow_override=True)
