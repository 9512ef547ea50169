"""Retraces by `jit` and by Dynamo are in the same report, and are refused before they start."""

import functools
import warnings

import pytest
import torch

import fuser
from fuser.tracing import function
from tests.fuser.diagnostics.fusions import events_of, this_line, values_of

r = torch.randn


def compiled(function, **options):
    return torch.compile(function, backend="fuser", **options)


both = pytest.mark.parametrize(
    ("wrap", "level"), [(fuser.jit, "jit trace"), (compiled, "Dynamo trace")], ids=["jit", "dynamo"]
)


@pytest.fixture(autouse=True)
def _no_earlier_traces(fresh):
    torch.compiler.reset()


def act(x, mode):
    return x.relu() if mode == "relu" else -x


def branch(x, n):
    if n > 3:
        return -x
    return x.relu()


@both
def test_a_retrace_names_the_call_the_argument_and_its_values(wrap, level):
    f = wrap(act)
    first = events_of(f, r(4), "relu")
    assert [(e.level, e.note) for e in first] == [
        (level, "first call"),
        ("plan", "first call of this graph"),
    ]
    with fuser.watch() as report:
        line, _ = this_line(), f(r(4), "negate")
    trace, plan = report.events
    assert (trace.level, trace.function) == (level, "act")
    assert [values_of(change) for change in trace.changes] == [{"mode": ("'relu'", "'negate'")}]
    assert "mode" in trace.changes[0].source.text and trace.stages
    assert {(e.call_site.file, e.call_site.line) for e in (trace, plan)} == {(__file__, line)}
    assert events_of(f, r(4), "relu") == []


@pytest.mark.parametrize("wrap", [fuser.jit, lambda f: compiled(f, dynamic=True)])
def test_a_python_branch_is_found_on_its_own_line(wrap):
    f = wrap(branch)
    f(r(4), 2)
    (change,) = events_of(f, r(4), 5)[0].changes
    assert (change.source.file, change.source.text) == (__file__, "if n > 3:")
    assert values_of(change) == {"n": ("2", "5")}


@both
def test_the_closest_trace_is_not_the_latest(wrap, level):
    f = wrap(act)
    f(r(4), "relu")
    f(r(4).double(), "other")
    (change,) = events_of(f, r(4), "negate")[0].changes
    assert values_of(change) == {"mode": ("'relu'", "'negate'")}


def test_a_longer_prompt_is_compared_with_the_prompt_and_not_with_a_decode_step():
    f = compiled(lambda **kwargs: kwargs["ids"] * 2)
    for length in (37, 1):
        f(ids=r(1, length))
    (change,) = events_of(lambda: f(ids=r(1, 44)))[0].changes
    assert values_of(change) == {"kwargs['ids'].size(1)": ("37", "44")}


def test_a_decorated_model_keeps_its_name():
    def decorated(method):
        @functools.wraps(method)
        def wrapped_func(*args, **kwargs):
            return method(*args, **kwargs)

        return wrapped_func

    class Model(torch.nn.Module):
        @decorated
        def forward(self, x):
            return x * 2

    for model, name in ((Model(), "Model.forward"), (torch.nn.ReLU(), "ReLU")):
        assert [event.function for event in events_of(compiled(model), r(4))] == [name] * 2


@pytest.mark.parametrize(("n", "shown"), [(3, "`n > 1`"), (1, "`x.shape[0] > 1`")])
def test_a_broadcast_extent_is_shown_as_the_size_that_it_is(n, shown):
    def grown(x, n):
        y = x + torch.ones(n)
        return -y if y.shape[0] > 1 else y

    f = fuser.jit(grown)
    f(r(3), n)
    (change,) = events_of(f, r(1), 1)[0].changes
    assert (change.subject, change.old, change.new) == (shown, "True", "False")


@pytest.mark.parametrize("wrap", [fuser.jit, lambda f: compiled(f, dynamic=True)])
def test_a_new_key_is_in_the_users_names(wrap):
    def window(scores, first, last):
        return scores[:, first:last].softmax(-1)

    f = wrap(window)
    f(r(4, 20), 2, 9)
    (change,) = events_of(f, r(4, 20), -15, 9)[-1].changes
    assert str(change) == "start of axis 1: positive -> negative   (first = -15, was 2)"
    assert change.source.text == "return scores[:, first:last].softmax(-1)"


@both
def test_no_recompiles_raises_before_tracing(wrap, level):
    def store(x, mode):
        assert mode != "never traced"
        return x.add_(1)

    f, x = wrap(store), torch.zeros(4)
    f(x, "a")
    before = fuser.stats()
    with fuser.no_recompiles(), torch._dynamo.config.patch(accumulated_recompile_limit=3):
        for _ in range(4):
            with pytest.raises(fuser.RecompileError, match=f"(?s)new {level}.*'never traced'"):
                f(x, "never traced")
        f(x, "a")
    assert fuser.stats() == before and x.tolist() == [2] * 4
    with torch._dynamo.config.patch(accumulated_recompile_limit=3):
        assert events_of(f, x, "b")[0].level == level


def test_other_backends_are_left_alone():
    with fuser.no_recompiles():
        assert events_of(torch.compile(act, backend="eager"), r(4), "relu") == []


@pytest.mark.parametrize("fullgraph", [False, True])
def test_the_recompile_limit_is_reported_first(fullgraph):
    f = compiled(act, fullgraph=fullgraph)
    with fuser.watch() as report, torch._dynamo.config.patch(recompile_limit=1):
        f(r(4), "a")
        if fullgraph:
            with pytest.raises(torch._dynamo.exc.FailOnRecompileLimitHit):
                f(r(4), "b")
        else:
            f(r(4), "b")
    (limit,) = report.triggers()[0].events
    assert limit.level == "recompile limit" and "recompile_limit" in limit.advice
    assert values_of(limit.changes[0]) == {"mode": ("'a'", "'b'")}


def test_jit_warns_once_and_reports_the_traces_that_it_drops(monkeypatch):
    monkeypatch.setattr(function, "MAX_TRACES", 10)
    f = fuser.jit(act)
    with fuser.watch() as report, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for number in range(20):
            f(r(4), f"request {number}")
    (warning,) = caught
    assert "`act` keeps recompiling" in str(warning.message)
    assert sum(event.level == "eviction" for event in report.events) == 10
    assert [len(t.events) for t in report.triggers() if t.subject == "`mode`"] == [19]


def test_a_guard_on_a_slices_length_is_written_as_that_slice():
    compiled = torch.compile(lambda x, n: x[:, :n].softmax(1) + 1, backend="fuser", dynamic=True)
    compiled(torch.randn(4, 9), 1)
    with fuser.watch() as report:
        compiled(torch.randn(4, 9), 5)
    assert "`x[:, 0:n].size(1)` sometimes gives a size of 1" in str(report)
    assert "SliceLength" not in str(report)
