"""After a few calls a model's checks are one comparison of memory. It must miss nothing."""

import gc
import sys
import weakref

import pytest
import torch
from torch import nn

import fuser
from codegen.host import runtime
from codegen.host.measures import GROUP, remembering
from fuser.tracing.shortcut import Shortcut

pytestmark = pytest.mark.skipif(sys.version_info >= (3, 13), reason="dicts have no version")
GAIN, UNRELATED = 1.0, 0


class Slotted:
    __slots__ = ("shift",)


def scaler(factor):
    def scale(x, power=1.0):
        return x * factor * power

    return scale


class Block(nn.Module):
    bias = 0.0

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(4, 4) + 0.5)
        self.steps, self.options, self.pair = [0.5, 0.25], {"a": 0.5}, (scaler(1.0), 0.125)
        self.slotted = Slotted()
        self.slotted.shift = 0.0

    def forward(self, x):
        extra = sum(self.steps) + sum(self.options.values()) + getattr(self, "late", 0.0)
        scale, last = self.pair
        x = scale(x * self.weight * GAIN)
        return x + (extra + last + self.bias + self.slotted.shift + self.training)


class Doubling(Block):
    def forward(self, x):
        return x * 2


def model_of(count=3):
    return nn.Sequential(*(Block() for _ in range(count))).requires_grad_(False)


@pytest.fixture
def full_checks(monkeypatch):
    """Counts the calls that have passed the checks one by one."""
    calls, learn = [], Shortcut.learn
    monkeypatch.setattr(Shortcut, "learn", lambda *given: (calls.append(None), learn(*given)))
    return calls.__len__


def settle(call, full_checks):
    for _ in range(12):
        call()
    before = full_checks()
    call()
    assert full_checks() == before > 0


CHANGES = {
    "attribute": lambda b, patch: setattr(b, "late", 3.0),
    "mode": lambda b, patch: b.eval(),
    "weight": lambda b, patch: setattr(b, "weight", nn.Parameter(torch.rand(4, 4), False)),
    "item": lambda b, patch: b.steps.__setitem__(1, 7.0),
    "length": lambda b, patch: b.steps.append(7.0),
    "entry": lambda b, patch: b.options.update(b=2.0),
    "tuple": lambda b, patch: setattr(b, "pair", (b.pair[0], 4.0)),
    "slot": lambda b, patch: setattr(b.slotted, "shift", 2.0),
    "cell": lambda b, patch: setattr(b.pair[0].__closure__[0], "cell_contents", 3.0),
    "default": lambda b, patch: setattr(b.pair[0], "__defaults__", (2.0,)),
    "code": lambda b, patch: patch.setattr(Block.forward, "__code__", Doubling.forward.__code__),
    "class": lambda b, patch: setattr(b, "__class__", Doubling),
    "class attribute": lambda b, patch: patch.setattr(Block, "bias", 5.0),
    "global": lambda b, patch: patch.setitem(globals(), "GAIN", 2.0),
    "hook": lambda b, patch: b.register_forward_hook(lambda module, args, y: -y),
    "namespace": lambda b, patch: setattr(b, "__dict__", vars(Block().requires_grad_(False))),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_seen(change, full_checks, monkeypatch):
    model, x = model_of(), torch.randn(4, 4)
    fast = fuser.jit(model)
    settle(lambda: fast(x), full_checks)
    before = model(x)
    CHANGES[change](model[1], monkeypatch)
    assert not torch.allclose(model(x), before)
    torch.testing.assert_close(fast(x), model(x))


def test_what_changes_on_every_call_is_left_out(full_checks, monkeypatch, traces):
    model, x = model_of(), torch.randn(4, 4)
    fast = fuser.jit(model)

    def call():
        monkeypatch.setitem(globals(), "UNRELATED", UNRELATED + 1)
        model[0].weight = nn.Parameter(torch.rand(4, 4), False)
        torch.testing.assert_close(fast(x), model(x))

    settle(call, full_checks)
    assert traces() == 1
    monkeypatch.setitem(globals(), "GAIN", 2.0)
    call()


def test_another_model_is_told_apart_and_none_is_kept_alive(full_checks):
    run, x = fuser.jit(lambda model, x: model(x)), torch.randn(4, 4)
    for _ in range(2):
        models = [model_of()]
        settle(lambda: torch.testing.assert_close(run(models[0], x), models[0](x)), full_checks)  # noqa: B023
        weight = weakref.ref(models.pop()[0].weight)
        gc.collect()
        assert weight() is None


@pytest.mark.parametrize(
    "change",
    [lambda w: w * 2, lambda w: w.T, lambda w: w[:1], lambda w: w.double()],
    ids=["memory", "strides", "shape", "dtype"],
)
def test_many_weights_are_checked_in_one_call_which_sees_changes(change, monkeypatch):
    measured = []

    def counting(measure, matcher):
        return remembering(lambda *xs: (measured.append(len(xs)), measure(*xs))[1], matcher)

    monkeypatch.setattr(runtime, "remembering", counting)
    model, x = model_of(GROUP), torch.randn(4, 4)
    fast = fuser.jit(model)
    for _ in range(8):
        fast(x)
    assert measured.count(GROUP) == 1
    model[5].weight.data = change(model[5].weight.data)
    torch.testing.assert_close(fast(x), model(x))
