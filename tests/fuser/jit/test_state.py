"""What a function reads besides its arguments is never frozen."""

import array
import collections
import contextvars
import dataclasses
import functools
import gc
import queue
import threading
import types
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.testing import assert_close
from torch.testing._utils import wrapper_set_seed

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


def test_a_traced_tensor_that_escapes_cannot_be_used():
    hidden = queue.SimpleQueue()
    with pytest.warns(UserWarning, match="uses `hidden`"):
        fuser.jit(lambda x: hidden.put(x + 1))(randn(3))
    with pytest.raises(fuser.FuserError, match="left behind"):
        hidden.get() + 1


def test_a_function_that_reads_its_own_counter_is_traced_each_time():
    step = 0

    @fuser.jit
    def function(x):
        nonlocal step
        step += 1
        return x * step

    with pytest.warns(UserWarning, match="changes `step`"):
        assert [function(torch.ones(())).item() for _ in range(3)] == [1, 2, 3]


def test_seeding_inside_is_an_error():
    def function(x):
        torch.manual_seed(0)
        return x + torch.rand_like(x)

    with pytest.raises(fuser.FuserError, match="manual_seed"):
        fuser.jit(function)(randn(3))


def test_seeding_inside_an_installed_package_is_an_error():
    with pytest.raises(fuser.FuserError, match="manual_seed"):
        fuser.jit(lambda x: wrapper_set_seed(torch.rand_like, x))(randn(3))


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


def _ten_times(module, values, *outputs):
    return (values[0] * 10,)


@pytest.mark.parametrize(
    "register",
    [
        nn.Module.register_full_backward_hook,
        nn.Module.register_full_backward_pre_hook,
        lambda _, hook: nn.modules.module.register_module_forward_pre_hook(hook),
        lambda _, hook: nn.modules.module.register_module_forward_hook(lambda m, x, y: y * 10),
        lambda _, hook: nn.modules.module.register_module_full_backward_pre_hook(hook),
    ],
)
def test_a_hook_is_seen_when_it_comes_and_when_it_goes(register):
    module, x = nn.ReLU(), torch.ones(2, requires_grad=True)
    jitted = fuser.jit(module)

    def gradient():
        return torch.autograd.grad(jitted(x).sum(), x)[0].tolist()

    assert gradient() == [1, 1]
    with register(module, _ten_times):
        assert gradient() == [10, 10]
    assert gradient() == [1, 1]


def test_a_weak_reference_is_followed():
    x, scale = randn(3), randn(3)
    reference = weakref.ref(scale)
    jitted = fuser.jit(lambda x: x if reference() is None else x * reference())
    assert_close(jitted(x), x * scale)
    del scale
    gc.collect()
    assert_close(jitted(x), x)


@torch.no_grad()
@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_recurrent_layers_which_hold_weak_references_to_their_weights(kind):
    layer = kind(4, 4)
    jitted = fuser.jit(layer)
    for x in (randn(2, 3, 4), randn(3, 1, 4)):
        assert_close(jitted(x), layer(x))


@pytest.mark.parametrize("make", [bytearray, functools.partial(array.array, "i")])
def test_a_change_to_an_array_is_seen(make):
    x, scales = randn(3), make([2])
    jitted = fuser.jit(lambda x: x * scales[0])
    jitted(x)
    scales[0] = 5
    assert_close(jitted(x), x * 5)


@pytest.mark.parametrize(
    ("window", "read"),
    [
        (types.MappingProxyType, lambda seen: seen["scale"]),
        (collections.ChainMap, lambda seen: seen["scale"]),
        (dict.values, lambda seen: sum(seen)),
        (dict.items, lambda seen: dict(seen)["scale"]),
        (lambda config: config.get, lambda seen: seen("scale")),
    ],
)
def test_a_change_is_seen_through_a_window_on_a_dict(window, read, traces):
    x, config = randn(3), {"scale": 2}
    seen = window(config)
    jitted = fuser.jit(lambda x: x * read(seen))
    for scale in (2, 2, 5):
        config["scale"] = scale
        assert_close(jitted(x), x * scale)
    assert traces() == 2


@pytest.mark.parametrize("make", [threading.local, lambda: randn(2), lambda: lambda: None])
def test_an_attribute_is_seen_whatever_holds_it(make, traces):
    x, holder = randn(3), make()
    jitted = fuser.jit(lambda x: x * holder.scale)
    for scale in (2, 2, 5):
        holder.scale = scale
        assert_close(jitted(x), x * scale)
    assert traces() == 2


def test_a_new_learning_rate_is_seen():
    x, optimizer = randn(3), torch.optim.SGD([nn.Parameter(randn(3))])
    jitted = fuser.jit(lambda x: x * optimizer.param_groups[0]["lr"])
    for rate in (1.0, 0.1):
        optimizer.param_groups[0]["lr"] = rate
        assert_close(jitted(x), x * rate)


def test_a_context_variable_is_seen(traces):
    x, scale = randn(3), contextvars.ContextVar("scale", default=2)
    jitted = fuser.jit(lambda x: x * scale.get())
    assert_close(jitted(x), x * 2)
    token = scale.set(5)
    assert_close(jitted(x), x * 5)
    scale.reset(token)
    assert_close(jitted(x), x * 2)
    assert traces() == 2


def test_a_parametrized_weight_is_computed_from_its_originals():
    x, layer = randn(2, 4), nn.utils.parametrizations.weight_norm(nn.Linear(4, 3))
    jitted, parameters = fuser.jit(layer), list(layer.parameters())
    for _ in range(2):
        assert_close(jitted(x), layer(x))
        assert_close(*(torch.autograd.grad(f(x).sum(), parameters) for f in (jitted, layer)))
        layer.parametrizations.weight.original0.data.mul_(2)
