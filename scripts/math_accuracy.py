"""Measures the worst error of each CPU math function, in ulps, and prints a Markdown table.

python -m scripts.math_accuracy [--exhaustive] [--without-fma] [--speed] [name ...]
"""

import argparse
import math
import timeit
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from mpmath import mp

from codegen.cpu.math import is_inlined
from codegen.cpu.native import Processor
from concretize.graph.pointwise import MATH_FUNCTIONS
from scripts.math_harness import BINARY, ELEMENTS, HOST, WITHOUT_FMA, compiled

Inputs = list[torch.Tensor]
CHUNK = 1 << 16


def eager(name: str, *args: torch.Tensor) -> torch.Tensor:
    if name == "fmod":
        # Eager's vector code gives NaN once the quotient overflows. Strided inputs avoid it.
        args = tuple(x.repeat_interleave(2)[::2] for x in args)
    result: torch.Tensor = getattr(torch, name)(*args)
    return result


def bit_patterns(stride: int) -> Iterator[Inputs]:
    for start in range(-(2**31), 2**31, CHUNK * stride):
        bits = torch.arange(start, min(start + CHUNK * stride, 2**31), stride)
        yield [bits.int().view(torch.float32)]


def samples(name: str, dtype: torch.dtype, count: int, seed: int = 0) -> Inputs:
    """Equal shares of all bit patterns and of the ranges where rounding errors peak."""
    generator = torch.Generator().manual_seed(seed)
    limit = math.log2(torch.finfo(dtype).max)

    def uniform(size: float) -> torch.Tensor:
        return (torch.rand(count // 8, generator=generator, dtype=torch.float64) * 2 - 1) * size

    def draw() -> torch.Tensor:
        octets = torch.randint(256, (count // 8 * dtype.itemsize,), generator=generator)
        parts = [
            octets.to(torch.uint8).view(dtype),
            *(uniform(size) / 1.1 for size in (0.7, 1.1, 4, 1.2 * limit)),
            uniform(1) * uniform(32).exp2(),
            1 + uniform(1) * (uniform(12) - 12).exp2(),
            (uniform(15) + 15).exp2().round() * (math.pi / 2),
        ]
        return torch.cat([part.to(dtype) for part in parts])

    x = draw()
    if name not in BINARY:
        return [x]
    y = draw()[torch.randperm(len(x), generator=generator)]
    if name == "pow":
        # Random pairs mostly overflow, so aim some at results that do not.
        y[::2] = uniform(1.2 * limit).repeat(4) / x[::2].abs().log2()
        y[::4] = y[::4].round()
    return [x, y]


def float32_error(name: str, inputs: Inputs, machine: Processor = HOST) -> float:
    """Against eager's float64 result. Infinity counts as 2^128, and a wrong NaN as infinite."""
    actual = compiled(name, torch.float32, machine=machine)(*inputs).double()
    exact = eager(name, *(x.double() for x in inputs))
    actual, exact = actual.clamp(-(2.0**128), 2.0**128), exact.clamp(-(2.0**128), 2.0**128)
    binade = (exact.view(torch.int64) & 0x7FF << 52).view(torch.float64)
    errors = (actual - exact).abs() / binade.clamp(2.0**-126, 2.0**127) * 2.0**23
    errors.masked_fill_(actual.isnan() & exact.isnan(), 0)
    return errors.nan_to_num(math.inf, math.inf).max().item()


def _exact(name: str, *args: float) -> Any:
    match name:
        case "exp2":
            return mp.power(2, *args)
        case "log2":
            return mp.log(*args, 2)
        case "pow":
            return mp.power(*args)
        case "lgamma":
            return mp.loggamma(*args).real
        case "fmod":
            return mp.mpf(math.fmod(*args))
    return getattr(mp, name)(*args)


def float64_error(name: str, inputs: Inputs, machine: Processor = HOST) -> float:
    """Against mpmath, or against eager where both give the same zero, infinity or NaN."""
    actual = compiled(name, torch.float64, machine=machine)(*inputs)
    # A strided input takes eager's scalar code, which overflows no sooner than it must.
    rough = eager(name, *(x.repeat_interleave(2)[::2] for x in inputs))
    settled = (actual.isnan() & rough.isnan()) | (actual == rough) & (rough.isinf() | (rough == 0))
    worst = 0.0
    with mp.workprec(120):
        for result, *args in zip(*(x[~settled].tolist() for x in (actual, *inputs))):
            exact = _exact(name, *args)
            if not (math.isfinite(result) and mp.isfinite(exact)) or exact.imag:
                return math.inf
            ulp = mp.ldexp(1, max(mp.frexp(exact)[1] - 53, -1074) if exact else -1074)
            worst = max(worst, float(abs(result - exact) / ulp))
    return worst


def speed(name: str, dtype: torch.dtype, machine: Processor) -> str:
    """Nanoseconds per element on data in cache, for this function and for eager."""
    low = 1 if name == "acosh" else 0
    inputs = list(torch.rand(1 + (name in BINARY), CHUNK, dtype=dtype) + low)
    functions = compiled(name, dtype, machine=machine), getattr(torch, name)
    times = (min(timeit.repeat(partial(f, *inputs), number=1, repeat=200)) for f in functions)
    return " | ".join(f"{seconds / CHUNK * 1e9:.2f}" for seconds in times)


def accuracy(name: str, dtype: torch.dtype, machine: Processor, stride: int, count: int) -> str:
    if dtype is torch.float64:
        worst = float64_error(name, samples(name, dtype, count), machine)
    else:
        seeds = range(2**32 // CHUNK // stride + 1)
        pairs = (samples(name, dtype, CHUNK, seed) for seed in seeds)
        chunks = pairs if name in BINARY else bit_patterns(stride)
        worst = max(float32_error(name, chunk, machine) for chunk in chunks)
    return f"{worst:.2f}" + (
        "" if is_inlined(name, ELEMENTS[dtype], machine.features) else " (libm)"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=sorted(MATH_FUNCTIONS))
    parser.add_argument("--stride", type=int, default=127, help="between float32 bit patterns")
    parser.add_argument("--exhaustive", action="store_const", dest="stride", const=1)
    parser.add_argument("--samples", type=int, default=40_000, help="float64 inputs")
    parser.add_argument("--without-fma", action="store_true", help="compile for plain SSE2")
    parser.add_argument("--speed", action="store_true", help="print ns per element instead")
    options = parser.parse_args()
    torch.set_num_threads(1)
    machine = WITHOUT_FMA if options.without_fma else HOST
    if options.speed:
        columns, measure = ["float32", "eager", "float64", "eager"], speed
    else:
        columns = ["float32", "float64"]
        measure = partial(accuracy, stride=options.stride, count=options.samples)
    print("| Function |", " | ".join(columns), "|\n|---|" + "---|" * len(columns))
    for name in options.names:
        cells = (measure(name, dtype, machine) for dtype in (torch.float32, torch.float64))
        print(f"| `{name}` |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
