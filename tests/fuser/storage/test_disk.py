import errno
import json
import os
import re
import stat
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import fuser
from codegen.cpu.target import CpuTarget
from codegen.target import CompiledKernel
from fuser.service.targets import target_named
from fuser.storage import claims, entries, version

SAMPLES = Path(__file__).parent / "samples"


def run(device="cpu"):
    """Runs two kernels with nothing in memory, and gives the counts of compiles and disk hits."""
    fuser.reset()
    with fuser.FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1])
        fd.add_output(fd.ops.softmax(x, -1))
        fd.add_output(fd.define_tensor([-1]) + 1)
    x, y = torch.randn(4, 20, device=device), torch.randn(7, device=device)
    assert_close(fd.execute([x, y]), [x.softmax(-1), y + 1])
    return fuser.stats().kernels_compiled, fuser.stats().disk_hits


def files(cache):
    return sorted(Path(cache.folder).glob("*.kernel"))


def warnings(caplog):
    return [record.message for record in caplog.records if record.levelname == "WARNING"]


def test_a_second_start_compiles_nothing(cache, device):
    assert run(device) == (2, 0)
    assert run(device) == (0, 2)


def test_it_is_on_by_default_in_the_users_cache_folder(monkeypatch, tmp_path):
    monkeypatch.delenv("FUSER_CACHE_DIR")
    monkeypatch.delenv("FUSER_CACHE_SIZE_MB")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    run()
    assert len(list(tmp_path.glob("fuser/*/*.kernel"))) == 2


def test_a_size_of_zero_turns_it_off(cache_in, tmp_path):
    cache_in(tmp_path / "cache", 0)
    assert run() == run() == (2, 0)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90"])
def test_a_stored_kernel_names_the_lines_of_the_program_that_loads_it(cache, target):
    with fuser.FusionDefinition() as first:
        first.add_output(first.define_tensor([-1]) * 2)
    with fuser.FusionDefinition() as second:
        second.add_output(second.define_tensor([-1]) * 2)
    (built,) = first.compile([torch.ones(3)], target)
    fuser.reset()
    (loaded,) = second.compile([torch.ones(3)], target)
    assert fuser.stats().disk_hits == 1
    assert loaded.binary == built.binary and loaded.assembly
    assert "second.add_output" in loaded.source and "first.add_output" not in loaded.source
    assert b"add_output" not in files(cache)[0].read_bytes()


def flipped(position):
    def flip(data):
        changed = bytearray(data)
        changed[position] ^= 1
        return changed

    return flip


@pytest.mark.parametrize(
    "damage",
    [lambda d: d[: len(d) // 2], lambda d: b"", lambda d: d + b"\0"]
    + [flipped(position) for position in (0, 8, 20, 44, 300, -200)],
)
def test_a_damaged_entry_is_rebuilt(cache, damage):
    run()
    for file in files(cache):
        file.write_bytes(damage(file.read_bytes()))
    assert run() == (2, 0)
    assert run() == (0, 2)


def test_an_entry_under_another_key_is_not_run(cache):
    run()
    first, second = files(cache)
    first.write_bytes(second.read_bytes())
    assert run() == (1, 1)


def test_it_is_private_and_trusts_nothing_that_others_can_write(cache):
    run()
    assert {stat.S_IMODE(p.stat().st_mode) for p in [cache.root, *cache.root.rglob("*")]} == {
        0o700,
        0o600,
    }
    files(cache)[0].chmod(0o666)
    assert run() == (1, 1)


def test_other_processors_and_other_code_have_other_keys(cache, monkeypatch):
    run()
    monkeypatch.setattr(CpuTarget, "fingerprint", "another processor")
    assert run() == (2, 0)
    monkeypatch.setattr(entries, "code_version", lambda *parts: "edited")
    assert run() == (2, 0)


def test_the_code_version_follows_the_content_and_not_the_place(monkeypatch, tmp_path):
    def digest(place, text):
        (tmp_path / place / "package/inner").mkdir(parents=True)
        (tmp_path / place / "package/inner/module.py").write_text(text)
        monkeypatch.setattr(version, "_ROOT", str(tmp_path / place))
        return version.code_version.__wrapped__("package")

    assert digest("a", "x = 1") == digest("b", "x = 1") != digest("c", "x = 2")


def test_a_folder_that_cannot_be_made_gives_one_warning(cache_in, tmp_path, caplog):
    (tmp_path / "file").write_text("")
    cache_in(tmp_path / "file" / "cache")
    assert run() == run() == (2, 0)
    assert len(warnings(caplog)) == 1


def failing(number):
    def fail(*arguments):
        raise OSError(number, os.strerror(number))

    return fail


def test_a_full_disk_gives_one_warning_and_leaves_nothing_behind(cache, monkeypatch, caplog):
    monkeypatch.setattr(claims._Lock, "publish", failing(errno.ENOSPC))
    assert run() == run() == (2, 0)
    (warning,) = warnings(caplog)
    assert "No space left" in warning
    assert os.listdir(cache.folder) == ["usage"]


def test_a_read_only_cache_still_serves(cache, monkeypatch, caplog):
    run()
    files(cache)[0].unlink()
    monkeypatch.setattr(claims, "try_claim", failing(errno.EROFS))
    monkeypatch.setattr(os, "utime", failing(errno.EROFS))
    assert run() == run() == (1, 1)
    assert len(warnings(caplog)) == 1


def test_the_least_recently_used_entries_are_evicted_at_the_cap(cache_in, tmp_path):
    cache, target = cache_in(tmp_path, 1), target_named("cpu")
    kernel = CompiledKernel("filler", "", bytes(50_000), target)
    keys = [f"{number:064x}" for number in range(60)]
    for number, key in enumerate(keys):
        cache.fetch(key, target, lambda: kernel)
        os.utime(Path(cache.folder, key + ".kernel"), (number, number))
        assert cache.touch(keys[0])
        assert sum(file.stat().st_size for file in Path(cache.folder).iterdir()) <= 1 << 20
    kept = list(cache.sizes())
    assert len(kept) >= 15 and kept == [*keys[1 - len(kept) :], keys[0]]


HOLDER = """
import fcntl, sys
held = [open(path + ".partial", "wb", 0) for path in sys.argv[1:]]
for file in held:
    fcntl.flock(file, fcntl.LOCK_EX)
    file.write(b"half an entry" * 100_000)
print(flush=True)
sys.stdin.read()
"""


def test_a_writer_that_hangs_or_is_killed_blocks_nobody(cache, monkeypatch):
    run()
    paths = files(cache)
    for path in paths:
        path.unlink()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER, *paths], **pipes) as holder:
        holder.stdout.readline()
        monkeypatch.setattr(claims, "PATIENCE", 0.05)
        assert run() == (2, 0) and not files(cache)
        holder.kill()
    assert run() == (2, 0)
    assert run() == (0, 2)
    assert not list(Path(cache.folder).glob("*.partial"))


RANKS = """
import json, multiprocessing, sys, torch, fuser

def rank(barrier, results):
    x = torch.randn(4, 20)
    fd = fuser.FusionDefinition.load(sys.argv[1])
    barrier.wait()
    for a, b in [(2, -1), (3, 4), (0, 20)]:
        assert torch.allclose(fd.execute([x, a, b])[0], (x[:, a:b] * 0.125).softmax(-1))
    results.put((fuser.stats().kernels_compiled, fuser.stats().disk_hits))

context = multiprocessing.get_context("fork")
for count in (4, 1):
    barrier, results = context.Barrier(count), context.Queue()
    for _ in range(count):
        context.Process(target=rank, args=(barrier, results)).start()
    print(json.dumps([results.get(timeout=200) for _ in range(count)]), flush=True)
"""


def test_four_processes_compile_each_kernel_once_and_a_fifth_none(cache):
    command = [sys.executable, "-c", RANKS, SAMPLES / "window.json"]
    four, fifth = map(json.loads, subprocess.check_output(command).splitlines())
    kernels = len(files(cache))
    assert kernels >= 2 and [sum(column) for column in zip(*four)] == [kernels, 3 * kernels]
    assert fifth == [[0, kernels]]


def test_the_sample_of_version_1_decodes():
    entry = entries.decode((SAMPLES / "sample.kernel").read_bytes())
    assert (entry.name, entry.target, entry.binary[:4]) == ("fused_add", "cpu", b"\x7fELF")


def test_the_key_covers_every_module_that_a_back_end_imports():
    root = Path(version._ROOT, "codegen")
    sources = [f.read_text() for d in ("cpu", "triton", "kernel") for f in (root / d).rglob("*.py")]
    imported = set(re.findall(r"from ((?:codegen|concretize)\S*) import", "".join(sources)))
    covered = ("codegen.cpu", "codegen.triton", "codegen.kernel", "concretize.graph.pointwise")
    shapes_no_code = {"codegen.target", "concretize.errors", "concretize.symbolic.expr"}
    assert {name for name in imported if not name.startswith(covered)} <= shapes_no_code
