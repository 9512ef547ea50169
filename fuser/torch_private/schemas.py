"""What an op takes, writes and returns, and what torch defines it by."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import _decomp
from torch._ops import OperatorBase, OpOverload

from concretize.graph.calls import Argument, LibraryCall, Returns, Slot, leaves_of

__all__ = ["OpOverload", "OperatorBase"]

_C: Any = torch._C
_COMPOSITE = _C.DispatchKey.CompositeImplicitAutograd


class Schema(NamedTuple):
    names: tuple[str, ...]
    positional: tuple[tuple[str, object], ...]
    """The arguments that need no keyword, each with its default."""
    scalars: tuple[str, ...]
    """The arguments that take any kind of number."""
    written: tuple[str, ...]
    """The arguments that the op changes."""
    results: tuple[str, ...]
    """Their names, which may be empty."""
    listed: tuple[bool, ...]
    """For each result, whether it is a list."""
    returned: tuple[str | None, ...]
    """For each result, the written argument that it is."""
    views: bool
    """Whether the results may view the first argument."""
    aliases: bool
    """Whether any argument is written or viewed."""
    dispatched: bool
    """Whether it has kernels, as the built-in functions of TorchScript do not."""
    composite: bool
    """Whether C++ defines it by other ops."""


def is_op(target: object) -> TypeGuard[OpOverload]:
    return isinstance(target, OpOverload)


def is_view_op(target: object) -> bool:
    return is_op(target) and bool(target.is_view)


@cache
def schema_of(op: OpOverload) -> Schema:
    arguments, returns = op._schema.arguments, op._schema.returns
    written = {a.name: a.alias_info for a in arguments if a.alias_info and a.alias_info.is_write}
    by_alias = {frozenset(alias.before_set): name for name, alias in written.items()}
    aliases = [frozenset(r.alias_info.before_set if r.alias_info else ()) for r in returns]
    dispatched = _C._dispatch_has_kernel(op.name())
    return Schema(
        names=tuple(argument.name for argument in arguments),
        positional=tuple((a.name, a.default_value) for a in arguments if not a.kwarg_only),
        scalars=tuple(argument.name for argument in arguments if "number" in str(argument.type)),
        written=tuple(written),
        results=tuple(result.name for result in returns),
        listed=tuple(isinstance(result.type, torch.ListType) for result in returns),
        returned=tuple(by_alias.get(alias) if alias else None for alias in aliases),
        views=not written and any(result.alias_info for result in returns),
        aliases=any(item.alias_info is not None for item in (*arguments, *returns)),
        dispatched=dispatched,
        composite=dispatched and _C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE),
    )


def name_of(op: OpOverload) -> str:
    """`add_` for `aten.add_.Tensor`."""
    return op._schema.name.partition("::")[2]


@cache
def counterpart(op: OpOverload, name: str) -> OpOverload | None:
    """The overload of `aten.<name>` that takes what `op` takes, `out=` aside, and is pure."""

    def types(overload: OpOverload) -> list[str]:
        return [str(a.type) for a in overload._schema.arguments if not a.is_out]

    packet = getattr(torch.ops.aten, name, None) if op.namespace == "aten" else None
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return next((o for o in overloads if types(o) == types(op) and not o._schema.is_mutable), None)


def call_of(
    op: OpOverload, args: Sequence[Argument], kwargs: Mapping[str, Argument], pure: bool
) -> LibraryCall:
    """With what the schema says of its results, and of the slots that it writes."""
    schema = schema_of(op)
    named = dict(zip(schema.names, args), **kwargs)
    targets = leaves_of([named.get(name) for name in schema.written])
    if len(schema.listed) > 1:
        returns = Returns.NESTED if any(schema.listed) else Returns.SEVERAL
    else:
        returns = Returns.SEVERAL if any(schema.listed) else Returns.ONE
    written = tuple(target for target in targets if isinstance(target, Slot))
    return LibraryCall(str(op), tuple(args), tuple(kwargs.items()), returns, written, pure)


def fastest(function: Callable[..., object]) -> Callable[..., Any]:
    """An op without its wrapper in Python. Anything else is returned as it is."""
    return function._op if type(function) is OpOverload else function


def has_decomposition(op: OpOverload) -> bool:
    return op in _decomp.decomposition_table


def run_composite(op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    return op._op_dk(_COMPOSITE, *args, **kwargs)


def stock_attention_rule() -> Callable[..., Any]:
    """torch's shape rule for `_scaled_dot_product_flash_attention_for_cpu`."""
    from torch._meta_registrations import meta__scaled_dot_product_flash_attention_for_cpu as stock

    return stock


def takes_or_gives_tensors(packet: Any) -> bool:
    """Whether any overload of this name does."""
    schemas = packet._schemas.values()
    parts = (part for schema in schemas for part in (*schema.arguments, *schema.returns))
    return any(
        part.type.isSubtypeOf(torch.TensorType.get()) or part.type == torch.ListType.ofTensors()
        for part in parts
    )
