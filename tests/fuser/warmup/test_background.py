import threading

import pytest
import torch
from torch.testing import assert_close

import fuser
from fuser.service import building, kernels
from fuser.service.service import SERVICE
from fuser.settings import settings


@pytest.fixture
def softmax(monkeypatch, fresh):
    monkeypatch.setenv("FUSER_BACKGROUND_COMPILE", "1")
    with fuser.FusionDefinition() as fd:
        fd.add_output(fd.ops.softmax(fd.define_tensor([-1, -1]), -1))

    def call(x):
        assert_close(fd.execute([x])[0], x.softmax(-1))
        return fuser.stats().kernels_compiled

    yield call
    SERVICE.kernels.background.wait()


def replace_late_builds(monkeypatch, replacement):
    def either(request):
        is_general = request.variant == request.target.general(request.kernel)
        return (building.build if is_general else replacement)(request)

    monkeypatch.setattr(kernels, "build", either)


def test_the_general_kernel_serves_until_the_variant_is_ready(softmax, device, monkeypatch):
    allowed, build, launches = threading.Event(), kernels.build, []

    def build_when_allowed(request):
        allowed.wait(60)
        built = build(request)
        loaded = built.loaded
        built._loaded = lambda *arguments: launches.append(1) or loaded(*arguments)
        return built

    replace_late_builds(monkeypatch, build_when_allowed)
    x = torch.randn(2 if settings().target == "triton" else 1024, 4, device=device)
    assert softmax(x) == softmax(x) == 1
    allowed.set()
    SERVICE.kernels.background.wait()
    assert not launches
    assert softmax(x) == 2 and len(launches) == 1


def test_a_failure_is_logged_and_the_general_kernel_goes_on(softmax, monkeypatch, caplog):
    replace_late_builds(monkeypatch, lambda request: 1 / 0)
    softmax(torch.randn(1024, 4))
    SERVICE.kernels.background.wait()
    assert softmax(torch.randn(1024, 4)) == 1
    assert caplog.text.count("general kernel stays in use") == 1
