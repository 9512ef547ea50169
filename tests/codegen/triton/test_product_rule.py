"""Which products a GPU generates, and which it leaves to the library."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from triton import testing

import fuser
from codegen.triton import targets
from fuser.service import trials


def int8(x, w, scales):
    return F.linear(x, w.to(x.dtype)) * scales


def int4(x, packed, scales):
    codes = torch.stack([packed & 15, packed >> 4], -1).view(packed.shape[0], -1, 8)
    return F.linear(x, ((codes.to(x.dtype) - 8) * scales).flatten(1))


def attention(q, k, v):
    return (q @ k.mT).softmax(-1) @ v


def attention_and_weights(q, k, v):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v, weights


def whole(*shape, dtype=torch.float32):
    return torch.randint(0, 4, shape).to(dtype)


def said(function, *inputs):
    return [item.text for item in function.definition(*inputs).explain(inputs).products]


CODES, PACKED = whole(24, 32, dtype=torch.int8), whole(24, 16, dtype=torch.uint8)
HEADS = [whole(2, 3, 20, 16) for _ in range(3)]
FEW = "a kernel: it dequantizes its weights for at most 16 rows"
MANY = "a library call: on a GPU, the library takes more than 16 rows"
ATTENTION = "a kernel: written-out attention then never stores its scores"
OTHER = (
    "a library call: on a GPU, only few-row dequantization and written-out attention are generated"
)
CASES = {
    "plain": (F.linear, [whole(4, 32), whole(24, 32)], [OTHER]),
    "int8": (int8, [whole(16, 32), CODES, whole(24)], [FEW]),
    "int8, many rows": (int8, [whole(17, 32), CODES, whole(24)], [MANY]),
    "int8, many in a batch": (int8, [whole(6, 3, 32), CODES, whole(24)], [MANY]),
    "int4": (int4, [whole(2, 3, 32), PACKED, whole(24, 4, 1)], [FEW]),
    "weights on the left": (lambda w, x: w.float() @ x, [CODES, whole(32)], [FEW]),
    "a table of values": (
        lambda x, w, table: F.linear(x, table[w.long()]),
        [whole(4, 32), CODES, whole(4)],
        [FEW],
    ),
    "a mask": (
        lambda x, mask, w: (x * mask) @ w,
        [whole(4, 32), whole(4, 1, dtype=torch.int32), whole(32, 8)],
        [OTHER],
    ),
    "attention, then a projection": (
        lambda q, k, v, w: attention(q, k, v) @ w,
        [*HEADS, whole(16, 8)],
        [ATTENTION, OTHER],
    ),
    "attention whose weights are kept": (attention_and_weights, HEADS, [OTHER, OTHER]),
    "the library's attention": (F.scaled_dot_product_attention, HEADS, [OTHER]),
}


@pytest.mark.parametrize("name", CASES)
def test_the_rule_and_its_reason(name, kernels_of):
    function, inputs, expected = CASES[name]
    fused = fuser.jit(function)
    assert said(fused, *inputs) == expected
    assert_close(fused(*inputs), function(*inputs))
    multiplying = [kernel for kernel in kernels_of(fused, *inputs) if "tl.dot(" in kernel.source]
    assert len(multiplying) == expected[0].startswith("a kernel")


@pytest.mark.parametrize(
    ("setting", "name", "kind"),
    [
        ("library", "int8", "a library call"),
        ("library", "the library's attention", "a library call"),
        ("generated", "int8, many rows", "a kernel"),
        ("generated", "the library's attention", "a kernel"),
    ],
)
def test_the_variable_overrides_the_rule(monkeypatch, setting, name, kind):
    monkeypatch.setenv("FUSER_MATMUL", setting)
    function, inputs, _ = CASES[name]
    assert said(fuser.jit(function), *inputs) == [f"{kind}: FUSER_MATMUL is {setting}"]


def test_explain_says_what_a_plan_was_built_with(monkeypatch):
    monkeypatch.setenv("FUSER_MATMUL", "generated")
    plain = fuser.jit(F.linear)
    plain(*CASES["plain"][1])
    monkeypatch.setenv("FUSER_MATMUL", "library")
    assert said(plain, *CASES["plain"][1]) == ["a kernel: FUSER_MATMUL is generated"]


def test_the_rows_choose_on_each_call_between_two_plans(device):
    fused, w, scales = fuser.jit(int8), CODES.to(device), whole(24).to(device)
    with fuser.watch() as report:
        for rows in (3, 40, 16, 17, 2):
            x = whole(rows, 32).to(device)
            assert torch.equal(fused(x, w, scales), int8(x, w, scales))
            assert said(fused, x, w, scales) == [FEW if rows <= 16 else MANY]
    assert fuser.stats().concretizations == 2
    assert "number of rows: few -> many" in str(report)
    assert "`x.size(0)` chooses between a generated product and the library" in str(report)


def test_warm_up_builds_both():
    fused, scales = fuser.jit(int8), whole(24)
    rows = fuser.TensorSpec([fuser.Range(2, 40), 32], torch.float32)
    assert fuser.warm_up(fused, rows, CODES, scales).plans == 2
    before = fuser.stats()
    for count in (2, 16, 17, 40):
        fused(whole(count, 32), CODES, scales)
    assert fuser.stats() == before


def test_a_named_target_has_its_own_rule(monkeypatch, kernels_of):
    fused = fuser.jit(int8)
    assert {k.target.name for k in kernels_of(fused, *CASES["int8"][1], target="cpu")} == {"cpu"}
    monkeypatch.delenv("FUSER_TARGET")
    for name, multiplies in (("int8", True), ("int8, many rows", False)):
        kernels = kernels_of(fused, *CASES[name][1], target="cuda:sm_90")
        assert any("tl.dot(" in kernel.source for kernel in kernels) == multiplies


@pytest.fixture
def clock(monkeypatch, tmp_path):
    """Lets the interpreter's products be timed. Each trial takes the next two of these times."""
    times, target = [], targets.AutotuningTarget(targets.interpreter_target().device)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(trials, "target_for", lambda device, autotune: target)
    monkeypatch.setattr(torch.cuda, "device", lambda device: contextlib.nullcontext())
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(testing, "do_bench", lambda call, **options: (call(), times.pop(0))[1])
    return times


def _autotuned():
    torch._dynamo.reset()
    return torch.compile(lambda x, w: x @ w, backend="fuser", mode="max-autotune", dynamic=True)


def _is_generated(compiled, rows):
    x, w = whole(rows, 32), whole(32, 24)
    assert torch.equal(compiled(x, w), x @ w)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        compiled(x, w)
    return "aten::mm" not in {event.name for event in profile.events()}


def test_max_autotune_times_few_and_many_rows_once_and_remembers(clock):
    clock += [2.0, 1.0, 1.0, 2.0]
    for _ in range(2):
        compiled = _autotuned()
        assert [_is_generated(compiled, rows) for rows in (4, 40, 9)] == [True, False, True]
        assert not clock and fuser.stats().concretizations == 2
        fuser.reset()


def test_max_autotune_times_nothing_during_a_capture_or_if_deterministic(clock, monkeypatch):
    clock += [2.0, 1.0]
    compiled = _autotuned()
    assert _is_generated(compiled, 4)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    assert not _is_generated(compiled, 40)
    torch.use_deterministic_algorithms(True)
    try:
        assert not _is_generated(compiled, 4)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.gpu
def test_max_autotune_is_right_whichever_wins():
    compiled, w = _autotuned(), whole(32, 24).cuda()
    for rows in (4, 40):
        x = whole(rows, 32).cuda()
        assert torch.equal(compiled(x, w), x @ w)
