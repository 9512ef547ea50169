"""The tests for shared memory, against the sets of elements themselves."""

import random
from itertools import permutations

import torch

from concretize.symbolic.overlap import address_space, overlapping_pairs, overlaps_itself


def window(rng, memory):
    rank = rng.randrange(3)
    shape, strides = ([rng.randrange(limit) for _ in range(rank)] for limit in (4, 9))
    return memory.as_strided(shape, strides, rng.randrange(24))


def test_no_shared_element_is_missed():
    rng, memory = random.Random(0), torch.arange(80)
    apart = 0
    for _ in range(2000):
        tensors, written = [window(rng, memory) for _ in range(3)], rng.randrange(8)
        elements = [x.flatten().tolist() for x in tensors]
        found = overlapping_pairs(tensors, written)
        assert all(written >> a & 1 for a, _ in found)
        for a, b in permutations(range(3), 2):
            if written >> a & 1 and set(elements[a]) & set(elements[b]):
                assert (a, b) in found
        for x, own in zip(tensors, elements):
            assert overlaps_itself(x.shape, x.stride()) or len(set(own)) == len(own)
        apart += bool(written and not found)
    assert apart > 500


def test_interleaved_parts_of_one_buffer_do_not_overlap():
    kv = torch.zeros(5, 2, 8)
    assert overlapping_pairs([kv[:, 0], kv[:, 1]], 0b11) == []
    assert overlapping_pairs([kv[:, 0], kv[:, 1], kv[3]], 0b001) == [(0, 2)]


def test_meta_tensors_share_an_address_space_only_with_their_views():
    x, y = (torch.empty(4, device="meta") for _ in range(2))
    assert address_space(x) == address_space(x[1:]) != address_space(y)
