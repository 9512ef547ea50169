"""On the CPU, a row and a column reduction of the same data share a kernel."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fuser
from codegen.cpu.target import CpuTarget
from codegen.pipeline import build_plan
from tests.eager import assert_like_eager, define

CPU = torch.device("cpu")


def lowered(fd, inputs, device=CPU):
    return build_plan(fd.concretize(inputs), device).lowered


def whole_numbers(*shape):
    return torch.randint(-9, 9, shape).float()


def both(o, x):
    return [o.sum(x, 1), o.amax(x, 0)]


def _scaled(o, x):
    """Each half has scalars, sizes and an epilogue of its own."""
    part = x[1:, 2:]
    return [o.mean(part * part, 0) * x[0, 2:], part - o.mean(part, 1, True) * x.size(0)]


def _padded(o, x):
    padded = o.pad(x, [2, 1, 1, 0], 3.0)
    return [o.cumsum(padded, 1), o.amin(padded, 0), o.sum(padded > 0, 0)]


JOINED = {"sum and amax": both, "columns first": _scaled, "a running sum of a pad": _padded}


@pytest.mark.parametrize("name", JOINED)
def test_these_are_one_launch_at_every_size(name, device):
    program = JOINED[name]
    fd = define(program, torch.ones(1, 1, device=device))
    for shape in [(5, 40), (70, 37), (300, 4)]:
        x = whole_numbers(*shape)
        assert_like_eager(fd, program, x.to(device))
    (launch,) = lowered(fd, [x]).launches
    assert not launch.bound.kernel.is_flat


def test_the_data_is_loaded_once_and_no_fusion_is_reported_as_refused():
    x = torch.ones(70, 40)
    result = lowered(define(both, x), [x])
    assert [instr.op for instr in result.launches[0].bound.kernel.body].count("load") == 1
    assert not result.refusals


def test_a_refusal_still_names_the_right_step_after_a_join():
    def program(o, x, y):
        return [*both(o, x), o.sum(y, 1), o.cumsum(y, 1)]

    inputs = [torch.ones(70, 40), torch.ones(5, 6)]
    result = lowered(define(program, *inputs), inputs)
    ((_, step, reason),) = result.refusals
    assert "running sum" in reason
    assert result.steps[step].about.name == "fused_sum"


@pytest.mark.parametrize(
    ("shape", "sweeps"),
    [((64, 8), 1), ((64, 16384), 1), ((63, 40), 2), ((300, 7), 2), ((64, 16385), 2)],
)
def test_partial_results_are_used_only_at_the_sizes_where_they_pay(shape, sweeps):
    x = whole_numbers(*shape)
    fd = define(both, x)
    assert_like_eager(fd, both, x)
    (kernel,) = fd.compile([x])
    assert (".merge(" in kernel.source, ".columns(" in kernel.source) == (sweeps == 1, sweeps == 2)


SEPARATE = {
    "the columns need the rows": lambda o, x, y: o.sum(o.softmax(x, 1) * x, 0),
    "the rows need the columns": lambda o, x, y: o.sum(x - o.amax(x, 0, True), 1),
    "no data is shared": lambda o, x, y: [o.sum(x, 1), o.sum(y + x[:1], 0)],
    "the columns take two passes": lambda o, x, y: [o.sum(x, 1), o.softmax(x, 0)],
    "their extents differ": lambda o, x, y: [o.sum(x, 1), o.sum(x[1:], 0)],
}


@pytest.mark.parametrize("name", SEPARATE)
def test_these_stay_separate(name):
    inputs = [torch.randn(70, 40), torch.randn(70, 40)]
    fd = define(SEPARATE[name], *inputs)
    assert_like_eager(fd, SEPARATE[name], *inputs)
    assert all(launch.bound.kernel.is_flat for launch in lowered(fd, inputs).launches)


def test_on_a_gpu_they_stay_separate():
    x = torch.ones(70, 40, device="meta")
    assert len(define(both, x).compile([x], target="cuda:sm_90")) == 2


@pytest.mark.parametrize("norm", [F.layer_norm, F.rms_norm])
def test_the_backward_pass_of_a_norm_reads_its_gradient_once_for_both(norm, monkeypatch, fresh):
    kernels, compile = [], CpuTarget.compile
    monkeypatch.setattr(
        CpuTarget, "compile", lambda self, *args: kernels.append(args[0]) or compile(self, *args)
    )

    def function(x, weight):
        return norm(x, x.shape[-1:], weight)

    fast = fuser.jit(function)
    for shape in [(4, 50, 96), (2, 3, 96)]:
        leaves = [torch.randn(s, requires_grad=True) for s in (shape, shape[-1:])]
        wide, gradient = [x.detach().double().requires_grad_() for x in leaves], torch.randn(shape)
        expected = torch.autograd.grad(function(*wide), wide, gradient.double())
        actual = torch.autograd.grad(fast(*leaves), leaves, gradient)
        assert_close(actual, [x.float() for x in expected])
    assert any(not kernel.is_flat for kernel in kernels)
    forward, *backward = (kernel for kernel in kernels if kernel.inner)
    assert forward.is_flat and not any(kernel.is_flat for kernel in backward)


def test_a_row_is_fetched_ahead_unless_its_address_comes_from_memory():
    x, picks = torch.randn(9, 40), torch.tensor([3, 1, 8])

    def fetches(program, *inputs):
        fd = define(program, *inputs)
        assert_like_eager(fd, program, *inputs)
        (kernel,) = fd.compile(inputs)
        return kernel.source.count("call void @llvm.prefetch")

    assert not fetches(lambda o, x: o.sum(x, 1), x)
    plain = fetches(lambda o, x: x - o.amax(x, 1, True), x)

    def picked(o, x, picks):
        rows = o.index_select(x, 0, picks)
        return rows - o.amax(rows, 1, True)

    assert 0 < fetches(picked, x, picks) < plain
