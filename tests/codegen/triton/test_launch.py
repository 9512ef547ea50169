"""The GPU launch path, through Triton's real launcher and as far as the CUDA driver's door."""

import contextlib
import ctypes
import gc
import inspect
import json
import re
import shutil
import subprocess
import sysconfig
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton
from torch.testing import assert_close
from triton.backends.amd.driver import HIPLauncher
from triton.backends.nvidia import driver as nvidia

import fuser
from codegen.triton import interpreter, launcher, targets

STREAM = 0x5150
PTX_TYPES = {"32": ctypes.c_int32, "64": ctypes.c_int64}


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
    )


@pytest.fixture(scope="session")
def libcuda(tmp_path_factory):
    if torch.cuda.is_available():
        pytest.skip("the GPU tests use the real driver")
    if not (shutil.which("gcc") and Path(sysconfig.get_path("include"), "Python.h").exists()):
        pytest.skip("Triton builds its launcher with a C compiler and Python's headers")
    folder = tmp_path_factory.mktemp("libcuda")
    source = Path(__file__).with_name("stub_driver.c").read_text()
    triton_source = "".join(Path(nvidia.__file__).with_suffix(s).read_text() for s in (".c", ".py"))
    used = set(re.findall(r"\b(cu[A-Z]\w+)\(", triton_source))
    for name in sorted(used - set(re.findall(r"cu[A-Z]\w+", source))):
        source += f"int {name}() {{ return 0; }}\nint {name}_v2() {{ return 0; }}\n"
    library = folder / "libcuda.so.1"
    command = ["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library, "-xc", "-"]
    subprocess.run(command, input=source, text=True, check=True)
    return ctypes.CDLL(str(library))


class StubGpu:
    """Reads each launch as the binary's own parameter list says to, and interprets it."""

    def __init__(self, libcuda, monkeypatch):
        self.libcuda, self.monkeypatch = libcuda, monkeypatch
        self.compiled, self.launches, self.capturing = [], [], False
        pointer = ctypes.c_void_p
        self.callback = ctypes.CFUNCTYPE(
            ctypes.c_int, ctypes.POINTER(LaunchConfig), pointer, ctypes.POINTER(pointer)
        )(self.on_launch)
        pointer.in_dll(libcuda, "on_launch").value = ctypes.cast(self.callback, pointer).value

    @property
    def modules(self):
        return ctypes.c_int.in_dll(self.libcuda, "modules").value

    def serve(self, kind):
        """Sends CPU tensors' kernels down a GPU target's path."""
        stand_in = targets.interpreter_target()
        target = kind(stand_in.device, 0)
        build = target._build

        def record(program):
            self.compiled.append(build(program))
            return self.compiled[-1]

        def load(kernel, compiled):
            stored = json.loads(json.dumps(compiled.metadata, sort_keys=True))
            return target.load(kernel, replace(compiled, metadata=stored))

        target._build = record
        self.monkeypatch.setattr(stand_in, "compile", target.compile)
        self.monkeypatch.setattr(stand_in, "prologue", target.prologue)
        self.monkeypatch.setattr(stand_in, "load", load)

    def on_launch(self, config, image, parameters):
        config = config.contents
        compiled = next(c for c in self.compiled if self.holds(image, c.binary))
        program = targets.module_of(compiled)
        entry = compiled.assembly.partition(".entry")[2].partition(")")[0]
        declared = [PTX_TYPES[bits] for bits in re.findall(r"\.param \.[a-z](\d+)", entry)]
        values = [
            (ctypes.c_double if type == "fp64" else storage).from_address(parameters[n]).value
            for n, (type, storage) in enumerate(zip(program.signature.values(), declared))
        ]
        self.launches.append(
            SimpleNamespace(compiled=compiled, stream=config.stream, threads=config.block[0])
        )
        return interpreter.runner(program)(config.grid[0], config.grid[1], *values)

    @staticmethod
    def holds(image, binary):
        # The header comes first: it gives the length, so nothing is read past the image's end.
        return all(ctypes.string_at(image, n) == binary[:n] for n in (64, len(binary)))


@pytest.fixture
def gpu(libcuda, monkeypatch):
    stub = StubGpu(libcuda, monkeypatch)
    monkeypatch.setattr(nvidia, "library_dirs", lambda: [str(Path(libcuda._name).parent)])
    driver = nvidia.CudaDriver()
    driver.get_current_device = lambda: 0
    driver.get_device_capability = lambda index: (9, 0)
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(torch.cuda, "device", lambda index: contextlib.nullcontext())
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: stub.capturing)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: STREAM, raising=False)
    for name in ("empty", "zeros"):
        monkeypatch.setattr(torch, name, on_the_host(getattr(torch, name)))
    monkeypatch.setattr(launcher, "_CAPTURED", set())
    stub.serve(targets.GpuTarget)
    yield stub
    launcher._CAPTURED.clear()
    fuser.reset()
    gc.collect()


def on_the_host(factory):
    def make(*args, device=None, **options):
        return factory(*args, device="cpu" if "cuda" in str(device) else device, **options)

    return make


def scaled_window(x, start, scale):
    return (x[:, start:] * scale).softmax(-1)


@pytest.mark.parametrize("launcher_class", [nvidia.CudaLauncher, HIPLauncher])
def test_the_call_fits_the_launchers_signature(launcher_class):
    call = launcher._CALL.format(x="'x'", y="'y'", arguments="'first', 'second'")
    signature = inspect.signature(launcher_class.__call__)
    names = {name: name for name in ("stream", "function", "packed")}
    bound = eval(call, names | {"run": lambda *args: signature.bind(None, *args).arguments})
    given = [bound[name] for name in ("gridX", "gridY", "gridZ", "stream", "function")]
    assert given == ["x", "y", 1, "stream", "function"]
    if "kernel_metadata" in bound:
        assert (bound["kernel_metadata"], bound["args"]) == ("packed", ("first", "second"))
    else:  # Triton 3.6 hands the rest to C, which reads them in the same order.
        assert bound["args"] == ("packed", None, None, None, "first", "second")


def test_a_call_is_one_launch_on_the_current_stream(gpu):
    x = torch.randn(9, 100)
    assert_close(fuser.jit(scaled_window)(x, 4, 0.3), scaled_window(x, 4, 0.3))
    (launch,) = gpu.launches
    assert launch.stream == STREAM
    assert launch.threads == int(re.search(r"\.reqntid (\d+)", launch.compiled.assembly)[1])


def test_a_split_reduction_is_a_launch_for_each_pass(gpu):
    x = torch.randn(2, 17000)
    assert_close(fuser.jit(scaled_window)(x, 3, 0.3), scaled_window(x, 3, 0.3))
    assert len(gpu.launches) == 2
    assert len(gpu.compiled) == 1


@pytest.mark.parametrize("captured", [False, True])
def test_a_dropped_kernel_is_unloaded_unless_a_graph_captured_it(gpu, captured):
    if not hasattr(triton.compiler.CompiledKernel, "__del__"):
        pytest.skip("this version of Triton never unloads a kernel")
    before, gpu.capturing = gpu.modules, captured
    fuser.jit(scaled_window)(torch.randn(9, 100), 4, 0.3)
    fuser.reset()
    gc.collect()
    assert gpu.modules == before + captured


@pytest.fixture
def trials(gpu, monkeypatch, tmp_path):
    """Autotuning, with a clock by which the second candidate wins. Counts the timings."""
    gpu.serve(targets.AutotuningTarget)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    timed = []

    def bench(launch, **options):
        launch()
        timed.append(gpu.launches[-1].compiled)
        return 1.0 if len(timed) == 2 else 2.0

    monkeypatch.setattr(triton.testing, "do_bench", bench)
    return timed


def test_autotuning_times_each_candidate_once_and_remembers_the_winner(gpu, trials):
    x = torch.randn(9, 100)
    for _ in range(2):
        fused = fuser.jit(scaled_window)
        for start in (4, 8):
            assert_close(fused(x, start, 0.3), scaled_window(x, start, 0.3))
            assert gpu.launches[-1].compiled.source == trials[1].source
        fuser.reset()
    assert len({candidate.source for candidate in trials}) == len(trials) == 4


def test_autotuning_applies_an_update_in_place_once(gpu, trials):
    def bump(x, start):
        x[:, start:] += 1

    x = torch.zeros(5, 40)
    fuser.jit(bump)(x, 4)
    assert trials
    assert x[:, 4:].eq(1).all() and x[:, :4].eq(0).all()


def test_autotuning_waits_while_a_graph_is_captured(gpu, trials):
    gpu.capturing = True
    fuser.jit(scaled_window)(torch.randn(9, 100), 4, 0.3)
    assert not trials
    assert len(gpu.launches) == 1


def test_deterministic_algorithms_are_not_autotuned(gpu, trials, deterministic):
    fuser.jit(scaled_window)(torch.randn(9, 100), 4, 0.3)
    assert not trials
    assert len(gpu.launches) == 1


def test_autotuning_leaves_a_scatter_that_accumulates_alone(gpu, trials):
    def count(totals, index, ones):
        totals.index_put_((index,), ones, accumulate=True)

    totals = torch.zeros(3)
    fuser.jit(count)(totals, torch.tensor([0, 2, 2]), torch.ones(3))
    assert totals.tolist() == [1, 0, 2]
