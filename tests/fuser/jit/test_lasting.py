"""What autograd keeps on a tensor from before a call, or until after it."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fuser


def turns_on(x):
    return [x.requires_grad_() * 2]


def turns_off(x):
    return [(x.requires_grad_(False) if x.is_leaf else x) * 2]


def detaches(x):
    return [x.detach_() * 2]


def hooks(x):
    if x.requires_grad:
        x.register_hook(lambda grad: grad * 5)
    return [x * 2]


def retains(x):
    y = x * 2
    if y.requires_grad:
        y.retain_grad()
    return [y, y * 3]


def asks(x):
    return [x * (2 if x.grad_fn is None else 3)]


def makes_a_leaf(x):
    leaf = (x * 2).detach().requires_grad_()
    return [leaf, leaf * x]


def makes_a_parameter(x):
    return [nn.Parameter(torch.ones(2))]


def observed(function, tracked, is_leaf):
    leaf = torch.ones(2, requires_grad=tracked)
    x = leaf if is_leaf else leaf * 3
    tensors = [x, *function(x)]
    if (loss := sum(tensors).sum()).requires_grad:
        loss.backward()
    grads = [t.grad if t.is_leaf or t.retains_grad else None for t in (leaf, *tensors)]
    return tensors, grads, [(t.requires_grad, type(t) is nn.Parameter) for t in tensors]


@pytest.mark.parametrize(
    "function",
    [turns_on, turns_off, detaches, hooks, retains, asks, makes_a_leaf, makes_a_parameter],
)
def test_the_caller_finds_autograd_as_eager_leaves_it(function):
    jitted = fuser.jit(function)
    for kind in ((False, True), (True, False), (True, True), (False, True)):
        assert_close(observed(jitted, *kind), observed(function, *kind))


def test_a_flag_that_is_already_set_costs_no_eager_call():
    freeze = fuser.jit(lambda x: x.requires_grad_(False) * 2)
    with torch.no_grad():
        before = fuser.stats().fallback_ops
        freeze(torch.ones(2))
        assert fuser.stats().fallback_ops == before
        freeze(x := torch.ones(2, requires_grad=True))
    assert not x.requires_grad


def test_a_version_is_the_real_tensors():
    x, versioned = torch.zeros(2), fuser.jit(lambda x: x + x._version)
    assert [versioned(x.add_(0))[0] for _ in range(2)] == [1, 2]


@pytest.mark.parametrize("transform", [torch.func.grad, torch.vmap])
def test_a_transform_inside_the_function_is_refused_by_name(transform):
    with pytest.raises(fuser.FuserError, match=r"(?s)torch\.func.*test_lasting\.py"):
        fuser.jit(lambda x: transform(torch.sum)(x))(torch.ones(2))
