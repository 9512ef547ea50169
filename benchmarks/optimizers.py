"""One step of an optimizer, and gradient clipping, on a few large tensors and on many small."""

from functools import partial

import torch

from benchmarks.contenders import own_copy
from benchmarks.measure import take_turns

SHAPES = {
    "12 large": [(1024, 1024), (512, 768)] * 6,
    "200 small": [(64, 64), (64,), (32, 48), (256,)] * 50,
}


def _by_hand(parameters):
    """Adam without its bias correction."""
    state = [(p.detach(), p.grad, torch.zeros_like(p), torch.zeros_like(p)) for p in parameters]

    def step():
        for weight, grad, mean, square in state:
            mean.mul_(0.9).add_(grad, alpha=0.1)
            square.mul_(0.999).addcmul_(grad, grad, value=0.001)
            weight.mul_(1 - 1e-5).addcdiv_(mean, square.sqrt().add_(1e-8), value=-1e-3)

    return step


def _stepping(kind, parameters, **options):
    optimizer = kind(parameters, lr=1e-3, **options)
    return lambda: optimizer.step()


def _clipping(parameters):
    return lambda: torch.nn.utils.clip_grad_norm_(parameters, 100.0)


STEPS = {
    "AdamW": partial(_stepping, torch.optim.AdamW, foreach=False),
    "AdamW, foreach": partial(_stepping, torch.optim.AdamW, foreach=True),
    "SGD with momentum": partial(_stepping, torch.optim.SGD, momentum=0.9, foreach=False),
    "SGD with momentum, foreach": partial(_stepping, torch.optim.SGD, momentum=0.9, foreach=True),
    "Adam by hand": _by_hand,
    "clipping": _clipping,
}


def _compilers():
    import fuser

    return {
        "eager": lambda step: step,
        "inductor_static": torch.compile,
        "fuser": partial(torch.compile, backend="fuser"),
        "fuser_jit": fuser.jit,
    }


def prepare_step(make, shapes, device):
    """Each contender's step, on parameters of its own, once it is seen to follow eager's."""
    torch.compiler.reset()
    calls, results = {}, {}
    for name, compiled in _compilers().items():
        torch.manual_seed(0)
        parameters = [torch.nn.Parameter(torch.randn(shape, device=device)) for shape in shapes]
        for parameter in parameters:
            parameter.grad = torch.randn_like(parameter)
        step = make(parameters)
        step()  # which makes the optimizer's state
        calls[name] = compiled(own_copy(step))
        for _ in range(2):
            calls[name]()
        results[name] = [(parameter.detach(), parameter.grad) for parameter in parameters]
        torch.testing.assert_close(results[name], results["eager"], rtol=1e-4, atol=1e-5)
    return calls


def measure_optimizers(device, seconds):
    return {
        f"{name}: {size}": take_turns(prepare_step(make, shapes, device), seconds)
        for size, shapes in SHAPES.items()
        for name, make in STEPS.items()
    }
