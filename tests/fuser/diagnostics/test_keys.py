"""Every kind of key field is explained, by name, line and value."""

import math
from typing import NamedTuple

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fuser
from concretize.concrete.key import Kind
from fuser.diagnostics import advice
from fuser.service import plans
from tests.fuser.diagnostics.fusions import define, events_of, holds, this_line, values_of, window

r = torch.randn
shared = r(8)


def scale(fd, x):
    return x * 2


def cut(fd, x, a, b, step):
    return x[a:b:step] * 2


def pick(fd, x, i):
    return x[i] * 2


def fold(fd, x, rows, columns):
    return fd.ops.reshape(x, [rows, columns]) * 2


def flatten_part(fd, x, n):
    return fd.ops.reshape(x[:, :n], [-1]) * 2


def add(fd, x, y):
    return x + y


def widen(fd, x, left):
    return fd.ops.pad(x, [left, 0])


def total(fd, x):
    return fd.ops.sum(x, [1])


def store(fd, cache, new):
    fd.add_output(new * 2, alias_input=cache)


class Case(NamedTuple):
    fusion: tuple
    before: list
    after: list
    line: str
    says: str


CUT = cut, {"x": 1, "a": int, "b": int, "step": int}
FOLD = fold, {"x": 2, "rows": int, "columns": int}
CASES = {
    Kind.EMPTY: Case(
        (scale, {"x": 2}),
        [r(3, 4)],
        [r(0, 4)],
        "define_tensor",
        "emptiness: not empty -> empty on axes [0]   (x.size(0) = 0, was 3)",
    ),
    Kind.LAYOUT: Case(
        (scale, {"x": 2}),
        [r(3, 4)],
        [r(4, 3).t()],
        "define_tensor",
        "layout: contiguous -> strided, in order [1, 0]   (x.stride() = (1, 3), was (4, 1))",
    ),
    Kind.OVERLAP: Case(
        (store, {"cache": 1, "new": 1}),
        [r(4), r(4)],
        [shared[:4], shared[2:6]],
        "define_tensor",
        "shared memory: none -> cache and new overlap"
        "   (overlapping inputs = [cache, new], was [])",
    ),
    Kind.STEP: Case(
        CUT,
        [r(9), 1, 8, 1],
        [r(9), 1, 8, 3],
        "x[a:b:step]",
        "step of axis 0: one -> greater   (step = 3, was 1)",
    ),
    Kind.START: Case(
        CUT,
        [r(9), 0, 8, 1],
        [r(9), -5, 8, 1],
        "x[a:b:step]",
        "start of axis 0: zero -> negative   (a = -5, was 0)",
    ),
    Kind.STOP: Case(
        CUT,
        [r(9), 1, 8, 1],
        [r(7), 1, 8, 1],
        "x[a:b:step]",
        "stop of axis 0: positive -> extent   (x.size(0) = 7, was 9)",
    ),
    Kind.LENGTH: Case(
        CUT,
        [r(9), 1, 8, 1],
        [r(9), 1, 2, 1],
        "x[a:b:step]",
        "length of axis 0: general -> one   (b = 2, was 8)",
    ),
    Kind.INDEX: Case(
        (pick, {"x": 2, "i": int}),
        [r(3, 4), 1],
        [r(3, 4), -1],
        "x[i]",
        "index of axis 0: not negative -> negative   (i = -1, was 1)",
    ),
    Kind.SIZE: Case(
        FOLD,
        [r(4, 6), 8, 3],
        [r(4, 6), -1, 3],
        "reshape(x, [rows, columns])",
        "size of axis 0: given -> inferred   (rows = -1, was 8)",
    ),
    Kind.BROADCAST: Case(
        (add, {"x": 1, "y": 1}),
        [r(4), r(4)],
        [r(4), r(1)],
        "x + y",
        "broadcast of axis 0: equal -> right is 1   (y.size(0) = 1, was 4)",
    ),
    Kind.GROUPING: Case(
        FOLD,
        [r(4, 6), 8, 3],
        [r(8, 3), 8, 3],
        "reshape(x, [rows, columns])",
        "grouping: [0, 1] -> [0, 1] -> [0] -> [0], [1] -> [1]   (x.size(0) = 8, was 4)",
    ),
    Kind.VIEW: Case(
        (flatten_part, {"x": 2, "n": int}),
        [r(32).as_strided((3, 4), (9, 2)), 3],
        [r(32).as_strided((3, 4), (6, 2)), 3],
        "reshape(x[:, :n], [-1])",
        "view: copy -> view   (x.stride() = (6, 2), was (9, 2))",
    ),
    Kind.RESIZE: Case(
        (widen, {"x": 1, "left": int}),
        [r(5), 2],
        [r(5), -2],
        "pad(x, [left, 0])",
        "resize of axis 0: general -> crop   (left = -2, was 2)",
    ),
    Kind.REDUCED: Case(
        (total, {"x": 2}),
        [r(3, 4)],
        [r(3, 1)],
        "sum(x, [1])",
        "reduced extent: general -> one   (x.size(1) = 1, was 4)",
    ),
}


BY_MACHINE = (Kind.DETERMINISM, Kind.ROWS, Kind.PROPORTIONS)
"""test_determinism.py, test_product_rule.py and test_products.py have their reports."""


@pytest.mark.parametrize("kind", [kind for kind in Kind if kind not in BY_MACHINE])
def test_each_kind_of_field_is_explained(kind):
    (body, inputs), before, after, line, says = CASES[kind]
    fd = define(body, **inputs)
    fd.execute(before)
    (event,) = events_of(fd.execute, after)
    (change,) = event.changes
    assert (event.level, event.function) == ("plan", body.__name__)
    assert change.subject.startswith(kind.value)
    assert str(change) == says
    assert line in change.source.text
    assert change.reuse and change.advice and kind in advice.FOR_FIELD


def test_an_event_names_the_call_the_cost_and_the_condition(fresh):
    fd, scores = window(), r(8, 64)
    (first,) = events_of(fd.execute, [scores, 0, 60])
    assert (first.note, first.kernels_compiled, first.kernels_reused) == (
        "first call of this graph",
        1,
        0,
    )
    with fuser.watch() as report:
        line, _ = this_line(), fd.execute([scores, -15, 60])
    (event,) = report.events
    assert (event.call_site.file, event.call_site.line) == (__file__, line)
    assert {"concretize", "segment", "host code", "compile", "link"} <= event.stages.keys()
    headline, source, change, reuse, *_ = str(event).splitlines()
    assert headline.startswith(f"window (test_keys.py:{line}): new plan in ")
    assert headline.endswith(", 0 kernels compiled, 1 reused")
    assert source.endswith("  return fd.ops.softmax(scores[:, first:last], -1)")
    assert change == "    start of axis 1: zero -> negative   (first = -15, was 0)"
    assert reuse == "    reused while -scores.size(1) < first < 0"


def test_the_difference_is_from_the_closest_key_and_not_the_latest():
    fd, scores = window(), r(8, 64)
    fd.execute([scores, 3, 60])
    fd.execute([r(64, 8).t(), -9, 99])
    fd.execute([scores, 9, 3])
    (event,) = events_of(fd.execute, [scores, 3, -2])
    assert [values_of(change) for change in event.changes] == [{"last": ("60", "-2")}]


@pytest.mark.parametrize(
    ("before", "after", "says"),
    [((0, 99), (9, 3), "not empty -> empty"), ((9, 3), (0, 99), "empty -> not empty")],
)
def test_keys_that_share_no_decision_on_an_op_are_still_told_apart(before, after, says):
    fd, scores = window(), r(8, 64)
    fd.execute([scores, *before])
    (event,) = events_of(fd.execute, [scores, *after])
    assert f"length of axis 1: {says}" in str(event)
    assert values_of(event.changes[0])["first"] == (str(before[0]), str(after[0]))


def test_an_evicted_plan_is_reported_when_it_goes_and_when_it_is_missed(monkeypatch):
    monkeypatch.setattr(plans, "MAX_PLANS", 2)
    fd, scores = window(), r(8, 64)
    fd.execute([scores, 0, 60])
    fd.execute([scores, 1, 60])
    assert [e.level for e in events_of(fd.execute, [scores, -9, 60])] == ["plan", "eviction"]
    assert "evicted" in events_of(fd.execute, [scores, 0, 60])[0].note


def chain(fd, x, a, b, c):
    for _ in range(3):
        x = x[:, a::c][:, :b]
    return x


def padded(fd, x, a, b, c):
    return fd.ops.pad(x, [a, b])[c]


def refolded(fd, x, a, b, c):
    return fd.ops.reshape(x, [a // c, -1])[:, b:]


def joined(fd, x, a, b, c):
    return fd.ops.sum(x[:a] + x[b:], [0])


numbers = st.sampled_from([-7, -3, -2, -1, 0, 1, 1, 2, 2, 3, 4, 6])
sizes = st.sampled_from([0, 1, 2, 3, 4, 4, 6, 6])
tensors = st.builds(
    lambda m, n, layout: [r(m, n), r(m, n), r(n, m).t(), r(m, n + 1)[:, :n]][layout],
    sizes,
    sizes,
    st.integers(0, 3),
)
calls = st.tuples(tensors, numbers, numbers, numbers)


def is_served(fd, inputs):
    try:
        with fuser.no_recompiles():
            fd.execute(inputs)
    except fuser.RecompileError as error:
        assert error.event.changes and all(change.values for change in error.event.changes)
        return error.event.level != "plan"
    except fuser.FuserError:
        return False
    return True


@pytest.mark.parametrize("body", [chain, padded, refolded, joined])
@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(first=calls, others=st.lists(calls, min_size=3, max_size=3))
def test_the_stated_condition_holds_exactly_when_the_plan_is_reused(body, first, others):
    fd = define(body, x=2, a=int, b=int, c=int)
    try:
        (event,) = events_of(fd.execute, first)
    except fuser.FuserError:
        return
    # Calls that differ in one input lie on both sides of the condition's edges.
    near = [(*first[:n], other[n], *first[n + 1 :]) for other in others for n in range(4)]
    for inputs in (first, *near, *others):
        assert holds(event.reuse, **dict(zip("xabc", inputs))) == is_served(fd, inputs)


@pytest.mark.parametrize("name", ["len", "range", "min", "math"])
def test_the_condition_holds_for_an_argument_with_the_name_of_a_built_in(name):
    def body(fd, x, n):
        return x[: fd.ops.minimum(n, fd.ops.floor(n / 2))][n:] * 2

    fd, x = define(body, **{"x": 1, name: int}), r(40)
    (event,) = events_of(fd.execute, [x, 6])
    assert "__import__" in str(event.reuse)
    for n in range(1, 45):
        scope = {"math": math, "x": x, name: n}
        assert holds(event.reuse, **scope) == is_served(fd, [x, n])
