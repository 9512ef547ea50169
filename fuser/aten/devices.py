"""Ops whose tensors are not all on one device, by eager's rules."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch

from concretize.graph.ir import CPU, OPAQUE, Device, device_name
from concretize.graph.pointwise import POINTWISE
from fuser.aten.attention import TAKE_DEVICE
from fuser.aten.table import LOWERINGS, Decide, Unsupported, lower
from fuser.builder.ops import Ops
from fuser.builder.values import Tensor
from fuser.torch_private.schemas import OpOverload, Schema, name_of, schema_of

aten = torch.ops.aten

ALIASES = (aten.alias.default, aten.detach.default)
_SEEDS = ("philox_seed", "philox_offset", "rng_state", "unused")

_INDEXING = ("index", "_unsafe_index", "index_put", "_unsafe_index_put")
_FILLS = {"fill": 1, "masked_fill": 2, "index_fill": 3, "index_put": 2, "_unsafe_index_put": 2}
"""The position of a value that may be on any device, if its rank is 0."""
_CPU_SCALARS: dict[str, Sequence[int]] = {
    **dict.fromkeys(("clamp", "clamp_min", "clamp_max", "addcdiv"), ()),
    **dict.fromkeys(("addcmul", "lerp"), (2,)),
}
"""Which operands may be CPU tensors of rank 0. In other pointwise ops, any may."""


def _seeds_among(op: object, part: Callable[[Schema], Sequence[str]]) -> dict[int, str]:
    if not isinstance(op, OpOverload) or op.namespace != "aten" or "attention" not in name_of(op):
        return {}
    names = part(schema_of(op))
    return {position: name for position, name in enumerate(names) if name in _SEEDS}


@cache
def opaque_results(op: object) -> dict[int, str]:
    """The seeds that attention hands to its backward op, by position. Whatever tracing says, some
    kernels keep them on the CPU, except while a CUDA graph is captured."""
    return _seeds_among(op, lambda schema: schema.results)


@cache
def opaque_arguments(op: object) -> dict[int, str]:
    return _seeds_among(op, lambda schema: schema.names)


def follows_first(op: OpOverload) -> bool:
    """Whether its result is on its first operand's device, even if that is the CPU."""
    return name_of(op).removesuffix("_") in ("copy", *_INDEXING, *_FILLS)


class Devices:
    """Lowers ops for a fusion whose own device is `own`."""

    def __init__(self, ops: Ops, own: torch.device) -> None:
        self._ops, self.own = ops, own

    def in_graph(self, device: torch.device) -> Device:
        return None if device == self.own else device

    def of(self, x: Tensor) -> Device:
        return self.own if x.node.device is None else x.node.device

    def moved(self, x: Tensor, device: torch.device, non_blocking: bool = False) -> Tensor:
        if self.of(x) == device:
            return x
        with self._ops.recorder.on(self.in_graph(device)):
            return self._ops.recorder.tensor("transfer", [x], non_blocking)

    def lower(
        self,
        op: OpOverload,
        args: Sequence[Any],
        kwargs: Mapping[str, object],
        decide: Decide,
        device: torch.device,
    ) -> Any:
        """As `fuser.aten.lower`, of an op whose results are on `device`."""
        tensors = [x for item in (*args, *kwargs.values()) for x in _tensors(item)]
        found = {self.of(x) for x in tensors}
        if OPAQUE in found:
            if op in ALIASES:
                return args[0]
            raise Unsupported("only ATen knows which device its operand is on")
        if op is aten._to_copy.default and found != {device} and not kwargs.get("pin_memory"):
            args = [self.moved(args[0], device, bool(kwargs.get("non_blocking")))]
            same_type = kwargs.get("dtype") in (None, args[0].dtype)
            if same_type and kwargs.get("memory_format") in (None, torch.preserve_format):
                return args[0]
        elif found - {device} and op in LOWERINGS and not name_of(op).startswith("new_"):
            if "device" in kwargs:
                raise Unsupported("its result is on another device than its operand")
            args = [self._joined(op, n, args, device) for n in range(len(args))]
        if device != self.own and device.type not in ("cpu", "cuda") and not op.is_view:
            raise Unsupported(f"kernels do not run on {device}")
        if op in TAKE_DEVICE:
            kwargs = {**kwargs, "on": device}
        with self._ops.recorder.on(self.in_graph(device)):
            return lower(self._ops, op, args, kwargs, decide)

    def _joined(
        self, op: OpOverload, number: int, args: Sequence[object], device: torch.device
    ) -> object:
        """Argument `number`, with its tensors on `device`."""
        name, given = name_of(op), args[number]

        def joined(x: object) -> object:
            if not isinstance(x, Tensor) or self.of(x) == device:
                return x
            if name == "copy":
                return self.moved(x, device, any(flag is True for flag in args[2:]))
            is_index = name in _INDEXING and number == 1
            if is_index and self.of(x) == CPU:
                return self.moved(x, device)
            if not x.ndim and (is_index or _FILLS.get(name) == number):
                return self.moved(x, device)
            if x.ndim or self.of(x) != CPU:
                raise self._ops.recorder.refuse(
                    f"{name}: expected all tensors to be on the same device, but found "
                    f"{device} and {device_name(self.of(x))}"
                )
            is_pointwise = torch.Tag.pointwise in op.tags or name in POINTWISE
            if (
                not is_pointwise
                or name in _FILLS
                or number not in _CPU_SCALARS.get(name, (number,))
            ):
                raise Unsupported("only ATen knows whether it takes a tensor on the CPU")
            return self.moved(x, device)

        return list(map(joined, given)) if isinstance(given, list | tuple) else joined(given)


def _tensors(argument: object) -> list[Tensor]:
    items = argument if isinstance(argument, list | tuple) else (argument,)
    return [item for item in items if isinstance(item, Tensor)]
