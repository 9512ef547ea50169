"""What only a GPU can show. The decode step is the one in docs/gpu.md."""

import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

import fuser


def decode(cache, key, query, position):
    cache[:, position] = key
    scores = (cache * query).sum(-1)
    seen = torch.arange(cache.shape[1], device=cache.device) <= position
    return scores.masked_fill(~seen, float("-inf")).softmax(-1)


def decode_inputs(device):
    cache = torch.zeros(4, 32, 64, device=device)
    key, query = torch.randn(2, 4, 1, 64, device=device)
    return cache, key, query, torch.zeros(1, dtype=torch.int64, device=device)


def test_the_decode_step_takes_its_position_from_memory_alone():
    step = fuser.jit(decode)
    cache, key, query, position = decode_inputs("cpu")
    expected_cache = cache.clone()
    for _ in range(3):
        key.normal_()
        assert_close(
            step(cache, key, query, position), decode(expected_cache, key, query, position)
        )
        position += 1
    assert_close(cache, expected_cache)
    assert (fuser.stats().concretizations, fuser.stats().fallback_ops) == (1, 0)


def capture(function, *arguments):
    function(*arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function(*arguments)
    return graph, result


@pytest.mark.gpu
def test_the_decode_step_replays_at_each_position():
    cache, key, query, position = decode_inputs("cuda")
    graph, weights = capture(fuser.jit(decode), cache, key, query, position)
    expected_cache = cache.clone()
    for _ in range(32):
        key.normal_()
        graph.replay()
        assert_close(weights, decode(expected_cache, key, query, position))
        position += 1
    assert_close(cache, expected_cache)


@pytest.mark.gpu
def test_a_split_reduction_replays_after_the_caches_are_dropped():
    x = torch.randn(2, 100_000, device="cuda")
    graph, result = capture(fuser.jit(lambda x: x.softmax(-1)), x)
    fuser.reset()
    x.normal_()
    graph.replay()
    assert_close(result, x.softmax(-1))


@pytest.mark.gpu
def test_a_call_runs_on_the_current_stream_and_does_not_synchronize():
    fused, x = fuser.jit(lambda x: x + 1), torch.zeros(1000, device="cuda")
    fused(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(2_000_000_000)
        x.fill_(1)
        result = fused(x)
        assert not stream.query()
    stream.synchronize()
    assert result.eq(2).all()


@pytest.mark.gpu
def test_a_call_runs_on_its_tensors_device():
    if torch.cuda.device_count() < 2:
        pytest.skip("one GPU")
    fused = fuser.jit(lambda x: x.softmax(-1))
    for device in ("cuda:0", "cuda:1", "cuda:0"):
        x = torch.randn(4, 100, device=device)
        assert_close(fused(x), x.softmax(-1))


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 6 * 2**30:
        pytest.skip("too little memory")
    x = torch.zeros(2**31 + 64, dtype=torch.int8, device="cuda")
    x[-1] = 5
    assert fuser.jit(lambda x: x + 1)(x)[-2:].tolist() == [1, 6]


@pytest.mark.gpu
def test_an_index_out_of_range_is_a_device_assert():
    # In a process of its own, since the assert ends the CUDA context.
    script = """if True:
        import torch, fuser
        fuser.jit(lambda x, i: x[i])(torch.ones(5).cuda(), torch.tensor([7]).cuda())
        torch.cuda.synchronize()
    """
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode
    assert "an index is out of range" in result.stdout + result.stderr
