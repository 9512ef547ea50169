"""Which tensors share memory, and copies that share it in the same way."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from concretize.symbolic.overlap import address_space

_ALIGNMENT = 64


class MemoryBlock(NamedTuple):
    """Bytes that hold some of the inputs. Storages that overlap are one block."""

    size: int
    offsets: dict[int, int]
    """Where each of its inputs starts, by number, in that input's elements."""


def tensors_among(inputs: Sequence[object]) -> dict[int, torch.Tensor]:
    return {n: x for n, x in enumerate(inputs) if isinstance(x, torch.Tensor)}


def blocks(inputs: Sequence[object]) -> list[MemoryBlock]:
    tensors = tensors_among(inputs)
    starts = {n: address_space(x) + x.untyped_storage().data_ptr() for n, x in tensors.items()}
    found: list[MemoryBlock] = []
    base = end = 0
    for number in sorted(tensors, key=starts.__getitem__):
        x, start = tensors[number], starts[number]
        if start >= end:
            base = start - start % _ALIGNMENT
            found.append(MemoryBlock(0, {}))
        end = max(end, start + x.untyped_storage().nbytes())
        found[-1].offsets[number] = (start - base) // x.itemsize + int(x.storage_offset())
        found[-1] = found[-1]._replace(size=end - base + -(end - base) % _ALIGNMENT)
    return sorted(found, key=lambda block: min(block.offsets))


def unrepeated(x: torch.Tensor) -> torch.Tensor:
    """A view with one element of each broadcast axis, so that it can be written."""
    return x[tuple(slice(None if stride else 1) for stride in x.stride())]


def copy_inputs(inputs: Sequence[object]) -> list[object]:
    """Copies with the same strides, offsets, alignment and shared memory. Gaps hold zeros."""
    copies, tensors = list(inputs), tensors_among(inputs)
    for size, offsets in blocks(inputs):
        memory = torch.zeros(size, dtype=torch.uint8, device=tensors[min(offsets)].device)
        for number, offset in offsets.items():
            x = tensors[number].detach()
            copies[number] = copy = memory.view(x.dtype).as_strided(x.shape, x.stride(), offset)
            unrepeated(copy).copy_(unrepeated(x))
    return copies


def sharing(inputs: Sequence[object], outputs: Sequence[object]) -> list[str]:
    """In words, whose memory each output lies in. Equal lists mean equal aliasing."""
    owners: dict[int, tuple[str, int]] = {}
    places = []
    for kind, values in (("input", inputs), ("output", outputs)):
        for number, x in enumerate(values):
            place, name = "has memory of its own", f"{kind} {number}"
            if isinstance(x, torch.Tensor) and x.numel():
                storage = x.untyped_storage().data_ptr()
                owner, start = owners.setdefault(storage, (name, x.data_ptr()))
                if owner != name:
                    place = f"starts {x.data_ptr() - start} bytes into {owner}"
            places.append(place)
    return places[len(inputs) :]


def long_strides(x: torch.Tensor) -> list[int | None]:
    """The strides that place an element. The others are None."""
    return [step if size > 1 and x.numel() else None for size, step in zip(x.shape, x.stride())]
