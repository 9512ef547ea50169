"""Matrix products with `tl.dot`, in the interpreter and on a GPU, and their compiled code."""

from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fuser
from codegen.triton import targets
from codegen.triton.dots.family import other_tilings
from codegen.triton.resources import resources


@pytest.fixture(autouse=True)
def _generated(monkeypatch, _isolated):
    monkeypatch.setenv("FUSER_MATMUL", "generated")


@pytest.fixture
def whole(device):
    """Small integers, whose products sum exactly in any order."""
    return lambda *shape, dtype=torch.float32: torch.randint(-3, 4, shape).to(device, dtype)


@pytest.fixture
def run(kernels_of):
    """Checks a function against eager's exact result, and that it is one kernel of `tl.dot`s."""

    def check(function, *arguments):
        fused = fuser.jit(function)
        assert_close(fused(*arguments), function(*arguments), rtol=0, atol=0, equal_nan=True)
        (kernel,) = kernels_of(fused, *arguments)
        assert "tl.dot(" in kernel.source
        return kernel

    return check


@contextmanager
def tf32():
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        yield
    finally:
        matmul.fp32_precision = before


def product(a, b):
    return a @ b


TILES = {
    (1, 3, 2): "[16, 64]",
    (16, 136, 72): "[16, 64]",
    (70, 131, 9): "[64, 16]",
    (17, 67, 65): "[64, 64]",
    (130, 72, 136): "[128, 128]",
    (600, 8, 72): "[128, 128]",
}


@pytest.mark.parametrize("layout", ["a @ b", "a @ b.T", "a.T @ b"])
def test_each_tile_gives_exact_sums_in_each_layout(run, whole, device, layout, monkeypatch):
    target = targets.interpreter_target()
    monkeypatch.setattr(target, "device", target.device._replace(processors=1))
    for (m, k, n), tile in TILES.items():
        a, b = whole(m, k, dtype=torch.bfloat16), whole(k, n, dtype=torch.bfloat16)
        a = a.mT.contiguous().mT if "a.T" in layout else a
        b = b.mT.contiguous().mT if "b.T" in layout else b
        source = run(product, a, b).source
        assert f"tile {tile}" in source or device == "cuda" or layout == "a.T @ b"


def test_tiles_of_rows_are_taken_in_bands(run, whole):
    run(product, whole(2, 650, 5), whole(2, 5, 70))


SHAPES = {
    "batches that broadcast": ((2, 1, 5, 40), (3, 40, 20)),
    "one weight for a batch": ((3, 5, 40), (40, 20)),
    "matrix and vector": ((70, 40), (40,)),
    "vector and batch": ((40,), (3, 40, 20)),
}


@pytest.mark.parametrize("name", SHAPES)
def test_every_form_of_matmul(run, whole, name):
    run(product, *(whole(*shape, dtype=torch.float16) for shape in SHAPES[name]))


def int4(x, packed, scales):
    codes = torch.stack([packed & 15, packed >> 4], -1).view(packed.shape[0], -1, 32)
    return F.linear(x, ((codes.to(x.dtype) - 8) * scales).flatten(1))


def int8(x, w, scales):
    return F.linear(x, w.to(x.dtype)) * scales


def gated(x, gate, up):
    return F.linear(x, gate).relu() * F.linear(x, up)


FUSED = {
    "an epilogue": (
        lambda x, w, bias, residual: torch.addmm(bias, x, w).relu() + residual,
        [(5, 70), (70, 30), (30,), (5, 30)],
    ),
    "split columns": (
        lambda x, w, scale: (x @ w).view(x.shape[0], -1, 10) * scale,
        [(20, 70), (70, 30), (3, 1)],
    ),
    "slices and a pad": (
        lambda x, w: F.pad(x[:, 3:], (1, 2), value=1) @ w[:, 1::2],
        [(5, 70), (70, 60)],
    ),
    "a prologue that is not 0 past the end": (lambda x, w: (x + 1) @ (w - 2), [(5, 70), (70, 9)]),
    "merged heads": (lambda x, w: x.transpose(0, 1).flatten(1) @ w.T, [(3, 5, 20), (30, 60)]),
    "siblings": (gated, [(20, 40), (40, 40), (40, 40)]),
    "int8 weights": (int8, [(5, 80), (torch.int8, 30, 80), (30,)]),
    "int4 weights": (int4, [(5, 96), (torch.uint8, 30, 48), (30, 3, 1)]),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("name", FUSED)
def test_a_product_and_its_neighbours_are_one_kernel(run, whole, name, dtype):
    function, shapes = FUSED[name]
    typed = (shape if isinstance(shape[0], torch.dtype) else (dtype, *shape) for shape in shapes)
    kernel = run(function, *(whole(*shape, dtype=type) for type, *shape in typed))
    assert ("input_precision" in kernel.source) == (dtype is torch.float32)


def test_a_result_that_stays_in_float32_is_not_multiplied_in_a_half_type(run, whole):
    a, b = whole(5, 40, dtype=torch.bfloat16), whole(40, 9, dtype=torch.bfloat16)
    kept = run(lambda a, b: a.float() @ b.float(), a, b)
    rounded = run(lambda a, b: (a.float() @ b.float()).bfloat16(), a, b)
    assert "input_precision" in kept.source and "input_precision" not in rounded.source


def test_few_rows_share_a_long_sum_and_write_in_place_once(whole, kernels_of):
    def add_into(cache, x, w, start):
        cache[start : start + x.shape[0]] += F.linear(x, w)

    cache, x, w = whole(9, 20), whole(3, 2100), whole(20, 2100)
    expected, fused = cache.clone(), fuser.jit(add_into)
    add_into(expected, x, w, 4)
    fused(cache, x, w, 4)
    assert torch.equal(cache, expected)
    assert kernels_of(fused, cache, x, w, 4)[0].name.endswith("split_product")


def test_infinities_and_nan_reach_only_their_own_results(run, whole):
    a, b = whole(3, 35), whole(35, 29)
    a[1, -1], b[-1, -1], b[0, 3] = torch.nan, torch.inf, -torch.inf
    run(product, a, b)


def test_a_bad_index_before_a_product_raises():
    picked = fuser.jit(lambda table, ids, w: table[ids] @ w)
    table, w = torch.randn(9, 40), torch.randn(40, 30)
    assert_close(picked(table, torch.tensor([8, 0]), w), table[[8, 0]] @ w)
    with pytest.raises(IndexError):
        picked(table, torch.tensor([9, 0]), w)


def test_the_tf32_setting_selects_the_kernel_on_each_call(device):
    fused, b = fuser.jit(product), torch.eye(8, device=device)
    a = torch.full((4, 8), 1 + 2**-11 + 2**-13, device=device)
    assert torch.equal(fused(a, b), a)
    with tf32(), fuser.watch() as report:
        assert torch.equal(fused(a, b), torch.full_like(a, 1 + 2**-10))
        a[0, 0], a[1, 0] = torch.nan, torch.inf
        assert fused(a, b)[:2, 0].tolist() == pytest.approx([torch.nan, torch.inf], nan_ok=True)
    assert "TF32" in report.events[0].note
    assert torch.equal(fused(a, b)[2:], a[2:])
    assert (fuser.stats().concretizations, fuser.stats().kernels_compiled) == (1, 2)


def test_the_general_variant_and_those_of_autotuning_are_right(whole, monkeypatch):
    target = targets.interpreter_target()
    schedule = target.schedule
    monkeypatch.setattr(
        target,
        "compile",
        lambda kernel, _, about, compile=target.compile: compile(
            kernel, target.general(kernel), about
        ),
    )
    monkeypatch.setattr(target, "schedule", lambda *chosen: other_tilings(schedule(*chosen))[0])
    a, b = whole(3, 150), whole(150, 70)
    assert torch.equal(fuser.jit(product)(a, b), a @ b)


@pytest.mark.parametrize(
    ("target", "function", "rows", "dtype"),
    [
        ("cuda:sm_80", int4, 4, torch.float16),
        ("cuda:sm_90", int8, 4, torch.float32),
        ("hip:gfx942", int8, 4, torch.bfloat16),
    ],
)
def test_tensor_cores_multiply_and_nothing_spills(kernels_of, target, function, rows, dtype):
    with torch.device("meta"):
        x, packs = torch.empty(rows, 1024, dtype=dtype), function is int4
        w = torch.empty(512, 1024 >> packs, dtype=torch.uint8 if packs else torch.int8)
        scales = torch.empty((512, 32, 1) if packs else 512, dtype=dtype)
    with tf32():
        (kernel,) = kernels_of(fuser.jit(function), x, w, scales, target=target)
    used = resources(kernel)
    assert used.matrix_instructions and not used.local_bytes
    assert used.load_bits == 128
