"""`var`, `std` and the norms, from float32's smallest numbers to its largest."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fuser
from fuser.builder.ops import Ops
from tests.eager import define

LARGEST = torch.finfo(torch.float32).max
SCALES = [1e-41, 1e-37, 1e-25, 1e-18, 1.0, 1e19, 1e20, 1e30, 5e37]
CONSTANTS = [1e-30, 1000001.3, 1e30, 2.0**126, -LARGEST]


def constant_rows(length):
    return torch.tensor(CONSTANTS)[:, None].repeat(1, length)


def extreme_rows(length):
    noise = torch.randn(length)
    outlier = torch.full((length,), 1e37).index_fill(0, torch.tensor(3), LARGEST)
    others = [(noise + 1e3) * 1e27, (noise + 1e3) * 1e-33, noise.sign() * 3e38, outlier]
    rows = [*(noise * scale for scale in SCALES), *others]
    return torch.cat([torch.stack(rows), constant_rows(length)])


@pytest.mark.parametrize(("dim", "length"), [(0, 37), (1, 37), (1, 3000)])
def test_a_spread_is_right_wherever_float32_can_hold_it(dim, length, device):
    x = extreme_rows(length) if dim else extreme_rows(length).T.contiguous()
    fd = define(lambda o, x: [o.std(x, dim), *o.var_mean(x, dim)], x)
    std, variance, mean = (y.cpu() for y in fd.execute([x.to(device)]))
    exact = x.double() - x.double().mean(dim, keepdim=True)
    assert_close(std, exact.std(dim).float(), rtol=1e-6, atol=3e-45)
    assert_close(variance, exact.var(dim).float(), rtol=1e-6, atol=3e-45)
    # Terms that underflow when they are scaled each lose up to the smallest float32.
    slack = 1e-6 * x.double().abs().mean(dim) + length * 1.5e-45
    assert ((mean - x.double().mean(dim)).abs() <= slack).all()


def test_bfloat16_has_the_same_range(device):
    x = (torch.randn(37) * torch.tensor(SCALES[1:])[:, None]).bfloat16()
    (std,) = define(lambda o, x: o.std(x, 1), x).execute([x.to(device)])
    assert_close(std.cpu(), x.double().std(1).bfloat16(), rtol=2**-7, atol=0)


NORMS = {
    "layer": lambda x: F.layer_norm(x, x.shape[1:]),
    "group": lambda x: F.group_norm(x[:, None], 1)[:, 0],
    "instance": lambda x: F.instance_norm(x[None])[0],
    "batch": lambda x: F.batch_norm(x[None], None, None, training=True)[0],
}


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_is_right_until_its_squares_overflow_and_takes_equal_elements_to_zero(name, device):
    norm = fuser.jit(NORMS[name])
    x = torch.randn(37) * torch.tensor([1e-25, 1.0, 1e18])[:, None]
    assert_close(norm(x.to(device)).cpu(), NORMS[name](x.double()).float())
    assert not norm(constant_rows(37).to(device)).any()


@pytest.mark.parametrize("front_end", [fuser.jit, partial(torch.compile, backend="fuser")])
def test_only_a_norm_that_eager_takes_in_float64_pays_for_the_whole_range(front_end, monkeypatch):
    def batch_norm(x):
        return F.batch_norm(x, None, None, training=True)

    spreads, var_mean = [], Ops.var_mean
    monkeypatch.setattr(Ops, "var_mean", lambda *a: spreads.append(None) or var_mean(*a))
    monkeypatch.setenv("FUSER_CACHE_SIZE_MB", "0")
    x = torch.randn(2, 4, 50, requires_grad=True)
    for norm in (lambda x: F.group_norm(x, 2), lambda x: F.instance_norm(x), batch_norm):
        assert_close(front_end(norm)(x), norm(x))
    assert not spreads
    strided = torch.randn(2, 50, 4).transpose(1, 2)
    strided[0, :, 0] = 1e20
    assert_close(front_end(batch_norm)(strided), batch_norm(strided))
    assert spreads
