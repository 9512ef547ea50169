"""Hugging Face architectures from small configs, each with inputs of any batch size and length."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers as hf

WORDS = 96
_SMALL = {
    **dict.fromkeys(("hidden_size", "d_model", "n_embd", "dim", "embedding_size"), 32),
    **dict.fromkeys(("word_embed_proj_dim", "projection_dim", "pooler_hidden_size"), 32),
    **dict.fromkeys(("intermediate_size", "d_ff", "ffn_dim", "hidden_dim", "ffn_hidden_size"), 48),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim", "d_inner"), 48),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 16),
    **dict.fromkeys(("num_hidden_layers", "num_layers", "n_layer", "n_layers"), 2),
    **dict.fromkeys(("encoder_layers", "decoder_layers", "num_decoder_layers"), 2),
    **dict.fromkeys(("num_attention_heads", "num_heads", "n_head", "n_heads"), 4),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 4),
    **dict.fromkeys(("num_local_experts", "num_experts", "n_routed_experts"), 4),
    **dict.fromkeys(("head_dim", "d_kv", "d_head", "sliding_window", "patch_size"), 8),
    **{"num_key_value_heads": 2, "num_experts_per_tok": 2, "vocab_size": WORDS, "image_size": 32},
    **{"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2},
}
"""Each config takes those of these that it has."""

Inputs = Callable[[Any, int, int], dict[str, Any]]
"""Takes a config, a batch size and a length."""


def text(config: Any, batch: int, length: int) -> dict[str, Any]:
    ids = torch.randint(3, WORDS, (batch, length))
    mask = torch.ones_like(ids)
    mask[1:, -3:] = 0
    return {"input_ids": ids, "attention_mask": mask}


def _answer(batch: int, length: int) -> dict[str, Any]:
    return {"decoder_input_ids": torch.randint(3, WORDS, (batch, length // 2))}


def translation(config: Any, batch: int, length: int) -> dict[str, Any]:
    return text(config, batch, length) | _answer(batch, length)


def image(config: Any, batch: int, length: int) -> dict[str, Any]:
    """Of the one size that a model with position embeddings takes."""
    side = getattr(config, "vision_config", config).image_size
    return {"pixel_values": torch.randn(batch, 3, side, side)}


def any_image(config: Any, batch: int, length: int) -> dict[str, Any]:
    return {"pixel_values": torch.randn(batch, 3, 32 + 4 * length, 64 + 2 * length)}


def captioned(config: Any, batch: int, length: int) -> dict[str, Any]:
    return text(config, batch, length) | image(config, batch, length)


def spectrum(config: Any, batch: int, length: int) -> dict[str, Any]:
    features = torch.randn(batch, config.num_mel_bins, 2 * config.max_source_positions)
    return {"input_features": features} | _answer(batch, length)


def waveform(config: Any, batch: int, length: int) -> dict[str, Any]:
    return {"input_values": torch.randn(batch, 40 * length)}


class Architecture(NamedTuple):
    kind: str
    auto: str
    """The name of the class that makes it from a config."""
    inputs: Inputs
    options: dict[str, Any]


def _of_kind(kind: str, auto: str, inputs: Inputs) -> Callable[..., Architecture]:
    return lambda inputs=inputs, **options: Architecture(kind, auto, inputs, options)


_decoder = _of_kind("decoder", "AutoModelForCausalLM", text)
_experts = _of_kind("mixture of experts", "AutoModelForCausalLM", text)
_encoder = _of_kind("encoder", "AutoModel", text)
_both = _of_kind("encoder and decoder", "AutoModelForSeq2SeqLM", translation)
_vision = _of_kind("vision", "AutoModel", image)
_audio = _of_kind("audio", "AutoModel", waveform)
_TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
_TOWER |= {"num_attention_heads": 4}
_TOWERS = {
    "text_config": _TOWER | {"vocab_size": WORDS, "bos_token_id": 0, "eos_token_id": 2},
    "vision_config": _TOWER | {"image_size": 32, "patch_size": 8},
}
_WAVES = {"conv_dim": [16, 16], "conv_stride": [5, 2], "conv_kernel": [10, 3]}
_WAVES |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
_LATENT = {"kv_lora_rank": 8, "q_lora_rank": 16, "num_key_value_heads": 4, "v_head_dim": 8}
_LATENT |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "first_k_dense_replace": 1}

ARCHITECTURES = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2"), _decoder()),
    **dict.fromkeys(("gemma3_text", "phi", "phi3", "olmo2", "granite", "cohere"), _decoder()),
    **dict.fromkeys(("stablelm", "starcoder2", "gpt2", "gpt_neox", "gpt_bigcode"), _decoder()),
    **dict.fromkeys(("opt", "bloom", "falcon", "mpt", "mamba"), _decoder()),
    "gptj": _decoder(rotary_dim=4),
    "gpt_neo": _decoder(attention_types=[[["global", "local"], 1]], window_size=8),
    **dict.fromkeys(("mixtral", "qwen2_moe", "qwen3_moe", "olmoe", "granitemoe"), _experts()),
    "gpt_oss": _experts(),
    "deepseek_v3": _experts(**_LATENT, n_group=2, topk_group=1),
    "switch_transformers": _experts(translation)._replace(auto="AutoModelForSeq2SeqLM"),
    **dict.fromkeys(("bert", "roberta", "distilbert", "albert", "electra", "mpnet"), _encoder()),
    **dict.fromkeys(("deberta-v2", "modernbert", "xlnet"), _encoder()),
    "longformer": _encoder(attention_window=4),
    **dict.fromkeys(("t5", "bart", "pegasus", "m2m_100"), _both()),
    **dict.fromkeys(("vit", "deit", "beit", "dinov2"), _vision()),
    "swin": _vision(embed_dim=16, depths=[2, 1], num_heads=[2, 2], patch_size=4, window_size=4),
    "convnext": _vision(any_image, num_stages=2, hidden_sizes=[16, 32], depths=[1, 1]),
    "resnet": _vision(any_image, hidden_sizes=[16, 32], depths=[1, 1]),
    **dict.fromkeys(("clip", "siglip"), _vision(captioned, **_TOWERS)),
    **dict.fromkeys(("wav2vec2", "hubert"), _audio(**_WAVES)),
    "whisper": _audio(spectrum, num_mel_bins=16, max_source_positions=12),
}
"""By the `model_type` of their configs."""


def small_model(name: str, **options: Any) -> Any:
    """With random weights, in evaluation mode."""
    _, auto, _, own = ARCHITECTURES[name]
    known = vars(hf.AutoConfig.for_model(name))
    sizes = {field: size for field, size in _SMALL.items() if field in known}
    config = hf.AutoConfig.for_model(name, **sizes | own | options)
    return getattr(hf, auto).from_config(config).eval()
