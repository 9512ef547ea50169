"""Runs unchanged Hugging Face models through `fuser.jit`, against eager.

    python scripts/check_architectures.py [pretrained | small | NAME ...]

The pretrained ones download 1.5 GB. Outputs and gradients are compared over changing sizes, by the
rule of `check_models.py`. A model passes if it agrees. A small one also passes if it is refused.
"""

import argparse
import copy
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import torch
import transformers as hf
from torch.utils._pytree import tree_leaves, tree_map_only

import fuser
from benchmarks import architectures as small
from scripts.check_models import error

SIZES = ((2, 12), (3, 21), (1, 16))
PRETRAINED: dict[str, tuple[str, small.Inputs]] = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("AutoModelForCausalLM", small.text),
    "distilbert/distilgpt2": ("AutoModelForCausalLM", small.text),
    "google-t5/t5-small": ("AutoModelForSeq2SeqLM", small.translation),
    "sentence-transformers/all-MiniLM-L6-v2": ("AutoModel", small.text),
    "openai/whisper-tiny": ("AutoModel", small.spectrum),
    "google/vit-base-patch16-224": ("AutoModelForImageClassification", small.image),
    "microsoft/resnet-18": ("AutoModelForImageClassification", small.any_image),
}
Tensors = list[torch.Tensor]
Run = Callable[[Any, dict[str, Any]], Tensors]
FEW_ULPS, DRAWS = 4 * torch.finfo(torch.float32).eps, 3


def outputs(model: Any, inputs: dict[str, Any]) -> Tensors:
    leaves = tree_leaves([*model(**inputs).values()])
    return [x for x in leaves if isinstance(x, torch.Tensor) and x.is_floating_point()]


def gradients(model: Any, inputs: dict[str, Any]) -> Tensors:
    result = outputs(model, inputs)[0]
    weights = torch.arange(result.numel()).reshape(result.shape) % 7 - 2.5
    parameters = [p for p in model.parameters() if p.requires_grad]
    return list(torch.autograd.grad((result * weights).sum(), parameters, materialize_grads=True))


class Comparison(NamedTuple):
    agrees: bool
    distance: float
    at_a_kink: bool = False
    """Whether a ReLU met a number so near 0 that rounding decides its gradient."""


def compare(run: Run, fast: Any, model: Any, inputs: dict[str, Any]) -> Comparison:
    """float64 is asked only if the two are not plainly close."""
    ours, eager = ([x.detach() for x in run(m, inputs)] for m in (fast, model))
    if [x.shape for x in ours] != [x.shape for x in eager]:
        return Comparison(False, float("inf"))
    if (distance := error(ours, eager)) <= FEW_ULPS:
        return Comparison(True, distance)
    wide = tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, inputs)
    model, kinks = copy.deepcopy(model).double(), list[bool]()
    model.set_experts_implementation("eager")  # the grouped product has no float64
    for relu in (m for m in model.modules() if isinstance(m, torch.nn.ReLU)):
        relu.register_forward_pre_hook(
            lambda _, x: kinks.append(bool(x[0].abs().min() < FEW_ULPS * x[0].abs().mean()))
        )
    exact = [x.detach() for x in run(model, wide)]
    agrees = error(ours, exact) <= 2 * error(eager, exact) + FEW_ULPS
    return Comparison(agrees, distance, run is gradients and any(kinks))


def compare_clear_of_kinks(
    run: Run, fast: Any, model: Any, draw: Callable[[], dict[str, Any]]
) -> Comparison:
    for _ in range(DRAWS):
        comparison = compare(run, fast, model, draw())
        if comparison.agrees or not comparison.at_a_kink:
            break
    return comparison


def check(model: Any, inputs_of: small.Inputs) -> tuple[bool, str]:
    fast, passed, notes = fuser.jit(model), True, []
    for run in (outputs, gradients):
        with torch.set_grad_enabled(run is gradients), fuser.watch() as report:
            draws = (partial(inputs_of, model.config, *size) for size in SIZES)
            checks = [compare_clear_of_kinks(run, fast, model, draw) for draw in draws]
        passed &= all(comparison.agrees for comparison in checks)
        distance = max(comparison.distance for comparison in checks)
        traces = sum(event.level == "jit trace" for event in report.events)
        notes.append(f"{run.__name__}: {traces} traces, off by {distance:.0e}")
    return passed, "; ".join([*notes, f"{fuser.stats().fallback_ops} ops left to ATen"])


def verdict(name: str) -> tuple[bool, str]:
    torch.manual_seed(0)
    fuser.reset()
    if name in PRETRAINED:
        auto, inputs_of = PRETRAINED[name]
        make = partial(getattr(hf, auto).from_pretrained, dtype=torch.float32)
    else:
        make, inputs_of = small.small_model, small.ARCHITECTURES[name].inputs
    try:
        passed, notes = check(make(name).eval(), inputs_of)
    except fuser.FuserError as refusal:
        return name not in PRETRAINED, "refused: " + " ".join(str(refusal).split())
    return passed, f"{'works' if passed else 'DIFFERS'}: {notes}"


def main() -> int:
    groups = {"pretrained": list(PRETRAINED), "small": list(small.ARCHITECTURES)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME")
    names = [n for given in parser.parse_args().names or groups for n in groups.get(given, [given])]
    if unknown := set(names) - {*PRETRAINED, *small.ARCHITECTURES}:
        parser.error(f"there is no model {', '.join(unknown)}")
    hf.logging.set_verbosity_error()
    failures = 0
    for name in names:
        passed, text = verdict(name)
        failures += not passed
        print(f"{name:20} {text}", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
