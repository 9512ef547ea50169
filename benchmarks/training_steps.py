"""Training steps over changing sizes, optimizer included."""

import copy
from functools import partial

import torch
import torch.nn.functional as F

from benchmarks.contenders import own_copy
from benchmarks.measure import peak_bytes, take_turns
from benchmarks.networks import GPT, ResNet18, UNet


def _images(*shape):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


def _tokens(*shape):
    return torch.randint(GPT.WORDS, shape)


NETWORKS = {
    "GPT with dropout": (GPT, _tokens, [(8, 96), (6, 160), (12, 72)]),
    "UNet": (UNet, _images, [(4, 3, 64, 80), (4, 3, 96, 72), (6, 3, 56, 88)]),
    "ResNet-18": (ResNet18, _images, [(8, 3, 96, 128), (8, 3, 160, 112), (12, 3, 104, 120)]),
}


def _compilers():
    import fuser

    return {
        "eager": lambda function: function,
        "inductor": partial(torch.compile, dynamic=True),
        "fuser": partial(
            torch.compile, backend="fuser", dynamic=True, options={"fuse_random": True}
        ),
        "fuser_jit": fuser.jit(fuse_random=True),
    }


def _steps_of(model, compiled, batches):
    """A step on each batch."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    loss_of = compiled(own_copy(lambda x, labels: F.cross_entropy(model(x), labels)))
    update = compiled(own_copy(lambda: optimizer.step()))

    def steps():
        for batch in batches:
            optimizer.zero_grad()
            loss = loss_of(*batch)
            loss.backward()
            update() if optimizer.state else optimizer.step()
        return loss.detach()

    return steps


def prepare_steps(name, device, compilers):
    """Each contender has a model of its own, whose loss is seen to follow eager's."""
    torch.compiler.reset()
    torch.manual_seed(0)
    network, make, shapes = NETWORKS[name]
    model, inputs = (
        network().to(device, memory_format=torch.channels_last),
        [make(*s).to(device) for s in shapes],
    )
    with torch.no_grad():
        batches = [(x, torch.randn_like(model(x)).argmax(1)) for x in inputs]
    calls = {who: _steps_of(copy.deepcopy(model), c, batches) for who, c in compilers.items()}
    losses = {who: call() for who, call in calls.items()}
    torch.testing.assert_close(losses, dict.fromkeys(losses, losses["eager"]), rtol=1e-2, atol=0)
    return calls


def measure_steps(name, device, seconds):
    calls = prepare_steps(name, device, _compilers())
    peaks = {contender: peak_bytes(call) for contender, call in calls.items()}
    return {"seconds": take_turns(calls, 10 * seconds), "peak_bytes": peaks}
