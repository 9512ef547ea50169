"""Runs a function once on traced values, and makes of it a fusion and the code that enters it."""

import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch

from concretize.collector import collector_paused
from concretize.errors import FuserError, TraceError, located
from fuser.definition.fusion import FusionDefinition, definition_of
from fuser.service.parts import Plans
from fuser.torch_private import modes
from fuser.torch_private.tensors import any_requires_grad
from fuser.tracing import effects
from fuser.tracing.accesses import StoreEntry
from fuser.tracing.ambient import Setting, settings
from fuser.tracing.ending import Ending, Outline
from fuser.tracing.entry import Entry
from fuser.tracing.filling import try_to_fill
from fuser.tracing.lone import with_lone_op
from fuser.tracing.observer import Observer
from fuser.tracing.recording import NO_TRANSFORMS
from fuser.tracing.signature import Signature, signature_of
from fuser.tracing.state import FillsCache, Link, State
from fuser.tracing.structure import Arguments
from fuser.tracing.subject import Subject
from fuser.tracing.tracer import Tracer
from fuser.tracing.varying import Attribute, Varying

MANY_WEIGHTS = 16
"""With so many parameters, a trace fixes their sizes. Symbols would make each layer unlike the
others, to be planned and checked on its own."""
_MANY_FLAGS = 8
_MOST_FILLS = 256
"""Of `functools` caches, for one trace. A key that never repeats would have no end."""


@dataclass(frozen=True, eq=False)
class Trace:
    plans: Plans
    signature: Signature
    enter: Callable[..., Any]
    """Takes what `Subject.call` takes. Gives the function's result, or `MISS`."""
    entry: Entry
    state: State
    """What it read, less the objects themselves."""
    single_use: str | None
    """What the function does that keeps this trace from serving another call."""
    outline: Outline

    @cached_property
    def definition(self) -> FusionDefinition:
        return definition_of(self.plans, FusionDefinition)

    @property
    def reusable(self) -> bool:
        return self.single_use is None

    def mismatch(self, arguments: Sequence[object]) -> str | None:
        """The first of its demands that this call fails, in words."""
        return self.entry.mismatch(*arguments)


@dataclass(frozen=True)
class Premises:
    """What a tracer must know before the function has shown which tensors it takes."""

    autograd: bool
    device: torch.device
    fixes_weights: bool = False
    joins_twins: bool = False
    decides_views: bool = False
    plain_numbers: bool = False
    varying: frozenset[Attribute] = frozenset()


class Restart(BaseException):
    """The premises were wrong. It is no Exception, so that the function does not catch it."""

    def __init__(self, premises: Premises) -> None:
        self.premises = premises


class NeedsFirstCall(TraceError):
    """The function can be traced once this call has been made in eager."""


def _device_of(tensors: Sequence[torch.Tensor]) -> torch.device:
    """Meta tensors stand for tensors on the others' device."""
    devices = [x.device for x in tensors if not x.is_meta] or [torch.get_default_device()]
    return next((device for device in devices if device.type != "cpu"), devices[0])


def _given(state: State) -> list[torch.Tensor]:
    return [link.value for link in state.links if link.kind == "tensor" and link.is_argument]


def _at_hand(function: object, arguments: Sequence[object]) -> Iterator[torch.Tensor]:
    """Tensors that the function is likely to take. A wrong guess costs only a restart."""
    near: list[Any] = [function, getattr(function, "__self__", None), *arguments]
    if isinstance(function, types.FunctionType):
        near += [function.__globals__.get(name) for name in function.__code__.co_names]
        near += [c.cell_contents for c in function.__closure__ or () if c != types.CellType()]
    for item in near:
        if issubclass(type(item), torch.nn.Module):
            yield from item.parameters()


@collector_paused()
def make_trace(subject: Subject, arguments: Sequence[object], state: State) -> Trace:
    """`state` has the arguments alone."""
    given = _given(state)
    weights = {id(x): x for x in _at_hand(subject.function, arguments)}.values()
    autograd = torch.is_grad_enabled() and any(x.requires_grad for x in (*given, *weights))
    is_model = len(weights) >= MANY_WEIGHTS
    premises, first = Premises(autograd, _device_of(given), is_model, varying=state.varying), state
    fills = 0
    while True:
        try:
            return _attempt(subject, state, premises)
        except Restart as restart:
            if state.unrepeatable:
                message = (
                    f"jit cannot trace a function that {state.unrepeatable}, and then takes a "
                    "tensor that needs a gradient or is on another device. Pass it in."
                )
                raise TraceError(located(message, subject.source)) from None
            premises, state = restart.premises, State(subject.parameters, arguments)
        except FillsCache as filling:
            message = (
                f"jit cannot trace a call that puts a tensor into the cache of `{filling.name}`. "
                f"Call `{filling.name}` with the same arguments first."
            )
            if state.unrepeatable:
                raise TraceError(located(message, subject.source)) from None
            if filling.has_symbolic_key and not premises.plain_numbers:
                premises = replace(premises, plain_numbers=True)
            else:
                may_fill, fills = not first.is_real_call and fills < _MOST_FILLS, fills + 1
                if not (may_fill and filling.fill and try_to_fill(filling.fill)):
                    raise NeedsFirstCall(located(message, subject.source)) from None
            state = State(subject.parameters, arguments)
        except Exception:
            first.owes_writes = state.owes_writes
            raise


def _test_premises(premises: Premises, wants_grad: bool, has_device: bool, link: Link) -> None:
    with modes.without_torch_function():
        tensor, autograd, device = link.value, premises.autograd, premises.device
        autograd |= wants_grad and tensor.requires_grad
        if not has_device and device.type == "cpu" and not tensor.is_meta:
            device = tensor.device
    if (autograd, device) != (premises.autograd, premises.device):
        raise Restart(replace(premises, autograd=autograd, device=device))


def _attempt(subject: Subject, state: State, premises: Premises) -> Trace:
    tracer = Tracer(subject.name, state, premises.device, premises.autograd)
    tracer.decides_views, tracer.terms.are_plain = premises.decides_views, premises.plain_numbers
    tracer.fixes_weights, tracer.fuses_random = premises.fixes_weights, subject.fuses_random
    varying = Varying(state, premises.varying, tracer.add_attribute)
    observer, ambient, source = Observer(state, varying), settings(), subject.source
    grad_mode = torch.is_grad_enabled, torch.is_grad_enabled()
    state.on_use = partial(_test_premises, premises, torch.is_grad_enabled(), bool(_given(state)))
    try:
        try:
            with tracer.recorder.recording():
                ending, counters = _run(subject, tracer, observer, premises)
        finally:
            effects.take_back(observer)
            if tracer.misjudged_view and not (premises.decides_views or state.unrepeatable):
                raise Restart(replace(premises, decides_views=True))
        places = [(id(store.target), key) for store, key in counters]
        if places and not state.unrepeatable and all(place in varying.fixed for place in places):
            chosen = premises.varying.union(map(varying.fixed.__getitem__, places))
            raise Restart(replace(premises, varying=chosen))
        for name, (read, value) in (ambient | {"grad mode": grad_mode}).items():
            if read() != value:
                message = f"jit cannot trace a function that leaves torch's {name} changed."
                raise TraceError(located(message, source))
        effects.account_for_imports(observer)
        for reader, *given in observer.natives.settings:
            passed = ", ".join(map(state.constant, given))
            name = f"{reader.__name__}({', '.join(map(repr, given))})"
            state.add(None, f"{state.constant(reader)}({passed})", name, reader(*given))
        changes = (f"changes `{store.name_of(key)}` and reads it" for store, key in counters)
        reason = state.unrepeatable or next(changes, None)
        if reason:
            effects.warn(f"a jit function {reason}, so it will be traced again.", source)
        entry = Entry([root.variable for root in state.roots], state.constants)
        _add_checks(entry, state, tracer, ambient)
        enter = entry.finish(ending.statements(entry))
        enter = with_lone_op(enter, subject, state, tracer, ending.result_count)
        signature = signature_of(state)
        return Trace(ending.plans, signature, enter, entry, state, reason, ending.outline)
    finally:
        tracer.close()
        state.release()


def _run(
    subject: Subject, tracer: Tracer, observer: Observer, premises: Premises
) -> tuple[Ending, list[StoreEntry]]:
    """Also gives the numbers outside the function that it both reads and changes."""
    state, source, seed = observer.state, subject.source, torch.initial_seed()
    grad_enabled = torch.is_grad_enabled()
    state.add_callee(subject.function)
    for depth in range(modes.function_modes()):
        code = f"{state.constant(modes.function_mode_at)}({depth})"
        state.add(None, code, f"<torch function mode {depth}>", modes.function_mode_at(depth))
    tracer.recorder.source = source
    traced = Arguments(state, tracer.add_input, premises.joins_twins)
    tracer.recorder.source = None
    try:
        with tracer.active():
            result = observer.run(subject.call, *traced.values)
    except FillsCache as filling:
        if effects.find_effects(observer) or traced.effects() or tracer.writes_to_inputs():
            filling.fill = None
        raise
    except Exception as error:
        if str(error).startswith("torch.func."):  # which turns down the tracer's hooks
            raise TraceError(located(f"{NO_TRANSFORMS}.", source)) from error
        _account_for_writes(error, tracer, observer, traced)
        may_retry = not (isinstance(error, FuserError) or state.unrepeatable)
        if observer.number_turned_down and may_retry and not premises.plain_numbers:
            raise Restart(replace(premises, plain_numbers=True)) from None
        raise
    finally:
        overrides = tracer.enables_grad and not (grad_enabled or torch.is_inference_mode_enabled())
        if ("requires_grad_" in state.names or overrides) and not tracer.autograd:
            raise Restart(replace(premises, autograd=True))
        if observer.compares_twins:
            raise Restart(replace(premises, joins_twins=True))
    if any(s != seed or "manual_seed" in state.names for s in tracer.calls.seeds):
        message = "jit cannot trace `manual_seed`. Call it outside the function."
        raise TraceError(located(message, source))
    effects.check_borrowed(observer, [x for f, x in tracer.borrowed.items() if f.clock], source)
    outside, inside = effects.find_effects(observer), traced.effects()
    state.effects = outside + inside
    if tracer.leaves:  # a custom `backward` or a hook runs now
        ending: Ending = observer.run(Ending, subject, state, tracer, result)
        effects.check_backward(observer, outside, source)
    else:
        ending = Ending(subject, state, tracer, result)
    effects.note_unrepeatable(observer)
    effects.demand_distinct(
        observer, [e.holder for e in inside if e.holder.kind == "container"], source
    )
    return ending, effects.counters(observer)


def _account_for_writes(
    error: Exception, tracer: Tracer, observer: Observer, arguments: Arguments
) -> None:
    """The function has raised. If the error is its own, eager can make the writes before it."""
    state = observer.state
    effects.note_unrepeatable(observer)
    assigned = [*effects.find_effects(observer), *arguments.effects()]
    if not (isinstance(error, FuserError) or state.unrepeatable):
        state.owes_writes = bool(assigned or tracer.writes_to_inputs() or tracer.calls.seeds)
    elif assigned:
        error.add_note(effects.unmade(assigned[0].name))


def _add_checks(entry: Entry, state: State, tracer: Tracer, ambient: dict[str, Setting]) -> None:
    for name, (read, value) in ambient.items():
        entry.check(f"{entry.constant(read)}() == {entry.constant(value)}", f"{name} is {value}")
    for link in state.links:
        # Such a trace serves only the call that made it, and not all that it did was taken back.
        entry.follow(link, checks=not state.unrepeatable)
    flags = {f"{link.variable}.requires_grad": link.value.requires_grad for link in tracer.inputs}
    if tracer.leaves:
        entry.check(f"grad_enabled() is {torch.is_grad_enabled()}", "gradients are wanted")
    elif flags:
        wanted = " or ".join(flags)
        if len(flags) >= _MANY_FLAGS:
            tensors = ", ".join(link.variable for link in tracer.inputs)
            wanted = f"{entry.constant(any_requires_grad)}({tensors})"
        entry.check(f"not (grad_enabled() and ({wanted}))", "no gradient is wanted")
    if tracer.leaves or not state.names.isdisjoint(("requires_grad", "requires_grad_")):
        for link, (code, flag) in zip(tracer.inputs, flags.items()):
            entry.check(f"{code} is {flag}", f"`{link.name}.requires_grad` is {flag}")
    for link, traced in tracer.inputs.items():
        entry.check_tensor(link, traced, tracer.fixed_shapes.get(link))
    entry.check_guards(tracer.terms.guards.values())
