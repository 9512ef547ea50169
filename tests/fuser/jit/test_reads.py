"""A trace depends on what its function did read, absences included, and on nothing else."""

import collections
import contextlib
import copy
import dataclasses
import enum
import functools
import heapq
import io
import itertools
import json
import logging
import operator
import os
import random
import sys
import threading
import types
from unittest import mock

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fuser
from tests.fuser.jit.scenarios import like_eager

pytestmark = pytest.mark.filterwarnings("error")

X = torch.tensor([-1.0, 2.0])
Namespace = types.SimpleNamespace


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Slotted:
    __slots__ = ("other", "scale")


class Hooked(Plain):
    def __getattribute__(self, name):
        return super().__getattribute__({"gain": "scale"}.get(name, name))


class Forwarding:
    def __init__(self):
        object.__setattr__(self, "entries", {})

    def __getattr__(self, name):
        if name not in self.entries:
            raise AttributeError(name)
        return self.entries[name]

    def __setattr__(self, name, value):
        self.entries[name] = value

    def __delattr__(self, name):
        del self.entries[name]


class Dotted(dict):
    __getattr__, __setattr__, __delattr__ = dict.__getitem__, dict.__setitem__, dict.__delitem__


def follows(read, changes, traces):
    """`read()` gives a number. Calls before and after each change, twice."""
    jitted = fuser.jit(lambda x: x * read())
    for change in (lambda: None, *changes):
        change()
        for _ in range(2):
            assert_close(jitted(X), X * read())
    return traces()


def caught(read):
    try:
        return read()
    except (AttributeError, LookupError, NameError):
        return 1


HOLDERS = [
    *(Plain, Slotted, Hooked, Forwarding, Namespace, nn.Module, threading.local),
    *(lambda: type("Class", (), {}), lambda: types.ModuleType("mine"), lambda: torch.ones(1)),
]


@pytest.mark.parametrize("make", HOLDERS)
@pytest.mark.parametrize(
    "read",
    [
        lambda holder: holder.scale if hasattr(holder, "scale") else 1,
        lambda holder: getattr(holder, "sca" + "le".lower(), 1),
        lambda holder: caught(lambda: holder.scale),
    ],
)
def test_an_attribute_comes_and_goes(make, read, traces):
    holder = make()
    changes = [
        lambda: setattr(holder, "other", 7),
        lambda: setattr(holder, "scale", 3),
        lambda: setattr(holder, "scale", 4),
        lambda: delattr(holder, "scale"),
    ]
    assert follows(lambda: read(holder), changes, traces) == 3


class Table(dict):
    def __getitem__(self, key):
        return super().__getitem__(key)


@pytest.mark.parametrize(
    "make",
    [dict, collections.OrderedDict, collections.UserDict, collections.ChainMap, Table],
)
@pytest.mark.parametrize(
    "read",
    [
        lambda table: table.get("scale", 1),
        lambda table: table["scale"] if "scale" in table else 1,  # noqa: SIM401
        lambda table: caught(lambda: table["scale"]),
    ],
)
def test_a_key_comes_and_goes(make, read, traces):
    table = make()
    changes = [
        lambda: table.update(other=7),
        lambda: table.update(scale=3),
        lambda: table.pop("scale"),
    ]
    assert follows(lambda: read(table), changes, traces) == 2


def test_attributes_that_c_code_gives(traces):
    class Holder(Plain):
        scale = property(operator.attrgetter("config.scale"))
        shift = staticmethod(functools.partial(lambda config: config.shift, Dotted(shift=0)))

    holder = Holder(config=Dotted(scale=2))
    changes = [lambda: holder.config.update(scale=3), lambda: Holder.shift.args[0].update(shift=1)]
    assert follows(lambda: holder.scale + holder.shift(), changes, traces) == 3


def first_of(rows):
    match rows:
        case [[first, *_], *_]:
            return first


@pytest.mark.parametrize(
    "read",
    [
        lambda rows: rows[0][0],
        lambda rows: rows[-2][-1],
        lambda rows: rows[:1][0][0],
        lambda rows: max(rows)[0],
        lambda rows: max(row for row in rows)[0],
        lambda rows: max(map(lambda n: rows[n], range(2)))[0],  # noqa: C417
        lambda rows: sum(map(sum, rows)),
        lambda rows: sum(itertools.chain(*rows)),
        lambda rows: sum(n * row[0] for n, row in enumerate(rows, 1)),
        lambda rows: [*rows, None][0][0],
        lambda rows: (rows + rows)[0][0],
        lambda rows: 1 + (rows == [[5], [2]]),
        lambda rows: 1 + ([5] in rows),
        lambda rows: len(f"{rows}"),
        lambda rows: len(json.dumps({"rows": rows})),
        lambda rows: copy.deepcopy(rows)[0][0],
        lambda rows: heapq.nlargest(1, rows)[0][0],
        lambda rows: torch.tensor(rows).sum(),
        lambda rows: float(numpy.sum(rows)),
        lambda rows: F.pad(torch.ones(1), rows[0] + rows[1]).shape[0],
        lambda rows: functools.reduce(operator.getitem, [0, 0], rows),
        first_of,
    ],
)
def test_a_list_that_is_changed_in_place(read, traces):
    rows = [[5], [2]]
    assert follows(lambda: read(rows), [lambda: rows[0].__setitem__(0, 11)], traces) == 2


def matched(holder):
    match holder:
        case Plain(inner=Plain(scale=scale)):
            return scale


@pytest.mark.parametrize(
    "read",
    [
        operator.attrgetter("inner.scale"),
        lambda holder: functools.reduce(getattr, ["inner", "scale"], holder),
        lambda holder: vars(holder.inner)["scale"],
        lambda holder: sum(holder.inner.__dict__.values()),
        lambda holder: copy.deepcopy(holder).inner.scale,
        lambda holder: int("{0.inner.scale}".format(holder)),  # noqa: UP030, UP032
        lambda holder: (lambda scale: scale)(**vars(holder.inner)),
        lambda holder: eval("holder.inner.scale"),
        matched,
    ],
)
def test_an_attribute_that_the_code_does_not_name(read, traces):
    holder = copy.deepcopy(Plain(inner=Plain(scale=2)))  # the first copy changes the class
    assert follows(lambda: read(holder), [lambda: setattr(holder.inner, "scale", 5)], traces) == 2


@pytest.mark.parametrize(
    "read",
    [
        lambda table: next(iter(table.values())),
        lambda table: [value for _, value in table.items()][0],  # noqa: RUF015
        lambda table: table[max(table, key=len)],
        lambda table: (lambda **named: next(iter(named.values())))(**table),
    ],
)
def test_the_order_of_a_dict(read, traces):
    table = {"a": 2, "b": 3}
    assert follows(lambda: read(table), [lambda: table.update(a=table.pop("a"))], traces) == 2


@like_eager(traces=2)
def test_layers_in_another_order(fast):
    layers, run = [("a", nn.ReLU()), ("b", nn.Sigmoid())], fast(lambda model, x: model(x))
    for order in (layers, layers[::-1], layers):
        yield run(nn.Sequential(collections.OrderedDict(order)), X)


@like_eager(traces=2)
def test_one_blocks_trace_does_not_serve_a_block_with_another_layer(fast):
    class Block(nn.Module):
        def __init__(self, name):
            super().__init__()
            setattr(self, name, nn.Tanh())

        @fast
        def forward(self, x):
            return self.squash(x) if hasattr(self, "squash") else x + 1

    yield [Block(name)(X) for name in ("spare", "squash", "other")]


@like_eager(traces=9)
def test_equal_values_of_other_types_are_told_apart(fast):
    held = Namespace()
    by_key = fast(lambda x, table: x * next(iter(table)))
    by_member = fast(lambda x: x * next(iter(held.values)))
    for one in (1, 1.0, True):
        yield by_key(torch.ones(2, dtype=torch.bool), {one: None})
        for held.values in ((one,), frozenset([one])):
            yield by_member(torch.ones(2, dtype=torch.bool))


def test_a_class_attribute_is_shadowed_and_changed(traces):
    class Base:
        scale = 2

    class Derived(Base):
        pass

    item = Derived()
    changes = [
        lambda: setattr(Base, "scale", 3),
        lambda: setattr(Derived, "scale", 4),
        lambda: setattr(item, "scale", 5),
        lambda: setattr(Derived, "scale", property(lambda self: 6)),
    ]
    assert follows(lambda: item.scale + Derived().scale, changes, traces) == 5


def test_a_method_is_patched(traces):
    class Base:
        def scale(self):
            return 2

    class Derived(Base):
        def __call__(self):
            return super().scale() + self.scale()

    item = Derived()
    changes = [
        lambda: setattr(Base, "scale", lambda self: 3),
        lambda: setattr(item, "scale", lambda: 4),
        lambda: setattr(Base.scale, "__code__", (lambda self: 5).__code__),
        lambda: setattr(Derived, "__call__", lambda self: 6),
    ]
    assert follows(item, changes, traces) == 5


@like_eager(traces=3)
def test_torch_is_patched(fast):
    layer = nn.ReLU()
    run = fast(lambda x: layer(torch.sin(x)))
    yield run(X)
    with mock.patch("torch.sin", torch.cos):
        yield run(X)
    with mock.patch.object(nn.ReLU, "forward", lambda self, x: -x):
        yield run(X)
    yield run(X)


def imports_a_name():
    from fuser_tests_config import SCALE

    return SCALE


def imports_a_module():
    import fuser_tests_config

    return fuser_tests_config.SCALE


@pytest.mark.parametrize("read", [imports_a_name, imports_a_module])
def test_an_import_inside_the_function(read, tmp_path, monkeypatch, traces):
    name = "fuser_tests_config"
    (tmp_path / f"{name}.py").write_text("SCALE = 2")
    monkeypatch.syspath_prepend(tmp_path)
    assert_close(fuser.jit(lambda x: x * read())(X), X * 2)
    changes = [lambda: setattr(sys.modules[name], "SCALE", 3), lambda: sys.modules.pop(name)]
    try:
        assert follows(read, changes, traces) == 1 + 3
    finally:
        del sys.modules[name]


def test_a_global_comes_to_shadow_a_builtin(monkeypatch, traces):
    change = functools.partial(monkeypatch.setitem, globals(), "abs", operator.neg)
    assert follows(lambda: abs(2), [change], traces) == 2


@pytest.mark.parametrize(
    "wrap",
    [
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        contextlib.contextmanager(lambda: (yield))(),
        functools.partial,
        functools.singledispatch,
        functools.lru_cache(maxsize=0),
        staticmethod,
        fuser.jit,
    ],
)
def test_the_closure_behind_a_wrapper(wrap):
    def scaler(scale):
        return wrap(lambda x: x * scale)

    run = fuser.jit(lambda apply, x: apply(x))
    for scale in (2, 3, 2):
        assert_close(run(scaler(scale), X), X * scale)


@like_eager(traces=2)
def test_another_function_of_torch_as_an_argument(fast):
    pooled = fast(lambda pool, x: pool(x, 2))
    for pool in (F.max_pool2d, F.adaptive_max_pool2d):
        yield pooled(pool, torch.arange(36.0).view(1, 1, 6, 6))


@like_eager(traces=3)
def test_what_a_custom_backward_and_a_hook_read(fast):
    config = Namespace(reverse=1.0, clip=9.0)

    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 1

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx, grad):
            return -grad * config.reverse

    @fast
    def run(x):
        y = x * 2
        y.register_hook(lambda grad: grad.clamp(min=-config.clip))
        return Reverse.apply(y)

    x = X.clone().requires_grad_()
    for config.reverse, config.clip in [(1.0, 9.0), (3.0, 9.0), (3.0, 2.0), (1.0, 9.0)]:
        yield torch.autograd.grad(run(x).sum(), x)


def test_defaults(traces):
    def read(scale=2, options={}, *, shift=0):  # noqa: B006
        return scale + options.get("more", 0) + shift

    changes = [
        lambda: read.__defaults__[1].update(more=1),
        lambda: read.__kwdefaults__.update(shift=4),
        lambda: setattr(read, "__defaults__", (9, {})),
    ]
    assert follows(read, changes, traces) == 4


def test_what_a_cached_function_gives(traces):
    @functools.cache
    def config():
        return {"scale": 2}

    changes = [lambda: config().update(scale=3), config.cache_clear]
    assert follows(lambda: config()["scale"], changes, traces) == 2


@like_eager(traces=1)
def test_a_cached_function_is_left_with_no_traced_tensor(fast):
    steps = functools.lru_cache(lambda n: torch.arange(n))
    run = fast(lambda x: x + steps(x.shape[0]))
    yield run(X), run(X), steps(2)


@pytest.mark.parametrize("key", [lambda x: 2, lambda x: x.shape[0]], ids=["plain", "symbolic"])
def test_a_cache_that_a_call_fills_keeps_its_tensors(key, fresh):
    def outcomes(fast):
        torch.manual_seed(0)
        total = functools.cache(lambda n: torch.zeros(()))
        noise = functools.lru_cache(lambda n: torch.randn(()))
        run = fast(lambda x: x * noise(key(x)) + total(key(x)).add_(x.sum()))
        return [run(torch.ones(n)) for n in (2, 2, 3, 2, 3, 3)], total(2)

    torch.testing.assert_close(outcomes(fuser.jit), outcomes(lambda function: function))
    assert fuser.stats().kernels_compiled


def test_a_warm_up_fills_a_cache_with_real_tensors(fresh):
    table = functools.cache(lambda start: torch.arange(start, start + 2.0))
    run = fuser.jit(lambda x: x * table(0) + table(1))
    fuser.warm_up(run, fuser.TensorSpec([fuser.Range(2, 9), 2], torch.float32))
    before = fuser.stats()
    assert run(torch.ones(3, 2)).tolist() == [[1, 3]] * 3
    assert fuser.stats().concretizations == before.concretizations
    assert type(table(1)) is torch.Tensor


def test_a_cache_that_only_a_real_call_can_fill_is_named(fresh):
    @functools.cache
    def table():
        return torch.eye(2) @ torch.eye(2)

    @fuser.jit
    def run(x):
        with torch.autocast("cpu"):
            return x + table()

    with pytest.raises(fuser.FuserError, match="Call `table` with the same arguments first"):
        run.definition(torch.ones(2))
    run(torch.ones(2))
    assert run.definition(torch.ones(2)) and table().dtype is torch.bfloat16


@pytest.mark.parametrize("kind", ["gradient", "random", "assignment", "write", "error"])
def test_a_cache_is_not_filled_ahead_if_that_could_change_it(kind, fresh):
    weight, buffer, scales = nn.Parameter(torch.ones(2)), torch.ones(2), {"now": 1.0}
    makers = {
        "gradient": lambda: weight + 2,
        "random": lambda: torch.rand(2),
        "assignment": lambda: torch.full((2,), scales["now"]),
        "write": lambda: buffer + 1,
        "error": lambda: torch.ones(2)[5],
    }
    table, before = functools.cache(makers[kind]), torch.get_rng_state()

    @fuser.jit
    def run(x):
        if kind == "assignment":
            scales["now"] = 5.0
        if kind == "write":
            buffer.add_(x)
        return x * table()

    with pytest.raises(fuser.FuserError, match="into the cache"):
        run.definition(torch.ones(2))
    assert not table.cache_info().currsize and torch.equal(before, torch.get_rng_state())


def test_a_cache_whose_key_never_repeats_is_not_filled_for_ever(fresh):
    table = functools.lru_cache(lambda key: torch.ones(2))
    with pytest.raises(fuser.FuserError, match="into the cache"):
        fuser.jit(lambda x: x + table(object())).definition(torch.ones(2))


def test_a_cached_function_that_raises_fills_nothing(fresh):
    @functools.cache
    def setting(name):
        raise KeyError(name)

    def scale():
        return setting("scale")

    @fuser.jit
    def run(x):
        try:
            return x * scale()
        except KeyError:
            return x * 2

    assert run(torch.ones(2)).tolist() == [2, 2]
    assert fuser.stats().concretizations == 1


@like_eager(traces=2)
def test_objects_as_keys(fast):
    class Mode(enum.Enum):
        UP, DOWN = 1, 2

    @dataclasses.dataclass(frozen=True)
    class Key:
        mode: Mode

    a, b = Plain(), Plain()
    scales, shifts = {a: 2, b: 3}, {Key(Mode.UP): 1}
    run = fast(lambda x, key: x * scales[key] + shifts[Key(Mode.UP)])
    yield run(X, a), run(X, b), run(X, a)


@like_eager(traces=2)
def test_an_id_as_a_key(fast):
    a, b = Plain(), Plain()
    scales = {id(a): 2, id(b): 3}
    run = fast(lambda x, key: x * scales[id(key)])
    yield run(X, a), run(X, b)


@like_eager(traces=6)
def test_whether_two_things_are_one(fast):
    run = fast(lambda a, b: X * (2 if a is b else 3))
    for a, b in [(Plain(), Plain()), (X, X + 1)]:
        yield run(a, b), run(a, a), run(b, b), run(b, a)
    layers = nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 2)]).requires_grad_(False)
    penalty = fast(lambda model: sum(p.sum() for p in model.parameters()))
    yield penalty(layers)
    layers[1].weight = layers[0].weight
    yield penalty(layers)


@like_eager(traces=4)
def test_the_attributes_and_the_class_of_a_tensor_argument(fast):
    run = fast(lambda x: x * getattr(x, "scale", 1) + isinstance(x, nn.Parameter))
    x = X.clone()
    yield run(x), run(nn.Parameter(x, requires_grad=False))
    for x.scale in (2, 3):
        yield run(x)


@pytest.mark.parametrize(
    "test",
    [lambda n: type(n) is int, lambda n: type(n) in (int, float), lambda n: int == type(n)],  # noqa: E721
)
def test_the_exact_type_of_a_number_is_eagers(test, traces):
    def function(x, n):
        return x * n + test(n) + 2 * test(n + 1) + 4 * test(n / 2) + 8 * test(x.shape[0])

    jitted = fuser.jit(function)
    for n in (2, 3, 2.0, numpy.int64(2)):
        assert_close(jitted(X, n), function(X, n))
    assert traces() == 3


@like_eager(traces=2)
def test_the_exact_type_of_a_tensor(fast):
    factors = {torch.Tensor: 2, nn.Parameter: 3}
    run = fast(lambda x: (x * factors[type(x)] * factors[type(x + 1)], type(x).__name__))
    for x in (X, nn.Parameter(X, requires_grad=False), X):
        yield from run(x)


@like_eager(traces=3)
def test_types_that_are_taken_by_map_and_groupby(fast):
    def function(*items):
        runs = [kind.__name__ for kind, _ in itertools.groupby(items, key=type)]
        return X * (int in map(type, items)), set(map(type, items)) == {torch.Tensor, int}, runs

    run = fast(function)
    for items in ((X, 2), (X, 3), (X, 2.0), (nn.Parameter(X, requires_grad=False), 2)):
        yield run(*items)


def test_an_exact_type_that_is_taken_out_of_sight_is_refused():
    with pytest.raises(fuser.FuserError, match=r"(?s)isinstance.*test_reads.py"):
        fuser.jit(lambda x, n: x * (next(map(*(type, [n]))) is int))(X, 2)


def test_a_schedulers_rate(traces):
    optimizer = torch.optim.SGD([nn.Parameter(X.clone())], lr=1.0)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    steps = [lambda: (optimizer.step(), scheduler.step())] * 3
    assert follows(lambda: scheduler.get_last_lr()[0], steps, traces) == 2


@pytest.mark.parametrize("get", [os.environ.get, os.getenv])
def test_the_environment(get, monkeypatch, traces):
    change = functools.partial(monkeypatch.setenv, "SCALE_FOR_TEST", "3")
    assert follows(lambda: int(get("SCALE_FOR_TEST", 2)), [change], traces) == 2


def test_a_flag_of_a_backend(monkeypatch, traces):
    change = functools.partial(monkeypatch.setattr, torch.backends.cudnn, "benchmark", True)
    assert follows(lambda: 1 + torch.backends.cudnn.benchmark, [change], traces) == 2


def test_a_loggers_level(traces):
    log = logging.Logger("mine", logging.INFO)
    change = functools.partial(setattr, log, "disabled", True)
    assert follows(lambda: 1 + log.isEnabledFor(logging.INFO), [change], traces) == 2


def test_what_an_enum_holds(traces):
    preset = enum.Enum("Preset", {"SMALL": {"scale": 2}}, module=__name__).SMALL
    assert (
        follows(lambda: preset.value["scale"], [lambda: preset.value.update(scale=3)], traces) == 2
    )


@like_eager(traces=2)
def test_what_a_torch_function_mode_reads(fast):
    class Scaling(Plain, torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            return result * self.scale if function is torch.sin else result

    run = fast(lambda x: torch.sin(x))
    for scale in (2, 3, 2):
        with Scaling(scale=scale):
            result = run(X)
        yield result


@like_eager(traces=1)
def test_checkpointing_and_a_hook_that_is_removed_again(fast):
    layer = nn.Linear(2, 2)

    @fast
    def run(x):
        seen = []
        with layer.register_forward_hook(lambda module, args, y: seen.append(y)):
            layer(x)
        return checkpoint(torch.sin, seen[0], use_reentrant=False).sum()

    yield [torch.autograd.grad(run(X), layer.weight) for _ in range(2)]


def test_a_numpy_array(traces):
    table = numpy.ones(3)
    assert follows(lambda: float(table[1]), [lambda: table.fill(2)], traces) == 2


@like_eager(traces=2)
def test_a_setting_of_torch_that_the_function_asks_for(fast):
    run = fast(lambda x: x * torch.is_grad_enabled())
    yield run(X), torch.no_grad()(run)(X), run(X)


@pytest.mark.parametrize(
    "make",
    [
        lambda: random.seed(0) or random.random,
        lambda: functools.partial(random.Random(0).randint, 1, 99),
        lambda: numpy.random.seed(0) or numpy.random.rand,
        lambda: numpy.random.default_rng(0).random,
        lambda: functools.partial(next, itertools.count()),
        lambda: (n for n in range(9)).__next__,
        lambda: functools.partial(lambda file: int(file.readline()), io.StringIO("1\n2\n3")),
    ],
)
def test_what_keeps_its_state_out_of_sight_is_traced_on_every_call(make):
    draw = make()
    expected, draw = [X * draw() for _ in range(3)], make()
    jitted = fuser.jit(lambda x: x * draw())
    with pytest.warns(UserWarning, match="whose state jit cannot see"):
        assert_close([jitted(X) for _ in range(3)], expected)


def test_what_is_not_read_is_not_checked():
    table, config = {str(n): n for n in range(30_000)}, Plain(scale=2, history=[], step=0)

    def function(x, verbose=False):
        if verbose:
            print(config.step)
        logging.getLogger(__name__).debug("%s", config.history)
        return x * table["7"] * config.scale

    jitted = fuser.jit(function)
    jitted(X)
    table.update(new=1)
    config.history.append(1)
    config.step, config.extra = 1, None
    with fuser.no_recompiles():
        assert_close(jitted(X), function(X))
    assert len(jitted._traces._traces[0].state.links) < 40


def test_a_function_that_reads_only_its_arguments_has_one_more_check():
    jitted = fuser.jit(lambda x, a: x[a + 1 :].softmax(-1))
    jitted(X, 0)
    links = jitted._traces._traces[0].state.links
    assert [link.name for link in links if link.check] == ["x", "a", "the code of <lambda>"]


def test_another_thread_is_not_watched(traces):
    other = Namespace(count=0)

    def count():
        other.count += 1

    def function(x):
        thread = threading.Thread(target=count)
        thread.start()
        thread.join()
        return x + 1

    with pytest.warns(UserWarning, match="another thread"):
        assert_close(fuser.jit(function)(X), X + 1)
    assert (other.count, traces()) == (1, 1)


def test_a_trace_function_is_put_back():
    def tracer(frame, event, argument):
        return None

    before = sys.gettrace()
    sys.settrace(tracer)
    try:
        with pytest.raises(ZeroDivisionError):
            fuser.jit(lambda x: x * (1 // 0))(X)
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(before)


@like_eager(traces=1)
def test_a_parameter_that_is_met_late_gets_its_gradient(fast):
    held, log = {"weight": nn.Parameter(X.clone())}, []

    @fast
    def run(x):
        log.append("called")
        return (x.exp() * held["weight"]).sum()

    yield torch.autograd.grad(run(X), held["weight"]), log


@pytest.mark.parametrize(
    "read",
    [
        operator.attrgetter("inner.scale"),
        lambda holder: int("{.inner.scale}".format(holder)),  # noqa: UP032
        lambda holder: sum(map(getattr, [holder.inner], ["scale"])),
    ],
)
def test_c_reads_an_attribute_of_a_class(read, traces):
    kind = type("Config", (), {"scale": 2})
    holder = Plain(inner=kind())
    assert follows(lambda: read(holder), [lambda: setattr(kind, "scale", 3)], traces) == 2


def test_a_method_that_the_program_gave_to_tensors(monkeypatch):
    jitted = fuser.jit(lambda x: x.scaled())
    for scaled in (lambda x: x * 2, lambda x: x * 3):
        monkeypatch.setattr(torch.Tensor, "scaled", scaled, raising=False)
        assert_close(jitted(X), scaled(X))


def test_a_name_that_the_program_added_to_builtins(monkeypatch, traces):
    changes = [lambda n=n: monkeypatch.setattr("builtins.GAIN", n, raising=False) for n in (2, 3)]
    assert follows(lambda: caught(lambda: GAIN), changes, traces) == 3  # noqa: F821


def test_an_import_that_failed_and_then_succeeds(monkeypatch, traces):
    def read():
        try:
            import optional_extra
        except ImportError:
            return 1
        return optional_extra.scale

    extra = types.ModuleType("optional_extra")
    extra.scale = 3
    changes = [lambda: monkeypatch.setitem(sys.modules, extra.__name__, extra)]
    assert follows(read, changes, traces) == 2


def test_a_write_to_an_outer_array_through_a_tensor_is_refused():
    array = numpy.ones(3, "float32")
    with pytest.raises(fuser.FuserError, match="write to `array`"):
        fuser.jit(lambda x: torch.from_numpy(array[1:]).add_(x))(X)
    assert_close(fuser.jit(lambda x: torch.from_numpy(array[1:] * 2).add_(x))(X), X + 2)
    assert array.tolist() == [1, 1, 1]


@like_eager(traces=4)
def test_c_code_that_takes_only_real_numbers_is_given_them(fast):
    described = fast(lambda x, s: (x * s, json.dumps({"rows": x.shape[0], "scale": s})))
    seeded = fast(lambda x, seed: x + torch.Generator().manual_seed(seed).initial_seed())
    for n in (2, 2, 3):
        yield described(torch.ones(n), 0.5), seeded(X, n)
