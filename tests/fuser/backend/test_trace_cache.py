"""Programs wait in AOTAutogradCache. Resetting Dynamo stands for a new process."""

import struct

import pytest
import torch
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
