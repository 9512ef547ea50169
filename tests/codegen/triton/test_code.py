"""Properties of the compiled code, which need no GPU."""

import ast
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton.language as tl
from torch.testing import assert_close

import fuser
from benchmarks.workloads import WORKLOADS
from codegen.target import Description
from codegen.triton import interpreter_target, named_target
from codegen.triton.resources import resources
from scripts.code_report import bytes_moved, compiled, inputs_of

ONE_KERNEL = {
    *("window_softmax", "split_heads", "rope", "cache_append", "swiglu", "bias_gelu"),
    *("residual_rms_norm", "residual_layer_norm_bf16", "causal_softmax", "padded_stencil"),
    *("concat_normalize", "masked_mean_pool"),
}
REDUCED_RESULT = {"shifted_cross_entropy", "lagged_energy", "masked_mean_pool"}
"""Their results have fewer elements than a program has threads."""


def window(x, start, stop):
    return (x[:, start:stop] * 0.125).softmax(-1)


@pytest.mark.parametrize("name", WORKLOADS)
def test_aligned_workloads_move_128_bits_and_spill_nothing(kernels_of, name):
    with torch.device("meta"):
        arguments = inputs_of(name, "large")
    kernels = kernels_of(fuser.jit(WORKLOADS[name][0]), *arguments, target="cuda:sm_90")
    used = [resources(kernel) for kernel in kernels]
    assert all(kernel.local_bytes == 0 for kernel in used)
    assert max(kernel.load_bits for kernel in used) == 128
    assert max(kernel.store_bits for kernel in used) == 128 or name in REDUCED_RESULT
    assert len(kernels) == 1 or name not in ONE_KERNEL


@pytest.mark.parametrize("name", WORKLOADS)
def test_workloads_equal_eager(device, name):
    function = WORKLOADS[name][0]
    for aligned in (True, False):
        ours, eager = (
            [a.to(device, copy=True) if isinstance(a, torch.Tensor) else a for a in arguments]
            for arguments in [inputs_of(name, "small", aligned)] * 2
        )
        tolerance = 0.04 if name.endswith("bf16") else 1e-4
        assert_close(fuser.jit(function)(*ours), function(*eager), atol=tolerance, rtol=tolerance)
        assert_close(ours, eager)


def only_kernel(function, *shapes, dtype=torch.float32):
    arguments = [torch.empty(shape, dtype=dtype, device="meta") for shape in shapes]
    (figures,) = compiled(fuser.jit(function), arguments, "cuda:sm_90")
    return figures


@pytest.mark.parametrize("words", [32000, 50257])
def test_a_softmax_over_a_vocabulary_is_vectors_and_few_instructions(words):
    figures = only_kernel(lambda x: x.softmax(-1), (1024, words), dtype=torch.bfloat16)
    assert (figures.used.load_bits, figures.used.store_bits) == (128, 128)
    assert len(figures.per_element) == 2
    assert max(figures.per_element) < 16


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: x.cumsum(0), (1 << 24,)),
        (lambda x: x.cumsum(0), (1 << 16, 256)),
        (lambda x: x.sum(0), (1024, 768)),
        (lambda x: x.sum(0), (8192, 768)),
    ],
)
def test_most_processors_get_work(function, shape):
    assert only_kernel(function, shape).busy > 0.7


def test_a_bias_needs_no_barrier():
    assert only_kernel(lambda x, bias: x + bias, (4096, 768), (768,)).used.barriers == 0


def test_dividing_by_a_power_of_two_costs_a_product():
    by_eight, scaled, by_three = (
        only_kernel(function, (1 << 20,)).per_element
        for function in (lambda x: x / 8.0, lambda x: x * 0.3, lambda x: x / 3.0)
    )
    assert by_eight == scaled < by_three


def test_a_softmax_moves_no_more_than_it_must():
    x = torch.randn(4, 100)
    assert bytes_moved(fuser.jit(window), (x, 10, 60)) == (2 * 4 * 50 * 4,) * 2


def test_a_misaligned_slice_gets_narrow_loads(kernels_of):
    (kernel,) = kernels_of(fuser.jit(window), torch.empty(8, 1024), 3, 515, target="cuda:sm_90")
    assert resources(kernel).load_bits == 32


def test_a_misaligned_storage_offset_is_seen():
    x, fused = torch.randn(8 * 64 + 1), fuser.jit(window)
    for view in (x[:-1].view(8, 64), x[1:].view(8, 64)):
        assert_close(fused(view, 4, 36), window(view, 4, 36))
    assert fuser.stats().kernels_compiled == 2


def test_every_row_length_needs_at_most_24_softmax_kernels(monkeypatch):
    monkeypatch.setattr(interpreter_target(), "load", lambda *_: lambda *arguments: None)
    fused, draw, storage = fuser.jit(window), random.Random(0), torch.empty(140 * 65600)
    for length in range(1, 65537):
        start, width = draw.choice([0, 4, draw.randrange(32)]), length + draw.choice([32, 33])
        rows = 140 if length % 1001 < 4 else 2
        fused(storage.as_strided((rows, width), (width, 1)), start, start + length)
    assert 15 < fuser.stats().kernels_compiled <= 24


@pytest.mark.parametrize(
    ("shape", "strides", "wide"),
    [
        ((2**15, 2**15), (2**15, 1), False),
        ((2**16, 2**15), (2**15, 1), True),
        ((3, 64), (2**30, 1), True),
        ((3, 64), (1, 2**26), True),
    ],
)
def test_indices_have_64_bits_only_where_32_would_not_do(kernels_of, shape, strides, wide):
    x = torch.empty_strided(shape, strides, device="meta")
    (kernel,) = kernels_of(fuser.jit(window), x, 1, -1, target="cuda:sm_90")
    assert ("# i64" in kernel.source) == wide


def test_an_index_that_would_wrap_to_32_bits_is_out_of_range():
    with pytest.raises(IndexError):
        fuser.jit(lambda x, index: x[index])(torch.ones(5), torch.tensor([0, 2**32 + 1]))


@pytest.mark.parametrize(
    ("target", "trap"), [("cuda:sm_90", "assertfail"), ("hip:gfx942", "s_trap")]
)
def test_a_check_is_a_device_assert_and_wrapping_is_not(kernels_of, target, trap):
    x = torch.ones(5, dtype=torch.int32)
    (checked,) = kernels_of(fuser.jit(lambda x, y: x // y), x, x, target=target)
    (plain,) = kernels_of(fuser.jit(lambda x, y: x * y + y), x, x, target=target)
    assert trap in checked.assembly
    assert trap not in plain.assembly


def test_a_product_and_a_sum_are_not_contracted(kernels_of):
    x = torch.ones(5)
    (kernel,) = kernels_of(fuser.jit(lambda x, y: x * y + x), x, x.clone(), target="cuda:sm_90")
    assert "fma" not in kernel.assembly


def test_the_interpreter_runs_the_source_that_ships(kernels_of):
    fused, x = fuser.jit(window), torch.empty(8, 100)
    (interpreted,) = kernels_of(fused, x, 4, 60)
    (shipped,) = kernels_of(fused, x, 4, 60, target="cuda:sm_90")
    assert interpreted.source == shipped.source


def test_a_description_cannot_become_code(monkeypatch):
    target = interpreter_target()
    compile, sources = target.compile, []

    def with_hostile_text(kernel, variant, about):
        header = ("a\nraise SystemExit", "b\rraise SystemExit\0\u2028\\", "coding: rot13")
        compiled = compile(kernel, variant, Description("9 x():\n\u00e9", header))
        sources.append(compiled.source)
        return compiled

    monkeypatch.setattr(target, "compile", with_hostile_text)
    assert fuser.jit(lambda x: x + 1)(torch.ones(2)).tolist() == [2, 2]
    statements = ast.parse(sources[0].encode()).body
    assert all(isinstance(s, ast.Import | ast.ImportFrom | ast.FunctionDef) for s in statements)


@pytest.mark.parametrize("name", ["cuda", "cuda:90", "cuda:sm_9", "hip:942", "cuda:sm_90 ", ""])
def test_a_bad_target_name_is_refused(name):
    with pytest.raises(ValueError, match="cuda:sm_90"):
        named_target(name)


def test_the_interpreter_rounds_to_nearest_even():
    x = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-8 + 2**-20, 3.4e38, 1e-40, -0.0])
    result = fuser.jit(lambda x: x.bfloat16())(x)
    assert result.view(torch.int16).equal(x.bfloat16().view(torch.int16))


def test_threads_interpret_and_compile_at_once_and_triton_is_left_as_it_was(kernels_of):
    before = dict(vars(tl)), dict(vars(tl.tensor))
    fused, inputs = fuser.jit(window), [torch.randn(9 + n, 700) for n in range(4)]
    with ThreadPoolExecutor(3) as pool:
        compiled = pool.submit(kernels_of, fused, inputs[0], 1, 600, target="cuda:sm_80")
        for x, result in zip(inputs, pool.map(lambda x: fused(x, 1, 600), inputs)):
            assert_close(result, window(x, 1, 600))
        assert compiled.result()[0].binary
    assert before == (dict(vars(tl)), dict(vars(tl.tensor)))


def test_triton_is_imported_on_first_use_and_the_users_interpret_setting_is_harmless(tmp_path):
    script = """if True:
        import sys, torch, fuser
        with fuser.FusionDefinition() as fd:
            fd.add_output(fd.ops.softmax(fd.define_tensor([-1, -1]), -1))
        assert "triton" not in sys.modules
        x = torch.randn(3, 5)
        assert fd.compile([x], target="cuda:sm_90")[0].binary
        torch.testing.assert_close(fd.execute([x])[0], x.softmax(-1))
    """
    settings = {"TRITON_INTERPRET": "1", "FUSER_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script], env=os.environ | settings, check=True)
