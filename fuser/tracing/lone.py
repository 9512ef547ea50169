"""A function that is one op on small tensors is run as it is, where a plan would be slower.

There is nothing to fuse. Checking each of very many tensors in Python, as for a `stack`, takes
longer than ATen needs for the op, and so does an autograd node in Python. Running the function is
right for any call, so only the first tensor is looked at.
"""

from collections.abc import Callable
from typing import Any

import torch

from fuser.tracing.entry import Entry
from fuser.tracing.shortcut import MANY_LINKS
from fuser.tracing.state import State
from fuser.tracing.subject import Subject
from fuser.tracing.tracer import Tracer

_MANY_TENSORS = 24
SMALL = 16_384
"""Elements. Past here a kernel may make up for the Python around it."""


def with_lone_op(
    enter: Callable[..., Any], subject: Subject, state: State, tracer: Tracer, results: int
) -> Callable[..., Any]:
    """`enter`, or what stands in front of it if the trace is such a function's."""
    tensors = list(tracer.inputs)
    is_costly = max(len(tensors), results) >= _MANY_TENSORS or tracer.leaves
    if not (tracer.outermost_ops == 1 and tensors and is_costly):
        return enter
    # A trace spares a call the Python that finds its tensors, as in `model.parameters()`.
    only_arguments = all(link.is_argument for link in tensors)
    if (
        not only_arguments
        or state.unrepeatable
        or len(state.links) - len(tensors) >= MANY_LINKS - 1
    ):
        return enter
    first, wanted = tensors[0], next(iter(tracer.leaves), tensors[0])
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
    short = entry.finish([f"return {eager} if {is_small} else {fused}"])
    return short if unread.isdisjoint(short.__code__.co_names) else enter
