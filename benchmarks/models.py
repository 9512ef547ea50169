"""Whole models: prefill, one decode step, and one training step."""

import copy
from functools import partial

import torch

from benchmarks.contenders import CONTENDERS
from benchmarks.measure import take_turns

BACKENDS = {"eager": None, "inductor": "inductor", "fuser": "fuser", "aot_eager": "aot_eager"}
_COMPARED = ("eager", "inductor", "fuser", "fuser_jit")


def distilgpt2(device):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").to(device).eval()


def _t5_small(device):
    from transformers import AutoModelForSeq2SeqLM

    return AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small").to(device).eval()


def _distilbert(device):
    from transformers import AutoModelForMaskedLM

    name = "distilbert/distilbert-base-uncased"
    return AutoModelForMaskedLM.from_pretrained(name).to(device).eval()


def _small_llama(device):
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=1000,
        hidden_size=256,
        intermediate_size=688,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=4,
    )
    return LlamaForCausalLM(config).to(device).eval()


def compiled(model, contender):
    if contender == "fuser_jit":
        return CONTENDERS[contender](model)
    backend = BACKENDS[contender]
    return torch.compile(model, backend=backend, dynamic=True) if backend else model


def tokens(batch, length, device):
    return torch.randint(1000, (batch, length), generator=torch.Generator().manual_seed(0)).to(
        device
    )


def prefill(model, ids):
    decoder = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model(input_ids=ids, use_cache=False, **decoder).logits


def _train(model, ids):
    """Forward and backward, without dropout, so that the gradients can be compared."""
    loss = model(input_ids=ids, labels=ids, use_cache=False).loss
    return torch.autograd.grad(loss, list(model.parameters()))[1]


@torch.no_grad()
def decode(model, prompt, ids):
    """Each call starts again from the cache of the prompt."""
    cache = copy.copy(prompt)
    cache.layers = [copy.copy(layer) for layer in prompt.layers]
    return model(input_ids=ids, past_key_values=cache, use_cache=True).logits


def _decode_step(model, device):
    """One token after a prompt of 64."""
    with torch.no_grad():
        prompt = model(input_ids=tokens(1, 64, device), use_cache=True).past_key_values
    return lambda runner, ids: decode(runner, prompt, ids)


def _compare(model, step, ids, seconds):
    torch.compiler.reset()
    calls = {name: partial(step, compiled(model, name), ids) for name in _COMPARED}
    expected = calls["eager"]()
    for call in calls.values():
        torch.testing.assert_close(
            call(), expected, rtol=1e-3, atol=1e-4 * float(expected.abs().max())
        )
    # Each backend's graph stays in Dynamo's cache for this code; the latest used is tried first.
    return take_turns(calls, seconds)


def llama_decode(device):
    model = _small_llama(device)
    return _compare(model, _decode_step(model, device), tokens(1, 1, device), 3)


def _on_tokens(load, step, length, seconds, device):
    return _compare(load(device), step, tokens(2, length, device), seconds)


_PRETRAINED = {"distilgpt2": distilgpt2, "t5_small": _t5_small, "distilbert": _distilbert}
MODELS = {
    "llama_decode": llama_decode,
    "llama_prefill": partial(_on_tokens, _small_llama, prefill, 96, 3),
}
for _name, _load in _PRETRAINED.items():
    MODELS[f"{_name}_prefill"] = partial(_on_tokens, _load, prefill, 96, 10)
    # Page faults in the embedding's gradient move one step by a fifth, so this takes many.
    MODELS[f"{_name}_training_step"] = partial(_on_tokens, _load, _train, 48, 20)
