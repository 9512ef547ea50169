"""Whole models on a GPU. They are built from configurations, so that no hub is needed: real widths
and vocabularies, four layers, and random weights."""

from functools import partial

import torch

import fuser
from benchmarks.measure import require_compiled, take_turns

_LAYERS = 4
_SHAPES, _TINY_SHAPES = ((6, 384), (8, 512)), ((3, 5), (2, 7))
"""Of the tokens that it is compiled for, then of those that are timed."""
_COMPILERS = {
    "inductor": {"dynamic": True},
    "fuser": {"backend": "fuser", "dynamic": True},
    "inductor_graphs": {"mode": "reduce-overhead", "dynamic": False},
    "fuser_graphs": {"backend": "fuser", "mode": "reduce-overhead", "dynamic": False},
}


def _build(name, tiny):
    import transformers as hf

    layers, small = (1, {"vocab_size": 1000, "pad_token_id": 0}) if tiny else (_LAYERS, {})
    if name == "gpt2":
        model = hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=layers, **small))
        model.loss_type = "ForCausalLM"  # or else it logs a warning, which breaks the graph
        return model
    if name == "distilbert":
        return hf.DistilBertForMaskedLM(hf.DistilBertConfig(n_layers=layers, **small))
    if name == "t5":
        config = hf.T5Config(num_layers=max(1, layers // 2), decoder_start_token_id=0, **small)
        return hf.T5ForConditionalGeneration(config)
    width = 128 if tiny else 2048
    sizes = {"hidden_size": width, "intermediate_size": width * 11 // 4}
    heads = {"num_attention_heads": width // 64, "num_key_value_heads": 2}
    return hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=layers, **sizes, **heads, **small))


def _prefill(model, ids):
    decoder = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model(input_ids=ids, use_cache=False, **decoder).logits


def _training(model, ids, autocast=True):
    """Forward and backward, without dropout, so that the gradients can be compared."""
    with torch.autocast(ids.device.type, torch.bfloat16, enabled=autocast):
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
    return torch.autograd.grad(loss, list(model.parameters()))[0]


def _decoder(model, device):
    """One token at position 64 of a static cache."""
    from transformers import StaticCache

    cache, position = StaticCache(model.config, 512), torch.tensor([64], device=device)
    with torch.no_grad():
        model(input_ids=torch.ones(1, 64, dtype=torch.int64, device=device), past_key_values=cache)
    lengths = [getattr(layer, "cumulative_length", None) for layer in cache.layers]
    lengths = [length for length in lengths if torch.is_tensor(length)]
    starts = [length.clone() for length in lengths]

    def step(runner, ids):
        if lengths:
            torch._foreach_copy_(lengths, starts)
        with torch.no_grad():
            where = {"cache_position": position, "position_ids": position[None]}
            return runner(input_ids=ids[:1, :1].clone(), past_key_values=cache, **where).logits

    return step


def _prepare(name, kind, contender, device):
    """Checks the contender against float32, as eager's own error in bfloat16 allows."""
    fallbacks = fuser.stats().fallback_ops
    torch.manual_seed(0)
    tiny = device == "cpu"
    with torch.device(device):
        model = _build(name, tiny).eval()
        warm, ids = (torch.randint(1000, shape) for shape in (_TINY_SHAPES if tiny else _SHAPES))
    steps = {"prefill": _prefill, "training": partial(_training, autocast=False)}
    exact = (steps.get(kind) or _decoder(model, device))(model, ids)
    if kind == "training":
        step = _training
    else:
        model.bfloat16()
        step = steps.get(kind) or _decoder(model, device)
    runners = {"eager": model, contender: torch.compile(model, **_COMPILERS[contender])}
    step(runners[contender], warm)
    calls = {name: partial(step, runner, ids) for name, runner in runners.items()}
    for _ in range(4):  # CUDA graphs are captured only after a few calls
        eagers, ours = ((call().float() - exact).norm() for call in calls.values())
        assert ours <= 2 * eagers, f"{contender} is off by {ours}, where eager is by {eagers}"
    leaves = (module for module in model.modules() if not list(module.children()))
    require_compiled(contender, calls[contender], {type(m).forward.__code__ for m in leaves})
    assert fuser.stats().fallback_ops == fallbacks, f"{contender} left some ops to ATen"
    return partial(take_turns, calls, 0.3)


def model_jobs(device):
    """By step and contender. On a CPU, which is for rehearsing, there is one tiny model."""
    names = ("gpt2", "llama", "t5", "distilbert")
    steps = [
        (n, kind, c)
        for kind in ("training", "prefill")
        for n in names
        for c in ("inductor", "fuser")
    ]
    steps += [("llama", "decode", contender) for contender in _COMPILERS]
    return {
        f"{name} {kind}: {contender}": partial(_prepare, name, kind, contender, device)
        for name, kind, contender in steps
        if device != "cpu" or (name == "llama" and "fuser" in contender)
    }
