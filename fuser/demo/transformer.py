"""A small transformer through `fuser.jit`, on batches of changing size."""

import time

import torch
import torch.nn.functional as F
from rich.table import Table
from torch import Tensor, nn

from fuser.service.service import stats
from fuser.tracing.function import jit

_WORDS, _WIDTH, _HEADS, _LAYERS, _CONTEXT = 500, 64, 4, 2, 128
_BATCHES = ((2, 17), (3, 40), (8, 9), (5, 100), (1, 1))


class _Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first_norm, self.second_norm = nn.LayerNorm(_WIDTH), nn.LayerNorm(_WIDTH)
        self.heads, self.mix = nn.Linear(_WIDTH, 3 * _WIDTH), nn.Linear(_WIDTH, _WIDTH)
        self.up, self.down = nn.Linear(_WIDTH, 4 * _WIDTH), nn.Linear(4 * _WIDTH, _WIDTH)

    def forward(self, x: Tensor, hidden: Tensor) -> Tensor:
        heads = self.heads(self.first_norm(x)).unflatten(-1, (3, _HEADS, -1))
        query, key, value = heads.permute(2, 0, 3, 1, 4)
        scores = (query @ key.mT * key.shape[-1] ** -0.5).masked_fill(hidden, -torch.inf)
        x = x + self.mix((scores.softmax(-1) @ value).transpose(1, 2).flatten(2))
        result: Tensor = x + self.down(F.gelu(self.up(self.second_norm(x))))
        return result


class _Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(_WORDS, _WIDTH)
        self.positions = nn.Parameter(torch.randn(_CONTEXT, _WIDTH))
        self.layers = nn.ModuleList(_Layer() for _ in range(_LAYERS))
        self.head = nn.Linear(_WIDTH, _WORDS)

    def forward(self, tokens: Tensor) -> Tensor:
        length = tokens.shape[1]
        hidden = torch.ones(length, length, dtype=torch.bool).triu(1)
        x = self.words(tokens) + self.positions[:length]
        for layer in self.layers:
            x = layer(x, hidden)
        return F.log_softmax(self.head(x), -1)


def _kernels() -> int:
    """Counting those from the disk cache, so that a second run shows what the first did."""
    return stats().kernels_compiled + stats().disk_hits


def run_transformer() -> Table:
    """Raises if a result differs from eager's."""
    table = Table(
        "batch", "tokens", "new kernels", "time", "largest difference from eager", box=None
    )
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = _Transformer()
        compiled = jit(model)
        for shape in _BATCHES:
            tokens = torch.randint(_WORDS, shape)
            before, start = _kernels(), time.perf_counter()
            result = compiled(tokens)
            seconds, expected = time.perf_counter() - start, model(tokens)
            torch.testing.assert_close(result, expected)
            table.add_row(
                *map(str, (*shape, _kernels() - before)),
                f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1e3:.1f} ms",
                f"{(result - expected).abs().max():.1e}",
            )
    return table
