"""Matrix products and attention with their neighbours, beside eager and the machine's peaks."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.contenders import prepare
from benchmarks.measure import check, take_turns

ROWS = (1, 5, 16, 48, 200)
PLAIN_ROWS = (1, 4, 16, 64, 256, 1024, 2048)
_CHAINS, _STEPS = 12, 4_000_000
r = torch.randn


def _weight(outputs, inputs):
    return r(outputs, inputs) * inputs**-0.5


def linear_gelu(x, w, bias):
    return F.gelu(F.linear(x, w, bias))


def projection_stored_by_input(x, w, bias, residual):
    return torch.addmm(bias, x, w) + residual


def gated_block(x, scale, gate, up, down):
    h = F.rms_norm(x, (576,), scale, 1e-5)
    return x + F.linear(F.silu(F.linear(h, gate)) * F.linear(h, up), down)


def linear_bfloat16(x, w):
    return F.silu(F.linear(x, w))


def linear_int8_weights(x, w, scales):
    return F.linear(x, w.to(x.dtype)) * scales


def linear_int4_weights(x, packed, scales):
    codes = torch.stack([packed & 15, packed >> 4], -1).view(packed.shape[0], -1, 64)
    return F.linear(x, ((codes.to(x.dtype) - 8) * scales).flatten(1))


def grouped_attention_over_cache(query, keys, values, length):
    def seen(cache):
        return cache[:, :, :length].repeat_interleave(3, 1)

    positions = torch.arange(length, device=query.device)
    causal = positions <= positions[-query.shape[2] :, None]
    return F.scaled_dot_product_attention(query, seen(keys), seen(values), causal)


def written_out_attention(query, key, value, slopes):
    scores = 30 * torch.tanh(query @ key.mT / 240)
    distance = torch.arange(key.shape[2], device=query.device).flip(0)
    return (scores - slopes * distance).softmax(-1) @ value


def linear(x, w):
    return F.linear(x, w)


def matmul(x, w):
    return x @ w


def _codes(low, high, columns, dtype):
    return torch.randint(low, high, (2816, columns), dtype=dtype)


FUSED = {
    linear_gelu: lambda m: (r(m, 768), _weight(3072, 768), r(3072)),
    projection_stored_by_input: lambda m: (r(m, 3072), _weight(3072, 768), r(768), r(m, 768)),
    gated_block: lambda m: (
        *(r(m, 576), r(576)),
        *(_weight(1536, 576), _weight(1536, 576), _weight(576, 1536)),
    ),
    linear_bfloat16: lambda m: (r(m, 1024).bfloat16(), _weight(2816, 1024).bfloat16()),
    linear_int8_weights: lambda m: (r(m, 1024), _codes(-127, 128, 1024, torch.int8), r(2816) / 2e3),
    linear_int4_weights: lambda m: (
        *(r(m, 1024), _codes(0, 256, 512, torch.uint8)),
        torch.rand(2816, 16, 1) / 99,
    ),
    grouped_attention_over_cache: lambda m: (r(1, 9, m, 64), *r(2, 1, 3, 1024, 64), 500 + m),
    written_out_attention: lambda m: (r(2, 12, m, 64), *r(2, 2, 12, 4 * m, 64), r(12, 1, 1).abs()),
}
"""Each makes its operands for a number of rows. Weights lie as their modules keep them."""
PLAIN = {
    "linear, 768 to 3072": (linear, lambda m: (r(m, 768), _weight(3072, 768))),
    "linear, 1536 to 576": (linear, lambda m: (r(m, 1536), _weight(576, 1536))),
    "matmul, 3072 to 768": (matmul, lambda m: (r(m, 3072), _weight(3072, 768))),
}


def _multiply_adds():
    """A native loop of nothing else, and how many flops it does."""
    from codegen.cpu import native
    from codegen.cpu.llvm import Function, Register, constant
    from codegen.cpu.products.tiles import Machine

    processor = native.host_processor()
    f, lanes = Function(processor.features), Machine.of(processor.features).lanes
    memory = Register("ptr", 0, "%memory")
    factor = f.load(memory, "float", lanes)
    totals = [f.variable(constant("float", start, lanes)) for start in range(_CHAINS)]
    with f.loop(0, _STEPS):
        for total in totals:
            total.set(f.intrinsic("fmuladd", factor, factor, total.get()))
    for number, total in enumerate(totals):
        f.store(f.offset(memory, "float", (number + 1) * lanes), total.get())
    f.do("ret void")
    source = "\n".join([f.text("void @peak(ptr %memory)"), *f.declarations.values()])
    library = native.link(native.translate(source, processor), "peak")

    def run(_):
        floats = (ctypes.c_float * ((_CHAINS + 1) * lanes))()
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library["peak"])(floats)

    return run, 2 * _CHAINS * lanes * _STEPS


def peak_flops():
    """In a second, on torch's number of threads."""
    (run, flops), threads, times = _multiply_adds(), torch.get_num_threads(), []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(20):
            start = time.perf_counter()
            list(pool.map(run, range(threads)))
            times.append(time.perf_counter() - start)
    return threads * flops / min(times)


def reader(size):
    """A call that reads so many bytes, from whichever cache or memory holds them."""
    rows = torch.ones(max(size // 4 // 4096, 2), 4096)
    return partial(prepare("fuser_jit", lambda x: x.sum(1)), rows)


def _flops(function, args):
    with FlopCounterMode(display=False) as counter, torch.nn.attention.sdpa_kernel(_WRITTEN_OUT):
        function(*args)
    return counter.get_total_flops()


_WRITTEN_OUT = torch.nn.attention.SDPBackend.MATH


def _measure(function, make, rows, seconds):
    """A contender's share of the peak is `least` over its time."""
    jitted, peak, results = prepare("fuser_jit", function), peak_flops(), {}
    for count in rows:
        args = make(count)
        check({"fuser_jit": jitted}, function, args)
        calls = {"eager": partial(function, *args), "fuser_jit": partial(jitted, *args)}
        times = take_turns(calls, seconds)
        size = sum(x.nbytes for x in args if torch.is_tensor(x))
        limits = {"FLOPS": _flops(function, args) / peak}
        if "attention" not in function.__name__:  # which reads only a slice of its cache
            limits["bandwidth"] = take_turns({"read": reader(size)}, seconds / 4)["read"]
        limit = max(limits, key=limits.get)
        results[count] = {"seconds": times, "limit": limit, "least": limits[limit]}
    return results


def measure_products(seconds):
    fused = {f.__name__: _measure(f, make, ROWS, seconds) for f, make in FUSED.items()}
    plain = {name: _measure(*case, PLAIN_ROWS, seconds) for name, case in PLAIN.items()}
    return {"peak_flops": peak_flops(), "fused": fused, "plain": plain}
