"""Where torch's C++ would ask a size from data for its value.

Some functions are rewritten in ops that do not. Each takes the arguments of its original, and gives
None for a call that it leaves to that.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F

from fuser.aten.interpolation import interpolate
from fuser.torch_private import modes
from fuser.tracing.numbers import expected, is_from_data
from fuser.tracing.subscripts import int_from
from fuser.tracing.tensor import Traced
from fuser.tracing.terms import Term

aten = torch.ops.aten


def _repeat_interleave(
    input: Any = None, repeats: Any = None, dim: int | None = None, *, output_size: Any = None
) -> Any:
    if not (isinstance(input, Traced) and isinstance(repeats, Traced)) or repeats.ndim > 1:
        return None
    x, axis = (input.flatten(), 0) if dim is None else (input, dim)
    each = repeats.expand(x.size(axis))
    return x.index_select(axis, aten.repeat_interleave.Tensor(each, output_size=output_size))


def _narrow(input: Traced, dim: int, start: Any, length: Any) -> Any:
    start, length = (int_from(n) if isinstance(n, Traced) else n for n in (start, length))
    size = input.size(dim)
    if not any(map(is_from_data, (size, start, length))):
        return None
    negative = torch.sym_min(torch.sym_max(-start, 0), 1)
    first = start + negative * size
    if not all(map(expected, (first >= 0, length >= 0, first + length <= size))):
        return None
    return aten.slice.Tensor(input, dim, first, first + length)


def _diff(input: Traced, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None) -> Any:
    if not (input.ndim and is_from_data(input.size(dim))) or n < 1:
        return None
    x = torch.cat([part for part in (prepend, input, append) if part is not None], dim)
    for _ in range(n):
        later, earlier = aten.slice.Tensor(x, dim, 1), aten.slice.Tensor(x, dim, 0, -1)
        x = later ^ earlier if x.dtype is torch.bool else later - earlier
    return x


def _one_hot(tensor: Traced, num_classes: Any = -1) -> Any:
    count = int_from(num_classes) if isinstance(num_classes, Traced) else num_classes
    if tensor.dtype is not torch.int64 or not (is_from_data(count) or count == -1):
        return None
    count = count if is_from_data(count) else int_from(tensor.max()) + 1
    return tensor.new_zeros([*tensor.shape, count]).scatter(-1, tensor.unsqueeze(-1), 1)


def _pad_sequence(
    sequences: Sequence[Traced],
    batch_first: bool = False,
    padding_value: float = 0.0,
    padding_side: str = "right",
) -> Any:
    lengths = [x.size(0) for x in sequences]
    if not any(map(is_from_data, lengths)) or padding_side not in ("left", "right"):
        return None
    longest, rows = reduce(torch.sym_max, lengths), []
    for x, length in zip(sequences, lengths):
        widths = [longest - length, 0] if padding_side == "left" else [0, longest - length]
        rows.append(
            F.pad(x.to(sequences[0].dtype), [0, 0] * (x.ndim - 1) + widths, value=padding_value)
        )
    return torch.stack(rows, int(not batch_first)).contiguous()


def _fill_diagonal(x: Traced, fill_value: Any, wrap: bool = False) -> Any:
    """torch's own addresses memory directly, so it would be called on a copy of the whole."""
    if x.ndim != 2 or wrap or isinstance(fill_value, torch.Tensor):
        return None
    positions = torch.arange(torch.sym_min(*x.shape), device=x.device)
    return x.index_put_((positions, positions), x.new_full((), fill_value))


REWRITTEN: dict[str, Callable[..., Any]] = {
    "repeat_interleave": _repeat_interleave,
    "narrow": _narrow,
    "diff": _diff,
    "one_hot": _one_hot,
    "pad_sequence": _pad_sequence,
    "interpolate": interpolate,
    "fill_diagonal_": _fill_diagonal,
}

_SHORTCUTS = ("dropout", "MmBackward0", "AddmmBackward0", "CumsumBackward0", "RepeatBackward0")
"""Functions and autograd nodes that test a size only to save work, as when it is 0 or 1."""


def answer(test: Term, function: str) -> bool:
    """To a test that C++ makes inside this torch function, or in a backward formula. It has the
    size on its left. A size from data is taken to be large where that is right for all sizes, and
    in any other formula, since the backward pass can check it."""
    terms, node = test.table, modes.autograd_node()
    if not terms.is_from_data(test) or not (node or function in _SHORTCUTS):
        return bool(terms.decide(test))
    holds = test.expression.op in ("gt", "ge", "ne")
    if (node or function) not in _SHORTCUTS:
        terms.require(test if holds else terms("logical_not", test))
    return holds
