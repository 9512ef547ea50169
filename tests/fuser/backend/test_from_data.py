"""Sizes and bounds that are held in tensors, with `fullgraph=True`."""

import torch
from torch import randn, tensor

from tests.fuser.backend.oracle import assert_matches, check, fallbacks, graphs_traced


def test_bounds_and_masks_are_read_inside_one_fusion(programs):
    def spans(x, at):
        return x[at[0] : at[1]].exp() * x[at[0] : at[1]], x[x[:, 0] > 0] * 2

    compiled = check(spans, randn(9, 3), tensor([1, 5]), fullgraph=True)
    for at in ([4, 4], [-3, 99]):
        assert_matches(compiled, spans, randn(9, 3), tensor(at))
    assert (graphs_traced(), fallbacks(), [len(p.parts) for p in programs]) == (1, 0, [1])


def test_gradients_pass_through_reads_and_segments():
    def pooled(x, lengths):
        rows = x[: lengths.sum().item()]
        sums = torch.segment_reduce(rows * 2, "sum", lengths=lengths)
        return sums.repeat_interleave(lengths, 0) * rows

    check(pooled, randn(9, 3, requires_grad=True), tensor([2, 0, 5]), fullgraph=True)
