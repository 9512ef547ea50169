"""Scans other than sums, and scatters that reduce, on each back end."""

import pytest
import torch
from torch.testing import assert_close

import fuser
from tests.fuser.backend.oracle import assert_matches

SCANS = (torch.cumprod, torch.cummax, torch.cummin, torch.logcumsumexp)
KINDS = ("prod", "amax", "amin", "mean")


def exactly(ours, eager):
    assert_close(ours, eager, rtol=0, atol=0, equal_nan=True, check_stride=True)


def factors(*shape, dtype=torch.float32):
    """Products of these are exact, and maxima have ties."""
    return (2.0 ** torch.randint(-1, 2, shape) * (torch.randint(2, shape) * 2 - 1)).to(dtype)


@pytest.mark.parametrize("scan", SCANS, ids=lambda scan: scan.__name__)
def test_a_scan_is_fused_along_any_axis(scan, device):
    fast = fuser.jit(lambda x, axis: scan(x * 1, axis))
    for x, axis in ((factors(3, 70), 1), (factors(70, 19), 0), (factors(5, 1), 1), (factors(), 0)):
        assert_close(fast(x.to(device), axis), scan(x.to(device), axis), check_stride=True)
    assert fuser.stats().fallback_ops == 0


@pytest.mark.parametrize("scan", SCANS[1:], ids=lambda scan: scan.__name__)
def test_a_long_scan_carries_infinities_and_nan(scan, device):
    x = torch.randn(2, 9000, device=device)
    x[0, :3], x[0, 5000:5002], x[0, 8000], x[1, 7000:7002] = (
        -torch.inf,
        torch.inf,
        torch.nan,
        torch.nan,
    )
    assert_close(fuser.jit(lambda x: scan(x, 1))(x), scan(x, 1), equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.bfloat16], ids=str)
def test_scans_keep_eagers_types(dtype, device):
    def scans(x):
        return x.cumprod(1), *x.cummax(1), *x.cummin(1)

    x = torch.randint(3, (4, 37), device=device).to(dtype)
    exactly(fuser.jit(scans)(x), scans(x))


def test_a_running_product_overflows_only_where_eagers_does():
    x = torch.tensor([0, *[1e200] * 20], dtype=torch.float64)
    exactly(fuser.jit(lambda x: x.cumprod(0))(x), x.cumprod(0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int8], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_a_scatter_reduces_by_any_kind(kind, dtype, device):
    def scatters(x, index, values):
        return [x.scatter_reduce(0, index, values, kind, include_self=own) for own in (True, False)]

    x, values = ((factors(rows, 5) * 2).to(device, dtype) for rows in (9, 21))
    if dtype.is_floating_point:
        x[0, 0] = values[3, 1] = torch.nan
    index = torch.randint(7, (20, 5), device=device)
    exactly(fuser.jit(scatters)(x, index, values), scatters(x, index, values))
    assert fuser.stats().fallback_ops == 0


@pytest.mark.parametrize("target", ["cuda:sm_90", "hip:gfx942"])
def test_they_compile_for_a_gpu(target):
    def program(x, index):
        return [scan(x, 1) for scan in SCANS], x.scatter_reduce(1, index, x, "amax")

    inputs = [torch.empty(4, 9000), torch.empty(4, 9000, dtype=torch.int64)]
    definition = fuser.jit(program).definition(*inputs)
    if target.startswith("hip") and pytest.importorskip("triton").__version__.startswith("3.6"):
        with pytest.raises(fuser.FuserError, match="scatter_reduce"):  # the limit in docs/gpu.md
            definition.compile(inputs, target=target)
        return
    kernels = definition.compile(inputs, target=target)
    assert any(
        "atom.global" in kernel.assembly or "cmpswap" in kernel.assembly for kernel in kernels
    )


@pytest.mark.parametrize("front_end", [fuser.jit, torch.compile(backend="fuser", dynamic=True)])
def test_their_gradients_are_eagers(front_end):
    def program(x, index):
        largest = x.scatter_reduce(1, index, x * 2, "amax", include_self=False)
        return x.cummax(1).values, x.logcumsumexp(0), x.cumprod(1), largest

    x = factors(4, 6).requires_grad_()
    assert_matches(front_end(program), program, x, torch.randint(6, (4, 6)))
