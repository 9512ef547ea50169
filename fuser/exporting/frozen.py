"""An exported program as plain data: all that lasts from one release and processor to the next."""

import json
from typing import Any, NamedTuple

import torch

from concretize.symbolic.expr import Expr
from fuser.exporting.interface import Interface
from fuser.tracing.forms import Form


class FrozenTrace(NamedTuple):
    """A position counts among a call's leaves, and then among the *weights*: all the tensors that
    the function closes over."""

    fusion: bytes
    """Its dynamic graph, as a saved fusion."""
    guards: tuple[Expr, ...]
    meanings: tuple[str, ...]
    """Each guard in words."""
    inputs: tuple[Expr, ...]
    """Those of the fusion."""
    result: Form
    distinct: tuple[tuple[int, ...], ...] = ()
    """The function asks whether these tensors are one object, and was told that they are not."""
    written: tuple[int, ...] = ()
    hazards: tuple[tuple[int, int], ...] = ()
    """Tensors, each with how many of the first in this list are written before its last use."""


class Frozen(NamedTuple):
    name: str
    device: torch.device
    interface: Interface
    traces: tuple[FrozenTrace, ...]


def renamed_device(document: bytes, old: torch.device, new: torch.device) -> bytes:
    """A saved fusion or plan, for another device."""

    def renamed(stored: dict[str, Any]) -> dict[str, Any]:
        return stored | {"device": str(new)} if stored.get("device") == str(old) else stored

    return (
        document if old == new else json.dumps(json.loads(document, object_hook=renamed)).encode()
    )


def moved(frozen: Frozen, device: torch.device) -> Frozen:
    """With all that was on its own device on this one."""
    traces = (
        t._replace(fusion=renamed_device(t.fusion, frozen.device, device)) for t in frozen.traces
    )
    return frozen._replace(device=device, traces=tuple(traces))
