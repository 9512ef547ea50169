"""A call's inputs at one point of the ranges."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from concretize.errors import ArgumentError
from fuser.warmup.quantities import Quantity, all_of, apply
from fuser.warmup.ranges import Arithmetic, Range, TensorSpec, Varying
from fuser.warmup.space import Point, Space

_ANY_SPAN = 1 << 60


class Geometry(NamedTuple):
    """All that a plan can know of a tensor."""

    dtype: torch.dtype
    sizes: tuple[Quantity, ...]
    strides: tuple[Quantity, ...]
    offset: Quantity = Quantity(0)
    """In elements, from the start of a storage, which is aligned."""
    storage: int = 0
    """The same for tensors that share one, and otherwise 0."""

    @staticmethod
    def of(tensor: torch.Tensor) -> "Geometry":
        sizes, strides = (tuple(map(Quantity, x)) for x in (tensor.shape, tensor.stride()))
        offset, storage = Quantity(tensor.storage_offset()), tensor.untyped_storage().data_ptr()
        return Geometry(tensor.dtype, sizes, strides, offset, storage)

    @property
    def is_contiguous(self) -> Quantity:
        packed = []
        for size, stride, dense in zip(self.sizes, self.strides, dense_strides(self.sizes)):
            if stride.formula is None or not stride.formula.eq(dense.number):
                packed.append(apply("logical_or", apply("eq", size, 1), apply("eq", stride, dense)))
        filled = all_of(self.sizes)
        return apply("logical_or", all_of(packed), apply("logical_not", filled))

    @property
    def values(self) -> tuple[list[int], list[int]]:
        return [x.value for x in self.sizes], [x.value for x in self.strides]


Input = Geometry | Quantity


def dense_strides(sizes: Sequence[Quantity]) -> tuple[Quantity, ...]:
    strides = [Quantity(1)]
    for size in reversed(sizes[1:]):
        strides.append(apply("mul", strides[-1], size))
    return tuple(reversed(strides[: len(sizes)]))


def _parts(root: Varying | int) -> list[Varying | int]:
    """Operands first."""
    found = [root]
    for part in found:  # the list grows
        found += part.operands if isinstance(part, Arithmetic) else ()
    return found[::-1]


def ranges_in(name: str, leaf: Any) -> Iterator[tuple[Range, str]]:
    """Each with the name of its place."""
    places: dict[str, Varying | int] = {name: leaf} if isinstance(leaf, Varying) else {}
    if isinstance(leaf, TensorSpec):
        places |= {f"{name}.size({axis})": n for axis, n in enumerate(leaf.shape)}
        places |= {f"{name}.stride({axis})": n for axis, n in enumerate(leaf.strides or ())}
    for place, item in places.items():
        yield from ((part, place) for part in _parts(item) if isinstance(part, Range))


def _quantity(root: Varying | int, space: Space, point: Point) -> Quantity:
    known: dict[Varying | int, Quantity] = {}
    for part in _parts(root):
        if isinstance(part, Range):
            known[part] = Quantity(point[part], space.variables[part], frozenset([part]))
        elif isinstance(part, Arithmetic):
            known[part] = apply(part.op, *(known[operand] for operand in part.operands))
        else:
            known[part] = Quantity(part)
    return known[root]


def input_at(leaf: Any, space: Space, point: Point) -> Input:
    if isinstance(leaf, torch.Tensor):
        return Geometry.of(leaf)
    if not isinstance(leaf, TensorSpec):
        return _quantity(leaf, space, point) if isinstance(leaf, Varying) else Quantity(leaf)
    sizes = tuple(_quantity(size, space, point) for size in leaf.shape)
    if leaf.strides is None:
        return Geometry(leaf.dtype, sizes, dense_strides(sizes))
    return Geometry(leaf.dtype, sizes, tuple(_quantity(n, space, point) for n in leaf.strides))


def exists(given: Input) -> Quantity:
    """That no size or stride is negative."""
    parts = (*given.sizes, *given.strides) if isinstance(given, Geometry) else ()
    return all_of(apply("ge", part, 0) for part in parts)


def on_meta(inputs: Sequence[Input]) -> list[Any]:
    storages: dict[int, torch.UntypedStorage] = {}
    values = []
    for number, given in enumerate(inputs):
        if isinstance(given, Quantity):
            values.append(given.value)
            continue
        storage = torch.UntypedStorage(_ANY_SPAN, device="meta")
        storage = storages.setdefault(given.storage or -number, storage)
        tensor = torch.empty(0, dtype=given.dtype, device="meta")
        values.append(tensor.set_(storage, given.offset.value, *given.values))
    return values


def device_of(leaf: TensorSpec | torch.Tensor) -> torch.device:
    """A meta tensor stands for one on the default device."""
    device = torch.device(leaf.device or "meta")
    if device.type not in ("cpu", "cuda", "meta"):
        raise ArgumentError(f"warm_up builds kernels for cpu and cuda, not for {device}.")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ArgumentError(
            f"warm_up loads kernels on their device, but torch cannot use {device} here. "
            "`FusionDefinition.compile` takes a target that is absent."
        )
    return torch.get_default_device() if device.type == "meta" else device
