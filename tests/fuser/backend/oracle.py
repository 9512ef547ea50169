"""Compares a compiled function with eager."""

import torch
from torch._dynamo.utils import counters
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

import fuser


def graphs_traced():
    return counters["stats"]["unique_graphs"]


def fallbacks():
    return fuser.stats().fallback_ops


def duplicate(arguments):
    """Copies with the same strides and offsets, which share memory as the originals do."""
    storages = {}

    def copy(x):
        storage = storages.setdefault(x.untyped_storage()._cdata, x.untyped_storage().clone())
        fresh = x.new_empty(0).set_(storage, x.storage_offset(), x.shape, x.stride())
        return fresh.requires_grad_(x.requires_grad)

    return tree_map_only(torch.Tensor, copy, arguments)


def _tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def _strides(x):
    return [stride for stride, size in zip(x.stride(), x.shape) if size > 1 and x.numel()]


def _sharing(tensors):
    owners = [x.untyped_storage()._cdata if x.numel() else None for x in tensors]
    return [owners.index(owner) for owner in owners]


def _gradients(results, arguments):
    tracked = [x for x in _tensors(results) if x.requires_grad]
    leaves = [x for x in _tensors(arguments) if x.requires_grad]
    if not tracked:
        return []
    seeds = [torch.arange(x.numel()).remainder(5).view(x.shape).to(x) - 1 for x in tracked]
    return torch.autograd.grad(tracked, leaves, seeds, materialize_grads=True)


def assert_matches(compiled, function, *arguments):
    """Values, strides, shared memory, the inputs afterwards, and gradients."""
    runs = []
    for candidate in (compiled, function):
        inputs = duplicate(arguments)
        torch.manual_seed(1)
        runs.append((candidate(*inputs), inputs))
    ours, eager = runs
    assert_close(ours, eager, equal_nan=True)
    assert [_strides(x) for x in _tensors(ours)] == [_strides(x) for x in _tensors(eager)]
    assert _sharing(_tensors(ours)) == _sharing(_tensors(eager))
    assert_close(_gradients(*ours), _gradients(*eager), equal_nan=True)


def check(function, *arguments, **settings):
    compiled = torch.compile(function, backend="fuser", **settings)
    assert_matches(compiled, function, *arguments)
    assert graphs_traced()
    return compiled


def assert_as_accurate(compiled, function, *arguments):
    """For results that rounding moves: no further from float64's than twice eager's own error."""
    wide = tree_map_only(
        torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, duplicate(arguments)
    )
    runs = [(compiled, duplicate(arguments)), (function, duplicate(arguments)), (function, wide)]
    for ours, eager, exact in zip(*(_tensors((f(*xs), xs)) for f, xs in runs), strict=True):
        assert (ours.dtype, ours.shape, _strides(ours)) == (
            eager.dtype,
            eager.shape,
            _strides(eager),
        )
        if not eager.is_floating_point():
            assert_close(ours, eager)
            continue
        ulps = 4 * torch.finfo(eager.dtype).eps * exact.abs().max()
        assert (ours - exact).abs().max() <= 2 * (eager - exact).abs().max() + ulps
