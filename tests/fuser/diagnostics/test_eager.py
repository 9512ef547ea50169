"""What is not compiled is reported too, with its line."""

import pytest
import torch
from torch.testing import assert_close

import fuser
from fuser.diagnostics import advice, logfile
from tests.fuser.diagnostics.fusions import events_of

r = torch.randn


@pytest.fixture(autouse=True)
def _no_earlier_traces(fresh):
    torch.compiler.reset()


def compiled(function, **options):
    return torch.compile(function, backend="fuser", **options)


def at(level, events):
    return [event for event in events if event.level == level]


def noisy(x):
    for _ in range(2):
        print(end="")
        x = x * 2
    return x


def branching(x):
    y = x * 2
    if y.sum() > 0:
        y = y + 1
    return y


def test_a_function_that_a_graph_break_leaves_in_eager_leads_the_report():
    x = r(4)
    with fuser.watch() as report:
        assert_close(compiled(noisy)(x), x * 4)
    (event,) = report.triggers()[0].events
    assert (event.level, event.function, event.advice) == ("runs in eager", "noisy", advice.SKIPPED)
    assert (event.source.file, event.source.text) == (__file__, 'print(end="")')
    assert "builtin" in event.note and report.summary.endswith("Not compiled: noisy.")


def test_each_later_watch_sees_a_call_that_dynamo_has_given_up_on():
    f, x = compiled(noisy), r(4)
    f(x)
    assert events_of(lambda: None) == []
    for _ in range(2):
        with fuser.no_recompiles():
            (event,) = events_of(lambda: [f(x), f(x)])
        assert (event.level, event.function) == ("runs in eager", "noisy")
        assert (event.source.text, event.advice) == ('print(end="")', advice.SKIPPED)
    torch.compiler.reset()
    assert [event.level for event in events_of(f, x)] == ["Dynamo trace", "runs in eager"]


def test_a_later_watch_sees_the_calls_that_are_past_the_recompile_limit():
    f, x = compiled(lambda x, label: x * len(label)), r(4)
    with torch._dynamo.config.patch(recompile_limit=1):
        f(x, "a"), f(x, "bb")
    assert events_of(f, x, "a") == []
    (event,) = events_of(f, x, "ccc")
    assert event.level == "runs in eager" and "recompile_limit" in event.advice


def test_a_graph_break_names_its_line_and_what_follows_it():
    events = events_of(compiled(branching), torch.ones(4))
    (event,) = at("graph break", events)
    assert event.source.text == "if y.sum() > 0:" and "Data-dependent" in event.note
    names = [trace.function for trace in at("Dynamo trace", events)]
    assert names == ["branching", f"branching (after line {event.source.line})"]


def test_with_fullgraph_a_break_stays_an_error():
    with fuser.watch() as report, pytest.raises(torch._dynamo.exc.Unsupported):
        compiled(noisy, fullgraph=True)(r(4))
    assert report.events == []


@pytest.mark.parametrize("wrap", [fuser.jit, compiled])
def test_an_op_left_to_aten_is_reported_once_for_its_line_and_a_matmul_is_not(wrap):
    def ordered(x):
        for _ in range(2):
            x = (x @ x).sort()[0]
        return x

    f = wrap(ordered)
    (event,) = at("left to ATen", events_of(f, r(4, 4)))
    assert (event.function, event.source.text) == ("ordered", "x = (x @ x).sort()[0]")
    assert "aten.sort" in event.note and fuser.stats().fallback_ops == 2
    assert events_of(f, r(4, 4)) == []


def test_each_eager_call_is_watched_and_only_the_first_is_logged(monkeypatch, tmp_path):
    monkeypatch.setenv("FUSER_LOG_FILE", str(tmp_path / "log"))
    f, x = fuser.jit(lambda x: x * 2), r(4).to_sparse()
    events = events_of(lambda: [f(x), f(x)])
    assert [(e.level, e.note) for e in events] == [
        ("runs in eager", "`x` is no plain, dense tensor")
    ] * 2
    assert logfile.read(tmp_path / "log").report.events == events[:1]
