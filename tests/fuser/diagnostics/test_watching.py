"""The ways in: `watch`, `no_recompiles`, `FUSER_LOG`, `fd.explain` and the profiler."""

import gc
import logging
import subprocess
import sys
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fuser
from fuser.diagnostics import misses
from fuser.diagnostics.report import Report
from tests.fuser.diagnostics.fusions import define, events_of, window

r = torch.randn
BOUNDS = [(0, 9), (1, 9), (-15, 9), (1, -2)]
"""Four keys, for 20 columns."""


def test_a_hit_records_nothing_and_runs_no_diagnostics():
    fd, called = window(), []
    for bounds in BOUNDS:
        fd.execute([r(4, 20), *bounds])
    with fuser.watch() as report, fuser.no_recompiles():
        sys.setprofile(lambda frame, *_: called.append(frame.f_code.co_filename))
        for bounds in BOUNDS * 2:
            fd.execute([r(5, 21), *bounds])
        sys.setprofile(None)
    assert report.events == []
    files = "\n".join(called).replace(__file__, "")
    assert called and "fuser/diagnostics/" not in files and "fuser/events/" not in files


def test_a_miss_that_nobody_watches_builds_no_event_and_imports_nothing_heavy():
    script = """if True:
        import sys, torch, fuser
        from fuser.diagnostics.events import Cause, Event
        fuser.jit(lambda x, n: x * n)(torch.ones(4), 2)
        assert "sympy" not in sys.modules  # which holds the rules of slices
        fuser.jit(lambda x, n: x[:n] * 2)(torch.ones(4), 2)
        assert not Cause.__pydantic_complete__ and not Event.__pydantic_complete__
        assert not {"rich", "torch._dynamo"} & sys.modules.keys()
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def test_watches_nest_and_end():
    fd = window()
    with fuser.watch() as outer:
        fd.execute([r(4, 20), *BOUNDS[0]])
        with fuser.watch() as inner:
            fd.execute([r(4, 20), *BOUNDS[1]])
        fd.execute([r(4, 20), *BOUNDS[2]])
    fd.execute([r(4, 20), *BOUNDS[3]])
    assert len(outer.events) == 3 and inner.events == outer.events[1:2]
    assert Report.model_validate_json(outer.model_dump_json()) == outer


def test_threads_that_miss_together_make_one_event_for_each_key():
    fd, start = window(), threading.Barrier(4)

    def work(shift):
        with fuser.watch():
            start.wait()
            for bounds in BOUNDS[shift:] + BOUNDS[:shift]:
                fd.execute([r(4, 20), *bounds])

    with fuser.watch() as report, ThreadPoolExecutor(4, "worker") as pool:
        list(pool.map(work, range(4)))
    assert len(report.events) == len(BOUNDS)
    assert all(event.thread.startswith("worker") for event in report.events)


def test_a_report_keeps_the_latest_events_and_no_tensor():
    fd, scores = window(), r(4, 20)
    alive = weakref.ref(scores)
    with fuser.watch(limit=2, graphs=True) as report:
        for bounds in BOUNDS:
            fd.execute([scores, *bounds])
    assert (len(report.events), report.dropped) == (2, 2)
    assert "last = -2" in str(report.events[-1]) and "2 older events" in str(report)
    del scores
    gc.collect()
    assert alive() is None


def test_no_recompiles_explains_and_changes_nothing():
    def store(fd, cache, n):
        fd.add_output(cache + fd.ops.sum(cache[:n], [0]), alias_input=cache)

    fd, cache = define(store, cache=1, n=int), torch.ones(6)
    fd.execute([torch.ones(6), 3])
    before = fuser.stats()
    with fuser.watch() as report, fuser.no_recompiles():
        for _ in range(2):
            with pytest.raises(fuser.RecompileError, match=r"n = -2, was 3") as caught:
                fd.execute([cache, -2])
    assert isinstance(caught.value, fuser.FuserError)
    assert caught.value.event.changes[0].new == "negative"
    assert (fuser.stats(), report.events, cache._version) == (before, [], 0)
    assert cache.tolist() == [1] * 6
    fd.execute([cache, -2])
    assert cache.tolist() == [5] * 6


def test_no_recompiles_leaves_a_wrong_call_its_own_error():
    with fuser.no_recompiles(), pytest.raises(TypeError, match="must have rank 2"):
        window().execute([r(4), 0, 2])


def test_no_recompiles_nests_and_binds_other_threads_only_on_request():
    with ThreadPoolExecutor(1) as pool, fuser.no_recompiles():
        with fuser.no_recompiles(all_threads=True), pytest.raises(fuser.RecompileError):
            pool.submit(window().execute, [r(4, 20), 0, 9]).result()
        pool.submit(window().execute, [r(4, 20), 0, 9]).result()
        with pytest.raises(fuser.RecompileError, match="first call"):
            window().execute([r(4, 20), 0, 9])


def test_a_function_that_keeps_missing_warns_once(fresh, monkeypatch):
    monkeypatch.setitem(misses.WARN_AT, "plan", 2)
    fd = window()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for bounds in BOUNDS:
            fd.execute([r(4, 20), *bounds])
    (warning,) = caught
    assert warning.filename == __file__
    assert "keeps recompiling" in str(warning.message) and "first = 1, was 0" in str(
        warning.message
    )


@pytest.mark.parametrize(
    ("topic", "says"),
    [("recompiles", "new plan in"), ("graphs", "slice(scores"), ("kernels", "define ")],
)
def test_each_topic_is_logged_alone(topic, says, fresh, monkeypatch, caplog):
    monkeypatch.setenv("FUSER_LOG", f" {topic},")
    fd = window()
    for _ in range(2):
        fd.execute([r(4, 20), 1, 9])
    (record,) = caplog.records
    assert record.name == f"fuser.{topic}" and says in record.getMessage()


def test_the_log_reaches_stderr_where_logging_is_not_set_up(monkeypatch, capsys):
    monkeypatch.setenv("FUSER_LOG", "recompiles")
    monkeypatch.setattr(logging.getLogger("fuser"), "propagate", False)
    window().execute([r(4, 20), 1, 9])
    assert "first call" in capsys.readouterr().err


def test_a_misspelt_topic_is_named(monkeypatch):
    monkeypatch.setenv("FUSER_LOG", "recompile")
    with pytest.raises(fuser.FuserError, match="FUSER_LOG has 'recompile', but takes recompiles"):
        window().execute([r(4, 20), 1, 9])


def test_explain_foresees_hits_and_misses_and_builds_nothing(fresh, device):
    fd, scores = window(), r(4, 20, device=device)
    cold = fd.explain([scores, 0, 9])
    assert (cold.hit, cold.kernels_needed, cold.cause.note) == (
        False,
        1,
        "first call of this graph",
    )
    assert fuser.stats().concretizations == fuser.stats().kernels_compiled == 0
    fd.execute([scores, 0, 9])
    assert "would hit" in str(fd.explain([scores, 0, 8]))
    with fuser.no_recompiles():
        moved = fd.explain([scores, 1, 9])
    assert (moved.hit, moved.kernels_needed) == (False, 0)
    assert moved.cause.changes == events_of(fd.execute, [scores, 1, 9])[0].changes


def test_explain_shows_branches_rewrites_segments_refusals_and_library_calls(library_matmul):
    def mixed(fd, x, n):
        y = x[:, :n]
        z = fd.ops.softmax(y, -1)
        centred = z - fd.ops.sum(z, [0])
        return fd.ops.matmul(centred, fd.ops.permute(y, [1, 0]))

    found = define(mixed, x=2, n=int).explain([torch.empty(4, 20, device="meta"), 99])
    assert "slice, stop of axis 1: extent   (n >= x.size(1))" in [b.text for b in found.branches]
    assert [(i.source.text, i.text) for i in found.rewrites] == [("y = x[:, :n]", "slice -> set")]
    assert len(found.segments) >= 2
    assert any("shapes or reduced axes differ" in item.text for item in found.refusals)
    assert any("a library call reads it" in item.text for item in found.refusals)
    assert [item.text for item in found.aten] == ["matmul"]
    assert all(item.text in str(found) for item in found.refusals + found.segments)


def test_kernels_and_stages_have_names_in_the_profiler(device):
    fd, inputs = window(), [r(4, 20, device=device), 1, 9]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        results = [fd.execute(inputs)[0] for _ in range(3)]
    names = [event.name for event in profile.events()]
    assert sum(name.startswith("fused_") for name in names) == 3
    assert [names.count(f"fuser: {name}") for name in ("concretize", "segment", "compile")] == [
        1
    ] * 3
    torch.testing.assert_close(results[-1], inputs[0][:, 1:9].softmax(-1))
