"""Eager PyTorch as the oracle.

A *program* takes `ops` and then its inputs. Given `fd.ops` it defines a fusion, and given `EAGER`
it computes what that fusion must.
"""

import torch
import torch.nn.functional as F

import fuser

SCALAR_TYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


def _over_flattened(function):
    """Lets an op that takes one axis take several."""

    def reduce(x, dims=None, keepdim=False):
        if not isinstance(dims, list):
            return function(x, dims, keepdim) if dims is not None else function(x)
        axes = sorted(dim % x.ndim for dim in dims)
        result = function(x.movedim(axes, list(range(-len(axes), 0))).flatten(-len(axes)), -1)
        return (
            result.reshape([1 if a in axes else n for a, n in enumerate(x.shape)])
            if keepdim
            else result
        )

    return reduce


def _along_flattened(function):
    def apply(x, dim, dtype=None):
        if not isinstance(dim, list):
            return function(x, dim, dtype=dtype)
        last = list(range(-len(dim), 0))
        moved = x.movedim(dim, last)
        return (
            function(moved.flatten(-len(dim)), -1).view(moved.shape).movedim(last, dim).contiguous()
        )

    return apply


def _subscript(indices):
    return tuple(slice(None) if index is None else index for index in indices)


class Eager:
    """`fd.ops` in eager PyTorch. Most ops are torch's own."""

    def __getattr__(self, name):
        return getattr(torch, name, None) or getattr(F, name)

    def slice(self, x, start_indices, end_indices, strides=None):
        flipped = []
        bounds = zip(start_indices, end_indices, strides or [1] * x.ndim)
        for axis, (start, stop, step) in enumerate(bounds):
            picks = range(x.size(axis))[start:stop:step]
            if picks.step < 0:
                picks = picks[::-1]
                flipped.append(axis)
            part = slice(picks[0], picks[-1] + 1, picks.step) if picks else slice(0, 0)
            x = x[(slice(None),) * axis + (part,)]
        return x.flip(flipped) if flipped else x

    def pad(self, x, pad_widths, value=0):
        return F.pad(x, pad_widths, value=value)

    def broadcast_in_dim(self, x, shape, broadcast_dims):
        return self.broadcast(x, [a not in broadcast_dims for a in range(len(shape))]).expand(shape)

    def broadcast(self, x, is_broadcast_dim):
        return x[tuple(None if new else slice(None) for new in is_broadcast_dim)]

    def full(self, shape, fill_value, dtype=None):
        return torch.full(shape, fill_value, dtype=dtype)

    def iota(self, length, start=0, step=1, dtype=None):
        wide = torch.float64 if float in (type(start), type(step)) else torch.int64
        torch.arange(0, dtype=dtype)  # refuses bool
        counted = start + step * torch.arange(length, dtype=wide)
        return counted.to(dtype or (torch.float32 if wide is torch.float64 else wide))

    def index(self, x, indices):
        return x[_subscript(indices)]

    def index_put(self, x, indices, values, accumulate=False):
        values = values if torch.is_tensor(values) else torch.tensor(values, dtype=x.dtype)
        return torch.ops.aten.index_put(x, indices, values, accumulate)

    def slice_scatter(self, x, src, dim=0, start=None, end=None, step=1):
        result = x.clone()
        result[(slice(None),) * (dim % x.ndim) + (slice(start, end, step),)] = src
        return result

    def select_scatter(self, x, src, dim, index):
        result = x.clone()
        result[(slice(None),) * (dim % x.ndim) + (index,)] = src
        return result

    def var(self, x, dims=None, correction=1, keepdim=False):
        return torch.var(x, dims, correction=correction, keepdim=keepdim)

    def std(self, x, dims=None, correction=1, keepdim=False):
        return torch.std(x, dims, correction=correction, keepdim=keepdim)

    def var_mean(self, x, dims=None, correction=1, keepdim=False):
        return torch.var_mean(x, dims, correction=correction, keepdim=keepdim)

    def amax(self, x, dims=None, keepdim=False):
        return torch.amax(x, [] if dims is None else dims, keepdim)

    def amin(self, x, dims=None, keepdim=False):
        return torch.amin(x, [] if dims is None else dims, keepdim)

    def gelu(self, x, approximate="none"):
        return F.gelu(x, approximate=approximate)

    def stride_order(self, x, stride_order):
        order = sorted(range(x.ndim), key=stride_order.__getitem__, reverse=True)
        return torch.empty_permuted(x.shape, order, dtype=x.dtype).copy_(x)

    def shape(self, x):
        return list(x.shape)

    max, min = amax, amin
    argmax = staticmethod(_over_flattened(torch.argmax))
    argmin = staticmethod(_over_flattened(torch.argmin))
    prod = staticmethod(_over_flattened(torch.prod))
    softmax = staticmethod(_along_flattened(torch.softmax))
    log_softmax = staticmethod(_along_flattened(torch.log_softmax))
    embedding = staticmethod(F.embedding)
    set = staticmethod(torch.clone)
    cast = staticmethod(torch.Tensor.to)
    size = staticmethod(torch.Tensor.size)
    expand = staticmethod(torch.Tensor.expand)
    contiguous = staticmethod(torch.Tensor.contiguous)
    truediv = staticmethod(torch.div)
    mod = staticmethod(torch.remainder)


EAGER = Eager()


def _listed(results):
    return list(results) if isinstance(results, list | tuple) else [results]


def define_inputs(fd, inputs):
    return [
        fd.from_pytorch(x) if torch.is_tensor(x) else fd.define_scalar(dtype=SCALAR_TYPES[type(x)])
        for x in inputs
    ]


def define(program, *inputs):
    """A fusion whose inputs have the ranks and types of these, and any sizes and values."""
    with fuser.FusionDefinition() as fd:
        for result in _listed(program(fd.ops, *define_inputs(fd, inputs))):
            fd.add_output(result)
    return fd


def moved(x, device):
    """`x` on a device, with its strides and offset."""
    if not torch.is_tensor(x) or x.device.type == torch.device(device).type:
        return x
    whole = torch.empty(0, dtype=x.dtype).set_(x.untyped_storage())
    return whole.to(device).as_strided(x.shape, x.stride(), x.storage_offset())


def _geometry(x, tensors):
    """What a caller can tell about a result's memory: its strides, and what it shares."""
    if not x.numel():
        return None
    strides = [stride for stride, size in zip(x.stride(), x.shape) if size > 1]
    storage = x.untyped_storage().data_ptr()
    shared = [
        (number, x.storage_offset() - other.storage_offset())
        for number, other in enumerate(tensors)
        if torch.is_tensor(other)
        and other.numel()
        and other.untyped_storage().data_ptr() == storage
    ]
    return strides, shared


def assert_like_eager(fd, program, *inputs, device="cpu"):
    """Compares shapes, dtypes, values, strides and aliasing, and that no input changes."""
    before = [x.clone() if torch.is_tensor(x) else x for x in inputs]
    expected = _listed(program(EAGER, *inputs))
    given = [moved(x, device) for x in inputs]
    actual = fd.execute(given, device=None if any(map(torch.is_tensor, inputs)) else device)
    close = {"equal_nan": True, "check_device": False}
    torch.testing.assert_close(actual, expected, **close)
    torch.testing.assert_close(given, before, rtol=0, atol=0, **close)
    for ours, eagers in zip(actual, expected):
        if torch.is_tensor(eagers):
            assert _geometry(ours, given + actual) == _geometry(eagers, [*inputs, *expected])
    return actual


def check(program, *inputs, device="cpu"):
    """Defines a program, and compares one call with eager."""
    fd = define(program, *inputs)
    assert_like_eager(fd, program, *inputs, device=device)
    return fd
