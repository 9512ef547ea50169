"""Segments that repeat each other are lowered once, and each still gets its own arguments."""

import pytest
import torch

import fuser
from benchmarks import large_graphs
from codegen.fuse import repeats
from codegen.pipeline import lower_graph
from tests.eager import EAGER, check, define, define_inputs

pytestmark = pytest.mark.usefixtures("library_matmul")


@pytest.fixture
def lowered(monkeypatch):
    calls, lower = [], repeats.lower
    monkeypatch.setattr(repeats, "lower", lambda *args: calls.append(args) or lower(*args))
    return calls


def layers(step, count=6):
    """A matmul by the identity keeps each layer in a kernel of its own."""

    def program(o, x, eye, *rest):
        for number in range(count):
            x = step(o, x @ eye, number, *rest)
        return x

    return program


def test_twelve_equal_layers_are_lowered_once(lowered):
    def layer(o, x, number, weights):
        return o.softmax(x * weights[number], -1)

    inputs = torch.randn(3, 5), torch.eye(5), torch.randn(12, 5)
    fd = check(layers(layer, 12), *inputs)
    assert len(lowered) == 1
    assert len(lower_graph(fd.concretize(inputs).graph).launches) == 12


@pytest.mark.parametrize("make", [large_graphs.cache_updates, large_graphs.parallel_units])
def test_ten_times_the_units_are_lowered_no_more_often(make, lowered):
    counts = []
    for graph in (make(80), make(800)):
        with fuser.FusionDefinition() as fd:
            values = define_inputs(fd, graph.inputs)
            fd.add_output(graph.program(fd.ops, *values), values[0] if graph.in_place else None)
        lowered.clear()
        lower_graph(fd.concretize(graph.inputs).graph)
        counts.append(len(lowered))
    assert counts[1] <= counts[0] <= 6


STEPS = {
    "constants": lambda o, x, n, t: x * [1, 0.5, -1, 2.0, 1, -0.25][n] + [0, 0.0, 1, 2, 2, -0.0][n],
    "constants that start equal": lambda o, x, n, t: x * (1.0 + n) + (1.0 - n),
    "exponents": lambda o, x, n, t: o.pow(o.abs(x), [2, 0.5, 1, -1, 3, 0.25][n]) + n,
    "rows": lambda o, x, n, t: x + t[n],
    "rows that start equal": lambda o, x, n, t: x + t[n] * t[2 * n],
    "rows a fixed way apart": lambda o, x, n, t: x + t[n] * t[n + 3],
    "padded rows": lambda o, x, n, t: x + o.pad(t[n, 2:], [2, 0], n),
    "sizes as values": lambda o, x, n, t: x + (t.size(0) + n) * 0.5,
    "gathers": lambda o, x, n, t: o.index_select(t[n], 0, o.iota(t.size(1)) // (n + 1)) + x,
    "updates": lambda o, x, n, t: o.slice_scatter(x, t[n, :1] * n, 1, n % 3, n % 3 + 1),
    "narrow types": lambda o, x, n, t: (
        o.cast(o.cast(t[n] * 50, torch.int8) * (50 * n) // (n + 1), torch.float32) + x
    ),
}


@pytest.mark.parametrize("name", STEPS)
def test_each_repeat_gets_its_own_arguments(name, device):
    inputs = torch.randn(3, 5), torch.eye(5), torch.rand(12, 5)
    check(layers(STEPS[name]), *inputs, device=device)


def test_a_failure_in_a_repeat_is_raised():
    def step(o, x, number):
        return o.cast(o.cast(x, torch.int64) // (5 - number), torch.float32)

    inputs = torch.randn(3, 5), torch.eye(5)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        layers(step)(EAGER, *inputs)
    with pytest.raises(fuser.FuserError, match="ZeroDivisionError"):
        define(layers(step), *inputs).execute(inputs)
