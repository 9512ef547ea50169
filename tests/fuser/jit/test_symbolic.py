"""What stays symbolic, and what becomes a guard."""

import itertools
import math

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import randn
from torch.testing import assert_close

import fuser


def window(x, a, b):
    return x[:, a:b].softmax(-1)


def test_a_sweep_of_shapes_and_bounds_makes_one_trace(like_eager, traces):
    sweep = itertools.product([(1, 1), (0, 4), (3, 0), (5, 7)], [-9, -2, 0, 3], [-1, 0, 4, 99])
    calls = list(sweep)
    like_eager(window, lambda: [(randn(shape), a, b) for shape, a, b in calls])
    assert traces() == 1


def test_each_rank_and_dtype_is_traced_once(like_eager, traces):
    kinds = [((2, 5), torch.float32), ((2, 5, 3), torch.float32), ((3, 4), torch.float64)]
    like_eager(window, lambda: [(randn(s, dtype=d), 1, 3) for s, d in kinds * 2])
    assert traces() == 3


def test_floats_are_symbolic_and_promote_unlike_ints(like_eager, traces):
    scales = [2, 2.0, 3, 0.5, True, numpy.float64(1.5)]
    like_eager(lambda x, s: x * s, lambda: [(torch.arange(5), s) for s in scales])
    assert traces() == 4


def test_arithmetic_on_sizes_is_symbolic(like_eager, traces):
    def function(x, k, t):
        rows, width = x.shape
        head = x[: (rows + 1) // 2, -k % width :] * width**-0.5 / (t + k**2)
        return head + torch.ones(1, head.size(1)) + torch.tensor([k, rows]).sum(), x.numel() * k

    like_eager(function, lambda: [(randn(n, n + 2), n - 2, n / 7) for n in (1, 4, 5)])
    assert traces() == 1


def test_a_power_may_have_a_modulus(like_eager):
    like_eager(lambda x, n: x * pow(n, 3, 5), lambda: [(randn(2), n) for n in (2, 4)])


LAYERS = {
    "linear": lambda x: F.linear(x, x[0], x[0, :, 0]),
    "matmul": lambda x: x @ x.transpose(1, 2),
    "flatten": lambda x: (x + 1).flatten(1),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[-1:]),
    "rms_norm": lambda x: F.rms_norm(x, x.shape[-1:], x[0, 0]),
    "normalize": lambda x: F.normalize(x, dim=1),
    "group_norm": lambda x: F.group_norm(torch.cat([x, x + 1] * 2, 1), 2),
    "activations": lambda x: [f(x * 3) for f in (F.elu, F.mish, F.hardswish, F.hardsigmoid)],
    "gates": lambda x: F.glu(torch.cat([x, F.logsigmoid(x)], 1), 1),
    "mse_loss": lambda x: F.mse_loss(x, x.flip(1) * 2),
    "heads": lambda x: F.scaled_dot_product_attention(*[x[None].transpose(1, 2) * 2] * 3),
    "narrow": lambda x: x.narrow(1, -1, 1) * 2,
    "keepdim": lambda x: x.sum(1, keepdim=True).squeeze(1),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    "convolution": lambda x: F.conv1d(x, x[:, :, :2], padding=1, stride=2),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_are_traced_once_even_at_size_one(name, like_eager, traces):
    like_eager(LAYERS[name], lambda: [(randn(s),) for s in [(1, 1, 1), (2, 3, 4), (3, 1, 5)]])
    assert traces() == 1
    assert fuser.stats().fallback_ops == 0


def test_attention_to_nothing_neither_broadcasts_nor_checks_sizes(like_eager, traces):
    def attend(query, key):
        return F.scaled_dot_product_attention(query, key, key)

    query = randn(1, 3, 4)
    like_eager(attend, lambda: [(query, randn(s)) for s in [(2, 5, 4), (1, 0, 4), (1, 2, 4)]])
    assert traces() == 1
    like_eager(attend, lambda: [(query, randn(2, 0, 4))])
    for key in (randn(1, 0, 2), randn(2, 1, 5, 0)):
        try:
            expected = attend(query, key)
        except RuntimeError:  # torch 2.11 does check them
            with pytest.raises(fuser.FuserError, match="inner sizes differ"):
                fuser.jit(attend)(query, key)
        else:
            assert_close(fuser.jit(attend)(query, key), expected)


GUARDED = {
    "axis": (lambda x, n: x.sum(n), 2),
    "branch": (lambda x, n: x + 1 if n > 0 else x * n, 2),
    "loop": (lambda x, n: sum((x * i for i in range(n)), x), 2),
    "subscript of a list": (lambda x, n: [x + 1, x * 2][n], 2),
    "key of a dict": (lambda x, n: {0: x + 1, 1: x * 2}[n], 2),
    "string": (lambda x, n: x * int(f"1{n}"), 2),
    "math": (lambda x, n: x * math.sqrt(n), 2),
    "numpy": (lambda x, n: x * numpy.arange(n + 1).sum(), 2),
    "size of a slice": (lambda x, n: x + 1 if x[n:].size(0) == 3 else x - 1, 2),
    "length": (lambda x, n: x * len(x[n:]), 2),
    "isinstance": (lambda x, n: x + n if isinstance(n, int) and torch.is_tensor(x) else x, 1),
}


@pytest.mark.parametrize("name", GUARDED)
def test_a_value_that_python_uses_is_guarded(name, like_eager, traces):
    function, count = GUARDED[name]
    like_eager(function, lambda: [(randn(3, 4), n) for n in (0, 1, 0, 1)])
    assert traces() == count


def test_a_branch_is_guarded_by_its_outcome(like_eager, traces):
    def function(x):
        return x[:4] * 2 if x.shape[0] > 4 else x + 1

    like_eager(function, lambda: [(randn(n),) for n in (2, 9, 3, 7, 4, 5)])
    assert traces() == 2


def test_layout_is_guarded_when_python_asks(like_eager):
    def function(x):
        return (x + 1) * ((x * 2).t().is_contiguous() + 2 * x.is_contiguous()), x[1:].stride(0)

    like_eager(function, lambda: [(randn(3, 4),), (randn(4, 3).t(),), (randn(3, 9)[:, :4],)])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x * x.numpy().max(),
        lambda x: x if torch.equal(x, -x) else -x,
        lambda x: x.as_strided((2,), (2,)),
    ],
)
def test_what_needs_data_is_an_error_that_names_the_line(function):
    with pytest.raises(fuser.FuserError, match=r"(?s)jit cannot.*test_symbolic.py:\d+  lambda x"):
        fuser.jit(function)(randn(4))


def test_a_later_call_raises_what_eager_does():
    jitted = fuser.jit(lambda x, i, step: x[i, ::step] * 2)
    x = randn(3, 4)
    jitted(x, 0, 1)
    with pytest.raises(IndexError):
        jitted(x, 3, 1)
    with pytest.raises(ValueError, match="step"):
        jitted(x, 0, -1)
    assert_close(jitted(x, -1, 2), x[-1, ::2] * 2)


INDEXED = {
    "mixed": lambda x, i: x[1, None, ..., ::2],
    "list": lambda x, i: x[[0, 2], :, [1, -1]],
    "tensor and int": lambda x, i: x[0, :, i],
    "two tensors": lambda x, i: x[:, i[:, None], i],
    "rank 0": lambda x, i: x[i[0], :, i],
    "bool": lambda x, i: x[True, 1:],
    "iteration": lambda x, i: [row * 2 for row in x],
    "chunk": lambda x, i: x.chunk(2, -1),
    "split": lambda x, i: x.split([1, x.size(1) - 1], 1),
}


@pytest.mark.parametrize("name", INDEXED)
def test_indexing(name, like_eager):
    like_eager(INDEXED[name], lambda: [(randn(3, n, n), torch.tensor([1, -1])) for n in (4, 5)])


def test_a_number_has_the_attributes_of_its_type(like_eager):
    like_eager(
        lambda x, n: x * n.real + n.imag + hasattr(n, "denominator") + hasattr(n, "shape"),
        lambda: [(randn(3), n) for n in (2, 5, 0.5)],
    )


def test_a_bound_that_is_no_int_is_named_with_its_line():
    jitted = fuser.jit(lambda x, a: x[a:])
    with pytest.raises(TypeError, match=r"must be an int, not float\.\n  test_symbolic"):
        jitted(randn(4), 1.5)
    with pytest.raises(fuser.FuserError, match=r"bound must hold an integer"):
        jitted(randn(4), torch.tensor(1.0))


@pytest.mark.parametrize(
    ("function", "good", "bad"),
    [
        (lambda x: x.unfold(0, 5, 1) + 0, torch.randn(9), torch.randn(4)),
        (lambda x: torch.nn.functional.one_hot(x, 5), torch.tensor([4, 0]), torch.tensor([5, 0])),
    ],
    ids=["unfold", "one_hot"],
)
def test_what_eager_refuses_is_refused(function, good, bad):
    jitted = fuser.jit(function)
    assert torch.equal(jitted(good), function(good))
    with pytest.raises(RuntimeError):
        function(bad)
    with pytest.raises(RuntimeError) as refusal:
        jitted(bad)
    assert isinstance(refusal.value, fuser.FuserError)
