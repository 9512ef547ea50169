"""A compile that fails stops at once, says why and where, and leaves nothing behind."""

import os
import time
from dataclasses import replace

import pytest
import torch

import fuser
from codegen.cpu.target import CpuTarget
from concretize.normalize.normalize import normalize
from concretize.normalize.verify import verify
from tests.eager import assert_like_eager, define

X = torch.rand(4, 5)
FUNCTIONS = (
    "erf",
    "sin",
    "cos",
    "tan",
    "exp",
    "log",
    "sqrt",
    "tanh",
    "atan",
    "sinh",
    "cosh",
    "neg",
)


def many_kernels(o, x):
    return [getattr(o, name)(o.pad(x, [0, width], 1)) for width, name in enumerate(FUNCTIONS)]


@pytest.fixture
def attempts(monkeypatch):
    """The kernels that the CPU target is asked for, while it cannot compile `erf`."""
    names, compile = [], CpuTarget.compile

    def failing(self, kernel, variant, about):
        names.append(about.name)
        if "erf" in about.name:
            raise NotImplementedError("no erf today")
        time.sleep(0.2)
        return compile(self, kernel, variant, about)

    monkeypatch.setattr(CpuTarget, "compile", failing)
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    return names


def test_the_error_names_the_cause_the_segment_and_the_line(fresh, attempts):
    with pytest.raises(
        fuser.FuserError, match=r"(?s)fused_erf.*no erf today.*test_failures"
    ) as caught:
        define(many_kernels, X).execute([X])
    assert isinstance(caught.value.__cause__, NotImplementedError)
    assert "return [getattr(o, name)" in str(caught.value)


def test_the_rest_is_cancelled_and_nothing_is_retried_or_kept(fresh, attempts, monkeypatch):
    fd = define(many_kernels, X)
    with pytest.raises(fuser.FuserError):
        fd.execute([X])
    assert len(set(attempts)) == len(attempts) < len(FUNCTIONS)
    assert (fuser.stats().concretizations, fuser.stats().kernels_compiled) == (0, 0)
    monkeypatch.undo()
    monkeypatch.setenv("FUSER_CACHE_SIZE_MB", "0")
    assert_like_eager(fd, many_kernels, X)


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        ({"op": "softmax"}, "not a primitive"),
        ({"args": (1,)}, "an operand comes after it"),
        ({"order": (0, 0)}, "each axis once"),
        ({"shape": (), "order": ()}, "does not broadcast"),
        ({"op": "copy", "dtype": torch.int8}, "changes its operand's type"),
    ],
)
def test_the_verifier_stops_a_malformed_graph(damage, problem):
    graph = normalize(define(lambda o, x: -x, X).concretize([X]).graph)
    given, negated = graph.nodes
    with pytest.raises(fuser.FuserError, match=rf"(?s){problem}.*test_failures"):
        verify(replace(graph, nodes=(given, negated._replace(**damage))))
