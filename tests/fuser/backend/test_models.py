"""Small configurations of real models. `scripts/check_models.py` runs the pretrained ones."""

import copy

import pytest
import torch
import transformers as hf
from torch._dynamo.utils import counters
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import fuser
from fuser.demo.transformer import run_transformer
from tests.fuser.backend.oracle import fallbacks, graphs_traced

WORDS = 97
TOKENS = {"vocab_size": WORDS, "bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}


def gpt2():
    model = hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=1, n_embd=32, n_head=2, **TOKENS))
    model.loss_type = "ForCausalLM"  # or else it logs a warning, which breaks the graph
    return model


def llama():
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    sizes = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 48}
    return hf.LlamaForCausalLM(hf.LlamaConfig(**heads, **sizes, **TOKENS, initializer_range=0.2))


def t5():
    sizes = {"num_layers": 1, "d_model": 32, "d_ff": 48, "d_kv": 8, "num_heads": 2}
    return hf.T5ForConditionalGeneration(hf.T5Config(**sizes, **TOKENS, decoder_start_token_id=0))


def distilbert():
    sizes = {"n_layers": 1, "dim": 32, "hidden_dim": 48, "n_heads": 2}
    return hf.DistilBertForMaskedLM(hf.DistilBertConfig(**sizes, **TOKENS))


@pytest.mark.parametrize("make", [gpt2, llama, t5, distilbert])
def test_outputs_and_gradients_match_eager_over_changing_sizes(make, programs):
    model = make().eval()
    compiled = torch.compile(model, backend="fuser", dynamic=True)

    def step(forward, tokens):
        mask = torch.ones_like(tokens)
        mask[0, -2:] = 0
        output = forward(input_ids=tokens, attention_mask=mask, labels=tokens)
        return output.logits, torch.autograd.grad(output.loss, list(model.parameters()))

    traced = []
    for shape in [(3, 7), (5, 11), (2, 19)]:
        tokens = torch.randint(2, WORDS, shape)
        expected = step(model, tokens)
        assert_close(step(compiled, tokens), expected)
        traced.append(graphs_traced())
    assert traced[0] == traced[-1]
    # So every op that is neither a view nor a library call is fused, unless Dynamo ran it itself.
    assert not fallbacks()
    breaks = list(counters["graph_break"])
    assert all("deepcopy" in reason for reason in breaks)  # torch 2.11 cannot trace T5's
    assert max(len(program.parts) for program in programs) == 1
    assert breaks or [len(program.parts) for program in programs] == [1, 1]


# The flash kernel takes no mask, and transformers makes none for a name that it has no rule for.
hf.AttentionInterface.register("unmasked", sdpa_attention_forward)
KERNELS = {
    "math": SDPBackend.MATH,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}
GPU_CASES = [
    pytest.param(make, precision, kernel, id=f"{make.__name__}-{precision}-{kernel}")
    for make in (gpt2, llama, t5, distilbert)
    for precision, kernels in [
        ("float32", ("math", "efficient")),
        ("bfloat16", ("efficient", "flash", "cudnn")),
    ]
    for kernel in kernels
    if (make, kernel) != (t5, "flash")  # its position bias is a mask
]


def assert_as_close_as_eager(ours, eager, exact, dtype):
    """By each tensor's norm. A gradient that is zero but for rounding, as a key's bias has, is
    measured against the largest."""
    largest = max(x.norm() for x in exact.values())
    for name, truth in exact.items():
        assert (ours[name].dtype, ours[name].shape) == (eager[name].dtype, eager[name].shape)
        ulps = torch.finfo(dtype).eps * (4 * truth.norm() + largest)
        assert (ours[name] - truth).norm() <= 2 * (eager[name] - truth).norm() + ulps, name


@pytest.mark.gpu
@pytest.mark.parametrize("trains", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("make, precision, kernel", GPU_CASES)
def test_on_a_gpu_each_pass_is_one_fusion_that_matches_eager(
    make, precision, kernel, trains, programs
):
    model, dtype = make().eval(), getattr(torch, precision)
    if kernel == "flash":
        model.config._attn_implementation = "unmasked"
    wide, model = copy.deepcopy(model).double().cuda(), model.cuda()
    compiled = torch.compile(model, backend="fuser", dynamic=True, fullgraph=True)

    def step(module, tokens, autocast):
        mask = torch.ones_like(tokens)
        mask[0, -2:] = 0
        given = {"input_ids": tokens, "attention_mask": mask, "labels": tokens.clone()}
        with torch.set_grad_enabled(trains), torch.autocast("cuda", torch.bfloat16, autocast):
            output = module(**given, **({"use_cache": False} if make is t5 else {}))
        names = [name for name, _ in model.named_parameters()]
        grads = torch.autograd.grad(output.loss, list(module.parameters())) if trains else ()
        return {"logits": output.logits}, {"loss": output.loss}, dict(zip(names, grads))

    for shape in [(3, 7), (5, 11)]:
        tokens = torch.randint(2, WORDS, shape, device="cuda")
        exact = step(wide, tokens, autocast=False)
        with sdpa_kernel([KERNELS[kernel], SDPBackend.MATH], set_priority=True):
            ours, eager = (step(m, tokens, dtype is torch.bfloat16) for m in (compiled, model))
        for group in zip(ours, eager, exact[: 2 + trains]):
            assert_as_close_as_eager(*group, dtype)
    assert [len(program.parts) for program in programs] == [1] * (1 + trains)
    assert not fallbacks()
    for program in programs:
        nodes = program.parts[0].graph.nodes
        calls = {node.attrs[0].name for node in nodes if node.op == "call"}
        assert any(kernel in name for name in calls) == (kernel != "math"), calls
    assert fuser.stats().concretizations >= len(programs)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_greedy_generation_gives_eagers_tokens_and_stops_compiling(cache):
    model, prompt = llama().eval(), torch.randint(2, WORDS, (1, 5))
    settings = {"max_new_tokens": 64, "do_sample": False, "cache_implementation": cache}
    expected = model.generate(prompt, **settings, disable_compile=True)
    model.forward = torch.compile(model.forward, backend="fuser")
    compiled_so_far = []

    def note(tokens, scores):
        compiled_so_far.append(fuser.stats().kernels_compiled + fuser.stats().disk_hits)
        return scores

    tokens = model.generate(prompt, **settings, disable_compile=True, logits_processor=[note])
    assert tokens.tolist() == expected.tolist()
    assert 0 < compiled_so_far[3] == compiled_so_far[-1]
    assert not fallbacks()


def test_the_demo_checks_its_transformer():
    assert run_transformer().row_count >= 3
    assert not fallbacks()
