"""Pooling, padding, patches and interpolation, with their gradients, against eager."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import fuser
from tests.fuser.backend.oracle import assert_matches, fallbacks

IMAGES = {
    "max pool": partial(F.max_pool2d, kernel_size=3, stride=2, padding=1, return_indices=True),
    "wide max pool": lambda x: F.max_pool2d(x, (4, 5), (3, 1), 2, (2, 1), True, True),
    "average pool": partial(F.avg_pool2d, kernel_size=2),
    "clipped average pool": lambda x: F.avg_pool2d(x, (3, 11), (2, 4), (1, 5), True, False),
    "adaptive average": partial(F.adaptive_avg_pool2d, output_size=(4, 30)),
    "adaptive max": partial(F.adaptive_max_pool2d, output_size=(3, 5), return_indices=True),
    "reflect": partial(F.pad, pad=(3, 2, -1, 4), mode="reflect"),
    "replicate": partial(F.pad, pad=(11, -2, 1, 2), mode="replicate"),
    "circular": lambda x: F.pad(x.detach(), (2, 3, 1, 0), "circular"),
    "windows": lambda x: x.unfold(3, 5, 2).square().sum(-1),
    "patches": lambda x: F.unfold(x, (2, 3), (2, 1), (1, 0), (1, 2)),
    "nearest": partial(F.interpolate, scale_factor=(1.7, 2)),
    "nearest exact": partial(F.interpolate, size=(5, 33), mode="nearest-exact"),
    "bilinear": partial(F.interpolate, scale_factor=2, mode="bilinear"),
    "bilinear at the corners": lambda x: F.interpolate(x, (12, 7), None, "bilinear", True),
    "bicubic": partial(F.interpolate, size=(4, 25), mode="bicubic"),
}
VOLUMES = {
    "max pool": partial(F.max_pool3d, kernel_size=2, return_indices=True),
    "average pool": partial(F.avg_pool3d, kernel_size=3, stride=2, padding=1),
    "trilinear": partial(F.interpolate, scale_factor=1.5, mode="trilinear"),
}
FORMATS = (torch.contiguous_format, torch.channels_last)


def image(*shape, form=torch.contiguous_format):
    """Small multiples of a power of two, so that sums are exact and maxima have ties."""
    return (torch.randint(-4, 5, shape) / 4).contiguous(memory_format=form).requires_grad_()


@pytest.mark.parametrize("name", IMAGES)
def test_a_window_op_is_fused_for_all_sizes_in_both_formats(name, traces):
    fast = fuser.jit(lambda x: IMAGES[name](x))
    for form, shape in zip(FORMATS, ((2, 3, 9, 38), (2, 17, 8, 21))):
        assert_matches(fast, IMAGES[name], image(*shape, form=form))
    assert (fallbacks(), traces()) == (0, 1)


@pytest.mark.parametrize("name", VOLUMES)
def test_a_window_op_takes_volumes(name):
    x = image(2, 3, 4, 5, 6, form=torch.channels_last_3d)
    assert_matches(fuser.jit(lambda x: VOLUMES[name](x)), VOLUMES[name], x)
    assert not fallbacks()


@pytest.mark.parametrize("name", ["max pool", "adaptive average", "reflect", "bilinear"])
def test_a_window_op_runs_in_tritons_interpreter(name, monkeypatch):
    monkeypatch.setenv("FUSER_TARGET", "triton")
    assert_matches(fuser.jit(lambda x: IMAGES[name](x)), IMAGES[name], image(1, 2, 6, 7))


@pytest.mark.parametrize("name", ["nearest", "bilinear at the corners"])
def test_no_gradient_of_the_backend_scatters(name):
    torch.compiler.reset()
    with fuser.watch(graphs=True) as report:
        compiled = torch.compile(lambda x: IMAGES[name](x), backend="fuser", dynamic=True)
        assert_matches(compiled, IMAGES[name], image(2, 3, 9, 21, form=torch.channels_last))
    graphs = str([event.graphs for event in report.events])
    assert "window(" in graphs and "update(" not in graphs and not fallbacks()


@pytest.mark.parametrize("name", ["max pool", "wide max pool", "adaptive max"])
def test_a_max_pool_takes_the_last_nan_and_the_first_of_lowest_values(name):
    x = image(1, 2, 12, 21).detach()
    x[0, 0, ::2, 1::3], x[0, 1] = torch.nan, -torch.inf
    assert_matches(fuser.jit(lambda x: IMAGES[name](x)), IMAGES[name], x.requires_grad_())


def test_an_infinite_gradient_reaches_only_the_elements_that_were_read():
    def resize(x):
        return F.interpolate(x, size=11, mode="linear")

    x, seed = image(1, 1, 8), torch.zeros(1, 1, 11).index_fill(2, torch.tensor(4), torch.inf)
    ours, eager = (torch.autograd.grad(f(x), x, seed)[0] for f in (fuser.jit(resize), resize))
    assert torch.equal(ours, eager)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: F.max_pool2d(x, 5), "larger than the padded input"),
        (lambda x: F.pad(x, (4, 0, 0, 0), "reflect"), "less than the size"),
        (lambda x: F.pad(x, (5, 0, 0, 0), "circular"), "only once"),
        (lambda x: F.interpolate(x, scale_factor=0.2), "only the batch may be empty"),
    ],
)
def test_a_later_call_that_is_too_small_is_refused(function, message):
    fast = fuser.jit(function)
    fast(torch.ones(1, 2, 9, 9))
    with pytest.raises(RuntimeError, match=rf"(?s){message}.*test_windows\.py"):
        fast(torch.ones(1, 2, 4, 4))
