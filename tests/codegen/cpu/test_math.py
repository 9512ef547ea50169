import math
import re

import pytest
import torch

from codegen.cpu.math import LIBM_SYMBOLS, is_inlined
from codegen.cpu.native import Processor
from codegen.cpu.native import assembly as assembly_of
from concretize.graph.pointwise import MATH_FUNCTIONS
from scripts.math_accuracy import bit_patterns, eager, float32_error, float64_error, samples
from scripts.math_harness import BINARY, ELEMENTS, HOST, WITHOUT_FMA, compiled, source

NAMES = sorted(MATH_FUNCTIONS)
FLOATS = (torch.float32, torch.float64)
X86 = "x86_64-unknown-linux-gnu"
AVX2 = Processor(X86, "haswell", frozenset({"avx2", "fma"}))
AVX512 = Processor(X86, "skylake-avx512", frozenset({"avx2", "fma", "avx512f"}))
NEON = Processor("aarch64-unknown-linux-gnu", "generic", frozenset({"neon"}))
TIGHTER_ULPS = {"exp": 1.0, "exp2": 1.0, "log": 1.0, "pow": 0.6, "fmod": 0.0}

every_function = pytest.mark.parametrize("name", NAMES)
both_floats = pytest.mark.parametrize("dtype", FLOATS, ids=str)


def special_values(name, dtype):
    info = torch.finfo(dtype)
    sizes = [0, info.tiny / 1024, info.tiny, 0.5, 1, 2, 3, 1e30, info.max, math.inf, math.nan]
    x = torch.tensor(sizes, dtype=dtype)
    x = torch.cat([x, -x])
    return list(torch.cartesian_prod(x, x).T) if name in BINARY else [x]


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual.signbit() | actual.isnan(), expected.signbit() | expected.isnan())


def worst_error(name, dtype, machine=HOST):
    if dtype is torch.float64:
        return float64_error(name, samples(name, dtype, 400), machine)
    chunks = [samples(name, dtype, 1 << 15), *([] if name in BINARY else bit_patterns(65537))]
    return max(float32_error(name, chunk, machine) for chunk in chunks)


@every_function
@both_floats
def test_special_values_match_eager(name, dtype):
    inputs = special_values(name, dtype)
    actual = compiled(name, dtype)(*inputs)
    expected = eager(name, *(x.double() for x in inputs)).to(dtype)
    info = torch.finfo(dtype)
    close = {"rtol": 4 * info.eps, "atol": info.tiny * info.eps, "equal_nan": True}
    torch.testing.assert_close(actual, expected, **close)
    assert torch.equal(actual.signbit() | actual.isnan(), expected.signbit() | expected.isnan())


@every_function
@both_floats
def test_error_is_within_two_ulps(name, dtype):
    if is_inlined(name, ELEMENTS[dtype], HOST.features):
        assert worst_error(name, dtype) <= TIGHTER_ULPS.get(name, 2)
    else:
        assert worst_error(name, dtype) <= 8


@pytest.mark.skipif(not HOST.triple.startswith("x86"), reason="other CPUs all have FMA")
@every_function
def test_float32_stays_accurate_without_fma(name):
    bound = 2.5 if is_inlined(name, "float", WITHOUT_FMA.features) else 8
    assert worst_error(name, torch.float32, WITHOUT_FMA) <= bound


@every_function
@both_floats
def test_scalars_and_vectors_give_the_same_bits(name, dtype):
    inputs = [torch.cat(x) for x in zip(samples(name, dtype, 4096), special_values(name, dtype))]
    assert_same_bits(compiled(name, dtype, 0)(*inputs), compiled(name, dtype)(*inputs))


@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_no_digits_are_lost_near_multiples_of_half_pi(name):
    x = (torch.arange(1 << 17, dtype=torch.float64) * (math.pi / 2)).float()
    assert float32_error(name, [x]) <= 2


def test_exp_underflows_gradually_and_overflows_on_time():
    x = torch.cat([torch.linspace(-106, -86, 1 << 14), torch.linspace(88, 90, 1 << 14)])
    assert float32_error("exp", [x]) <= 1


def test_results_that_are_whole_numbers_are_exact():
    n = torch.arange(-149.0, 128)
    powers = (2 ** n.double()).float()
    assert_same_bits(compiled("exp2", torch.float32)(n), powers)
    assert_same_bits(compiled("log2", torch.float32)(powers), n)
    n = torch.arange(11.0)
    assert_same_bits(compiled("log10", torch.float32)((10 ** n.double()).float()), n)
    x, y = torch.cartesian_prod(torch.arange(-25, 26), torch.arange(6)).T
    assert_same_bits(compiled("pow", torch.float32)(x.float(), y.float()), (x**y).float())
    assert_same_bits(compiled("pow", torch.float64)(x.double(), y.double()), (x**y).double())
    roots = torch.arange(1.0, 4000, dtype=torch.float64)
    assert_same_bits(compiled("pow", torch.float64)(roots**2, roots * 0 + 1.5), roots**3)


def test_float64_pow_is_as_accurate_for_the_small_exponents_that_it_inlines():
    x, y = (torch.rand(2000, dtype=torch.float64) for _ in "xy")
    assert float64_error("pow", [x * 3, y * 24 - 12]) <= 0.6


def test_lgamma_is_accurate_where_it_crosses_zero():
    roots = torch.tensor([1, 2, -2.4570247, -2.7476826, -3.1435809, -3.9552943, -4.0393618])
    steps = torch.arange(-3000, 3000, dtype=torch.int32)
    x = (roots.view(torch.int32)[:, None] + steps).view(torch.float32).flatten()
    assert float32_error("lgamma", [x]) <= 2


@pytest.mark.parametrize("lanes", [0, 8])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64])
def test_integer_pow_wraps(dtype, lanes):
    info = torch.iinfo(dtype)
    bases = torch.tensor([0, 1, 2, 3, 7, -1, -2, -5, info.min, info.max]).to(dtype)
    exponents = torch.tensor([0, 1, 2, 5, 13, 64, info.max], dtype=dtype)
    x, y = torch.cartesian_prod(bases, exponents).T
    assert torch.equal(compiled("pow", dtype, lanes)(x, y), x**y)


@every_function
@pytest.mark.parametrize(
    ("machine", "element", "lanes"),
    [(AVX2, "double", 4), (AVX512, "float", 16), (NEON, "float", 8)],
    ids=["avx2", "avx512", "neon"],
)
def test_compiles_for_each_instruction_set_and_calls_only_libm(name, machine, element, lanes):
    assembly = assembly_of(source(name, element, lanes, machine), machine)
    called = set(re.findall(r"(?:\$(?=\w+,)|(?:callq|\bbl)\t|:got:|:abs_g3:)([a-z]\w+)", assembly))
    assert called <= LIBM_SYMBOLS
    assert called or is_inlined(name, element, machine.features)
