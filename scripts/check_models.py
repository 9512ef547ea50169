"""Runs pretrained models through the backend, against eager. It downloads about 900 MB.

    python scripts/check_models.py [distilgpt2 t5-small distilbert llama]

Outputs and gradients are compared over changing batch and sequence sizes. In models this deep two
orders of summation differ by more than `assert_close` allows, so the rule is that of the kernels:
no further from a float64 run than twice eager's own error, plus a few ulps.
"""

import argparse
import copy
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers as hf

import fuser

SHAPES = ((2, 17), (3, 40), (4, 9), (1, 25))


def llama() -> Any:
    sizes = {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4}
    return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, **heads, vocab_size=4000))


MODELS: dict[str, Callable[[], Any]] = {
    "distilgpt2": lambda: hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"),
    "t5-small": lambda: hf.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small"),
    "distilbert": lambda: hf.AutoModelForMaskedLM.from_pretrained(
        "distilbert/distilbert-base-uncased"
    ),
    "llama": llama,
}


def step(model: Any, tokens: torch.Tensor) -> tuple[Sequence[torch.Tensor], Sequence[torch.Tensor]]:
    mask = torch.ones_like(tokens)
    mask[0, -3:] = 0
    output = model(input_ids=tokens, attention_mask=mask, labels=tokens)
    return [output.logits.detach()], torch.autograd.grad(output.loss, list(model.parameters()))


def error(actual: Sequence[torch.Tensor], exact: Sequence[torch.Tensor]) -> float:
    """The distance over all the tensors, relative to their length."""
    squares = sum(float((a - b).square().sum()) for a, b in zip(actual, exact, strict=True))
    return (squares / sum(float(b.square().sum()) for b in exact)) ** 0.5


def next_token_loss(logits: torch.Tensor, labels: torch.Tensor, **unused: Any) -> torch.Tensor:
    """The library's own loss rounds to float32, which would put eager's error in the reference."""
    return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def check_training(model: Any) -> bool:
    compiled, wide = (
        torch.compile(model, backend="fuser", dynamic=True),
        copy.deepcopy(model).double(),
    )
    wide.loss_function = next_token_loss  # only the causal models call it
    passed = True
    for shape in SHAPES:
        tokens = torch.randint(1000, 4000, shape)
        start = time.perf_counter()
        ours = step(compiled, tokens)
        line = f"  {shape!s:8} {time.perf_counter() - start:6.1f} s"
        for part, mine, eager, exact in zip(
            ("logits", "gradients"), ours, step(model, tokens), step(wide, tokens)
        ):
            errors = error(mine, exact), error(eager, exact)
            passed &= errors[0] <= 2 * errors[1] + 4 * torch.finfo(torch.float32).eps
            line += f"   {part}: error {errors[0]:.1e} (eager {errors[1]:.1e})"
        print(line, flush=True)
    return passed


def check_generation(model: Any, cache: str) -> bool:
    torch.compiler.reset()
    prompt, kernels = torch.randint(1000, 4000, (1, 9)), []
    settings = {"min_new_tokens": 64, "max_new_tokens": 64, "do_sample": False, "pad_token_id": 0}
    settings |= {"cache_implementation": cache, "disable_compile": True}

    def note(tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        kernels.append(fuser.stats().kernels_compiled + fuser.stats().disk_hits)
        return scores

    expected = model.generate(prompt, **settings)
    model.forward = torch.compile(model.forward, backend="fuser")
    try:
        same = model.generate(prompt, **settings, logits_processor=[note]).equal(expected)
    finally:
        del model.forward
    last = kernels.index(kernels[-1]) + 1
    verdict = "the same tokens" if same else "OTHER TOKENS"
    print(f"  generate, {cache} cache: {verdict}, and no new kernel after step {last}")
    return bool(same) and last <= 4


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="model", help=", ".join(MODELS))
    names = parser.parse_args().names or list(MODELS)
    if unknown := set(names) - set(MODELS):
        parser.error(f"there is no model {', '.join(unknown)}")
    hf.logging.set_verbosity_error()
    failed = []
    for name in names:
        print(name, flush=True)
        torch.manual_seed(0)
        torch.compiler.reset()
        fuser.reset()
        model = MODELS[name]().eval()
        passed = check_training(model)
        for cache in ("dynamic", "static") if model.can_generate() else ():
            passed &= check_generation(model, cache)
        print(
            f"  {fuser.stats().fallback_ops} ops left to ATen; {'passed' if passed else 'FAILED'}"
        )
        failed += [] if passed else [name]
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
