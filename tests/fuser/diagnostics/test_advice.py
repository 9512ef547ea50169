"""Each piece of advice is given for its cause, and following it ends the misses."""

from types import SimpleNamespace

import pytest
import torch

import fuser
from fuser.diagnostics import advice
from fuser.service import plans
from tests.fuser.diagnostics import test_keys as keys
from tests.fuser.diagnostics import test_variants as variants
from tests.fuser.diagnostics.fusions import define, events_of, window

r = torch.randn


def compiled(function, **options):
    return torch.compile(function, backend="fuser", **options)


both = pytest.mark.parametrize("wrap", [fuser.jit, compiled], ids=["jit", "dynamo"])


@pytest.fixture(autouse=True)
def _no_earlier_traces(fresh):
    torch.compiler.reset()


def advised(function, *calls):
    with fuser.watch() as report:
        for call in calls:
            function(*call)
    return [piece for event in report.events for piece in event.all_advice]


def settles(function, first, *others):
    function(*first)
    with fuser.no_recompiles():
        for call in others:
            function(*call)
    return True


def runner(body, **inputs):
    fd = define(body, **inputs)
    return lambda *given: fd.execute(given)


@both
def test_a_layout_that_alternates(wrap):
    def double(x):
        return x * 2

    calls = [[r(4, 4)], [r(4, 4).t()]]
    assert advised(wrap(double), *calls) == [advice.LAYOUT.format("x")]
    torch.compiler.reset()
    assert settles(wrap(double), *([x.contiguous()] for (x,) in calls))


@both
def test_a_string_that_keeps_changing(wrap):
    def labelled(x, label):
        return x * len(label)

    def unlabelled(x, length):
        return x * length

    labels = ["ab", "abc", "abcde"]
    assert advice.STRING.format("label") in advised(
        wrap(labelled), *([r(4), s] for s in labels[:2])
    )
    f = wrap(unlabelled) if wrap is fuser.jit else wrap(unlabelled, dynamic=True)
    assert settles(f, *([r(4), len(label)] for label in labels))


def test_a_float_that_jit_reads_from_elsewhere():
    options = SimpleNamespace(scale=0.5)
    f = fuser.jit(lambda x: x * options.scale)
    f(r(4))
    options.scale = 0.25
    assert advised(f, [r(4)]) == [advice.CAPTURED_NUMBER.format("options.scale")]
    assert settles(fuser.jit(lambda x, scale: x * scale), [r(4), 0.5], [r(4), 0.25])


def test_a_float_that_dynamo_fixes():
    f = compiled(lambda x, slope: torch.nn.functional.leaky_relu(x, slope))
    assert advised(f, [r(4), 0.1], [r(4), 0.2]) == [advice.FIXED_FLOAT.format("slope")]
    g = compiled(lambda x, slope: torch.where(x > 0, x, x * slope))
    assert settles(g, *([r(4), torch.tensor(slope)] for slope in (0.1, 0.2, 0.3)))


def test_a_number_that_is_sometimes_an_int():
    def scaled(x, k):
        return x * k

    assert advised(fuser.jit(scaled), [r(4), 2], [r(4), 0.5]) == [advice.NUMBER_TYPE.format("k")]
    assert settles(fuser.jit(scaled), [r(4), float(2)], [r(4), 0.5])


def test_a_branch_in_python():
    f = fuser.jit(lambda x, t: x / t if t > 0 else x)
    assert advised(f, [r(4), 0.5], [r(4), 0.0]) == [advice.BRANCH.format("t > 0")]
    g = fuser.jit(lambda x, t: torch.where(torch.full((), t) > 0, x / t, x))
    assert settles(g, [r(4), 0.5], [r(4), 0.0])


@both
def test_a_dtype_that_alternates(wrap):
    def double(x):
        return x * 2

    assert advised(wrap(double), [r(4)], [r(4).double()]) == [advice.TENSOR_TYPE.format("x")]
    torch.compiler.reset()
    assert settles(wrap(double), [r(4)], [r(4).double().float()])


def test_a_size_that_dynamo_fixes():
    def double(x):
        return x * 2

    assert advised(compiled(double), [r(4)], [r(5)]) == [advice.STATIC.format("x.size(0)")]
    torch.compiler.reset()
    assert settles(compiled(double, dynamic=True), [r(4)], [r(5)])


def test_dynamic_is_not_advised_where_it_was_given():
    def repeated(x, n):
        for _ in range(n):
            x = x * 2
        return x

    given = advised(compiled(repeated, dynamic=True), [r(4), 2], [r(4), 3])
    assert given == [advice.BRANCH.format("n")]
    assert settles(compiled(lambda x, n: x * n, dynamic=True), [r(4), 2], [r(4), 3])


def test_a_tensor_from_outside_inference_mode():
    f, outside = compiled(lambda x: x * 2), r(4)
    with torch.inference_mode():
        with fuser.watch() as report:
            assert advised(f, [r(4)], [outside]) == [advice.INFERENCE.format("x")]
        assert "`x`: made under inference_mode -> made outside inference_mode" in str(report)
        torch.compiler.reset()
        assert settles(f, [r(4)], [outside.clone()])


@both
def test_warm_up_is_not_advised_for_what_an_object_holds(wrap):
    def total(cache):
        return cache.keys.sum(1)

    calls = [[SimpleNamespace(keys=r(3, n))] for n in (4, 1)]
    assert advised(wrap(total), *calls) == [advice.IN_AN_OBJECT.format("cache.keys.size(1)")]


def test_warm_up_is_not_advised_once_decisions_multiply(monkeypatch):
    monkeypatch.setattr("fuser.diagnostics.keys.MANY_PLANS", 3)
    given = advised(window().execute, *([(r(4, 20), first, 9)] for first in (0, 1, -15)))
    assert "build them all" in given[0] and given[1:] == [advice.MULTIPLYING]


def test_warm_up_is_not_advised_for_a_size_from_data():
    f = fuser.jit(lambda x: x[x > 0] * 2)
    f(torch.ones(4))
    (event,) = events_of(f, -torch.ones(4))
    assert event.all_advice == [advice.FROM_DATA]
    assert event.changes[0].values[0].name.startswith("<number from test_advice.py:")


def test_the_recompile_limit():
    def act(x, mode):
        return x.relu() if mode == "relu" else -x

    calls = [r(4), "relu"], [r(4), "negate"]
    with torch._dynamo.config.patch(recompile_limit=1):
        assert advice.LIMIT.format("recompile_limit") in advised(compiled(act), *calls)
    torch.compiler.reset()
    with torch._dynamo.config.patch(recompile_limit=2), fuser.watch() as report:
        advised(compiled(act), *calls)
    assert "recompile limit" not in [event.level for event in report.events]


def test_an_index_that_changes_sign():
    x = r(3, 4)
    assert "index % size" in advised(runner(keys.pick, x=2, i=int), [x, 1], [x, -1])[0]
    assert settles(runner(keys.pick, x=2, i=int), [x, 1], [x, -1 % 3])


def test_a_size_that_is_sometimes_inferred():
    x, inputs = r(4, 6), keys.FOLD[1]
    assert "Pass the size itself" in advised(runner(keys.fold, **inputs), [x, 8, 3], [x, -1, 2])[0]
    assert settles(runner(keys.fold, **inputs), [x, 8, 3], [x, 12, 2])


def test_inputs_that_sometimes_overlap():
    x, inputs = r(8), {"cache": 1, "new": 1}
    assert "clone()" in advised(runner(keys.store, **inputs), [r(4), r(4)], [x[:4], x[2:6]])[0]
    assert settles(runner(keys.store, **inputs), [r(4), r(4)], [x[:4], x[2:6].clone()])


def test_rows_that_are_sometimes_unaligned(monkeypatch):
    monkeypatch.setenv("FUSER_TARGET", "triton")
    x = r(2, 128)
    given = advised(runner(variants.shifted, x=2, n=int), [x, 4], [x, 5])
    assert given == [advice.ALIGNMENT.format("n")]
    fuser.reset()
    assert settles(runner(variants.shifted, x=2, n=int), [x, 4], [x, 8])


@both
def test_a_size_that_is_sometimes_one(wrap):
    def total(x):
        return x.sum(1)

    assert advice.SOMETIMES_ONE.format("x.size(1)") in advised(wrap(total), [r(3, 4)], [r(3, 1)])
    torch.compiler.reset()
    f = wrap(total)
    fuser.warm_up(f, fuser.TensorSpec([3, fuser.Range(1, 8)], torch.float32))
    with fuser.no_recompiles():
        assert advised(f, [r(3, 4)], [r(3, 1)], [r(3, 7)]) == []


def covering(before, after):
    def between(a, b):
        return a if a == b else fuser.Range(min(a, b), max(a, b))

    return [
        fuser.TensorSpec(list(map(between, a.shape, b.shape)), a.dtype)
        if torch.is_tensor(a)
        else between(a, b)
        for a, b in zip(before, after)
    ]


WARMED = {
    **{
        kind.name: keys.CASES[kind][:3]
        for kind, text in advice.FOR_FIELD.items()
        if "warm_up" in text and kind not in (keys.Kind.VIEW, *keys.BY_MACHINE)
    },
    "VIEW": (
        (lambda fd, x, n: fd.ops.reshape(x[::n], [-1]) * 2, {"x": 2, "n": int}),
        [r(6, 4), 1],
        [r(6, 4), 2],
    ),
    "variant": ((variants.rows, {"x": 2, "n": int}), [r(512, 20), 9], [r(512, 20), 3]),
}


@pytest.mark.parametrize("cause", WARMED)
def test_what_is_left_to_warm_up(cause):
    (body, inputs), before, after = WARMED[cause]
    assert "fuser.warm_up" in advised(runner(body, **inputs), before, after)[0]
    fd = define(body, **inputs)
    fuser.warm_up(fd, *covering(before, after))
    with fuser.no_recompiles():
        assert advised(fd.execute, [before], [after]) == []


def test_more_plans_than_are_kept(monkeypatch):
    monkeypatch.setattr(plans, "MAX_PLANS", 1)
    calls = [[(r(4, 20), first, 9)] for first in (0, 1, 0)]
    assert advice.EVICTED in advised(window().execute, *calls)
    fd = window()
    fuser.warm_up(fd, fuser.TensorSpec([4, 20], torch.float32), fuser.Range(0, 1), 9)
    assert settles(fd.execute, *calls)
