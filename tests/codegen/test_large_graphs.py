"""Nothing recurses over a graph, and nothing grows faster than it does."""

import gc
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fuser
from benchmarks import large_graphs
from codegen.fuse.grouping import MAX_KERNEL_COST
from codegen.pipeline import lower_graph
from tests.eager import EAGER, check, define_inputs


def _define(graph):
    with fuser.FusionDefinition() as fd:
        values = define_inputs(fd, graph.inputs)
        fd.add_output(graph.program(fd.ops, *values), values[0] if graph.in_place else None)
    return fd


def _whole_life(graph):
    """Defines, prints, hashes, pickles, concretizes, compiles, runs and frees."""
    fd = pickle.loads(pickle.dumps(_define(graph)))
    call = fd.concretize(graph.inputs)
    assert all([str(fd), str(call), str(call.key), repr(call.key), {call.key, fd._graph}])
    inputs = [x.clone() if torch.is_tensor(x) else x for x in graph.inputs]
    outputs = fd.execute(inputs)
    return inputs[0] if graph.in_place else outputs[0]


@pytest.mark.parametrize(
    ("make", "count", "most_kernels"),
    [
        (large_graphs.chain, 20_000, 8),
        (large_graphs.chain_of_scalars, 20_000, 8),
        (large_graphs.cache_updates, 10_000, 3),
        (large_graphs.parallel_units, 2_000, 6),
        (large_graphs.pair_sums, 60, 3),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_a_large_graph_needs_a_small_stack_and_few_kernels(make, count, most_kernels, fresh):
    graph, limit = make(count), sys.getrecursionlimit()
    sys.setrecursionlimit(1000)  # torch.compile raises it for the whole process
    threading.stack_size(512 * 1024)
    try:
        with ThreadPoolExecutor(1) as thread:
            result = thread.submit(_whole_life, graph).result()
    finally:
        threading.stack_size(0)
        sys.setrecursionlimit(limit)
    if graph.in_place:  # eager would copy the whole cache at each step
        expected, row, position = graph.inputs
        expected[position : position + count] = row + torch.arange(count)[:, None]
    else:
        expected = graph.program(EAGER, *graph.inputs)
    torch.testing.assert_close(result, expected)
    assert fuser.stats().kernels_compiled <= most_kernels


@pytest.mark.parametrize(
    "make", [large_graphs.chain_of_scalars, large_graphs.parallel_units, large_graphs.pair_sums]
)
def test_these_graphs_run_on_each_back_end(make, device):
    graph = make(20)
    check(graph.program, *graph.inputs, device=device)


def _kernels(fd, inputs):
    return [launch.bound.kernel for launch in lower_graph(fd.concretize(inputs).graph).launches]


@pytest.mark.parametrize("make", [large_graphs.chain, large_graphs.pair_sums])
def test_the_code_grows_in_proportion_to_the_graph(make):
    small, large = (
        sum(len(kernel.body) for kernel in _kernels(_define(graph), graph.inputs))
        for graph in (make(60), make(600))
    )
    assert large <= 13 * small


def test_a_sum_of_many_inputs_is_cut_into_kernels_of_bounded_size():
    inputs = [torch.randint(9, (5,)) for _ in range(600)] + list(range(600))
    kernels = _kernels(check(lambda o, *terms: sum(terms), *inputs), inputs)
    assert max(len(k.pointers) + k.sizes + len(k.scalars) for k in kernels) <= MAX_KERNEL_COST
    assert max(len(k.body) for k in kernels) <= 2 * MAX_KERNEL_COST


def test_many_outputs_of_one_input_are_cut_into_kernels_of_bounded_size():
    inputs = [torch.randn(5), *(n / 7 for n in range(300))]
    kernels = _kernels(check(lambda o, x, *scales: [x * s for s in scales], *inputs), inputs)
    assert max(len(kernel.pointers) for kernel in kernels) <= 17
    assert len(set(kernels)) <= 2


def test_a_chain_of_views_folds_into_one_address():
    def program(o, x, *starts):
        for start in starts:
            x = o.transpose(x[start:], 0, 1)
        return x * 2

    inputs = [torch.randn(1100, 1100), *[1] * 2000]
    (kernel,) = _kernels(check(program, *inputs), inputs)
    assert len(kernel.body) < 20


def test_a_tensor_of_the_highest_rank(device):
    x = torch.randn([2, 1, 1, 1] * 8)
    check(lambda o, x: o.amax(o.permute(x, [*range(32)][::-1]) + x, [0, 7, 31]), x, device=device)


def test_the_collector_is_paused_only_while_a_fusion_is_recorded():
    with pytest.raises(KeyError), fuser.FusionDefinition():
        assert not gc.isenabled()
        raise KeyError
    assert gc.isenabled()
