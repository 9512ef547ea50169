import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fuser


def gradients(function, *arguments, parameters=()):
    """The results, the inputs afterwards, and the gradients of a fixed weighting of both."""
    floats = [isinstance(x, torch.Tensor) and x.is_floating_point() for x in arguments]
    leaves = [x.detach().requires_grad_() for x, wanted in zip(arguments, floats) if wanted]
    copies = (leaf.clone() for leaf in leaves)
    given = [next(copies) if wanted else x for x, wanted in zip(arguments, floats)]
    torch.manual_seed(0)
    results = torch.utils._pytree.tree_leaves(function(*given))
    outputs = [x for x in (*results, *given) if getattr(x, "requires_grad", False)]
    weights = [randn(x.shape, dtype=x.dtype) for x in outputs]
    return results, given, torch.autograd.grad(outputs, [*leaves, *parameters], weights)


def double(*shape):
    return randn(shape, dtype=torch.float64)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -grad


def writes_an_intermediate(x, w, a):
    y = x * w
    y[:, a:] = x[:, a:].sin()
    y[0] *= 2
    return y


def writes_an_input(x, w, a):
    x[:, a:] += w[a:].exp()
    return x.sum(0)


FUNCTIONS = {
    "window": lambda x, w, a: (x[:, a:-1] * w[a:-1]).softmax(-1),
    "layer_norm": lambda x, w, a: F.layer_norm(F.gelu(x), w.shape, w) * a,
    "cross_entropy": lambda x, w, a: F.cross_entropy(x * w, x.argmax(1)),
    "matmul": lambda x, w, a: ((x * w) @ x.t()).tanh().t().contiguous(),
    "cat and pad": lambda x, w, a: torch.cat([F.pad(x, (a, 1)), x * w], 1).reshape(-1),
    "index": lambda x, w, a: x[:, x.argmax(1)] * w[0],
    "ties": lambda x, w, a: (x.round().clamp(min=0), x.round().amax(1), F.normalize(x * 0 * w)),
    "detached": lambda x, w, a: (x.detach() * w + Reversed.apply(x), x > 0, x.size(0)),
    "a view": lambda x, w, a: (x[:, a:], w),
    "an intermediate": writes_an_intermediate,
    "an input": writes_an_input,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradients_are_fused_and_serve_every_shape(name, traces):
    function, jitted = FUNCTIONS[name], fuser.jit(FUNCTIONS[name])
    for rows, width, a in [(3, 6, 1), (5, 9, 2), (4, 7, 3)]:
        arguments = double(rows, width), double(width), a
        assert_close(gradients(jitted, *arguments), gradients(function, *arguments))
    assert (traces(), fuser.stats().fallback_ops) == (1, 0)


def test_new_shapes_compile_nothing():
    jitted = fuser.jit(FUNCTIONS["window"])
    gradients(jitted, double(3, 8), double(8), 1)
    compiled = fuser.stats().kernels_compiled
    gradients(jitted, double(4, 9), double(9), 2)
    assert fuser.stats().kernels_compiled == compiled


def test_a_size_of_one_may_broadcast():
    jitted = fuser.jit(torch.mul)
    for left, right in [((3, 4), (3, 4)), ((3, 1), (3, 4)), ((1, 1), (1, 1)), ((0, 4), (1, 4))]:
        arguments = double(*left), double(*right)
        assert_close(gradients(jitted, *arguments), gradients(torch.mul, *arguments))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.scaled_dot_product_attention(x, x * 2, x.mT.contiguous().mT, is_causal=True),
        lambda x: F.conv2d(x, x[:, :, :2, :2]).relu(),
        lambda x: F.pixel_shuffle(torch.cat([x] * 4, 1), 2),
        lambda x: F.rrelu(x, training=True),
        lambda x: F.dropout(x, 0.5).sort().values,
    ],
)
def test_gradients_flow_through_calls_to_aten(function):
    jitted = fuser.jit(function)
    for x in (double(2, 3, 4, 5), double(3, 2, 5, 4)):
        assert_close(gradients(jitted, x), gradients(function, x))


def test_parameters_that_are_closed_over_get_gradients(traces):
    model = nn.Sequential(nn.Linear(4, 6), nn.SiLU(), nn.Linear(6, 2)).double()
    twin, jitted = copy.deepcopy(model), fuser.jit(lambda x: model(x).square().mean())
    for rows in (3, 5):
        x = double(2, rows, 4)
        jitted(x).backward()
        twin(x).square().mean().backward()
        assert_close([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])
    assert traces() == 1
    with torch.no_grad():
        assert not jitted(x).requires_grad
    model.requires_grad_(False)
    assert not jitted(x).requires_grad


def test_a_custom_function_may_take_a_parameter_that_is_closed_over():
    weight = randn(3, requires_grad=True)
    fuser.jit(lambda x: (Reversed.apply(weight) * 3 + weight) * x)(torch.ones(3)).sum().backward()
    assert_close(weight.grad, torch.full((3,), -2.0))


def test_a_result_may_be_written_in_place():
    x = randn(2, 3, requires_grad=True)
    fuser.jit(lambda x: (x * 2).t())(x).mul_(3).sum().backward()
    assert_close(x.grad, torch.full((2, 3), 6.0))


def test_a_parameter_may_be_updated_without_grad():
    @fuser.jit
    def step(weight, change):
        with torch.no_grad():
            weight -= change

    weight = torch.ones(3, requires_grad=True)
    step(weight, torch.ones(3))
    assert_close(weight, torch.zeros(3))


def test_the_first_call_may_be_under_checkpointing():
    jitted, x = fuser.jit(FUNCTIONS["matmul"]), double(3, 4)

    def checkpointed(*arguments):
        return checkpoint(jitted, *arguments, use_reentrant=False)

    assert_close(gradients(checkpointed, x, x[0], 1), gradients(jitted.__wrapped__, x, x[0], 1))


@pytest.mark.parametrize(
    "function",
    [
        lambda table, index: F.embedding(index, table, sparse=True),
        lambda table, index: table.gather(0, index[:, None], sparse_grad=True),
    ],
    ids=["embedding", "gather"],
)
def test_a_sparse_gradient_is_eagers(function):
    table, index = randn(4, 2, requires_grad=True), torch.tensor([1, 3, 1])
    actual, expected = (
        torch.autograd.grad(run(table, index).sum(), table)[0]
        for run in (fuser.jit(function), function)
    )
    assert actual.is_sparse
    assert_close(actual.to_dense(), expected.to_dense())


@pytest.mark.parametrize("watch", [torch.Tensor.retain_grad, lambda h: h.register_hook(torch.neg)])
def test_a_hook_that_would_miss_a_gradient_between_outputs_is_an_error(watch):
    def function(x):
        first, second = x.sin().unbind()
        return first * 1, (hidden := second * 1), (hidden * hidden).sum()

    def gradient(run, watched, used):
        x = torch.ones(2, 3, requires_grad=True)
        outputs = run(x)
        watch(outputs[watched])
        sum(outputs[n].sum() for n in used).backward()
        return x.grad

    fast = fuser.jit(function)
    for watched, used in ((0, (0, 2)), (1, (0, 1)), (2, (1, 2))):
        assert_close(gradient(fast, watched, used), gradient(function, watched, used))
    with pytest.raises(fuser.FuserError, match="from its output 1"):
        gradient(fast, 1, (1, 2))


def test_a_second_derivative_is_an_error():
    x = randn(3, requires_grad=True)
    with pytest.raises(fuser.FuserError, match="__wrapped__"):
        torch.autograd.grad(fuser.jit(torch.sin)(x).sum(), x, create_graph=True)


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.var(1, correction=0),
        lambda x: F.scaled_dot_product_attention(x, x, torch.ones(x.shape[0], 2)),
    ],
)
def test_a_formula_of_torchs_may_divide_by_a_size_of_zero(function, like_eager):
    shapes = [(3, 2), (0, 0), (3, 0)]
    like_eager(function, lambda: [(torch.randn(s, requires_grad=True),) for s in shapes])
