"""Pretrained distilgpt2 generates with its kernels in Triton's interpreter, against eager.

    python scripts/check_interpreter.py [--tokens 16]

It downloads about 350 MB, and needs no GPU. Each kernel's source is the one that sm_90 compiles.
"""

import argparse
import os
import sys

import torch
import transformers as hf
from torch._dynamo.utils import counters

import fuser

MODEL = "distilbert/distilgpt2"


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--tokens", type=int, default=16, help="how many to generate")
    parser.add_argument("--prompt", default="A compiler that fuses kernels")
    options = parser.parse_args()
    os.environ["FUSER_TARGET"] = "triton"
    hf.logging.set_verbosity_error()
    tokenizer = hf.AutoTokenizer.from_pretrained(MODEL)
    model = hf.AutoModelForCausalLM.from_pretrained(MODEL).eval()
    settings = dict(tokenizer(options.prompt, return_tensors="pt"), do_sample=False)
    settings |= {"min_new_tokens": options.tokens, "max_new_tokens": options.tokens}
    settings |= {"pad_token_id": tokenizer.eos_token_id, "disable_compile": True}
    expected = model.generate(**settings)
    model.forward = torch.compile(model.forward, backend="fuser", dynamic=True, fullgraph=True)
    tokens, stats = model.generate(**settings), fuser.stats()
    kernels, graphs = stats.kernels_compiled + stats.disk_hits, counters["stats"]["unique_graphs"]
    print(f"eager:       {tokenizer.decode(expected[0])!r}")
    print(f"interpreter: {tokenizer.decode(tokens[0])!r}")
    print(f"{graphs} graphs, {kernels} kernels, {stats.fallback_ops} ops left to ATen")
    return 0 if tokens.equal(expected) and kernels and not stats.fallback_ops else 1


if __name__ == "__main__":
    sys.exit(main())
