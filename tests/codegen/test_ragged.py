"""Kernels whose data says where they read or write."""

import pytest
import torch
from torch import randn, tensor
from torch.testing import assert_close

import fuser
from concretize.graph.parts import has_reads

OFFSETS = tensor([1, 4, 4, 5, 40])


def _like_eager(function, device, *calls):
    jitted = fuser.jit(function)
    for arguments in calls:
        actual = jitted(*(x.to(device) for x in arguments))
        assert_close(actual, function(*arguments), equal_nan=True, check_device=False)
    assert not has_reads(jitted.definition(*calls[0])._graph)


@pytest.mark.parametrize(
    "how, initial", [("sum", None), ("mean", None), ("mean", 2), ("max", None), ("min", -1)]
)
def test_a_segment_reduction_equals_eager(how, initial, device):
    def function(x, offsets):
        return torch.segment_reduce(x * 2, how, offsets=offsets, initial=initial) + 1

    x = randn(41, 19)
    x[2, 0] = torch.nan
    _like_eager(function, device, (x, OFFSETS))


def test_segments_may_be_of_any_shape_or_of_nothing(device):
    def function(x, lengths):
        return torch.segment_reduce(x, "prod", lengths=lengths, axis=lengths.ndim - 1)

    _like_eager(
        function,
        device,
        (randn(6), tensor([2, 0, 4], dtype=torch.int32)),
        (randn(0, 2), tensor([0, 0])),
        (randn(3, 5, 2).permute(2, 1, 0), tensor([[2, 3], [5, 0]])),
    )


def test_segments_read_through_a_reshape_and_a_slice_of_one_row(device):
    def function(x, offsets):
        flat = torch.segment_reduce(x.t().reshape(-1), "sum", offsets=offsets)
        return flat, torch.segment_reduce(x[:1], "sum", offsets=offsets // 40)

    _like_eager(function, device, (randn(6, 7), OFFSETS))


def test_a_softmax_in_each_segment_needs_no_read(device):
    def function(x, offsets):
        def spread(rows):
            return rows.repeat_interleave(offsets.diff(), 0, output_size=x.shape[0])

        weights = (x - spread(torch.segment_reduce(x, "max", offsets=offsets))).exp()
        return weights / spread(torch.segment_reduce(weights, "sum", offsets=offsets))

    _like_eager(function, device, (randn(39, 5), OFFSETS - 1))


def test_the_positions_of_a_mask_of_any_layout_equal_eagers(device):
    nonzero = fuser.jit(lambda mask: mask.nonzero(as_tuple=True))
    mask = randn(5003) > 1
    for given in (mask, mask[::3], mask[:1] | True, torch.ones(1, dtype=torch.bool).expand(70)):
        assert_close(nonzero(given.to(device)), given.nonzero(as_tuple=True), check_device=False)


def test_threads_share_one_long_segment():
    def function(x, offsets):
        return torch.segment_reduce(x, "max", offsets=offsets)

    _like_eager(function, "cpu", (randn(300_000), tensor([7, 299_990])))


@pytest.fixture(params=["auto", "triton"])
def target(request, monkeypatch, _isolated):
    """A failed check would end a real GPU's context."""
    monkeypatch.setenv("FUSER_TARGET", request.param)


def test_offsets_out_of_order_or_out_of_range_raise(target):
    sums = fuser.jit(lambda x, offsets: torch.segment_reduce(x, "sum", offsets=offsets))
    for offsets in ([0, 5, 3], [-1, 2, 3], [0, 2, 7], [0, 2**62, 2**63 - 1], [-(2**63), 1, 2]):
        with pytest.raises(IndexError, match=r"(?s)offsets must ascend.*test_ragged.py"):
            sums(randn(6, 2), tensor(offsets))


def test_lengths_and_repeats_must_add_up(target):
    sums = fuser.jit(lambda x, lengths: torch.segment_reduce(x, "sum", lengths=lengths))
    spread = fuser.jit(lambda repeats: torch.repeat_interleave(repeats, output_size=6))
    for counts in map(tensor, ([2, 3], [2, 5], [7, -1], [2**63 - 1, 2**63 - 1, 8])):
        with pytest.raises(RuntimeError, match="lengths must add up"):
            sums(randn(6), counts)
        with pytest.raises(RuntimeError, match="must add up to `output_size`"):
            spread(counts)
    with pytest.raises(RuntimeError, match="cannot be negative"):
        fuser.jit(lambda repeats: torch.repeat_interleave(repeats))(tensor([1, -1]))
