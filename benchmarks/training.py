"""Workloads that are timed with their backward passes."""

import torch
import torch.nn.functional as F

from benchmarks.workloads import WORKLOADS

_DIFFERENTIATED = ("residual_rms_norm", "residual_layer_norm_bf16", "shifted_cross_entropy")


def _layer_norm_inputs(scale, step):
    rows = max(2, scale // 768) + step
    return torch.randn(rows, 768), torch.randn(768), torch.randn(768)


def layer_norm(x, weight, bias):
    return F.layer_norm(x, x.shape[-1:], weight, bias)


TRAINING = {f"{name}_backward": WORKLOADS[name] for name in _DIFFERENTIATED}
TRAINING["layer_norm_backward"] = (layer_norm, _layer_norm_inputs)


def with_backward(function):
    """Forward and backward. The gradients of the outputs are made once for each shape."""
    seeds = {}

    def step(*args):
        result = function(*args)
        outputs = result if isinstance(result, tuple) else (result,)
        shapes = tuple(output.shape for output in outputs)
        if shapes not in seeds:
            seeds.clear()
            device = outputs[0].device
            options = {"generator": torch.Generator(device).manual_seed(0), "device": device}
            seeds[shapes] = [torch.randn(o.shape, **options).to(o.dtype) for o in outputs]
        leaves = [arg for arg in args if torch.is_tensor(arg) and arg.requires_grad]
        return torch.autograd.grad(outputs, leaves, seeds[shapes])

    return step
