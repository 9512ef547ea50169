"""Programs wait in AOTAutogradCache. Resetting Dynamo stands for a new process."""

import math
import struct

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters

import fuser
from fuser.backend import compiler
from tests.fuser.backend.oracle import assert_matches, check, fallbacks, graphs_traced


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))


def restart():
    torch.compiler.reset()
    fuser.reset()


def hits():
    return counters["aot_autograd"]["autograd_cache_hit"]


def ranked(x, a, b):
    return (x[:, a:b] * torch.tensor([2.0])).sort(-1).values.softmax(-1)


@pytest.mark.parametrize("tracked", [False, True])
def test_a_second_start_traces_neither_pass(tracked, monkeypatch):
    x = torch.randn(4, 9, requires_grad=tracked)
    check(ranked, x, 2, -3, dynamic=True)
    counted = fallbacks()
    restart()
    monkeypatch.setattr(compiler, "build_program", None)
    compiled = check(ranked, x, -8, 6, dynamic=True)
    assert (hits(), fallbacks()) == (1, counted)
    assert_matches(compiled, ranked, x, 1, -2)
    assert graphs_traced() == 2  # a hit guards on no branch of the slice either


def test_another_version_of_fuser_misses(monkeypatch):
    check(ranked, torch.randn(4, 9), 2, 6)
    restart()
    monkeypatch.setattr(compiler, "code_version", lambda *parts: "another")
    check(ranked, torch.randn(4, 9), 2, 6)
    assert hits() == 0


def test_the_cache_can_be_turned_off(tmp_path):
    check(ranked, torch.randn(4, 9), 2, 6, options={"cache_traces": False})
    assert not (tmp_path / "aotautograd").exists()


def test_an_entry_cut_short_is_traced_again(tmp_path):
    check(ranked, torch.randn(4, 9), 2, 6)
    (entry,) = (path for path in (tmp_path / "aotautograd").rglob("*") if path.is_file())
    entry.write_bytes(entry.read_bytes()[: entry.stat().st_size // 2])
    restart()
    check(ranked, torch.randn(4, 9), 2, 6)
    assert hits() == 0


def test_a_changed_constant_in_an_entry_is_traced_again(tmp_path):
    def scaled(x):
        return x * 1.2345

    check(scaled, torch.randn(4, 9))
    (entry,) = (path for path in (tmp_path / "aotautograd").rglob("*") if path.is_file())
    right, wrong = struct.pack(">d", 1.2345), struct.pack(">d", 5.4321)
    assert right in entry.read_bytes()
    entry.write_bytes(entry.read_bytes().replace(right, wrong))
    restart()
    check(scaled, torch.randn(4, 9))


def test_an_entry_that_still_unpickles_after_a_change_is_replaced(tmp_path):
    check(ranked, torch.randn(4, 9), 2, 6)
    (entry,) = (path for path in (tmp_path / "aotautograd").rglob("*") if path.is_file())
    entry.write_bytes(entry.read_bytes() + b"ignored by pickle")
    for expected_hits in (0, 1):
        restart()
        check(ranked, torch.randn(4, 9), 2, 6)
        assert hits() == expected_hits


def test_a_trace_is_saved_for_one_way_of_sharing_memory():
    def update(a, b):
        a.add_(1)
        return b * 2

    base = torch.randn(9)
    for b in (base.clone()[:4], base[1:5], base[2:6], base[1:5]):
        restart()
        compiled = check(update, base[:4], b)
        counted = fallbacks()
        assert_matches(compiled, update, base[:4], b)
        assert_matches(compiled, update, base[:4], base[3:7])
        assert fallbacks() == counted + 1
    assert hits() == 1


def attend(x, s):
    heads = x.view(1, 1, 2, -1)
    return F.scaled_dot_product_attention(heads * s, heads, heads, scale=s / 2)


FLOAT_AS_OPERAND_AND_PARAMETER = {
    "pad": lambda x, s: F.pad(x * s, (1, 0), value=1 - s),
    "shape": lambda x, s: F.interpolate(x[None] * s, scale_factor=s + 1),
    "eps": lambda x, s: F.layer_norm(x * s, (6,), eps=s),
    "scale": attend,
    "dropout": lambda x, s: F.dropout(x * s, s),
    "exponent": lambda x, s: (x * s).abs() ** (s + 1),  # Dynamo has no guard on this one
}


@pytest.mark.parametrize("name", FLOAT_AS_OPERAND_AND_PARAMETER)
def test_a_trace_serves_only_the_floats_that_it_was_made_for(name):
    function, x = FLOAT_AS_OPERAND_AND_PARAMETER[name], torch.randn(2, 6)
    for first, second, expected_hits in ((0.5, 0.75, 0), (0.75, 0.5, 2)):
        restart()
        compiled = check(function, x, first, dynamic=True)
        assert_matches(compiled, function, x, second)
        assert hits() == expected_hits


def test_floats_that_differ_in_their_last_bit_have_a_trace_each():
    def padded(x, s):
        return F.pad(x * s, (1, 0), value=s)

    for s in (0.5, math.nextafter(0.5, 1)):
        restart()
        compiled = torch.compile(padded, backend="fuser", dynamic=True)
        assert compiled(torch.ones(2, dtype=torch.float64), s)[0].item() == s


def test_a_float_that_is_only_an_operand_needs_one_trace():
    for s in (0.5, 0.75):
        restart()
        check(lambda x, s: x * s + 1, torch.randn(2, 6), s, dynamic=True)
    assert hits() == 1


def test_a_loaded_trace_guards_on_what_only_its_backward_pass_assumed():
    def product(x, n):
        return x.repeat(n, 1).sin()

    x = torch.randn(2, 6, requires_grad=True)
    for counts in ((3,), (4, 1, 0)):
        restart()
        compiled = torch.compile(product, backend="fuser", dynamic=True)
        for n in counts:
            assert_matches(compiled, product, x, n)
    assert hits() == 1


def test_a_trace_is_saved_for_one_offset():
    def corner(x):
        return (x + 1).as_strided((2,), (1,)) * x.as_strided((2,), (2,))

    for start in (0, 3):
        restart()
        check(corner, torch.randn(9)[start : start + 4])
    assert hits() == 0
