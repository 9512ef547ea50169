"""What programs are made of. In a template `{v}` and `{w}` are tensors, `{i}` and `{j}` ints, `{f}`
a float and `{d}` an axis. A line that starts with `=` defines a new tensor.

A `Rounding.MOVES` line rounds in an order of its own, and a `Rounding.JUMPS` line, or its gradient,
has a step. No program has a step after such rounding, so every tolerance can be tight.
"""

from enum import Enum, auto
from typing import NamedTuple


class Rounding(Enum):
    EXACT = auto()
    MOVES = auto()
    JUMPS = auto()


class Group(NamedTuple):
    kind: str
    weight: int
    rounding: Rounding
    templates: tuple[str, ...]


def _group(kind, weight, text, rounding=Rounding.EXACT):
    return Group(kind, weight, rounding, tuple(line.strip() for line in text.strip().splitlines()))


_VIEWS = """
    = {v}[{i}:{j}]
    = {v}[..., {i}:]
    = {v}[..., :{i}]
    = {v}[..., ::2]
    = {v}[{i}]
    = {v}[:, {i}]
    = {v}[None]
    = {v}.unsqueeze({d})
    = {v}.squeeze()
    = {v}.transpose(0, -1)
    = {v}.movedim(0, -1)
    = {v}.reshape(-1)
    = {v}.reshape({v}.shape[-1], -1)
    = {v}.flatten()
    = {v}.view(-1)
    = {v}.contiguous()
    = {v}.narrow({d}, 1, {v}.size({d}) // 2)
    = {v}.chunk(2, {d})[-1]
    = {v}.split(2, {d})[0]
    = {v}.unbind({d})[-1]
    = {v}.detach()
    = {v}.to({w}.dtype)
"""
_WINDOWS = """
    = {v}.unfold({d}, 2, 3)
    = {v}.unfold({d}, 2, 2)
    = {v}.unfold({d}, 2, 1)
    = {v}.diagonal()
    = {v}.diagonal({i})
    = {v}.expand(2, *{v}.shape)
    = {v}[:1].expand_as({v})
    = {v}.view(torch.int16).view({v}.dtype)
"""
_ARITHMETIC = """
    = {v} + {w}
    = {v} * {w}
    = {v} - {w}[..., :1]
    = {v} * {f}
    = {f} - {v}
    = {v} + {i}
    = {v} * ({i} * {f})
    = {v}.add({f}, alpha=2)
    = torch.sub({v}, {w}, alpha=0.5)
    = {v} * {v}.shape[{d}]
    = {v} + 1 if {i} > 0 else -{v}
    = {v} * 2 if {f} < 0.5 else {v}
    = {v}.clone()
    = {v}.flip({d})
    = {v}.roll({i}, {d})
    = {v}.tril({i})
    = {v}.repeat_interleave(2, {d})
    = torch.cat([{v}, {w}], {d})
    = torch.stack([{v}, {w}], {d})
    = F.pad({v}, ({i}, 1), value={f})
    = F.interpolate({v}[None], scale_factor=abs({f}) + 1)[0]
    = torch.full_like({v}, {f}) + {w}
    = {v} + torch.arange({v}.shape[-1])
    = {v} * torch.eye({v}.shape[-1])[0]
    = {v}[torch.arange({v}.shape[0]) // 2]
"""
_LAYOUT = """
    = {v} + 1 if {v}.is_contiguous() else {v} - 1
"""
_STEPS = """
    = {v}.relu()
    = {v}.abs()
    = {v}.clamp(max={f})
    = {v}.floor()
    = {v}.amax({d}, keepdim=True)
    = {v}.sort(dim={d}, stable=True).values
    = torch.where({v} > {f}, {v}, {w})
    = torch.maximum({v}, {w})
    = {v}.masked_fill({w} < {i}, {f})
    = F.leaky_relu({v}, {f})
    {v}.clamp_(min={f})
    {v}[{v} > {f}] = 0
"""
_FROM_DATA = """
    = {v}[{v} > {f}]
    = {v}[{w}[:, 0] < {f}]
    = {v}.masked_select({w} > {f})
    = {v}[torch.where({v} > {f})]
    = ({v} > {f}).nonzero().to({v}.dtype)
    = {v}[: ({w} > {f}).sum() % 4]
    = {v}[..., int(({w} > {f}).sum()) % 3 - 1 :]
    = {v} * {w}.flatten()[0].item()
    = {v} + len({w}[{w} > {f}])
    = {v}.repeat_interleave(({v}[:, 0] > {f}) + 1, 0)
    = torch.segment_reduce({v}, "max", offsets=torch.arange(3) * {v}.shape[0] // 2, initial=-9)
    {v}[({w} > {f}).sum() % 3 :] += 1
    {v}[{v} > {f}] *= 2
"""
_ROUNDED = """
    = {v}.sum({d})
    = {v}.mean({d}, keepdim=True)
    = {v}.var({d}, correction=0, keepdim=True)
    = {v}.cumsum({d})
    = {v}.softmax({d})
    = {v}.logsumexp({d})
    = {v}.tanh()
    = {v} / ({f} * {f} + 1)
    = {v} * {v}.shape[-1] ** -0.5
    = F.gelu({v})
    = F.layer_norm({v}, {v}.shape[-1:], eps=abs({f}) + 0.1)
    = F.smooth_l1_loss({v}, {w}, reduction="none", beta=abs({f}) + 0.1)
    {v}.add_({w}.sum())
    {v}.lerp_({w}, {f})
"""
_PRODUCTS = """
    = {v} @ {w}.transpose(0, -1)
    = {v}.mT @ {w}
    = {v} @ {w}[{i}]
    = F.linear({v}, {w}, {w}[:, 0])
    = torch.addmm({v}[:, :1], {v}, {w}.t(), beta={f}, alpha=0.5)
    = torch.einsum("...k,nk->n...", {v}, {w})
    = F.silu({v} @ {w}.mT) * ({v} @ {w}.flip(0).mT)
    = ({v} @ {w}.mT * {f} / 8).softmax(-1) @ {w}
    = attend({v}[None], {w}[None], {w}[None], scale=abs({f}) / 8)[0]
    = attend({v}[None, None], {w}[None, None] / 8, {w}[None, None], is_causal=True)[0, 0]
    = attend({v}[None], {w}[None] / 8, {w}[None], {w}[:, :1].detach().sum(1)[None])[0]
    {v}[..., :1] = {v} @ {w}[:1].mT
    {v}.addmm_({w} @ {w}.t(), -{w}, beta=0.5)
"""
_POWERS = """
    = ({v}.sigmoid() + 1) ** {f}
    = ({v}.sigmoid() + 1) ** {i}
    = ({f} * {f} + 1) ** {v}.tanh()
"""
_WRITES = """
    {v}.add_(1)
    {v}.mul_({f})
    {v}.add_({w})
    {v}.sub_({w}, alpha=2)
    {v}.copy_({w})
    {v}.copy_({v}.flip({d}))
    {v}.zero_()
    {v}.fill_({f})
    {v} += {i}
    {v}[{i}:] = {f}
    {v}[{i}] = {w}[{j}]
    {v}[..., :{i}] *= 2
    {v}[..., -1:] = {w}.numel()
    {v}[torch.arange({v}.shape[0])[::2]] = {f}
    {v}.index_add_(0, torch.arange({v}.shape[0]).flip(0), {w})
    torch.mul({w}, {f}, out={v})
    = {v}.add_({i})
    with torch.no_grad(): {v}.mul_(0.5)
"""
_RANDOM = """
    = {v} + torch.rand_like({v})
    = {v} * torch.randn_like({v})
    = {v} + torch.rand({v}.shape)
    = {v} + torch.randint(5, {v}.shape[-1:])
    = {v}[torch.randperm({v}.shape[0])]
    = F.dropout({v}, 0.5)
    = F.dropout({v}, 0.5, training=False)
    = {v} * torch.bernoulli(torch.full_like({v}, 0.5))
    torch.rand(2)
    {v}.uniform_()
    {v}.normal_()
"""
_RECOMPUTED = """
    = checkpoint(lambda t: t * t, {v}, use_reentrant=False)
    = checkpoint(F.dropout, {v}, use_reentrant=False)
    = checkpoint(lambda t: t * (torch.rand_like(t) < 0.5), {v}, use_reentrant=False)
"""
_STATE = """
    = {v} * SCALE
    = {v} + settings.shift
    = {v} * getattr(settings, "gain", 2)
    = {v} + table.get("bias", 1)
    = -{v} if "bias" in table else {v}
    = {v} * next(iter(table.values()))
    = functools.reduce(lambda t, step: step(t), steps, {v})
    = {v} + buffer[0]
    = layer({v})
    buffer.add_(1)
    settings.calls += 1
    settings.last = {v} * 2
    history.append({v} + 1)
"""

GROUPS = (
    _group("views", 10, _VIEWS),
    _group("windows", 3, _WINDOWS),
    _group("arithmetic", 7, _ARITHMETIC),
    _group("layout", 1, _LAYOUT),
    _group("arithmetic", 3, _STEPS, Rounding.JUMPS),
    _group("arithmetic", 3, _ROUNDED, Rounding.MOVES),
    _group("data", 3, _FROM_DATA, Rounding.JUMPS),
    _group("products", 3, _PRODUCTS, Rounding.MOVES),
    _group("powers", 1, _POWERS, Rounding.MOVES),
    _group("writes", 10, _WRITES),
    _group("random", 3, _RANDOM),
    _group("checkpoints", 1, _RECOMPUTED),
    _group("state", 4, _STATE),
)
SLOTS = {
    "i": ("a", "a", "b", "b", "a + 1", "-b", "a // 2", "0", "1", "2", "-1"),
    "f": ("s", "s", "s", "(1 - s)", "(s / 2)", "0.5", "-1.5"),
    "d": ("0", "-1", "-1"),
}

PRELUDE = """
attend = F.scaled_dot_product_attention


class Settings:
    shift, calls, last = 1.5, 0, None


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor(0.5), requires_grad=TRACKED)

    def forward(self, x):
        return x * self.weight if self.training else x + self.weight


SCALE, settings, layer, buffer, history = 2, Settings(), Layer(), torch.ones(2), []
table, steps = {"one": 1, "two": 2}, [lambda t: t + 1, lambda t: t * 2]
"""
"""The Python state that programs read and write."""

CHANGES = {
    "SCALE": ("SCALE = 3", "SCALE = 2.0", "SCALE = -0.25"),
    "shift": ("settings.shift = 4", "Settings.shift = -2.0", "vars(settings).pop('shift', 0)"),
    "gain": ("settings.gain = 0.5", "Settings.gain = 4", "vars(settings).pop('gain', 0)"),
    "table": (
        *("table['bias'] = 3", "table.pop('bias', 0)", "table['one'] += 1"),
        "table['one'] = table.pop('one')",
    ),
    "steps": ("steps.reverse()", "steps.append(torch.neg)", "steps[0] = lambda t: t - 3"),
    "buffer": ("buffer.mul_(2)", "buffer = torch.full((3,), 4.0)"),
    "layer": (
        *("layer.train(not layer.training)", "layer.weight.data.add_(1)", "layer = Layer()"),
        "layer.register_forward_hook(lambda module, given, result: result * 2)",
    ),
    "calls": ("settings.calls = 10",),
    "history": ("history.clear()", "history = []"),
}
"""What may happen between two calls of a program that has this word."""
