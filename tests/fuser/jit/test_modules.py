"""`jit` of a module is a module."""

import copy
import functools
import inspect
import io
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fuser
from tests.fuser.jit.scenarios import like_eager

X = torch.tensor([[-1.0, 2.0], [0.5, 3.0]])
REGISTRY = []


class Net(nn.Module):
    def __init_subclass__(cls):
        REGISTRY.append(cls)

    def __init__(self):
        super().__init__()
        self.head, self.norm, self.scale = nn.Linear(2, 2), nn.BatchNorm1d(2), 2

    def forward(self, x, shift=0.0):
        return self.norm(self.head(x)) * self.scale + shift

    def predict(self, x):
        return self(x).argmax(-1)

    def train(self, mode=True):
        self.scale = 2 if mode else 3
        return super().train(mode)

    def get_extra_state(self):
        return self.scale

    def set_extra_state(self, scale):
        self.scale = scale


def saved_and_loaded(module):
    file = io.BytesIO()
    torch.save(module, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


def with_forward(make):
    def compile_forward(module):
        module.forward = fuser.jit(make(module.forward))
        return module

    return compile_forward


def test_it_looks_like_the_original():
    module = Net()
    jitted = fuser.jit(module)
    assert isinstance(jitted, Net) and jitted.__wrapped__ is module and not REGISTRY
    assert repr(jitted) == repr(module) and fuser.jit(jitted) is jitted
    assert inspect.signature(jitted.forward) == inspect.signature(module.forward)
    assert dict(jitted.named_parameters()) == dict(module.named_parameters())
    assert jitted.eval() is jitted and jitted.to(torch.float64) is jitted
    assert (module.training, module.scale, module.head.weight.dtype) == (False, 3, torch.float64)
    with pytest.raises(AttributeError, match="'Net' object has no attribute 'missing'"):
        jitted.missing  # noqa: B018


@like_eager(traces=2)
def test_it_trains_saves_and_loads_as_a_child(fast):
    parent = nn.Sequential(fast(Net()), nn.Tanh())
    optimizer = torch.optim.SGD(parent.parameters(), lr=0.1)
    for _ in range(2):
        parent(X)[0].sum().backward()
        optimizer.step()
    yield list(parent.state_dict()), parent.state_dict(), [n for n, _ in parent.named_modules()]
    parent.load_state_dict(nn.Sequential(Net(), nn.Tanh()).state_dict(), assign=True)
    yield parent.eval()(X), parent[0].predict(X)


@pytest.mark.parametrize(
    "compile_it", [fuser.jit, with_forward(lambda f: f), with_forward(functools.partial)]
)
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), saved_and_loaded]
)
@torch.no_grad()
def test_a_copy_is_compiled_and_has_its_own_weights(compile_it, duplicate, traces):
    module = compile_it(nn.Linear(2, 2))
    expected = module(X)
    other = duplicate(module)
    other.weight.zero_()
    assert_close(other(X), other.bias.expand(2, 2))
    assert_close(module(X), expected)
    assert traces() == 2


@like_eager(traces=3)
def test_changes_through_either_name_are_seen(fast):
    module = nn.Linear(2, 2).requires_grad_(False)
    jitted = fast(module)
    jitted.bias = None
    yield jitted(X), module.bias
    module.register_forward_hook(lambda module, args, y: -y)
    yield jitted(X)
    nn.utils.parametrize.register_parametrization(jitted, "weight", nn.Tanh())
    yield jitted(X), module(X), jitted.weight


@like_eager(traces=2)
def test_a_container_and_its_forward(fast):
    layers = fast(nn.Sequential(nn.Tanh(), nn.ReLU(), nn.Sigmoid()))
    yield len(layers), layers[:2](X), layers(X), layers.forward(X), [repr(x) for x in layers]


@pytest.mark.parametrize("compile_it", [fuser.jit, with_forward(lambda f: f)])
@torch.no_grad()
def test_inside_another_compiler_it_is_inlined(compile_it, traces):
    module = Net().eval()
    reference, parent = copy.deepcopy(module), nn.Sequential(compile_it(module))
    outers = fuser.jit(parent), torch.compile(parent, backend="eager", fullgraph=True)
    for module.scale in (2, 5):
        reference.scale = module.scale
        assert_close([outer(X) for outer in outers], [reference(X)] * 2)
    assert traces() == 2


@torch.no_grad()
@pytest.mark.parametrize("pick", [lambda module: module, lambda module: module.forward])
def test_it_has_a_definition_and_warms_up(pick):
    module = nn.Tanh()
    jitted = fuser.jit(pick(module))
    assert_close(jitted.definition(X).execute([X]), [module(X)])
    fuser.warm_up(jitted, fuser.TensorSpec([fuser.Range(2, 4), 2]))
    with fuser.no_recompiles():
        assert_close(jitted(X), jitted.__wrapped__(X))
