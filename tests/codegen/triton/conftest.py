import pytest

import fuser


@pytest.fixture(autouse=True)
def _interpreted(monkeypatch, _isolated):
    """CPU tensors run in the interpreter. Some tests patch its target, so no plan outlives one."""
    monkeypatch.setenv("FUSER_TARGET", "triton")
    fuser.reset()
    yield
    fuser.reset()


@pytest.fixture(params=["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return "cuda" if request.param == "cuda" else "cpu"


@pytest.fixture
def kernels_of():
    """The kernels of a jit function, for some arguments."""

    def compile(function, *arguments, target=None):
        return function.definition(*arguments).compile(arguments, target=target)

    return compile
