"""The seeded short form of the fuzzer. `scripts/fuzz.py` is the long one."""

import random

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from concretize.graph.ops import OPS
from fuser.reference.evaluate import evaluate
from tests.fuzz.check import Disagreement, calls, check, check_success
from tests.fuzz.generate import generate
from tests.fuzz.layers import check_layer
from tests.fuzz.program import NAMES


def program(seed):
    return generate(random.Random(seed))


@settings(
    max_examples=120,
    derandomize=True,
    database=None,
    deadline=None,
    report_multiple_bugs=False,
    suppress_health_check=list(HealthCheck),
)
@given(source=st.randoms(use_true_random=False), seed=st.integers(0, 2**32))
@pytest.mark.parametrize("target", ["auto", "triton"])
def test_random_programs_agree_with_eager(monkeypatch, target, source, seed):
    monkeypatch.setenv("FUSER_TARGET", target)
    check(generate(source), seed, large=0)


@pytest.mark.parametrize("seed", range(12))
def test_random_products_and_attention_agree_with_eager(seed, monkeypatch):
    monkeypatch.setenv("FUSER_MATMUL", "generated")
    assert check_layer(seed)["calls"]


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(400))
def test_random_programs_agree_with_eager_on_a_gpu(seed):
    check(program(seed), seed, large=0.3, gpu=True)


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_the_reference_and_the_repro_scripts_agree_with_plain_torch():
    for seed in range(150):
        drawn = program(seed)
        fd, expected = drawn.define(), next(calls(drawn, seed, 0), None)
        if expected is None or expected.failure:
            continue
        scope = {}
        exec(fd.repro_script(expected.inputs).partition("fd.validate")[0], scope)
        for graph in (fd._graph, scope["fd"]._graph):
            check_success(drawn, lambda inputs, graph=graph: evaluate(graph, inputs), expected)


def test_the_programs_cover_the_op_table():
    used = {node.op for seed in range(1500) for node in program(seed).define()._graph.nodes}
    made_only_by_tracing = {"aliased", "call", "result", "require", "transfer", "window"}
    made_only_by_tracing |= {"item", "unsized", "ragged_reduce", "ragged_number", "compact"}
    made_only_by_tracing |= {"cumprod", "cummax", "cummin", "logcumsumexp"}
    made_only_by_tracing |= {"scatter_reduce", "threefry", "blank"}
    assert OPS.keys() - used == made_only_by_tracing


def test_a_small_error_in_the_oracle_is_noticed(monkeypatch):
    softplus = NAMES["F"].softplus
    monkeypatch.setattr(NAMES["F"], "softplus", lambda x: softplus(x) * (1 + 1e-4))
    with pytest.raises(Disagreement, match=r"(?s)is wrong in.*fd\.validate"):
        for seed in range(1500):
            if "softplus" in str(program(seed)):
                check(program(seed), seed, large=0)
