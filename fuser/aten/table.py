"""The table of lowerings, and how a call is matched to its row."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from concretize.graph.ir import DTYPES, dtype_name
from fuser.builder.ops import Ops
from fuser.builder.values import Scalar, Tensor
from fuser.torch_private.schemas import OpOverload, schema_of

Decide = Callable[[Scalar], int]
"""Gives the value that a scalar has in this trace. The front end must guard on it."""

Function = TypeVar("Function", bound=Callable[..., object])


class Unsupported(Exception):
    """There is no lowering for this op, or for these arguments."""


class Lowering(NamedTuple):
    function: Callable[..., Any]
    """Takes `ops`, every positional argument of the schema, and the keywords that were given."""
    decides: bool
    """Whether it needs a size's value, as for the number of its results. It takes `decide=`."""


LOWERINGS: dict[OpOverload, Lowering] = {}

_PLACEMENT = ("device", "layout", "pin_memory", "non_blocking", "requires_grad")


def lowers(*names: str, decides: bool = False) -> Callable[[Function], Function]:
    """Adds a row for each name: `add.Tensor`, `relu` for a default overload, or `prims::iota`."""

    def register(function: Function) -> Function:
        for name in names:
            namespace, _, rest = name.rpartition("::")
            packet, _, overload = rest.partition(".")
            found = getattr(getattr(torch.ops, namespace or "aten"), packet)
            LOWERINGS[getattr(found, overload or "default")] = Lowering(function, decides)
        return function

    return register


def _check_type(argument: object) -> None:
    dtype = argument.dtype if isinstance(argument, Tensor) else argument
    if isinstance(dtype, torch.dtype) and dtype not in DTYPES:
        raise Unsupported(f"kernels do not compute in {dtype_name(dtype)}")
    if isinstance(argument, complex):
        raise Unsupported("kernels do not compute with complex numbers")


def lower(
    ops: Ops,
    op: OpOverload,
    args: Sequence[object],
    kwargs: Mapping[str, object],
    decide: Decide | None = None,
) -> Any:
    """Records `op`, and gives its result: a value, or a sequence of values and None.

    A fusion runs on one device, so `device=` is the front end's to check.
    """
    row = LOWERINGS.get(op)
    if row is None:
        raise Unsupported("it has no lowering")
    for argument in (*args, *kwargs.values()):
        for item in argument if isinstance(argument, list | tuple) else (argument,):
            _check_type(item)
    if kwargs.get("pin_memory") or kwargs.get("layout") not in (None, torch.strided):
        raise Unsupported("kernels write only plain, strided tensors")
    keywords = {name: value for name, value in kwargs.items() if name not in _PLACEMENT}
    rest = [keywords.pop(name, default) for name, default in schema_of(op).positional[len(args) :]]
    if row.decides:
        if decide is None:
            raise Unsupported("the shape of its result depends on sizes")
        keywords["decide"] = decide
    return row.function(ops, *args, *rest, **keywords)
