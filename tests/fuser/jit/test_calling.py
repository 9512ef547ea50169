"""The wrapper: signatures, results, caches, and other tracers."""

import collections
import contextlib
import dataclasses
import inspect
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch import randn
from torch.testing import assert_close

import fuser
from fuser.tracing import function as jit_module
from tests.fuser.backend.oracle import assert_as_accurate


def window(x, a, b=-1):
    """A window."""
    return x[:, a:b].softmax(-1)


def test_the_wrapper_looks_like_its_function():
    jitted = fuser.jit(window)
    assert jitted.__wrapped__ is window
    assert (jitted.__name__, jitted.__doc__) == ("window", "A window.")
    assert inspect.signature(jitted) == inspect.signature(window)
    with pytest.raises(TypeError, match=r"window\(\) missing"):
        jitted(randn(2, 3))


def test_every_kind_of_parameter(traces):
    def function(x, /, y, *rest, scale=2.0, mode="add", **named):
        total = x + y if mode == "add" else x - y
        return total * scale + sum(rest) + sum(named.values())

    jitted, x = fuser.jit(function), randn(3)
    calls = [((x, x), {}), ((x,), {"y": -x, "scale": 3.0}), ((x, x, x, 1), {"mode": "", "z": x})]
    for args, kwargs in calls * 2:
        assert_close(jitted(*args, **kwargs), function(*args, **kwargs))
    assert traces() == 2


def test_nested_arguments_and_results(traces):
    Pair = collections.namedtuple("Pair", "first second")

    @dataclasses.dataclass
    class Result:
        value: torch.Tensor
        label: str

    def function(tree, part):
        x, n = tree["pair"]
        return {"a": [x[part] * n, None], "b": Pair(x.max(0), n + 1)}, Result(-x, "negated")

    jitted = fuser.jit(function)
    for n in (2, 3):
        arguments = {"pair": Pair(randn(4, n), n)}, slice(1, n)
        (tree, result), (expected, wanted) = jitted(*arguments), function(*arguments)
        assert_close(tree, expected)
        assert_close(tree["b"].first.indices, expected["b"].first.indices)
        assert_close(result.value, wanted.value)
        assert result.label == "negated"
    assert traces() == 1


def test_a_function_of_no_tensor():
    jitted = fuser.jit(lambda n: torch.arange(n) * 2)
    for n in (3, 0):
        assert_close(jitted(n), torch.arange(n) * 2)


def test_the_definition_takes_the_arguments_in_order(traces):
    jitted, x = fuser.jit(window), randn(3, 8)
    definition = jitted.definition(torch.empty(2, 2, device="meta"), 0)
    assert fuser.stats().kernels_compiled == 0
    assert [spec.name for spec in definition._graph.inputs] == ["x", "a", "b"]
    assert_close(definition.execute([x, 2, 5]), [window(x, 2, 5)])
    assert_close(jitted(x, 1), window(x, 1))
    assert jitted.definition(x, 2, 5) is definition
    assert traces() == 1


def test_a_trace_says_why_it_does_not_serve():
    def function(x, n):
        return x * 2 if n > 1 else x

    jitted = fuser.jit(function)
    jitted(randn(3), 2)
    (trace,) = jitted._traces._traces
    assert trace.signature["x"] == "float32 of rank 1 on cpu"
    assert trace.mismatch((randn(5), 3)) is None
    assert trace.mismatch((randn(2, 2), 3)) == "`x` is float32 of rank 1 on cpu"
    assert trace.mismatch((randn(5), 0)).startswith("`n > 1` is True (test_calling.py:")


def test_the_trace_used_longest_ago_is_dropped(monkeypatch, traces):
    monkeypatch.setattr(jit_module, "MAX_TRACES", 2)
    jitted, x = fuser.jit(lambda x, name: x + 1), randn(3)
    for name in "abaca":
        jitted(x, name)
    assert traces() == 3
    jitted(x, "b")
    assert traces() == 4


def test_threads_share_traces(traces):
    jitted = fuser.jit(window)

    def work(n):
        x = randn([3] * (2 + n % 2))
        assert_close(jitted(x, n % 3), window(x, n % 3))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(60)))
    assert traces() == 2


def test_inside_another_jit_function_it_is_inlined(traces):
    inner, table, x = fuser.jit(window), randn(3, 8), randn(3, 8)
    outer = fuser.jit(lambda x, a: inner(x, a) + inner(table, 1).sum(0)[0])
    outer(x, 1)
    table += randn(3, 8)
    assert_close(outer(x, 2), window(x, 2) + window(table, 1).sum(0)[0])
    assert traces() == 1


def test_inside_torch_compile_it_is_inlined(traces):
    inner, x = fuser.jit(window), randn(3, 8)
    compiled = torch.compile(lambda x: inner(x * 2, 1), backend="eager", fullgraph=True)
    assert_close(compiled(x), window(x * 2, 1))
    assert traces() == 0


def test_a_compiled_function_inside_is_traced_through():
    inner, x = torch.compile(window, backend="eager"), randn(3, 8)
    assert_close(fuser.jit(lambda x: inner(x, 1) * 2)(x), window(x, 1) * 2)


def test_transforms_and_meta_tensors_run_the_function_itself():
    jitted, x = fuser.jit(window), randn(2, 3, 8)
    assert_close(torch.vmap(lambda x: jitted(x, 1))(x), torch.vmap(lambda x: window(x, 1))(x))
    assert jitted(x.to("meta"), 1).shape == (2, 1, 8)


FALLBACKS = {
    "sort": lambda x, k: (x * 2).sort(-1).values[:, :k] + 1,
    "topk": lambda x, k: (x * 2).topk(k).values.softmax(-1),
    "random": lambda x, k: x + torch.rand(x.shape[0], 1),
    "dropout": lambda x, k: F.dropout(x, 0.25) * k,
    "distances": lambda x, k: torch.pdist(x) + k,
}


@pytest.mark.parametrize("name", FALLBACKS)
def test_an_op_with_no_lowering_is_counted_once(name, like_eager, traces):
    like_eager(FALLBACKS[name], lambda: [(randn(3, 5), 2), (randn(4, 9), 3)])
    assert (traces(), fuser.stats().fallback_ops) == (1, 1)


def images(x, filters):
    y = F.group_norm(F.conv2d(x, filters), 2).relu()
    pooled = F.max_pool2d(y, 2)
    return y, pooled, F.avg_pool2d(pooled, 2) + 1, F.dropout(y), x.cumprod(1)


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("tracked", [False, True])
def test_channels_last_is_kept_through_aten(batch, tracked, like_eager, traces):
    def make():
        for size, form in product((10, 13), (torch.channels_last, torch.contiguous_format)):
            x = randn(batch, 3, size, 9).double().contiguous(memory_format=form)
            yield x, randn(4, 3, 2, 2).double().requires_grad_(tracked)

    like_eager(images, make)
    assert traces() == 2


def test_a_permuted_image_is_channels_last(like_eager):
    like_eager(lambda x: F.avg_pool2d(x.permute(0, 3, 1, 2), 2), lambda: [(randn(2, 6, 8, 3),)])


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_batch_norm_fuses_with_its_running_statistics(dtype, traces):
    def normalized(x, mean, variance):
        return F.batch_norm(x, mean, variance, training=True)

    jitted = fuser.jit(normalized)
    for shape in [(4, 3, 5), (6, 2, 7)]:
        operands = randn(shape), randn(shape[1]), torch.rand(shape[1])
        assert_as_accurate(jitted, normalized, *(x.to(dtype) for x in operands))
    assert (traces(), fuser.stats().fallback_ops) == (1, 0)


def test_ravel_copies_what_is_not_contiguous(like_eager):
    like_eager(lambda x: x.ravel(), lambda: [(randn(3, 4),), (randn(3, 4)[:, ::2],)])


def test_a_float_past_the_range_of_a_new_tensor_is_infinite(like_eager):
    like_eager(lambda x, big: x + torch.tensor([big, 1.0]), lambda: [(randn(2), 1e39)])


def test_narrow_raises_what_eager_does(traces):
    jitted, x = fuser.jit(lambda x, start, length: x.narrow(1, start, length)), randn(2, 8)
    for start in (-8, 3, 8):
        assert_close(jitted(x, start, 0 if start == 8 else 2), x[:, start:][:, :2])
    assert traces() == 1
    for start, length, kind in [(9, 1, IndexError), (-9, 1, IndexError), (6, 5, RuntimeError)]:
        with pytest.raises(kind, match="narrow"):
            jitted(x, start, length)


def test_a_kernel_gets_the_contiguous_operands_that_it_counts_on(like_eager):
    def function(indices, table):
        return F.embedding_bag(indices[::2], table, torch.tensor([0, 2]))

    like_eager(function, lambda: [(torch.arange(10), randn(10, 5))])


def test_a_custom_op_runs_through_aten(like_eager, traces):
    @torch.library.custom_op("jit_tests::head", mutates_args=["log"])
    def head(x: torch.Tensor, count: int, log: torch.Tensor) -> torch.Tensor:
        log += 1
        return x[:count].clone()

    head.register_fake(lambda x, count, log: x.new_empty(count))

    def function(x, count, log):
        return torch.ops.jit_tests.head(x * 2, count, log) + log

    like_eager(function, lambda: [(randn(n), n - 2, torch.zeros(())) for n in (5, 8)])
    like_eager(lambda *given: head(*given), lambda: [(randn(4), 2, torch.zeros(()))])
    assert (traces(), fuser.stats().fallback_ops) == (2, 2)


def test_the_first_call_imports_nothing_heavy():
    script = (
        "import sys, torch, fuser\n"
        "F = torch.nn.functional\n"
        "f = lambda x, y: F.cross_entropy(F.layer_norm(x[1:], x.shape[1:]), y)\n"
        "fuser.jit(f)(torch.randn(3, 4), torch.tensor([0, 1]))\n"
        "assert not {'torch._dynamo', 'torch.fx.experimental.symbolic_shapes'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_an_empty_complex_result_of_aten_is_returned():
    x = torch.randn(0, 0)
    torch.testing.assert_close(
        fuser.jit(lambda x: torch.linalg.eigvals(x))(x), torch.linalg.eigvals(x)
    )


def test_a_profiler_range_may_stand_inside():
    def doubled(x):
        with torch.profiler.record_function("doubling"):
            return x * 2

    assert fuser.jit(doubled)(torch.ones(3)).tolist() == [2, 2, 2]
    assert not fuser.stats().fallback_ops


STREAM = torch.Stream("cpu")


def on_a_stream(x):
    with STREAM:
        return x + 1


def after_an_event(x):
    STREAM.synchronize()
    return x + 1


def after_the_gpu(x):
    torch.cuda.synchronize()
    return x + 1


@pytest.mark.parametrize("function", [on_a_stream, after_an_event, after_the_gpu])
def test_a_function_that_orders_work_on_a_gpu_runs_eagerly(function, monkeypatch):
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: None)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch._C, "_cuda_synchronize", lambda: None, raising=False)
    fused = fuser.jit(function)
    for length in (2, 3):
        assert fused(torch.ones(length)).tolist() == [2] * length
    assert (fuser.stats().fallback_ops, fuser.stats().concretizations) == (2, 0)
