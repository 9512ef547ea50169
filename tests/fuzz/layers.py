"""Random products and attention with their neighbours, at sizes on each side of every tile."""

import math
import random
from collections import Counter

import torch
import torch.nn.functional as F

import fuser
from tests.fuzz.check import Disagreement

_SIZES = (1, 2, 3, 5, 7, 8, 9, 13, 16, 17, 23, 31, 48, 64, 65, 97, 130, 200, 385, 530, 1030)
_MOST_POINTS, _CALLS, _ULPS = 20_000_000, 3, 8

_LEFTS = ("x", "x", "x.sin()", "x.flip(-1)", "F.pad(x[..., 1:], (0, 1))", "x * x.sigmoid()")
_RIGHTS = (
    *("w", "w", "w.flip(-2)", "w * c", "torch.cat([w[..., :1], w[..., 1:]], -1)"),
    "(w * 9).to(torch.int8).to(x.dtype)",
)
_PRODUCTS = (
    "{0} @ {1}",
    "F.linear({0}, ({1}).mT, c)",
    "torch.einsum('bmk,kn->bnm', {0}, {1}).mT",
    "torch.baddbmm(y, {0}, ({1}).expand(x.shape[0], -1, -1))",
    "F.silu({0} @ {1}) * ({0} @ u)",
)
_EPILOGUES = (
    *("p", "p + y", "F.gelu(p + c)", "p.mT.contiguous()", "p.sum(-1)", "p[:, ::2]"),
    *("y.add_(p)", "y[:, 1:].copy_(p[:, 1:])", "p.tanh() @ u.mT"),
)
_SCORES = (
    "s",
    "s.tanh() * 3 + (gap / 50).to(s.dtype)",
    "s.masked_fill(gap < -9, -math.inf)",
    "torch.where(gap.abs() < 40, s, -50)",
    "s + bias",
)
_ATTENTION = (
    "sdpa(q, k, v)",
    "sdpa(q, k, v, is_causal=True, scale=0.2)",
    "sdpa(q, k, v, bias > 0)",
    "sdpa(q, k, v, gap >= 3)",
    "sdpa(q, k, v, bias)",
    *(f"({scores}).softmax(-1) @ v" for scores in _SCORES),
)


def _product(draw):
    product = draw.choice(_PRODUCTS).format(f"({draw.choice(_LEFTS)})", f"({draw.choice(_RIGHTS)})")
    lines = [f"p = {product}", f"return {draw.choice(_EPILOGUES)}"]
    return {"x": "bmk", "w": "kn", "u": "kn", "y": "bmn", "c": "n"}, lines


def _attention(draw):
    groups = draw.choice((1, 1, 3))
    lines = [
        f"k, v = (x.repeat_interleave({groups}, 1) for x in (k, v))",
        "gap = torch.arange(q.shape[2])[:, None] - torch.arange(k.shape[2])",
        "s = q @ k.mT / 4",
        f"p = {draw.choice(_ATTENTION)}",
        f"return {draw.choice(('p', 'p.transpose(1, 2).flatten(2)', 'p.exp()'))}",
    ]
    heads = "h" if groups == 1 else "g"
    return {"q": f"b{heads}md", "k": "bhnd", "v": "bhnf", "bias": "mn"}, lines


def _sizes(draw):
    while True:
        sizes = {axis: draw.choice(_SIZES) for axis in "mnk"}
        sizes |= {axis: draw.choice(_SIZES[:16]) for axis in "df"}
        sizes |= {"b": draw.randint(1, 3), "h": draw.randint(1, 2)}
        if math.prod(sizes[a] for a in "bmn") * max(sizes["k"], 6 * sizes["d"]) < _MOST_POINTS:
            return sizes | {"g": 3 * sizes["h"]}


def _layout(draw, rank):
    """Makes a copy of a tensor, with its axes in some order and gaps between its rows."""
    order = draw.sample(range(rank), rank) if draw.random() < 0.4 else list(range(rank))
    margin, step = draw.choice((0, 0, 3)), draw.choice((1, 1, 1, 2))

    def copy(x):
        *outer, last = (x.shape[axis] for axis in order)
        room = x.new_full((*outer, last * step + margin), math.nan)[..., margin::step]
        return room.permute([order.index(axis) for axis in range(rank)]).copy_(x)

    return copy


def _outcome(function, inputs, with_gradients):
    if not with_gradients:
        return [function(*inputs), *inputs]
    result = function(*(x.requires_grad_() for x in inputs))
    weights = torch.arange(result.numel()).view(result.shape) % 5 - 2
    loss = (result * weights).sum()
    return [result, *torch.autograd.grad(loss, inputs, materialize_grads=True)]


def _compare(ours, eager, exact):
    """No further from float64 than twice eager is, plus a few ulps of 1 or the largest element."""
    if (ours.shape, ours.dtype) != (eager.shape, eager.dtype):
        return f"{ours.dtype}{list(ours.shape)}, for {eager.dtype}{list(eager.shape)}"
    if not torch.equal(ours.isfinite(), eager.isfinite()):
        return "other elements are finite than in eager"
    finite, ulp = eager.isfinite(), torch.finfo(eager.dtype).eps
    if not finite.any():
        return None
    error, eagers = ((x - exact)[finite].abs().max() for x in (ours, eager))
    allowed = 2 * eagers + _ULPS * ulp * exact[finite].abs().max().clamp(min=1)
    return None if error <= allowed else f"off by {error:.3g}, where eager is by {eagers:.3g}"


def check_layer(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    axes, lines = draw.choice((_product, _attention))(draw)
    source = "\n    ".join([f"def layer({', '.join(axes)}):", *lines])
    scope = {"torch": torch, "F": F, "math": math, "sdpa": F.scaled_dot_product_attention}
    exec(source, scope)
    layer, jitted = scope["layer"], fuser.jit(scope["layer"])
    dtype = draw.choice((torch.float32, torch.float32, torch.bfloat16, torch.float16))
    with_gradients = draw.random() < 0.2 and "_(" not in source
    layouts = [_layout(draw, len(names)) for names in axes.values()]
    for _ in range(_CALLS):
        sizes = _sizes(draw)
        values = [torch.randn([sizes[a] for a in names]).to(dtype) for names in axes.values()]
        if "w" in axes:
            values[1:3] = (weight * sizes["k"] ** -0.5 for weight in values[1:3])
        outcomes = [
            _outcome(f, [copy(x.to(type)) for copy, x in zip(layouts, values)], with_gradients)
            for f, type in ((jitted, dtype), (layer, dtype), (layer, torch.float64))
        ]
        for number, results in enumerate(zip(*outcomes, strict=True)):
            if fault := _compare(*(x.detach() for x in results)):
                raise Disagreement(f"result {number}: {fault}, in {dtype} at {sizes}\n{source}")
    return Counter(programs=1, calls=_CALLS)
