"""Answers what C++ asks of a traced tensor.

To C++ every traced tensor is contiguous. That sends composite ops down their simplest path, and
is safe because the graph's ops take any layout.
"""

from collections.abc import Callable
from typing import Any

import torch

from fuser.torch_private.schemas import OpOverload
from fuser.tracing.numbers import number, term_of
from fuser.tracing.tensor import Traced
from fuser.tracing.terms import Term, Terms

aten = torch.ops.aten


class NeedsSizes(Exception):
    """A composite op cannot be taken apart unless its operands' sizes are fixed."""


def _fixed(x: Traced, term: Term) -> Any:
    if x.tracer.may_call_whole and not term.is_constant():
        raise NeedsSizes
    return x.tracer.terms.decide(term)


def _strides(x: Traced) -> list[Term]:
    return x.tracer.terms.dense_strides(x.sizes)


def are_own_strides(sizes: list[object], strides: list[object], terms: Terms) -> bool:
    """Whether C++ merely hands back the strides that it was told."""
    shape, given = ([terms("add", term_of(n), 0) for n in row] for row in (sizes, strides))
    return given == terms.dense_strides(shape)


def _is_contiguous(x: Traced, memory_format: object = torch.contiguous_format) -> bool:
    return bool(memory_format == torch.contiguous_format)


QUERIES: dict[OpOverload, Callable[..., Any]] = {
    aten.dim.default: lambda x: x.ndim,
    aten.size.default: lambda x: [_fixed(x, size) for size in x.sizes],
    aten.sym_size.default: lambda x: [number(size) for size in x.sizes],
    aten.numel.default: lambda x: _fixed(x, x.tracer.terms.product(x.sizes)),
    aten.sym_numel.default: lambda x: x.numel(),
    aten.stride.default: lambda x: [_fixed(x, stride) for stride in _strides(x)],
    aten.sym_stride.default: lambda x: [number(stride) for stride in _strides(x)],
    aten.storage_offset.default: lambda x: 0,
    aten.sym_storage_offset.default: lambda x: 0,
    aten.is_contiguous.default: _is_contiguous,
    aten.is_contiguous.memory_format: _is_contiguous,
    aten.sym_is_contiguous.default: _is_contiguous,
    aten.is_strides_like_format.default: lambda x, memory_format: False,
    aten.is_non_overlapping_and_dense.default: lambda x: True,
}
