"""`torch.use_deterministic_algorithms`, under which a GPU's scatters must not race."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fuser
from codegen.pipeline import lower_graph
from concretize.walk.walk import concretize

GPU = torch.device("cuda", 0)


def embedding_gradient(x, index, values):
    return torch.ops.aten.embedding_dense_backward(values, index, len(x), -1, False)


RACING = {
    "index_add": lambda x, index, values: x.index_add(0, index, values * 2),
    "index_put": lambda x, index, values: x.index_put((index - 3,), values, accumulate=True),
    "the last write": lambda x, index, values: x.index_copy(0, index, values),
    "along columns": lambda x, index, values: x.t().index_add(1, index, values.t()) + 1,
    "scatter_add": lambda x, index, values: x.scatter_add(
        0, index[:, None].expand_as(values), values
    ),
    "in place": lambda x, index, values: x[1:].index_add_(0, index.clamp(max=5), values),
    "an embedding's gradient": embedding_gradient,
}


def inputs(device, count=40):
    with torch.device(device):
        return torch.randn(7, 33), torch.randint(7, (count,)), torch.randn(count, 33)


def scatters(function, arguments, device):
    graph = fuser.jit(function).definition(*arguments)._graph
    launches = lower_graph(concretize(graph, arguments, device).graph).launches
    stores = [i.attr for launch in launches for i in launch.bound.kernel.body if i.op == "store"]
    return any(store.scattered for store in stores)


@pytest.mark.parametrize("name", RACING)
def test_no_gpu_kernel_scatters_while_the_setting_is_on(name, request):
    assert scatters(RACING[name], inputs("meta"), GPU)
    request.getfixturevalue("deterministic")
    assert not scatters(RACING[name], inputs("meta"), GPU)
    assert scatters(RACING[name], inputs("meta"), torch.device("cpu"))


def test_counting_needs_no_order(deterministic):
    arguments = [x.long() for x in inputs("meta")]
    assert scatters(RACING["index_add"], arguments, GPU)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "fuse", [fuser.jit, torch.compile(backend="fuser")], ids=["jit", "backend"]
)
@pytest.mark.parametrize("name", RACING)
def test_turning_the_setting_on_gives_the_same_bits_from_then_on(name, fuse, request):
    torch.compiler.reset()
    fused, (x, *rest) = fuse(RACING[name]), inputs(GPU, 20_000)
    fused(x.clone(), *rest)
    request.getfixturevalue("deterministic")
    first, *others = (fused(x.clone(), *rest) for _ in range(5))
    assert all(map(first.equal, others))
    exact = RACING[name](x.double(), rest[0], rest[1].double())
    eager = RACING[name](x.clone(), *rest)
    assert (first - exact).abs().max() <= 2 * (eager - exact).abs().max() + 1e-4


@pytest.mark.gpu
def test_the_report_names_the_setting(request):
    weight, tokens = torch.randn(9, 8, device=GPU).requires_grad_(), inputs(GPU)[1]
    fused = fuser.jit(lambda tokens, weight: F.embedding(tokens, weight).square().sum())
    (before,) = torch.autograd.grad(fused(tokens, weight), weight)
    request.getfixturevalue("deterministic")
    with fuser.watch() as report:
        assert_close(torch.autograd.grad(fused(tokens, weight), weight)[0], before)
    assert "torch.are_deterministic_algorithms_enabled()" in str(report)
