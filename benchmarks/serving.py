"""Pretrained models at the sizes that they are served at, where matmul and attention dominate."""

import statistics
import time
from functools import partial

import torch

from benchmarks.cold import MINILM, SMOLLM
from benchmarks.contenders import CONTENDERS
from benchmarks.models import compiled, decode, tokens
from benchmarks.products import reader

_MINILM_AS_ONNX = "Xenova/all-MiniLM-L6-v2"
_QUERIES = ((1, 12), (1, 48), (4, 32), (8, 128))
_PROMPT = 64
_ROUNDS, _TURN_SECONDS, _REST_SECONDS = 7, 0.1, 0.03


def _take_long_turns(calls):
    """ONNX Runtime's threads and torch's spin when idle, so each pool has time to fall asleep."""
    samples = {name: [] for name in calls}
    for _ in range(_ROUNDS):
        for name, call in calls.items():
            time.sleep(_REST_SECONDS)
            call()
            count, start = 0, time.perf_counter()
            while time.perf_counter() < start + _TURN_SECONDS:
                call()
                count += 1
            samples[name].append((time.perf_counter() - start) / count)
    return {name: statistics.median(times) for name, times in samples.items()}


def _compare(calls, tolerance=1e-4, **beside):
    expected = calls["eager"]().float()
    for name, call in calls.items():
        error = (call().float() - expected).abs().max() / expected.abs().max()
        assert error <= tolerance, f"{name} is off by {error}"
    return _take_long_turns(calls | beside)


def _onnx_runtime():
    import onnxruntime
    from huggingface_hub import hf_hub_download

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = torch.get_num_threads()
    path = hf_hub_download(_MINILM_AS_ONNX, "onnx/model.onnx")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def run(**inputs):
        arrays = {name: x.numpy() for name, x in inputs.items()}
        return torch.from_numpy(session.run(None, arrays)[0])

    return run


def _runners(model, step):
    """`step` takes the model first."""
    jitted = CONTENDERS["fuser_jit"](step)
    return {"eager": partial(step, model), "fuser_jit": partial(jitted, model)}


def _embed(model, input_ids, attention_mask, token_type_ids):
    """A mask with four axes is used as it is. Of one with two, the model reads the data."""
    mask = attention_mask.bool()[:, None, None, :]
    return model(input_ids=input_ids, attention_mask=mask, token_type_ids=token_type_ids)[0]


@torch.no_grad()
def minilm():
    from transformers import AutoModel

    model = AutoModel.from_pretrained(MINILM, add_pooling_layer=False).eval()
    runners, results = _runners(model, _embed), {}
    runners |= {"fuser": partial(_embed, compiled(model, "fuser")), "onnx_runtime": _onnx_runtime()}
    for batch, length in _QUERIES:
        ids = tokens(batch, length, "cpu")
        inputs = {"attention_mask": torch.ones_like(ids), "token_type_ids": torch.zeros_like(ids)}
        calls = {name: partial(run, input_ids=ids, **inputs) for name, run in runners.items()}
        results[f"all-MiniLM-L6-v2, {batch}x{length}"] = _compare(calls)
    return results


def _prefill(model, ids):
    return model(input_ids=ids, use_cache=True).logits


def _on(runners, *args):
    return {name: partial(run, *args) for name, run in runners.items()}


@torch.no_grad()
def smollm(dtype):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=dtype).eval()
    title, results = f"SmolLM2-135M in {str(dtype).removeprefix('torch.')}", {}
    tolerance = 1e-4 if dtype is torch.float32 else 0.1  # thirty layers of 8-bit roundings
    runners, read = _runners(model, decode), reader(sum(w.nbytes for w in model.parameters()))
    for batch in (1, 4):
        prompt = model(input_ids=tokens(batch, _PROMPT, "cpu"), use_cache=True).past_key_values
        calls = _on(runners, prompt, tokens(batch, 1, "cpu"))
        results[f"{title}, decode step, batch {batch}"] = _compare(calls, tolerance, read=read)
    calls = _on(_runners(model, _prefill), tokens(1, _PROMPT, "cpu"))
    results[f"{title}, prefill of {_PROMPT} tokens"] = _compare(calls, tolerance)
    return results


def measure_serving():
    return minilm() | smollm(torch.float32) | smollm(torch.bfloat16)
