"""A pytest plugin that runs the tests marked `gpu` on two simulated CUDA devices:

    python -m pytest -p tests.simulated_gpu -m gpu tests/fuser/test_devices.py

Torch sees CUDA tensors, so tracing, autocast, autograd and the choice of an attention kernel take
their CUDA paths. The memory is the host's. ATen's ops run their CPU kernels, and ours run as
`--gpu-kernels` says, once every pointer is seen to be their device's. It cannot be undone, so it
needs a process of its own.
"""

import ctypes
import hashlib
import importlib.metadata
import importlib.util
import os
import subprocess
import tempfile
from pathlib import Path

import pytest


def _library():
    """It must be loaded before torch, which looks for CUDA only once."""
    source = Path(__file__).with_name("device.cpp")
    torch = Path(importlib.util.find_spec("torch").origin).parent
    identity = source.read_text() + str(torch) + importlib.metadata.version("torch")
    folder = Path(__file__).with_name("__pycache__")
    built = folder / f"device-{hashlib.sha256(identity.encode()).hexdigest()[:16]}.so"
    if not built.exists():
        folder.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            flags = ["-std=c++20", "-shared", "-fPIC", f"-I{torch}/include", f"-L{torch}/lib"]
            libraries = [f"-Wl,-rpath,{torch}/lib", "-ltorch_cpu", "-lc10"]
            subprocess.run(["g++", *flags, source, *libraries, "-o", f"{scratch}/a.so"], check=True)
            os.replace(f"{scratch}/a.so", built)
    return ctypes.CDLL(str(built))


DEVICE = _library()


def pytest_addoption(parser):
    parser.addoption(
        "--gpu-kernels",
        choices=["cpu", "interpreter", "sm_90"],
        default="cpu",
        help="sm_90 compiles each kernel for that GPU, then runs it in the interpreter",
    )


def pytest_configure(config):
    from tests.simulated_gpu import attention, runtime

    runtime.install(DEVICE, config.getoption("--gpu-kernels"))
    attention.install()
    config.has_simulated_gpu = True


@pytest.fixture(autouse=True)
def _on_the_first_device():
    yield
    assert DEVICE.current_device() == 0
