"""Small networks to train."""

import torch
import torch.nn.functional as F
from torch import nn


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


class _Layer(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.first_norm, self.second_norm, self.heads = (
            nn.LayerNorm(width),
            nn.LayerNorm(width),
            heads,
        )
        self.attend, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.drop = nn.Dropout(0.1)

    def forward(self, x):
        parts = self.attend(self.first_norm(x)).unflatten(-1, (3, self.heads, -1))
        attended = F.scaled_dot_product_attention(
            *parts.permute(2, 0, 3, 1, 4), dropout_p=0.1 * self.training, is_causal=True
        )
        x = x + self.drop(self.mix(attended.transpose(1, 2).flatten(2)))
        return x + self.drop(self.down(F.gelu(self.up(self.second_norm(x)))))


class GPT(nn.Module):
    WORDS = 512

    def __init__(self, width=128):
        super().__init__()
        self.words, self.positions = nn.Embedding(self.WORDS, width), nn.Embedding(256, width)
        layers = [_Layer(width, 4) for _ in range(4)]
        head = nn.LayerNorm(width), nn.Linear(width, self.WORDS)
        self.layers = nn.Sequential(nn.Dropout(0.1), *layers, *head)

    def forward(self, tokens):
        x = self.words(tokens) + self.positions.weight[: tokens.size(1)]
        return self.layers(x).flatten(0, 1)
