import os

import pytest
import torch

import fuser

_AS_SHIPPED = {"test_lone_ops", "test_manual", "test_calling", "test_modules", "test_hugging_face"}
_AS_SHIPPED |= {"test_reads", "test_effects", "fuzz_source", "checking", "exporting"}
"""The files and folders whose tests are about whole programs."""


def pytest_configure(config):
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)  # idle OpenMP threads spin, and would starve the other worker


def pytest_collection_modifyitems(config, items):
    has_gpu = torch.cuda.is_available() or hasattr(config, "has_simulated_gpu")
    for item in items:
        if item.get_closest_marker("gpu") and not has_gpu:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True, scope="session")
def _own_traces(tmp_path_factory):
    """An earlier run's traces would be loaded, where a test expects to see them made."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("traces")))
        yield


@pytest.fixture(autouse=True)
def _isolated(monkeypatch, tmp_path_factory):
    """No test sees the user's settings, or a disk cache unless it asks for one."""
    for name in [name for name in os.environ if name.startswith("FUSER_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("FUSER_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "fuser-cache"))
    monkeypatch.setenv("FUSER_CACHE_SIZE_MB", "0")
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _lone_ops_as_kernels(request, monkeypatch):
    """Tests of one op are of its kernels, where jit might call ATen."""
    if _AS_SHIPPED.isdisjoint((request.path.stem, request.path.parent.name)):
        monkeypatch.setattr("fuser.tracing.lone.SMALL", -1)
        monkeypatch.setattr("fuser.tracing.lone.FASTER_IN_ATEN", {})


@pytest.fixture
def fresh():
    """Empty in-memory caches and counters, for tests that count."""
    fuser.reset()


@pytest.fixture
def library_matmul(monkeypatch, _isolated):
    """For tests in which a matmul stands for any library call."""
    monkeypatch.setenv("FUSER_MATMUL", "library")


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(params=["cpu", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch, _isolated):
    """Runs a test on each back end. Gives the device to put the tensors on."""
    if request.param == "interpreter":
        monkeypatch.setenv("FUSER_TARGET", "triton")
    return torch.device("cuda" if request.param == "cuda" else "cpu")
