"""Tries a call both ways, on copies, and says how they differ."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import torch

from concretize.errors import FuserError, MismatchError, Source, located
from concretize.graph.ir import dtype_name
from fuser.aten.draws import ALL_DRAWS, Formula
from fuser.checking.copies import (
    Copies,
    Storage,
    default_generators,
    is_ordinary,
    memory_of,
    restoring,
)
from fuser.checking.modes import Lines, Rounding
from fuser.events.callers import call_site
from fuser.reference.numerics import same
from fuser.torch_private import modes, schemas
from fuser.torch_private.tensors import has_backward_hooks

_ROUNDINGS = 16
"""Units in the last place by which any float may differ."""
_SAMPLES, _SPREAD = 4, 8
"""How many times eager is run with rounding errors, and how far past their effect is allowed."""
_LONGEST_CALL = 8
_GENERATORS = "the state of the random generator"
_WARNED: dict[str | tuple[str, type[Warning], int], int] = {}


class Ran(NamedTuple):
    outputs: dict[str, object]
    """Each tensor and value that it returned, by a name for messages."""
    written: Mapping[str, object]
    """Those that it may have changed or stored."""


@dataclass(frozen=True)
class Checked:
    """One call."""

    name: str
    source: Source
    arguments: dict[str, object]
    """Its tensors and values, by name."""
    held: dict[str, torch.Tensor]
    """The tensors that it takes from elsewhere, and so cannot be given copies of."""
    generators: Sequence[torch.Generator]
    run: Callable[[Copies, bool], Ran]
    """Runs it on copies, eagerly if told to, and takes back what it does to Python's state."""
    fuses_random: bool
    """If so, eager draws its numbers as kernels do."""
    lines: dict[str, Source] | None = None
    """Of the outputs, if eager does not run the user's own code."""


class _Outcome(NamedTuple):
    values: dict[str, object]
    facts: dict[str, str]
    """What must be just the same: the type of each value, and which input it is a view of."""
    lines: dict[str, Source | None]


def _fact(item: object, inputs: dict[Storage, str]) -> str:
    if not isinstance(item, torch.Tensor):
        return "a float" if isinstance(item, float) else f"of type {type(item).__name__}"
    fact = f"{dtype_name(item.dtype)}{list(item.shape)} on {item.device}"
    base = inputs.get(memory_of(item)) if is_ordinary(item) and item.numel() else None
    return fact + ", requiring grad" * item.requires_grad + (f", a view of {base}" if base else "")


def _gradients(call: Checked, copies: Copies, outputs: dict[str, object]) -> dict[str, object]:
    """Of a random sum of the outputs. A tensor with hooks is left out, since they would run."""
    leaves = {n: copies.leaves[id(x)] for n, x in call.arguments.items() if id(x) in copies.leaves}
    leaves |= {
        name: x
        for name, x in call.held.items()
        if x.requires_grad and x.is_leaf and not has_backward_hooks(x)
    }
    results = [x for x in outputs.values() if is_ordinary(x) and x.requires_grad]
    if not (leaves and results):
        return {}
    generator = torch.Generator().manual_seed(0)
    with modes.untraced():
        weights = [torch.rand(x.shape, generator=generator, device="cpu").to(x) for x in results]
    shares_graph = any(x.grad_fn is not None for x in call.held.values())
    grads = torch.autograd.grad(
        results, [*leaves.values()], weights, allow_unused=True, retain_graph=shares_graph
    )
    return {
        f"the gradient of `{name}`": torch.zeros_like(leaf) if grad is None else grad
        for (name, leaf), grad in zip(leaves.items(), grads)
    }


class _Trials:
    def __init__(self, call: Checked) -> None:
        self._call = call
        self._generators = [*default_generators(), *call.generators]
        self._states = [generator.get_state() for generator in self._generators]
        self.with_gradients = True
        self._draws = False
        """If not, the generators are left alone, since another thread may be using them."""

    def eager(self) -> _Outcome:
        try:
            return self.run(Lines())
        except RuntimeError as error:  # perhaps from gradients that the caller will never ask for
            self.with_gradients = False
            outcome, call = self.run(Lines()), self._call
            cause = str(error).partition("\n")[0]
            message = (
                f"FUSER_CHECK: the gradients of `{call.name}` are not checked, since eager's "
                f"backward pass raises: {cause}"
            )
            warnings.warn_explicit(message, UserWarning, *call.source, registry=_WARNED)
            return outcome

    def run(self, watcher: Lines | Rounding | None) -> _Outcome:
        """It runs eagerly if there is a watcher. Under that, a jit function is inlined."""
        try:
            with restoring([*self._call.held.values()]):
                return self._outcome(watcher)
        finally:
            if self._has_drawn(watcher):
                for generator, state in zip(self._generators, self._states):
                    generator.set_state(state)

    def _has_drawn(self, watcher: Lines | Rounding | None) -> bool:
        self._draws |= isinstance(watcher, Lines) and watcher.draws
        return self._draws

    def _outcome(self, watcher: Lines | Rounding | None) -> _Outcome:
        call, copies = self._call, Copies([*self._call.held.values()])
        given = {name: copies.of(item) for name, item in call.arguments.items()} | call.held
        inputs = {memory_of(x): f"`{n}`" for n, x in reversed(given.items()) if is_ordinary(x)}
        with _under(watcher, ALL_DRAWS if call.fuses_random else {}):
            outputs, written = call.run(copies, watcher is not None)
        found = {**outputs, **written}
        found |= {f"`{n}` after the call": x for n, x in call.held.items()}
        facts = {name: _fact(item, inputs) for name, item in found.items()}
        lines = {n: watcher.of(x) for n, x in found.items()} if isinstance(watcher, Lines) else {}
        values = {n: x.detach().clone() if is_ordinary(x) else x for n, x in found.items()}
        if self._has_drawn(watcher):
            values[_GENERATORS] = [bytes(g.get_state().numpy()) for g in self._generators]
        if self.with_gradients:
            with _under(watcher, ALL_DRAWS if call.fuses_random else {}):
                values |= _gradients(call, copies, outputs)
        return _Outcome(values, facts, lines)


def _under(
    watcher: Lines | Rounding | None, formulas: Mapping[schemas.OpOverload, Formula]
) -> AbstractContextManager[object]:
    if watcher is None:
        return nullcontext()

    def dispatch(
        op: Callable[..., object], args: Sequence[object], kwargs: dict[str, object]
    ) -> object:
        if not isinstance(op, schemas.OpOverload):  # such as `torch.cond`
            return op(*args, **kwargs)
        if op in formulas:
            with mode:
                if (drawn := formulas[op](*args, **kwargs)) is not NotImplemented:
                    return drawn
        return watcher.dispatch(op, args, kwargs)

    mode = modes.dispatch_mode(dispatch)
    mode.supports_higher_order_operators = True
    return mode


def _distance(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    wide = torch.complex128 if a.is_complex() else torch.float64
    x, y = a.cpu().to(wide), b.cpu().to(wide)
    if a.is_floating_point() or a.is_complex():
        return (x - y).abs().nan_to_num(math.inf, math.inf).masked_fill(same(x, y), 0)
    return (a != b).cpu().to(wide)


def _wrong(got: torch.Tensor, want: torch.Tensor, samples: list[object]) -> torch.Tensor:
    """Which elements differ by more than rounding explains."""
    distance = _distance(got, want)
    moves = [_distance(x, want) for x in samples if is_ordinary(x) and x.shape == want.shape]
    moved = torch.stack([torch.zeros_like(distance), *moves]).amax(0)
    if want.is_floating_point() or want.is_complex():
        size = want.cpu().to(torch.complex128).abs().nan_to_num(0, 0)
        info = torch.finfo(want.dtype)
        roundings = _ROUNDINGS if info.bits > 16 else 2
        # Few samples may all miss an element, so each is also allowed the typical move.
        typical = moved[moved.isfinite()].square().mean().sqrt().nan_to_num(0)
        wrong = distance > roundings * info.eps * size + info.tiny + _SPREAD * (moved + typical)
    else:
        wrong = (distance > 0) & (moved == 0)
    return wrong


def _difference(got: object, want: object, samples: list[object]) -> str | None:
    if is_ordinary(want) and is_ordinary(got):
        wrong = _wrong(got, want, samples)
        if not wrong.any():
            return None
        index = tuple(wrong.nonzero()[0].tolist())
        return (
            f"{int(wrong.sum())} of {wrong.numel()} elements differ. At {list(index)} it is "
            f"{got[index].item()}, and eager's is {want[index].item()}"
        )
    if isinstance(want, float) and isinstance(got, float):
        close = math.isclose(got, want, rel_tol=1e-6) or repr(got) == repr(want)
        return None if close else f"it is {got!r}, and eager's is {want!r}"
    if isinstance(want, torch.Tensor) or got == want:
        return None
    is_state = type(want) is list
    return "it has drawn other numbers" if is_state else f"it is {got!r}, and eager's is {want!r}"


def _shown(item: object) -> str:
    if isinstance(item, torch.Tensor):
        return f"{dtype_name(item.dtype)}{list(item.shape)}"
    return repr(item) if isinstance(item, int | float | str | None) else type(item).__name__


def _mismatch(call: Checked, message: str, line: Source | None = None) -> MismatchError:
    shown = [f"{name}={_shown(item)}" for name, item in call.arguments.items()]
    passed = ", ".join(shown[:_LONGEST_CALL]) + ", ..." * (len(shown) > _LONGEST_CALL)
    details = f"In the call {call.name}({passed}), from", str(call_site())
    return MismatchError(located(f"FUSER_CHECK: {message}.", line or call.source, *details))


def _unless_both_raise(call: Checked, trials: _Trials, eagers: Exception) -> MismatchError:
    """Raises fuser's own error if a handler of eager's would catch it, or if it explains itself."""
    trials.with_gradients = False
    try:
        trials.run(None)
    except Exception as ours:
        if isinstance(ours, type(eagers)):
            raise
        if isinstance(ours, FuserError):
            ours.add_note(f"FUSER_CHECK: eager raises {eagers!r}.")
            raise
        raise _mismatch(
            call, f"`{call.name}` raises {ours!r} where eager raises {eagers!r}"
        ) from ours
    return _mismatch(call, f"`{call.name}` gives a result where eager raises {eagers!r}")


def check(call: Checked) -> None:
    """Raises if fuser's result is not eager's. It leaves everything as it was."""
    trials = _Trials(call)
    try:
        want = trials.eager()
    except Exception as error:
        raise _unless_both_raise(call, trials, error) from error
    got = trials.run(None)
    samples: list[_Outcome] = []
    for name in want.values | got.values:
        ours, eagers = (side.facts.get(name, "missing") for side in (got, want))
        if ours != eagers:
            difference: str | None = f"it is {ours}, and eager's is {eagers}"
        else:
            pair = got.values.get(name), want.values.get(name)
            if (difference := _difference(*pair, [])) and is_ordinary(pair[1]):
                samples = samples or [trials.run(Rounding(seed)) for seed in range(_SAMPLES)]
                difference = _difference(*pair, [sample.values.get(name) for sample in samples])
        if difference:
            line = (want.lines if call.lines is None else call.lines).get(name)
            raise _mismatch(call, f"in `{call.name}`, {name} is not eager's: {difference}", line)
