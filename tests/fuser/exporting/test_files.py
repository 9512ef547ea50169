"""The file: in a new process, on another machine, and when it is damaged."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import fuser
from fuser import FuserError, Range, TensorSpec
from fuser.exporting import files
from fuser.storage.archives import Archive

SAMPLE = Path(__file__).parent / "sample.fuser"
ROWS = TensorSpec([Range(2, 9), 4])
WEIGHT = torch.arange(4.0)


def scaled(x, start=1):
    """`sample.fuser` is version 1 of the format, exported for 3 or 4 rows."""
    return {"rows": (x * WEIGHT)[start:], "third": x.kthvalue(3).values if x.size(0) < 50 else None}


NEW_PROCESS = """
import sys, torch, fuser
loaded, x = fuser.load(sys.argv[1]), torch.ones(3, 4)
with fuser.no_recompiles():
    assert loaded(x).tolist() == [[0, 1, 2, 3]] * 3
print(*{"sympy", "z3", "torch._dynamo", "fuser.storage.fusions"} & sys.modules.keys())
"""


def test_a_new_process_needs_no_solver_no_tracer_and_not_even_the_graph(path):
    fuser.export(fuser.jit(lambda x: x * WEIGHT), path, ROWS)
    command = [sys.executable, "-c", NEW_PROCESS, path]
    assert subprocess.run(command, check=True, capture_output=True, text=True).stdout == "\n"


def test_the_first_version_loads_and_is_rebuilt_from_its_graphs(caplog, fresh):
    loaded, x = fuser.load(SAMPLE), torch.randn(5, 4)
    assert "will compile" in caplog.text
    with pytest.raises(fuser.RecompileError), fuser.no_recompiles():
        loaded(x)
    assert fuser.warm_up(loaded, TensorSpec([Range(3, 9), 4])).plans
    with fuser.no_recompiles():
        assert_close(loaded(x), scaled(x))
    with pytest.raises(FuserError, match="< 50"):
        loaded(torch.randn(50, 4))


def test_a_loaded_program_is_exported_again_for_this_machine(path, fresh):
    shutil.copy(SAMPLE, path)
    fuser.export(fuser.load(path), path, TensorSpec([5, 4]))
    fuser.reset()
    x = torch.randn(5, 4)
    with fuser.no_recompiles():
        assert_close(fuser.load(path)(x), scaled(x))


def test_another_processor_compiles_its_own_kernels(exported, path, monkeypatch):
    exported(lambda x: x * WEIGHT, ROWS)
    monkeypatch.setattr(files, "maker_of", lambda target: "another")
    assert_close(fuser.load(path)(torch.ones(2, 4)), WEIGHT.expand(2, 4))
    assert fuser.stats().kernels_compiled == 1


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_weights_lie_in_the_mapped_file_and_tied_ones_once(exported, path):
    large = torch.randn(1 << 16)
    tied = large.view(256, 256).t()
    loaded = exported(lambda x: x * large.sum() + tied[0, 0], ROWS)
    assert large.nbytes < path.stat().st_size < 1.5 * large.nbytes
    lines = Path("/proc/self/maps").read_text().splitlines()
    (span,) = [line.split()[0] for line in lines if line.endswith(str(path))]
    start, stop = (int(address, 16) for address in span.split("-"))
    assert all(start < x.data_ptr() < stop and not x.data_ptr() % 64 for x in loaded.weights)


def test_export_for_a_gpu_needs_none(exported, path):
    loaded = exported(lambda x: x * WEIGHT, TensorSpec([2, 4]), targets=["cpu", "cuda:sm_90"])
    archive = Archive(path)
    _, gpu = archive.index["builds"]
    ((_, section),) = (variant for variants in gpu["kernels"].values() for variant in variants)
    assert b"\x7fELF" in archive.read(section) and b"sm_90" in archive.read(section)
    with fuser.no_recompiles():
        assert_close(loaded(torch.ones(2, 4)), WEIGHT.expand(2, 4))
    with pytest.raises(FuserError, match="cannot run on cuda:99"):
        fuser.load(path, device="cuda:99")


@pytest.mark.gpu
def test_a_program_from_the_cpu_runs_on_a_gpu_without_compiling(path):
    from fuser.service.targets import target_for

    def shifted(x):
        return x * WEIGHT + torch.tensor([1.0, 0, 1, 0])

    fuser.export(fuser.jit(shifted), path, ROWS, targets=[target_for(torch.device("cuda")).name])
    fuser.reset()
    x = torch.randn(3, 4)
    with fuser.no_recompiles():
        assert_close(fuser.load(path, device="cuda")(x.cuda()).cpu(), shifted(x))


def test_any_damage_is_refused(path):
    whole = SAMPLE.read_bytes()
    cases = [(whole[:n], "cut short") for n in (3, 12, 100, len(whole) // 2, len(whole) - 1)]
    cases += [(b"", "not an exported"), (b"PK\3\4" + whole, "not an exported")]
    cases += [(whole[:8] + b"\2" + whole[9:], "version 2, and this fuser reads version 1")]
    for n in (*range(12, len(whole), len(whole) // 40), *range(len(whole) - 20, len(whole))):
        cases.append((whole[:n] + bytes([whole[n] ^ 1]) + whole[n + 1 :], "damaged"))
    for data, words in cases:
        path.write_bytes(data)
        with pytest.raises(FuserError, match=f"program.fuser: .*{words}"):
            fuser.load(path)
    with pytest.raises(FuserError, match="must be a file"):
        fuser.load(path.parent)


@pytest.mark.parametrize(
    ("subject", "options", "words"),
    [
        (fuser.jit(lambda x: x.view(7, 1, 1)), {}, "cannot reshape"),
        (fuser.jit(scaled), {"targets": ["cpu", "tpu"]}, "'tpu'"),
        (fuser.jit(scaled), {"targets": "cpu"}, "must be a list"),
        (scaled, {}, "Wrap a function"),
    ],
)
def test_a_failed_export_leaves_the_earlier_file_whole(path, subject, options, words):
    path.write_bytes(b"earlier")
    with pytest.raises(FuserError, match=words):
        fuser.export(subject, path, ROWS, **options)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"earlier"]
