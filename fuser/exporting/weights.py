"""Weights as blocks of bytes. Tensors that overlap share a block, so tied weights are stored once
and a write to one still shows in the other."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from concretize.symbolic.overlap import span_of


class Placed(NamedTuple):
    block: int | None
    """None if it has no elements."""
    offset: int
    """In elements."""
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    device: torch.device


def _start(x: torch.Tensor) -> int:
    return int(x.storage_offset()) * x.element_size()


def _overlapping(weights: Sequence[torch.Tensor]) -> list[list[int]]:
    """Groups of positions, each in order of address."""
    filled = [n for n, x in enumerate(weights) if x.numel()]
    groups, device, end = list[list[int]](), None, 0
    for number in sorted(filled, key=lambda n: (str(weights[n].device), weights[n].data_ptr())):
        x = weights[number]
        if x.device != device or x.data_ptr() >= end:
            groups.append([])
            device, end = x.device, 0
        groups[-1].append(number)
        end = max(end, x.data_ptr() + span_of(x))
    return groups


def split(weights: Sequence[torch.Tensor]) -> tuple[list[memoryview], list[Placed]]:
    """A tensor that overlaps no other is not copied, unless it is on a GPU."""
    blocks: list[memoryview] = []
    placed = [Placed(None, 0, x.dtype, tuple(x.shape), x.stride(), x.device) for x in weights]
    for group in _overlapping(weights):
        members = [weights[number] for number in group]
        widest = max(x.element_size() for x in members)
        base = members[0].data_ptr()
        base -= base % widest if len(group) > 1 else 0
        pieces = [_bytes_of(x) for x in members]
        block = pieces[0]
        if len(group) > 1:
            length = max(x.data_ptr() + span_of(x) for x in members) - base
            block = torch.zeros(length, dtype=torch.uint8, device="cpu")
            for x, piece in zip(members, pieces):
                block[x.data_ptr() - base :][: len(piece)] = piece
        for number, x in zip(group, members):
            offset = (x.data_ptr() - base) // x.element_size()
            placed[number] = placed[number]._replace(block=len(blocks), offset=offset)
        blocks.append(block.numpy().data)
    return blocks, placed


def _bytes_of(x: torch.Tensor) -> torch.Tensor:
    whole = torch.empty(0, dtype=torch.uint8, device=x.device).set_(x.untyped_storage())
    return whole[_start(x) :][: span_of(x)].cpu()


@torch.inference_mode(False)
def joined(blocks: Sequence[memoryview], placed: Sequence[Placed]) -> tuple[torch.Tensor, ...]:
    """On the CPU, the tensors lie in the blocks themselves."""
    storages: dict[int, torch.UntypedStorage] = {}
    weights = []
    for block, offset, dtype, shape, strides, device in placed:
        if block is None:
            weights.append(torch.empty_strided(shape, strides, dtype=dtype, device=device))
            continue
        if block not in storages:
            data = torch.frombuffer(blocks[block], dtype=torch.uint8)
            storages[block] = data.to(device).untyped_storage()
        empty = torch.empty(0, dtype=dtype, device=device)
        weights.append(empty.set_(storages[block], offset, shape, strides))
    return tuple(weights)
