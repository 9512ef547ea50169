"""What a function reads besides its arguments is never frozen."""

import dataclasses
import functools
import gc
import types
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.testing import assert_close

import fuser

TABLE = randn(4)
SCALE = 2


def scaled(x):
    return x * SCALE + TABLE[: x.shape[0]] / TABLE.shape[0]


def test_globals_are_read_on_each_call(monkeypatch, traces):
    x, jitted = randn(3), fuser.jit(lambda x: scaled(x) + 1)
    jitted(x)
    TABLE.mul_(2)
    assert_close(jitted(x), scaled(x) + 1)
    monkeypatch.setitem(globals(), "TABLE", randn(9))
    assert_close(jitted(x), scaled(x) + 1)
    assert traces() == 1
    monkeypatch.setitem(globals(), "SCALE", 3)
    assert_close(jitted(x), scaled(x) + 1)
    monkeypatch.setitem(globals(), "scaled", torch.neg)
    assert_close(jitted(x), 1 - x)


def test_closures_and_what_they_hold_are_followed():
    x, act, bias = randn(3), F.relu, randn(3)
    config = types.SimpleNamespace(steps=[1.0], options={"shift": 0.0})

    def function(x):
        return act(x + bias) * sum(config.steps) + config.options["shift"]

    jitted = fuser.jit(function)
    jitted(x)
    act = F.gelu
    assert_close(jitted(x), function(x))
    bias = randn(2, 3)
    assert_close(jitted(x), function(x))
    config.steps.append(2.0)
    assert_close(jitted(x), function(x))
    config.options["shift"] = 4.0
    assert_close(jitted(x), function(x))


class Block(nn.Module):
    gain = 1.0

    def __init__(self, width):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(width, width), nn.Dropout(0.5), nn.LayerNorm(width))
        self.register_buffer("calls", torch.zeros(()))

    @fuser.jit
    def forward(self, x):
        self.calls += 1
        return self.layers(x) * self.gain


@torch.no_grad()
def test_a_method_serves_every_instance(traces):
    for rows in (3, 5):
        block, x = Block(4).eval(), randn(rows, 4)
        assert_close(block(x), block.layers(x))
        assert block.calls == 1
    assert traces() == 1


@torch.no_grad()
def test_changes_to_a_module_are_noticed(monkeypatch):
    block, x = Block(3).eval(), randn(2, 3)
    changes = [
        lambda: setattr(block.layers[0], "weight", nn.Parameter(randn(3, 3))),
        lambda: setattr(block.layers[0], "bias", None),
        lambda: monkeypatch.setattr(Block, "gain", 2.0),
        lambda: setattr(block, "gain", 3.0),
        lambda: block.layers.append(nn.ReLU()),
        lambda: block.layers[0].register_forward_hook(lambda module, args, y: -y),
        block.train,
    ]
    block(x)
    for change in changes:
        change()
        torch.manual_seed(0)
        expected = block.layers(x) * block.gain
        torch.manual_seed(0)
        assert_close(block(x), expected)


@torch.no_grad()
def test_any_callable_will_do():
    x, linear = randn(2, 3), nn.Linear(3, 2)
    for function in (linear, linear.forward, torch.relu, functools.partial(torch.mul, other=x)):
        assert_close(fuser.jit(function)(x), function(x))


def test_a_fresh_closure_as_an_argument_does_not_retrace(traces):
    jitted = fuser.jit(lambda x, apply: apply(x))
    for _ in range(2):
        x, y = randn(2, 3)
        assert_close(jitted(x, lambda x: x + y), x + y)  # noqa: B023
    assert traces() == 1


def test_no_tensor_is_kept_alive():
    @dataclasses.dataclass
    class Holder:
        weight: torch.Tensor

    jitted = fuser.jit(lambda x, holder: x * holder.weight)
    gc.disable()
    try:
        x, holder = randn(3), Holder(randn(3))
        references = [weakref.ref(item) for item in (x, holder, holder.weight, jitted(x, holder))]
        del x, holder
        assert [reference() for reference in references] == [None] * 4
    finally:
        gc.enable()


def test_a_tensor_of_unknown_origin_is_an_error():
    tensors = iter([randn(3)])
    with pytest.raises(fuser.FuserError, match="Pass it as an argument"):
        fuser.jit(lambda x: x + next(tensors))(randn(3))


def test_keeping_a_traced_tensor_is_an_error():
    state = types.SimpleNamespace(total=randn(3))

    def accumulate(x):
        state.total = state.total + x

    with pytest.raises(fuser.FuserError, match=r"assigns to `state.total`"):
        fuser.jit(accumulate)(randn(3))
    with pytest.raises(fuser.FuserError, match="left behind"):
        state.total + 1
    with pytest.raises(fuser.FuserError, match="changes its argument `items`"):
        fuser.jit(lambda items: items.append(items[0] + 1))([randn(3)])


def test_a_function_that_reads_its_own_counter_is_traced_each_time():
    step = 0

    @fuser.jit
    def function(x):
        nonlocal step
        step += 1
        return x * step

    with pytest.warns(UserWarning, match="changes `step`"):
        assert [function(torch.ones(())).item() for _ in range(3)] == [1, 2, 3]


def test_a_log_that_is_only_written_does_not_retrace():
    log = []

    @fuser.jit
    def function(x):
        log.append(x.ndim)
        return x + 1

    for shape in [(2,), (2, 2)] * 2:
        function(randn(shape))
    assert log == [1, 2]


def test_seeding_inside_is_an_error():
    def function(x):
        torch.manual_seed(0)
        return x + torch.rand_like(x)

    with pytest.raises(fuser.FuserError, match="manual_seed"):
        fuser.jit(function)(randn(3))


def test_settings_are_part_of_the_trace():
    def function(a, b):
        return a @ b + torch.ones(1)

    jitted, a = fuser.jit(function), randn(3, 3)
    jitted(a, a)
    with torch.autocast("cpu"):
        assert_close(fuser.jit(lambda a: a @ a)(a), a @ a)
        assert_close(jitted(a, a), function(a, a))
    torch.set_default_dtype(torch.float64)
    try:
        assert_close(jitted(a, a), function(a, a))
    finally:
        torch.set_default_dtype(torch.float32)
    with torch.inference_mode():
        assert_close(fuser.jit(function)(a, a), function(a, a))
