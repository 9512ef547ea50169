"""The `_foreach_*` ops, as one ordinary op for each tensor.

That is how eager runs them on a CPU. Each tensor then takes its own route, whatever its type and
device, and the plan puts equal launches back together.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch

from fuser.torch_private.schemas import OpOverload, name_of, schema_of

aten = torch.ops.aten

_PREFIX = "_foreach_"
Single = Callable[..., Any]
"""Takes what the op takes, with one item in the place of each list."""


def _scaled(name: str) -> Single:
    """`addcmul` or `addcdiv`, whose factor may be an element of a tensor."""

    def single(x: torch.Tensor, a: torch.Tensor, b: torch.Tensor, value: Any = 1) -> Any:
        if not isinstance(value, torch.Tensor):
            return getattr(aten, name)(x, a, b, value=value)
        dtype = torch.promote_types(x.dtype, torch.promote_types(a.dtype, b.dtype))
        wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
        return getattr(aten, name)(x.to(wide), a.to(wide) * value.to(wide), b).to(dtype)

    return single


def _power_sum(x: torch.Tensor, order: float = 2, dtype: torch.dtype | None = None) -> Any:
    return x.to(dtype or x.dtype).abs().pow(order).sum()


def _norm(x: torch.Tensor, order: float = 2, dtype: torch.dtype | None = None) -> Any:
    return aten.linalg_vector_norm(x, order, dtype=dtype)


_SINGLES: dict[str, Single] = {
    "addcdiv": _scaled("addcdiv"),
    "addcmul": _scaled("addcmul"),
    "maximum": aten.clamp_min,
    "minimum": aten.clamp_max,
    "norm": _norm,
    "powsum": _power_sum,
}
"""Where it is not ATen's op of the same name."""


def is_foreach(op: OpOverload) -> bool:
    is_listed = op.namespace == "aten" and name_of(op).startswith(_PREFIX)
    return is_listed and "out" not in schema_of(op).names


def _items(op: OpOverload, args: Sequence[Any]) -> list[Sequence[Any]]:
    """The arguments for each tensor."""
    count = len(next(arg for arg in args if isinstance(arg, list | tuple)))
    if not count:
        raise RuntimeError("Tensor list must have at least one tensor.")
    columns = []
    for name, arg in zip(schema_of(op).names, args):
        if name == "scalars" and isinstance(arg, torch.Tensor):
            arg = arg.unbind()
        if not isinstance(arg, list | tuple):
            arg = [arg] * count
        if len(arg) != count:
            raise RuntimeError(
                f"{name_of(op)}: `{name}` has {len(arg)} items, but the first list has {count}."
            )
        columns.append(arg)
    return list(zip(*columns))


def _in_place(name: str, x: torch.Tensor, *others: object, **options: object) -> None:
    if name not in _SINGLES:
        getattr(aten, f"{name}_")(x, *others, **options)
        return
    result = _SINGLES[name](x, *others, **options)
    if not torch.can_cast(result.dtype, x.dtype):
        raise RuntimeError(f"{_PREFIX}{name}_: {result.dtype} cannot be cast to {x.dtype}.")
    x.copy_(result)


def for_each(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Runs `op` one tensor after another, so a write shows to the items that follow it."""
    name = name_of(op).removeprefix(_PREFIX).removesuffix("_")
    writes = bool(schema_of(op).written)
    single = partial(_in_place, name) if writes else _SINGLES.get(name) or getattr(aten, name)
    results = [single(*item, **kwargs) for item in _items(op, args)]
    return None if writes else results


@cache
def foreach_decompositions() -> dict[OpOverload, Callable[..., Any]]:
    """Of the ops that write nothing, which are all that AOTAutograd's graphs hold."""

    def decomposition(op: OpOverload, *args: object, **kwargs: object) -> Any:
        return for_each(op, args, kwargs)

    names = {name.removesuffix("_") for name in dir(torch) if name.startswith(_PREFIX)}
    packets = (getattr(aten, name, None) for name in sorted(names))
    ops = (getattr(packet, name) for packet in packets if packet for name in packet.overloads())
    pure = (op for op in ops if is_foreach(op) and not schema_of(op).written)
    return {op: partial(decomposition, op) for op in pure}
