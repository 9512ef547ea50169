"""Training steps of channels-last convolutional networks, over changing image sizes."""

import copy
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.measure import peak_bytes, take_turns


def _convolution(inputs, outputs, size=3, stride=1):
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class _Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.first = _convolution(inputs, outputs, 3, stride)
        self.second = _convolution(outputs, outputs)
        self.shortcut = nn.Identity() if stride == 1 else _convolution(inputs, outputs, 1, stride)

    def forward(self, x):
        return F.relu(self.second(F.relu(self.first(x))) + self.shortcut(x))


class ResNet18(nn.Module):
    def __init__(self):
        super().__init__()
        widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
        stem = _convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
        head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10)
        self.layers = nn.Sequential(*stem, *map(_Residual, widths, widths[1:]), *head)

    def forward(self, x):
        return self.layers(x)


def _block(inputs, outputs):
    layers = [
        (nn.Conv2d(width, outputs, 3, padding=1), nn.GroupNorm(8, outputs), nn.SiLU())
        for width in (inputs, outputs)
    ]
    return nn.Sequential(*layers[0], *layers[1])


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList([_block(3, 16), _block(16, 32), _block(32, 64)])
        self.up = nn.ModuleList([_block(96, 32), _block(48, 16)])
        self.head = nn.Conv2d(16, 10, 1)

    def forward(self, x):
        skips = [self.down[0](x)]
        for block in self.down[1:]:
            skips.append(block(F.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for block in self.up:
            x = F.interpolate(x, scale_factor=2.0, mode="bilinear")
            x = block(torch.cat([x, skips.pop()], 1))
        return self.head(x)


NETWORKS = {
    "UNet": (UNet, [(4, 3, 64, 80), (4, 3, 96, 72), (6, 3, 56, 88)]),
    "ResNet-18": (ResNet18, [(8, 3, 96, 128), (8, 3, 160, 112), (12, 3, 104, 120)]),
}


def _compilers():
    import fuser

    return {
        "eager": lambda model: model,
        "inductor": partial(torch.compile, dynamic=True),
        "fuser": partial(torch.compile, backend="fuser", dynamic=True),
        "fuser_jit": fuser.jit,
    }


def _steps(forward, optimizer, batches):
    for images, labels in batches:
        optimizer.zero_grad()
        loss = F.cross_entropy(forward(images), labels)
        loss.backward()
        optimizer.step()
    return loss.detach()


def prepare_training(name, device, compilers):
    """For each contender, a step on each size with a model of its own, seen to follow eager's."""
    torch.compiler.reset()
    torch.manual_seed(0)
    network, shapes = NETWORKS[name]
    model = network().to(device, memory_format=torch.channels_last)
    images = [torch.randn(s, device=device).to(memory_format=torch.channels_last) for s in shapes]
    with torch.no_grad():
        batches = [(x, torch.randn_like(model(x)).argmax(1)) for x in images]
    calls, losses = {}, {}
    for contender, compiled in compilers.items():
        own = copy.deepcopy(model)
        optimizer = torch.optim.SGD(own.parameters(), lr=1e-3, momentum=0.9)
        calls[contender] = partial(_steps, compiled(own), optimizer, batches)
        losses[contender] = calls[contender]()
        torch.testing.assert_close(losses[contender], losses["eager"], rtol=1e-2, atol=0)
    return calls


def measure_training(name, device, seconds):
    calls = prepare_training(name, device, _compilers())
    peaks = {contender: peak_bytes(call) for contender, call in calls.items()}
    return {"seconds": take_turns(calls, seconds), "peak_bytes": peaks}
