"""What a function does to Python's state, each call does."""

import collections
import contextlib
import contextvars
import dataclasses
import functools
import heapq
import time
import types

import numpy
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fuser
from tests.fuser.jit.scenarios import like_eager

X = torch.tensor([-1.0, 2.0])
CALLS = 0
Namespace = types.SimpleNamespace


@like_eager(traces=1)
def test_a_wrapper_that_logs_latencies(fast):
    latencies, recent = [], collections.deque(maxlen=2)

    def timed(function):
        @functools.wraps(function)
        def wrapper(*args):
            start = time.perf_counter()
            result = function(*args)
            latencies.append(time.perf_counter() - start)
            recent.append(args[0].shape[0])
            return result

        return wrapper

    run = fast(timed(torch.relu))
    yield [run(torch.ones(n)) for n in (2, 3, 4)], len(latencies), list(recent)


@like_eager(traces=1)
def test_counters_that_are_only_updated(fast):
    global CALLS
    CALLS, total, cell, table = 0, 0.0, [0, 0], collections.Counter(rows=0)

    class Counted(nn.Module):
        everyone = 0

        def forward(self, x, weight):
            global CALLS
            nonlocal total
            CALLS += 1
            total += weight
            cell[0] -= 2
            cell[-1] += 5
            table["rows"] += x.shape[0]
            self.calls += 1
            self.calls *= 2
            Counted.everyone += 1
            return x + 1

    module = Counted()
    module.calls = 0
    run = fast(module.forward)
    for n in (2, 3, 5):
        yield run(torch.ones(n), n / 2)
        yield CALLS, total, cell, table["rows"], module.calls, Counted.everyone


@pytest.mark.filterwarnings("ignore:a jit function changes")
@like_eager(traces=3)
def test_a_counter_that_is_read(fast):
    state = {"step": 0}

    @fast
    def scaled(x):
        state["step"] += 1
        return x * state["step"]

    yield [scaled(X) for _ in range(3)], state["step"]


@like_eager(traces=2)
def test_a_flag_that_flips(fast):
    state = Namespace(odd=False)

    @fast
    def run(x):
        state.odd = not state.odd
        return x * state.odd

    yield [(run(X), state.odd) for _ in range(5)]


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda: [3, 1, 2, 4], list.pop),
        (lambda: [3, 1, 2], list.reverse),
        (lambda: [3, 1, 2], lambda items: items.insert(0, len(items))),
        (lambda: [3, 1, 2], lambda items: items.append(items[-1] + 1)),
        (lambda: [3, 1, 2], lambda items: (items.append(5), items[-1], len(items))[2]),
        (lambda: [3, 1, 2], lambda items: (items.clear(), items.append(1))[0]),
        (lambda: [3, 1, 2], lambda items: items.extend(n for n in range(2))),
        (lambda: [3, 1, 2], lambda items: items.__setitem__(-1, items[0] + items[2])),
        (lambda: [3, 1, 2], lambda items: items.__setitem__(slice(1), [7, 8])),
        (lambda: [1, 2, 3], lambda items: heapq.heappushpop(items, 9)),
        (lambda: [], lambda items: len(list(map(items.append, range(2))))),
        (lambda: collections.deque([1, 2, 3]), lambda items: items.rotate() or items[0]),
        (lambda: {1}, lambda items: (2 in items, items.add(2))[0]),
        (lambda: {1}, lambda items: items.update([len(items) + 1])),
        (lambda: {"a": 1, "b": 2}, lambda table: table.pop("a", 5)),
        (lambda: {"a": 1, "b": 2}, lambda table: table.__setitem__("a", table.pop("a"))),
        (lambda: {"a": 1}, lambda table: (len(table), table.setdefault("b", 2))[0]),
        (lambda: {"a": 1}, lambda table: table.update({"c": 1}, d=2)),
        (lambda: {}, lambda table: table.setdefault("seen", []).append(1)),
        (lambda: collections.defaultdict(list), lambda table: table["seen"].append(1)),
        (lambda: collections.Counter(), lambda table: table.update("aab")),
        (lambda: collections.OrderedDict(a=1, b=2), lambda t: t.move_to_end(next(iter(t)))),
        (lambda: collections.UserList([1]), lambda items: items.append(2)),
    ],
)
@pytest.mark.filterwarnings("ignore:a jit function changes")
@pytest.mark.parametrize("passed", [False, True])
def test_a_container_is_changed_as_in_eager(make, change, passed):
    ours, eagers = make(), make()
    passing, holding = (lambda x, c: x * (change(c) or 1)), (lambda x: x * (change(ours) or 1))
    jitted = fuser.jit(passing if passed else holding)
    for _ in range(3):
        assert_close(jitted(X, ours) if passed else jitted(X), passing(X, eagers))
        assert repr(ours) == repr(eagers)


@dataclasses.dataclass(slots=True)
class Layer:
    keys: torch.Tensor


class Cache:
    def __init__(self):
        self.layers = []

    def update(self, keys):
        if not self.layers:
            self.layers.append(Layer(keys))
        else:
            self.layers[0].keys = torch.cat([self.layers[0].keys, keys])
        return self.layers[0].keys


@like_eager(traces=2)
def test_a_cache_object_grows(fast):
    @fast
    def step(x, cache=None):
        cache = cache or Cache()
        return cache.update(x * 2).sum(), cache

    total, cache = step(X)
    for n in (1, 3, 2):
        total, same = step(torch.ones(n), cache)
        yield total, same is cache, cache.layers[0].keys


@like_eager(traces=2)
def test_a_table_is_filled_on_first_use(fast):
    tables = {}

    @fast
    def shifted(x):
        if "steps" not in tables:
            tables["steps"] = torch.arange(2)
        return x + tables["steps"]

    yield [shifted(X) for _ in range(3)], tables


@like_eager(traces=2)
def test_a_module_keeps_tensors_and_their_gradients_flow(fast):
    class Tracking(nn.Linear):
        @functools.cached_property
        def mask(self):
            return torch.ones(2).cumsum(0)

        def forward(self, x):
            y = super().forward(x) * self.mask
            self.average = 0.9 * self.average + 0.1 * y.detach()
            self.penalty = y.square().sum()
            return y

    module = Tracking(2, 2)
    module.register_buffer("average", torch.zeros(2))
    run = fast(module.forward)
    for _ in range(3):
        yield torch.autograd.grad(run(X).sum() + module.penalty, module.weight), module.state_dict()


@like_eager(traces=1)
def test_a_hook_collects_activations(fast):
    seen, model = [], nn.Sequential(nn.Tanh(), nn.ReLU())
    model[0].register_forward_hook(lambda module, args, y: seen.append(y))
    run = fast(model)
    yield run(X), run(-X), seen


@like_eager(traces=1)
def test_what_is_stored_and_returned_is_one_object(fast):
    state = Namespace(a=X, b=-X)

    @fast
    def run(x):
        state.a, state.b = state.b, state.a
        state.last = [x + 1]
        state.given, x.tag, state.last[0].tag = x, "in", "out"
        return state.last

    for x in (X + 1, X + 2):
        yield run(x) is state.last, state.given is x, x.tag, state.last[0].tag, vars(state)


@like_eager(traces=2)
def test_a_write_shows_through_another_name(fast):
    @fast
    def run(x, a, b):
        a.scale = 5
        return x * b.scale

    yield run(X, Namespace(scale=2), Namespace(scale=2))
    one = Namespace(scale=2)
    yield run(X, one, one)


def test_a_list_that_is_passed_twice_and_changed_is_refused():
    jitted, items = fuser.jit(lambda a, b: a.append(1) or X * len(b)), []
    assert_close(jitted([], []), X * 0)
    with pytest.raises(fuser.FuserError, match="changes `a` when it is also given as `b`"):
        jitted(items, items)


@like_eager(traces=1)
def test_a_change_that_is_put_back(fast):
    config, scale = Namespace(scale=2), contextvars.ContextVar("scale", default=1)

    @contextlib.contextmanager
    def doubled():
        before, config.scale, token = config.scale, config.scale * 2, scale.set(3)
        yield
        config.scale = before
        scale.reset(token)

    @fast
    def run(x):
        with doubled():
            return x * config.scale * scale.get()

    yield run(X), run(X), config.scale


def test_tracing_alone_changes_nothing():
    state = Namespace(last=X, log=[], table={"a": 1, "b": 2})

    def function(x, fails):
        state.last = state.new = x + 1
        state.log.append(x)
        del state.table["a"]
        return x.numpy() if fails else x * 2

    jitted, before = fuser.jit(function), repr(state)
    jitted.definition(X, False)
    fuser.warm_up(jitted, fuser.TensorSpec([2]), False)
    with pytest.raises(fuser.FuserError, match="numpy"):
        jitted(X, True)
    assert repr(state) == before


@like_eager(traces=2)
def test_the_writes_before_the_functions_own_error_are_made(fast):
    state, total = Namespace(calls=0, log=[]), torch.zeros(2)

    def function(x, items, n):
        state.calls += 1
        state.log.append(x * 2)
        items.append(n)
        total.add_(x + torch.rand(2))
        if n < 0:
            raise KeyError(n)
        return x * n

    run, items = fast(function), []
    torch.manual_seed(0)
    yield run(X, items, 1)
    with pytest.raises(KeyError, match="-1"):
        run(X, items, -1)
    yield run(X, items, 2)
    yield from (state.calls, torch.stack(state.log), items, total, torch.rand(2))


@pytest.mark.parametrize("fail", [lambda x: x[5], lambda x: x.numpy()], ids=["running", "tracing"])
def test_an_error_of_fusers_says_that_nothing_was_assigned(fail):
    state = Namespace(calls=0)

    def function(x):
        state.calls += 1
        return fail(x)

    with pytest.raises(fuser.FuserError, match=r"none of this call's assignments.*state\.calls"):
        fuser.jit(function)(X)
    assert state.calls == 0


def test_leaving_a_setting_changed_is_refused():
    with torch.enable_grad(), pytest.raises(fuser.FuserError, match="grad mode changed"):
        fuser.jit(lambda x: torch.set_grad_enabled(False) and x + 1)(X)


def test_a_write_that_cannot_be_made_again_is_traced_on_every_call():
    counts, state = numpy.zeros(1), Namespace()

    def counting(x):
        counts[0] += 1
        return x * float(counts[0])

    def binding(x):
        state.callback = lambda: 7
        return x + 1

    jitted = fuser.jit(counting)
    with pytest.warns(UserWarning, match="writes to `counts`"):
        assert_close([jitted(X), jitted(X)], [X, X * 2])
    with pytest.warns(UserWarning, match="assigns a new function to `state.callback`"):
        fuser.jit(binding)(X)
    assert state.callback() == 7


def test_a_tensor_in_what_cannot_be_made_again_is_refused():
    state = Namespace()
    with pytest.raises(fuser.FuserError, match=r"assigns a new function to `state\.get`"):
        fuser.jit(lambda x: setattr(state, "get", lambda: x))(X)
    assert not vars(state)


def test_a_backward_pass_that_keeps_a_gradient_is_refused():
    grads = []

    def function(x):
        y = x * 2
        y.register_hook(lambda grad: grads.append(grad))
        return y.sum()

    with pytest.raises(fuser.FuserError, match="backward pass that assigns to `grads`"):
        fuser.jit(function)(X.clone().requires_grad_())
    assert not grads
