"""A function that is one op is run as it is, where a plan would be slower.

There is nothing to fuse. On small tensors, checking each of very many in Python, as for a `stack`,
takes longer than ATen needs for the op, and so does an autograd node in Python. On large ones, ATen
has faster loops for a few ops in some layouts. Running the function is right for any call, so
only the first tensor is looked at.
"""

from collections.abc import Callable
from typing import Any

import torch

from fuser.torch_private.schemas import OpOverload
from fuser.tracing.entry import Entry
from fuser.tracing.shortcut import MANY_LINKS
from fuser.tracing.state import State
from fuser.tracing.subject import Subject
from fuser.tracing.tracer import Tracer

aten = torch.ops.aten

_MANY_TENSORS = 24
SMALL = 16_384
"""Elements. Past here a kernel may make up for the Python around it."""


def _has_short_rows(x: torch.Tensor) -> bool:
    """As a photo has, whose colours come last in memory."""
    return any(stride == 1 and 1 < size <= 4 for size, stride in zip(x.shape, x.stride()))


FASTER_IN_ATEN: dict[OpOverload, Callable[[torch.Tensor, bool], bool]] = {
    aten.reflection_pad2d.default: lambda x, trains: x.is_contiguous() and not trains,
    aten.replication_pad2d.default: lambda x, trains: x.is_contiguous() and not trains,
    aten.pixel_shuffle.default: lambda x, trains: not x.is_contiguous() and not trains,
    aten._adaptive_avg_pool2d.default: lambda x, trains: trains,
    aten.adaptive_max_pool2d.default: lambda x, trains: trains and not x.is_contiguous(),
    aten.flip.default: lambda x, trains: _has_short_rows(x),
    aten.pixel_unshuffle.default: lambda x, trains: _has_short_rows(x),
    aten.scatter.src: lambda x, trains: not trains,
    aten.erfc.default: lambda x, trains: x.dtype is torch.float64,
}
"""On a CPU, by the first tensor and by whether a gradient is wanted. Their kernels lose in the
benchmark's sweep."""


def with_lone_op(
    enter: Callable[..., Any], subject: Subject, state: State, tracer: Tracer, results: int
) -> Callable[..., Any]:
    """`enter`, or what stands in front of it if the trace is such a function's."""
    tensors = list(tracer.inputs)
    if tracer.outermost_ops != 1 or not tensors:
        return enter
    first, wanted = tensors[0], next(iter(tracer.leaves), tensors[0])
    trains = bool(tracer.leaves)
    rule = next((rule for op, rule in FASTER_IN_ATEN.items() if op in tracer.seen_ops), None)
    if_small = trains or max(len(tensors), results) >= _MANY_TENSORS
    if_large = rule is not None and first.value.is_cpu
    if not (if_small or if_large):
        return enter
    # A trace spares a call the Python that finds its tensors, as in `model.parameters()`.
    only_arguments = all(link.is_argument for link in tensors)
    if (
        not only_arguments
        or state.unrepeatable
        or len(state.links) - len(tensors) >= MANY_LINKS - 1
    ):
        return enter
    unread = {link.variable for link in tensors if link not in (first, wanted)}
    entry = Entry([root.variable for root in state.roots], state.constants)
    for link in state.links:
        if link.variable not in unread:
            entry.follow(link, checks=True)
    if tracer.leaves:
        flags = torch.is_grad_enabled(), wanted.value.requires_grad
        entry.check(f"(grad_enabled(), {wanted.variable}.requires_grad) == {flags}", "as traced")
    entry.check_tensor(first, tracer.inputs[first], None)
    entry.check_tensors_now()
    entry.check_guards(tracer.terms.guards.values())
    eager, fused = (f"{entry.constant(f)}({entry.parameters})" for f in (subject.call, enter))
    is_small = f"{first.variable}.numel() <= {SMALL * max(results // len(tensors), 1)}"
    is_faster = if_large and f"{entry.constant(rule)}({first.variable}, {trains})"
    short = entry.finish(
        [f"return {eager} if ({if_small} if {is_small} else {is_faster}) else {fused}"]
    )
    return short if unread.isdisjoint(short.__code__.co_names) else enter
