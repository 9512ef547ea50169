import itertools
import math
from collections import OrderedDict, deque, namedtuple
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

import fuser
from fuser import Range, TensorSpec
from fuser.tracing import function


@pytest.fixture(params=["jit", "compile"])
def compiled(request, fresh):
    if request.param == "jit":
        return fuser.jit
    torch.compiler.reset()
    return lambda model: torch.compile(model, backend="fuser")


@pytest.fixture
def dynamo(fresh):
    torch.compiler.reset()


def window(x, a, b):
    return x[:, a:b].softmax(-1)


def assert_warm(model, eager, calls):
    before = fuser.stats()
    with fuser.no_recompiles():
        for arguments in calls:
            assert_close(model(*arguments), eager(*arguments))
    assert fuser.stats() == before


def test_a_moving_window(compiled):
    model, n = compiled(window), Range(1, 4096)
    fuser.warm_up(model, TensorSpec([8, n], torch.float32), Range(-64, 64), n)
    sizes, starts = (1, 2, 3, 8, 63, 64, 65, 4096), (-64, -8, -3, -2, -1, 0, 1, 2, 7, 62, 63, 64)
    assert_warm(model, window, [(torch.randn(8, n), a, n) for n in sizes for a in starts])


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(10, 8)
        self.position = torch.nn.Parameter(torch.randn(70, 8))
        self.mix = torch.nn.Linear(8, 8)

    def forward(self, tokens):
        batch, length = tokens.shape
        x = self.embedding(tokens) + self.position[:length]
        heads = self.mix(x).view(batch, length, 2, 4).transpose(1, 2)
        mixed = torch.nn.functional.scaled_dot_product_attention(
            heads, heads, heads, is_causal=True
        )
        return x + mixed.transpose(1, 2).reshape(batch, length, 8)


@torch.no_grad()
def test_a_model_over_batches_and_lengths_from_one(compiled):
    eager = Block()
    model = compiled(eager)
    fuser.warm_up(model, TensorSpec([Range(1, 16), Range(1, 70)], torch.int64))
    shapes = itertools.product((1, 2, 8, 16), (1, 2, 4, 8, 33, 70))
    assert_warm(model, eager, [(torch.randint(10, shape),) for shape in shapes])


def test_branches_on_sizes_keywords_and_containers(compiled):
    def branchy(pair, *, scale=1.0):
        x, y = pair
        return (x * scale if x.shape[0] % 100 == 37 else x - 1) + y[1:]

    model, n = compiled(branchy), Range(2, 500)
    fuser.warm_up(model, [TensorSpec([n]), TensorSpec([n + 1])], scale=2.0)
    with fuser.no_recompiles():
        for size in (2, 36, 37, 437, 500):
            pair = [torch.randn(size), torch.randn(size + 1)]
            assert_close(model(pair, scale=2.0), branchy(pair, scale=2.0))


Pair = namedtuple("Pair", ["x", "start"])


@pytest.mark.parametrize(
    ("pack", "first", "second"),
    [
        (Pair, 0, 1),
        (lambda x, start: deque([x, start]), 0, 1),
        (lambda x, start: OrderedDict(x=x, start=start), "x", "start"),
    ],
    ids=["namedtuple", "deque", "OrderedDict"],
)
def test_every_kind_of_container_may_hold_ranges(compiled, pack, first, second):
    def tail(packed):
        return packed[0][first][packed[0][second] :] * 2

    model = compiled(tail)
    fuser.warm_up(model, [pack(TensorSpec([Range(1, 50)]), Range(0, 3))])
    calls = itertools.product((1, 2, 3, 50), range(4))
    assert_warm(model, tail, [([pack(torch.randn(n), start)],) for n, start in calls])


def test_ranges_and_specs_may_stand_inside_any_object(compiled):
    def tail(cache):
        return cache.layers[0].keys[cache.options.start :] * 2

    def cache_of(keys, start):
        options = SimpleNamespace(start=start)
        cache = SimpleNamespace(layers=[SimpleNamespace(keys=keys)], options=options)
        options.cache = cache
        return cache

    model, ranged = compiled(tail), cache_of(spec := TensorSpec([Range(1, 50)]), Range(0, 3))
    fuser.warm_up(model, ranged)
    assert ranged.layers[0].keys is spec
    calls = itertools.product((1, 2, 3, 50), range(4))
    assert_warm(model, tail, [(cache_of(torch.randn(n), start),) for n, start in calls])


def test_a_range_of_floats_reaches_each_branch():
    def sample(x, temperature, options):
        if temperature == 1.0:
            return x.softmax(-1)
        if 1 / temperature > 4:
            return x.cos()
        return (x / temperature)[: math.floor(options.share * 10)]

    model, spec = fuser.jit(sample), TensorSpec([Range(1, 50)])
    fuser.warm_up(model, spec, Range(0.1, 2), SimpleNamespace(share=Range(0.0, 1.0)))
    calls = itertools.product((1, 7, 50), (0.1, 0.25, 0.7, 1.0, 2.0), (0.0, 0.15, 0.7, 1.0))
    assert_warm(model, sample, [(torch.randn(n), t, SimpleNamespace(share=s)) for n, t, s in calls])


def test_a_float_whose_value_is_needed_is_named():
    with pytest.raises(fuser.FuserError, match="each value of `scale`"):
        fuser.warm_up(fuser.jit(lambda x, scale: x * float(scale)), TensorSpec([4]), Range(0.5, 2))


def test_the_backward_pass_is_warmed_too(compiled):
    def gated(x):
        return x[:, 1:].sigmoid() * 2

    model = compiled(gated)
    fuser.warm_up(model, TensorSpec([4, Range(2, 40)], requires_grad=True))
    with fuser.no_recompiles():
        for size in (2, 3, 40):
            x, grad = torch.randn(4, size, requires_grad=True), torch.randn(4, size - 1)
            assert_close(*(torch.autograd.grad(f(x), x, grad) for f in (model, gated)))
            model(x).sum().backward()


def test_warm_up_writes_to_no_tensor(compiled):
    def append(cache, new, position):
        cache[:, position : position + 1] = new
        return cache[:, : position + 1].sum(1)

    model, cache = compiled(append), torch.ones(2, 16)
    fuser.warm_up(model, cache, TensorSpec([2, 1]), Range(0, 15))
    assert cache.eq(1).all()
    with fuser.no_recompiles():
        for position in range(16):
            total = model(cache, torch.full((2, 1), 2.0), position)
            assert total.tolist() == [2.0 * (position + 1)] * 2


def test_a_function_that_always_raises_gives_its_own_error(compiled):
    def wrong(x):
        return x @ x

    with pytest.raises(RuntimeError, match=r"multiply|reduction dim"):
        fuser.warm_up(compiled(wrong), TensorSpec([3, Range(4, 5)]))


def test_warmed_traces_are_never_dropped(monkeypatch, fresh):
    def pick(x, n):
        return x[: [1, 2, 3, 4, 5][n]]

    monkeypatch.setattr(function, "MAX_TRACES", 1)
    model, x = fuser.jit(pick), torch.randn(9)
    fuser.warm_up(model, x, Range(0, 2))
    model(x, 4)
    assert_warm(model, pick, [(x, n) for n in range(3)])


class Broken(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        keep = x.shape[0] // 2
        torch._dynamo.graph_break()
        return x[:keep] + 1


def test_a_model_with_a_graph_break_is_run_and_then_restored(dynamo):
    eager = Broken()
    model = torch.compile(eager, backend="fuser")
    fuser.warm_up(model, TensorSpec([Range(1, 12)]))
    assert eager.calls == 0
    assert_warm(model, eager, [(torch.randn(n),) for n in range(1, 13)])
    with pytest.raises(fuser.FuserError, match="graph break"):
        fuser.warm_up(model, TensorSpec([Range(1, 10**6)]))


def test_another_backend_is_refused(dynamo):
    with pytest.raises(fuser.FuserError, match='no graph of backend="fuser"'):
        fuser.warm_up(torch.compile(window, backend="eager"), TensorSpec([2, 4]), 0, 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f: fuser.warm_up(f, TensorSpec([2])), r"a call \(x, n\): missing .* 'n'"),
        (lambda f: fuser.warm_up(f, TensorSpec([2]), 1, max_plans=None), "positive int"),
        (lambda f: fuser.warm_up(f, TensorSpec([2], device="cuda:99"), 1), "cannot use cuda:99"),
        (lambda f: fuser.warm_up(f, TensorSpec([2], device="mps"), 1), "cpu and cuda, not for mps"),
        (lambda f: fuser.warm_up(f, TensorSpec([Range(1, 4) - 9]), 1), "negative size"),
        (lambda f: TensorSpec([2], device="gpu"), "must be a device"),
        (lambda f: TensorSpec([2], torch.int64, requires_grad=True), "cannot require a gradient"),
    ],
)
def test_a_mistake_in_the_arguments_is_named(compiled, call, message):
    with pytest.raises(fuser.FuserError, match=message):
        call(compiled(lambda x, n: x[:n] + 1))
