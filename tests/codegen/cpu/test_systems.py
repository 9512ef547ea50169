"""Other operating systems and OpenMP runtimes, as far as one Linux machine can show them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fuser
from codegen.cpu import native, openmp, target
from codegen.cpu.native import Processor
from fuser.service import targets

ROOT = Path(__file__).parents[3]


@pytest.fixture
def fd():
    with fuser.FusionDefinition() as fd:
        fd.add_output(fd.ops.sum(fd.ops.lgamma(fd.define_tensor([-1, -1])), 1))
    return fd


def _compile_for(processor, functions, fd, monkeypatch):
    monkeypatch.setattr(target, "thread_functions", lambda: dict.fromkeys(functions, 1))
    monkeypatch.setattr(target, "host_target", lambda: target.CpuTarget(processor))
    (kernel,) = fd.compile([torch.rand(2, 9)], target="cpu")
    return kernel


def test_code_for_windows_is_elf_with_whole_addresses_and_intels_openmp(fd, monkeypatch):
    processor = Processor.of("x86_64-pc-windows-msvc", "haswell", ["avx", "avx2", "fma"])
    kernel = _compile_for(processor, openmp.INTEL_FUNCTIONS, fd, monkeypatch)
    assert kernel.binary.startswith(b"\x7fELF")
    assert "__kmpc_fork_call" in kernel.assembly
    assert "(%rip)" not in kernel.assembly


def test_code_for_a_mac_uses_neon_though_llvm_lists_no_features(fd, monkeypatch):
    processor = Processor.of("arm64-apple-darwin24.0.0", "apple-m1", [])
    kernel = _compile_for(processor, openmp.GNU_FUNCTIONS, fd, monkeypatch)
    assert processor.features == {"neon"}
    assert "_GOMP_parallel" in kernel.assembly


def test_a_reduction_runs_where_torch_has_no_openmp(fd, monkeypatch, fresh):
    for module in (native, target):
        monkeypatch.setattr(module, "thread_functions", dict)
    monkeypatch.setattr(target, "host_target", lambda: target.CpuTarget(native.host_processor()))
    x = torch.rand(1, 70_000)
    assert "omp" not in fd.compile([x], "cpu")[0].assembly
    torch.testing.assert_close(fd.execute([x]), [x.lgamma().sum(1)])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a library replace another's")
def test_kernels_use_a_preloaded_runtime_as_torch_does(tmp_path):
    """A copy of torch's own runtime under another name stands for Intel's."""
    maps = Path("/proc/self/maps").read_text().split()
    own = Path(next(word for word in maps if "/libgomp" in word))
    other = tmp_path / "other.so"
    other.write_bytes(own.read_bytes().replace(b"libgomp", b"libpomg"))
    script = (
        "import ctypes; from codegen.cpu.system import thread_functions\n"
        f"wanted = ctypes.cast(ctypes.CDLL('{other}').GOMP_parallel, ctypes.c_void_p).value\n"
        "assert thread_functions()['GOMP_parallel'] == wanted"
    )
    environment = os.environ | {"LD_PRELOAD": str(other)}
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=environment, check=True)


def test_a_gpu_target_says_that_triton_is_missing(fd, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    targets._need_triton.cache_clear()
    with pytest.raises(fuser.FuserError, match="needs Triton, which is not installed"):
        fd.compile([torch.rand(2, 9)], target="cuda:sm_90")
