"""Runs a function once on traced values, and makes of it a fusion and the code that enters it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from concretize.errors import TraceError, located
from fuser.definition.fusion import FusionDefinition
from fuser.tracing.ambient import Setting, settings
from fuser.tracing.effects import Effects, find_effects
from fuser.tracing.ending import Ending, Outline
from fuser.tracing.entry import Entry
from fuser.tracing.state import State
from fuser.tracing.structure import Arguments
from fuser.tracing.subject import Subject
from fuser.tracing.tracer import Tracer

Signature = dict[str, str]
"""What a trace demands of each argument, each thing that it closes over and each setting."""


@dataclass(frozen=True, eq=False)
class Trace:
    definition: FusionDefinition
    signature: Signature
    enter: Callable[..., Any]
    """Takes what `Subject.call` takes. Gives the function's result, or `MISS`."""
    entry: Entry
    reusable: bool
    outline: Outline

    def mismatch(self, arguments: Sequence[Any]) -> str | None:
        """The first of its demands that this call fails, in words."""
        return self.entry.mismatch(*arguments)


def signature_of(state: State) -> Signature:
    facts = {link.name: link.fact for link in state.links}
    if torch.is_grad_enabled():
        for link in state.links:
            if link.kind == "tensor" and link.value.requires_grad:
                facts[link.name] += ", requiring grad"
    return facts | {name: str(value) for name, (_, value) in settings(state.attributes).items()}


def _device_of(tensors: Sequence[torch.Tensor]) -> torch.device:
    """Meta tensors stand for tensors on the others' device."""
    devices = [x.device for x in tensors if not x.is_meta] or [torch.get_default_device()]
    return next((device for device in devices if device.type != "cpu"), devices[0])


def make_trace(subject: Subject, arguments: Sequence[Any], state: State) -> Trace:
    tensors = [link.value for link in state.links if link.kind == "tensor"]
    autograd = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    autograd |= "requires_grad_" in state.attributes
    given = [link.value for link in state.links if link.kind == "tensor" and link.is_argument]
    tracer = Tracer(subject.name, state, _device_of(given or tensors), autograd)
    ambient, signature = settings(state.attributes), signature_of(state)
    seed = torch.initial_seed()
    try:
        with tracer.definition:
            tracer.ops._source = subject.source
            traced = Arguments(state, tracer.add_input)
            tracer.ops._source = None
            with tracer.active():
                result = subject.call(*traced.values)
            after = State(subject.function, subject.parameters, arguments)
            effects = find_effects(state, after, subject.source)
            if changed := traced.changed():
                message = f"jit cannot trace a function that changes its argument `{changed.name}`."
                raise TraceError(located(message, subject.source))
            if any(s != seed or state.reads["manual_seed"] > 0 for s in tracer.calls.seeds):
                message = "jit cannot trace `manual_seed`. Call it outside the function."
                raise TraceError(located(message, subject.source))
            ending = Ending(subject, state, tracer, result)
        entry = Entry([root.variable for root in state.roots], state.constants)
        _add_checks(entry, subject, state, tracer, effects, ambient)
        enter = entry.finish(ending.statements(entry))
        return Trace(ending.definition, signature, enter, entry, effects.reusable, ending.outline)
    finally:
        tracer.close()
        state.release()


def _add_checks(
    entry: Entry,
    subject: Subject,
    state: State,
    tracer: Tracer,
    effects: Effects,
    ambient: dict[str, Setting],
) -> None:
    for name, (read, value) in ambient.items():
        entry.check(f"{entry.constant(read)}() == {entry.constant(value)}", f"{name} is {value}")
    for link in state.links:
        if link in effects.gone and link in tracer.inputs:
            message = f"jit cannot trace a function that changes what holds `{link.name}`."
            raise TraceError(located(message, subject.source))
        if link not in effects.gone:
            entry.fetch(link)
            if link not in effects.changed:
                entry.check(link.check, f"`{link.name}` is {link.fact}")
    flags = {f"{link.variable}.requires_grad": link.value.requires_grad for link in tracer.inputs}
    if tracer.leaves:
        entry.check(f"grad_enabled() is {torch.is_grad_enabled()}", "gradients are wanted")
    elif flags:
        entry.check(f"not (({' or '.join(flags)}) and grad_enabled())", "no gradient is wanted")
    if tracer.leaves or "requires_grad" in state.attributes:
        for link, (code, flag) in zip(tracer.inputs, flags.items()):
            entry.check(f"{code} is {flag}", f"`{link.name}.requires_grad` is {flag}")
    for link, traced in tracer.inputs.items():
        entry.check_tensor(link, traced)
    for guard in tracer.terms.guards.values():
        entry.guard(guard)
