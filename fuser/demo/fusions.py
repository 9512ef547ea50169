"""Two dynamic fusions over changing shapes and bounds, each call checked against eager."""

import random
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

import fuser
from concretize.symbolic.conditions import format_condition

_TIMED_REPEATS = 3


def _window(x: torch.Tensor, a: int, b: int) -> torch.Tensor:
    return (x[:, a:b] * 0.125).softmax(-1)


def _define_window() -> fuser.FusionDefinition:
    with fuser.FusionDefinition(name="window") as fd:
        x = fd.define_tensor([-1, -1], name="x")
        a, b = (fd.define_scalar(dtype=torch.int64, name=name) for name in "ab")
        fd.add_output(fd.ops.softmax(x[:, a:b] * 0.125, -1))
    return fd


def _window_inputs(draw: random.Random) -> list[object]:
    columns = draw.randint(1, 1024)
    start = draw.choice([0, draw.randint(1, 40), -draw.randint(1, 1024)])
    stop = draw.choice([columns + 5, draw.randint(0, columns), -draw.randint(1, 40)])
    return [torch.randn(draw.randint(1, 256), columns), start, stop]


def _heads(qkv: Any, width: Any, heads: Any, keep: Any, reshape: Callable[..., Any]) -> Any:
    """nanoGPT's keys: slice them out of a projection, split heads, keep a window, and flatten."""
    batch, time = qkv.size(0), qkv.size(1)
    keys = reshape(qkv[:, :, width : 2 * width], [batch, time, heads, -1])
    return reshape(keys[:, -keep:], [-1, width]) * 0.125


def _define_heads() -> fuser.FusionDefinition:
    with fuser.FusionDefinition(name="heads") as fd:
        qkv = fd.define_tensor([-1, -1, -1], name="qkv")
        width, heads, keep = (fd.define_scalar(dtype=torch.int64) for _ in range(3))
        fd.add_output(_heads(qkv, width, heads, keep, fd.ops.reshape))
    return fd


def _heads_inputs(draw: random.Random) -> list[object]:
    heads = draw.randint(2, 8)
    width = heads * draw.choice([16, 32, 64])
    qkv = torch.randn(draw.randint(1, 4), draw.randint(1, 128), 3 * width)
    return [qkv, width, heads, draw.randint(1, 128)]


def _best_time(function: Callable[..., object], *args: object) -> float:
    times = []
    for _ in range(_TIMED_REPEATS):
        start = time.perf_counter()
        function(*args)
        times.append(time.perf_counter() - start)
    return min(times)


def _sweep(
    fd: fuser.FusionDefinition,
    eager: Callable[..., torch.Tensor],
    make_inputs: Callable[[random.Random], list[object]],
    calls: int,
) -> list[str]:
    draw, before = random.Random(0), fuser.stats()
    ours = theirs = 0.0
    for _ in range(calls):
        inputs = make_inputs(draw)
        torch.testing.assert_close(fd.execute(inputs)[0], eager(*inputs))
        ours += _best_time(fd.execute, inputs)
        theirs += _best_time(eager, *inputs)
    after = fuser.stats()
    keys = after.concretizations - before.concretizations
    kernels = after.kernels_compiled - before.kernels_compiled
    loaded = after.disk_hits - before.disk_hits
    compiled = f"{kernels} (+{loaded} from disk)" if loaded else str(kernels)
    times = (f"{seconds / calls * 1e6:.0f} µs" for seconds in (theirs, ours))
    return [str(calls), str(keys), compiled, *times, f"{theirs / ours:.1f}x"]


def _before_and_after(fd: fuser.FusionDefinition) -> list[RenderableType]:
    x = torch.empty(8, 64, device="meta")
    call = fd.concretize([x, 2, -1])
    text = call.key.symbols.text
    key = [
        f"{field.subject}: {field.outcome}, while {format_condition(field.condition, text)}"
        for field in call.key.fields
        if field.op == "slice"
    ]
    others = ", ".join(
        f"{list(bounds)} -> {fd.concretize([x, *bounds]).ops}" for bounds in ((0, 99), (5, 2))
    )
    sections = {
        "defined": str(fd),
        "a=2, b=-1": str(call),
        "its key": "\n".join(key),
        "other bounds": others,
    }
    table = Table.grid(padding=(0, 2))
    for title, body in sections.items():
        table.add_row(Text(title, "bold"), Text(body))
    return [Text("softmax(x[:, a:b] * 0.125), before and after concretization", "bold"), table]


def run_fusions(calls: int) -> RenderableType:
    window = _define_window()
    table = Table("fusion", box=None, pad_edge=False)
    for column in ("calls equal to eager", "keys", "kernels compiled", "eager", "fuser", "speed"):
        table.add_column(column, justify="right")
    table.add_row("sliding window", *_sweep(window, _window, _window_inputs, calls))
    heads = _sweep(_define_heads(), partial(_heads, reshape=torch.reshape), _heads_inputs, calls)
    table.add_row("nanoGPT heads", *heads)
    return Group(*_before_and_after(window), "", table, "")
