"""Warm-up of definitions. Small ranges are checked against trying every point."""

import itertools
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import fuser
from codegen.pipeline import build_plan
from codegen.plan.tuning import tune, variant_of
from concretize.errors import LimitError
from concretize.symbolic.expr import apply, constant, evaluate
from concretize.symbolic.operations import SCALAR_OPS
from fuser import Range, TensorSpec
from fuser.service import kernels, plans
from fuser.service.service import SERVICE
from fuser.service.targets import target_named
from fuser.warmup import space, steps, variants
from fuser.warmup.warm_up import MAX_PLANS

pytestmark = pytest.mark.usefixtures("fresh")


def define(body):
    with fuser.FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1], name="x")
        a, b = (fd.define_scalar(dtype=torch.int64, name=name) for name in "ab")
        fd.add_output(body(fd.ops, x, a, b))
    return fd


def window(ops, x, a, b):
    return ops.softmax(x[:, a:b], -1)


@pytest.fixture
def found(monkeypatch):
    """Stops warm-up short of compiling, and gives the keys that it found."""
    keys = []

    def build(survey, *_):
        keys.extend(key for _, _, key in survey.found)
        return 0

    monkeypatch.setattr(steps, "_build", build)
    return keys


def keys_by_trying(fd, *ranges):
    keys = set()
    for rows, columns, a, b in itertools.product(*(range(r.low, r.high + 1) for r in ranges)):
        try:
            keys.add(fd.concretize([torch.empty(rows, columns, device="meta"), a, b]).key)
        except fuser.FuserError:
            continue
    return keys


BODIES = {
    "window": window,
    "step": lambda ops, x, a, b: x[:, a::b] + 1,
    "pad": lambda ops, x, a, b: ops.pad(x, [a, b]),
    "reshape": lambda ops, x, a, b: ops.reshape(x, [a, b]),
    "broadcast": lambda ops, x, a, b: x[:, :a] + x[b:],
    "amax": lambda ops, x, a, b: ops.amax(x[a][b:], [0]),
    "cat": lambda ops, x, a, b: ops.cat([x[:a], x[:, b:]], 1),
    "division": lambda ops, x, a, b: x[:, : x.size(1) // a + b % 3],
    "rounding": lambda ops, x, a, b: x[:, ops.ceil(a / b) : ops.trunc(x.size(1) * 0.5)],
    "no formula": lambda ops, x, a, b: x[:, ops.floor(ops.sqrt(a) * 0.9) : b & 3],
}


@pytest.mark.parametrize("name", BODIES)
def test_the_keys_found_are_exactly_those_that_some_call_has(name, found, monkeypatch):
    monkeypatch.setattr("fuser.service.generality.EXACT_PLANS", MAX_PLANS)
    fd, ranges = define(BODIES[name]), (Range(0, 2), Range(0, 4), Range(-3, 4), Range(-3, 4))
    fuser.warm_up(fd, TensorSpec(ranges[:2]), *ranges[2:])
    assert set(found) == keys_by_trying(fd, *ranges)


def test_the_search_is_complete_when_the_solver_gives_up(found, monkeypatch):
    monkeypatch.setattr(space, "_EFFORT", 1)
    fd, ranges = define(BODIES["reshape"]), (Range(1, 2), Range(2, 4), Range(-1, 2), Range(2, 4))
    fuser.warm_up(fd, TensorSpec(ranges[:2]), *ranges[2:])
    assert set(found) == keys_by_trying(fd, *ranges)


@settings(max_examples=400, deadline=None)
@given(st.sampled_from(sorted(SCALAR_OPS)), st.data())
def test_a_formula_gives_what_its_op_does(op, data):
    point = {}

    def operand():
        value = data.draw(st.integers(-7, 7))
        if data.draw(st.booleans()):
            return constant(value)
        point[varying := Range(value, value)] = value
        return varying.expr

    operands = [operand() for _ in range(SCALAR_OPS[op].arity)]
    if op in ("floor", "ceil", "trunc", "round"):
        operands = [apply("div", operands[0], operand())]
    if op == "slice_length" and data.draw(st.booleans()):
        operands[data.draw(st.integers(0, 2))] = constant(None)
    if op == "slice_length":
        operands[3] = apply("abs", operands[3])
    result, ranges = apply(op, *operands), space.SearchSpace(dict.fromkeys(point, ""))
    try:
        (value,) = evaluate([result], point)
    except (ArithmeticError, ValueError):
        return
    right, wrong = (
        ranges.region(test, point, None) for test in (result.eq(value), result.ne(value))
    )
    assert next(iter(space.Search(ranges, right)), None) == point
    assert next(iter(space.Search(ranges, wrong)), None) is None


def near_edges(low, high):
    edges = [n for n in (low, -2, -1, 0, 1, 2, 7, 8, 16, 17, 63, 64, 65, high) if low <= n <= high]
    return st.sampled_from(edges) | st.integers(low, high)


def test_any_call_in_range_passes_under_no_recompiles(device):
    fd, most = define(window), 300 if device.type == "cpu" else 5000
    spec = TensorSpec([Range(0, 70), Range(0, most)], device=device)
    warmed = fuser.warm_up(fd, spec, Range(-64, 64), Range(-most, most))
    before = fuser.stats()
    assert (warmed.plans, warmed.kernels) == (before.concretizations, before.kernels_compiled)

    @settings(max_examples=100, deadline=None, database=None)
    @given(near_edges(0, 70), near_edges(0, most), near_edges(-64, 64), near_edges(-most, most))
    def call(rows, columns, a, b):
        x = torch.randn(rows, columns, device=device)
        with fuser.no_recompiles():
            assert_close(fd.execute([x, a, b])[0], x[:, a:b].softmax(-1))

    call()
    assert fuser.stats() == before


def test_the_gpu_variants_found_are_exactly_those_that_some_call_has(monkeypatch):
    target, wanted = target_named("cuda:sm_90"), []
    monkeypatch.setattr(variants, "targets_on", lambda *_: lambda device: target)
    monkeypatch.setattr(SERVICE.kernels, "pin", lambda requests, _: wanted.extend(requests))
    monkeypatch.setattr(plans.PlanCache, "warm", lambda *_: None)
    fd, expected = define(window), set()
    fuser.warm_up(fd, TensorSpec([3, 144]), Range(0, 4), Range(10, 140))
    for a, b in itertools.product(range(5), range(10, 141)):
        inputs = [torch.empty(3, 144, device="meta"), a, b]
        plan = build_plan(fd.concretize(inputs), torch.device("cpu")).plan
        expected |= {
            (launch.kernel, variant_of(facts, inputs))
            for launch, _, facts in tune(plan, lambda device: target)
        }
    assert {request[1:3] for request in wanted} == expected and len(expected) > 4


def test_one_range_used_twice_means_equal_values(found):
    n = Range(2, 4096)
    assert fuser.warm_up(define(window), TensorSpec([8, n]), 0, n).plans == 1
    assert fuser.warm_up(define(window), [TensorSpec([8, n + 1]), 0, n]).plans == 1
    assert fuser.warm_up(define(window), TensorSpec([8, n]), 0, Range(2, 4096)).plans == 2


def test_strides_and_real_tensors_give_their_own_layouts():
    fd, cache, n = define(window), torch.randn(8, 32), Range(1, 32)
    fuser.warm_up(fd, TensorSpec([8, n], strides=[32, 1]), 0, 32)
    fuser.warm_up(fd, cache.t(), 1, Range(3, 7))
    with fuser.no_recompiles():
        for length in range(1, 33):
            fd.execute([cache[:, :length], 0, 32])
        fd.execute([cache.t(), 1, 5])
        with pytest.raises(fuser.RecompileError):
            fd.execute([cache, -3, 32])


def test_warmed_plans_and_variants_are_never_evicted(monkeypatch):
    monkeypatch.setattr(plans, "MAX_PLANS", 1)
    monkeypatch.setattr(kernels, "MAX_KERNELS", 1)
    fd = define(window)
    fuser.warm_up(fd, TensorSpec([Range(2, 64), 16]), Range(0, 2), 6)
    for a, b in [(-3, 16), (-3, -1), (2, 3), (5, 2)]:
        fd.execute([torch.randn(4, 16), a, b])
    with fuser.no_recompiles():
        for rows, a in itertools.product((2, 64), (0, 2)):
            fd.execute([torch.randn(rows, 16), a, 6])


def test_passing_the_limit_names_the_inputs_and_compiles_nothing():
    with pytest.raises(LimitError, match="more than 4 plans") as caught:
        fuser.warm_up(
            define(window),
            TensorSpec([Range(2, 9), 32]),
            Range(-40, 40),
            Range(-40, 40),
            max_plans=4,
        )
    assert "`a`, Range(-40, 40)" in str(caught.value) or "`b`, Range(-40, 40)" in str(caught.value)
    assert "x.size(0)" not in str(caught.value)
    assert fuser.stats().kernels_compiled == fuser.stats().concretizations == 0


def test_too_many_points_with_no_formula_are_refused():
    with pytest.raises(LimitError, match="each value of `b`"):
        fuser.warm_up(define(BODIES["no formula"]), TensorSpec([2, 9]), 1, Range(0, 10**6))


def test_a_size_that_the_definition_fixes_narrows_its_range(found):
    with fuser.FusionDefinition() as fd:
        fd.add_output(fd.define_tensor([7]) + 1)
    assert fuser.warm_up(fd, TensorSpec([Range(0, 99)])).plans == 1
    with pytest.raises(fuser.FuserError, match=r"must have shape \[7\]"):
        fuser.warm_up(fd, TensorSpec([Range(8, 99)]))


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: Range(3, 2), "is empty"),
        (lambda: Range(0.5, float("inf")), "must be an int or a finite float"),
        (lambda: TensorSpec([Range(0.5, 2)]), "not a Range of floats"),
        (lambda: TensorSpec([-1]), "cannot be negative"),
        (lambda: TensorSpec([Range(-1, 4)]), "cannot be negative"),
        (lambda: TensorSpec([2], "float32"), "must be a dtype"),
        (lambda: fuser.warm_up(abs, 1), "takes a FusionDefinition"),
        (lambda: fuser.warm_up(define(window), TensorSpec([2, 2])), "expected 3 inputs"),
        (lambda: fuser.warm_up(define(window), TensorSpec([2]), 0, 1), "must have rank 2"),
        (lambda: fuser.warm_up(define(window), 3, 0, 1), "must be a plain tensor"),
        (
            lambda: fuser.warm_up(define(BODIES["reshape"]), TensorSpec([3, 3]), 2, Range(1, 9)),
            "cannot reshape",
        ),
    ],
)
def test_a_mistake_is_named(attempt, message):
    with pytest.raises(fuser.FuserError, match=message):
        attempt()


def test_importing_fuser_loads_no_solver_and_no_compiler():
    code = "import sys, fuser; print({'z3', 'llvmlite', 'triton'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_no_call_after_warm_up_waits_for_sympy_to_be_imported():
    warm = "fuser.warm_up(fuser.jit(lambda x: x), fuser.TensorSpec([2]))"
    code = f"import sys, fuser; {warm}; print('sympy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "True\n"


def test_a_watch_counts_the_kernels_of_a_warm_up_and_no_recompiles_forbids_them(fresh):
    fd, ranges = define(window), (TensorSpec([4, Range(2, 9)]), 0, 9)
    with pytest.raises(fuser.RecompileError), fuser.no_recompiles():
        fuser.warm_up(fd, *ranges)
    assert fuser.stats().kernels_compiled == 0
    with fuser.watch() as report:
        warmed = fuser.warm_up(fd, *ranges)
    assert sum(event.kernels_compiled for event in report.events) == warmed.kernels > 0
    with fuser.watch() as report, fuser.no_recompiles():
        assert fuser.warm_up(fd, *ranges) == warmed
    assert not report.events
