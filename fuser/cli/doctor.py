"""`python -m fuser doctor`"""

import argparse
import os
import platform
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import torch

from concretize.errors import CompileError
from fuser.cli.cache import summary
from fuser.definition.fusion import FusionDefinition
from fuser.service.targets import target_for
from fuser.settings import settings
from fuser.storage.disk import DiskCache, disk_cache

_PACKAGES = ("dynamic-fuser", "torch", "triton", "llvmlite", "sympy", "pydantic", "z3-solver")

Rows = Iterator[tuple[str, str]]


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It runs a small fusion on each device, and fails if one is wrong."


def _versions() -> Rows:
    yield "python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    for package in _PACKAGES:
        try:  # torch's metadata can lack the part that names its build, such as +cu130
            yield package, torch.__version__ if package == "torch" else metadata.version(package)
        except metadata.PackageNotFoundError:
            yield package, "not installed"


def _try(device: torch.device) -> str:
    with FusionDefinition(name="doctor") as fd:
        fd.add_output(fd.ops.softmax(fd.define_tensor([-1, -1])[:, 1:], -1))
    x = torch.linspace(-3, 3, 160, device=device).view(4, 40)
    if not torch.allclose(fd.execute([x])[0], x[:, 1:].softmax(-1)):
        raise CompileError(f"a test fusion gave a wrong result on {device}.")
    return "ran a test fusion"


def _targets() -> Rows:
    from codegen.cpu.native import host_processor

    processor, interpreted = host_processor(), settings().target == "triton"
    vectors = sorted(processor.features & {"avx2", "avx512f", "fma", "f16c", "neon", "sve"})
    through = " in Triton's interpreter" if interpreted else ""
    yield "cpu", f"{processor.cpu} ({', '.join(vectors)}); {_try(torch.device('cpu'))}{through}"
    for index in range(torch.cuda.device_count()):
        device = torch.device("cuda", index)
        name = torch.cuda.get_device_name(index)
        yield str(device), f"{name} ({target_for(device).name}); {_try(device)}"
    if not torch.cuda.device_count():
        yield "gpu", "none that torch can use"
    backends = metadata.entry_points(group="torch_dynamo_backends", name="fuser")
    yield "torch.compile", 'backend="fuser" is ' + ("registered" if backends else "not registered")


def _threads() -> Rows:
    from codegen.cpu.system import thread_functions

    yield "torch", f"{torch.get_num_threads()}, of {os.cpu_count()} processors"
    yield "cpu kernels", "torch's OpenMP pool" if thread_functions() else "one thread: no OpenMP"


def _cache(cache: DiskCache) -> Rows:
    folder = Path(cache.folder)
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    writable = nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)
    yield "folder", f"{cache.root}{'' if writable else ' (cannot be written)'}"
    yield "holds", summary(cache)


def run(arguments: argparse.Namespace) -> None:
    cache = disk_cache(settings())
    os.environ["FUSER_CACHE_SIZE_MB"] = "0"  # the test must compile, and leave the cache alone
    sections = {"Versions": _versions(), "Targets": _targets(), "Threads": _threads()}
    for title, rows in (sections | {"Cache": _cache(cache)}).items():
        print(title)
        for name, text in rows:
            print(f"  {name:<15}{text}")
