"""Random ops as arithmetic that kernels can do, under `fuse_random=True`.

Each op takes a key from torch's generator, so it follows `manual_seed` and `set_rng_state`. An
element's bits then depend only on that key and on its position in row-major order.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from concretize.graph.ir import FLOATS
from concretize.graph.threefry import threefry
from fuser.aten.table import lowers
from fuser.builder.ops import Ops
from fuser.builder.values import Integer, Tensor
from fuser.torch_private.schemas import OpOverload

aten = torch.ops.aten
_KEY = (-(2**31), 2**31, [2])
"""The arguments of the `randint` that draws a key."""
_STREAM_SHIFT = 28
"""A stream's number goes in the top bits of the counter, which no position reaches."""


def _words_in_eager(key: torch.Tensor, size: Sequence[int], stream: int, again: bool) -> Any:
    position = torch.arange(math.prod(size), device=key.device).view(size)
    high = (position >> 32).int() | stream << _STREAM_SHIFT
    return threefry(operator.lshift, operator.rshift, position.int(), high, *key)


# `again` changes nothing. It keeps AOTAutograd from merging two calls, and saving the result.
_LIBRARY = torch.library.Library("fuser", "FRAGMENT")
_LIBRARY.define("random_words(Tensor key, SymInt[] size, int stream, bool again) -> Tensor")
_LIBRARY.impl("random_words", _words_in_eager, "CompositeExplicitAutograd")
_LIBRARY.impl("random_words", lambda key, size, stream, again: key.new_empty(size), "Meta")


@lowers("fuser::random_words")
def _words(ops: Ops, key: Tensor, size: Sequence[Integer], stream: int, again: bool) -> Tensor:
    position = ops.reshape(ops.iota(math.prod(size)), size)
    low, high = (ops.cast(x, torch.int32) for x in (position, position >> 32))
    counter = low, high | stream << _STREAM_SHIFT
    words: Tensor = ops.recorder.pointwise("threefry", *counter, key[0], key[1])
    return words


def is_key_draw(op: object, args: Sequence[object]) -> bool:
    """Such a call is part of a fused op, and so is no fallback."""
    if op is not aten.randint.low or not isinstance(size := args[2], list | tuple):
        return False
    numbers = [*args[:2], *size]
    return all(type(n) is int for n in numbers) and numbers == [*_KEY[:2], *_KEY[2]]


class _Source:
    """The numbers of one op. A stream gives each element one more word."""

    def __init__(self, key: torch.Tensor, size: Sequence[int], dtype: torch.dtype) -> None:
        self._key, self._size, self._dtype = key, list(size), dtype

    def _bits(self, count: int, stream: int, again: bool = False) -> Any:
        word = torch.ops.fuser.random_words.default(self._key, self._size, stream, again)
        return (word >> (32 - count)) & ((1 << count) - 1)

    def chance(self, p: float, again: bool = False) -> Any:
        return self._bits(31, 0, again) <= math.ceil(p * 2**31) - 1

    def uniform(self, dtype: torch.dtype, stream: int = 0) -> Any:
        """In [0, 1), with just the digits that `dtype` holds. Half types come as float32."""
        digits = 1 - round(math.log2(torch.finfo(dtype).eps))
        if dtype is not torch.float64:
            return self._bits(digits, stream).float() * 2.0**-digits
        first, second = self._bits(26, stream), self._bits(digits - 26, stream + 1)
        return first.double() * 2.0**-26 + second.double() * 2.0**-digits

    def normal(self) -> Any:
        """By the method of Box and Muller."""
        wide = torch.promote_types(self._dtype, torch.float32)
        radius = (-2 * (1 - self.uniform(wide)).log()).sqrt()
        return radius * (2 * math.pi * self.uniform(wide, 2)).cos()


def _source_for(x: torch.Tensor) -> _Source:
    return _Source(aten.randint.low(*_KEY, dtype=torch.int32, device=x.device), x.shape, x.dtype)


def noise(key: torch.Tensor, size: Sequence[int], dtype: torch.dtype, is_normal: bool) -> Any:
    """Standard normal or uniform numbers, for a key of one int64. Half types come as float32."""
    source = _Source(torch.stack([key.int(), (key >> 32).int()]), size, dtype)
    return source.normal() if is_normal else source.uniform(dtype)


def _uniform(x: torch.Tensor, low: float = 0, high: float = 1) -> Any:
    if not (x.dtype in FLOATS and low <= high and high - low <= torch.finfo(x.dtype).max):
        return NotImplemented
    unit = _source_for(x).uniform(x.dtype)
    if (low, high) == (0, 1):
        return unit
    value = (unit * (high - low) + low).to(x.dtype)
    return value.masked_fill(value == high, low)  # which rounding may reach


def _normal(x: torch.Tensor, mean: float = 0, std: float = 1) -> Any:
    return (
        _source_for(x).normal() * std + mean if x.dtype in FLOATS and std >= 0 else NotImplemented
    )


def _bernoulli(x: torch.Tensor, p: float | torch.Tensor = 0.5) -> Any:
    if not isinstance(p, torch.Tensor):
        return _source_for(x).chance(p) if 0 <= p <= 1 else NotImplemented
    if p.dtype not in FLOATS or p.device != x.device:
        return NotImplemented
    aten._assert_async.msg(((p >= 0) & (p <= 1)).all(), "bernoulli: `p` must be between 0 and 1")
    return _source_for(x).uniform(torch.promote_types(p.dtype, torch.float32)) < p


def _dropout(x: torch.Tensor, p: float, train: bool | None) -> Any:
    if train is False or not 0 <= p < 1 or x.dtype not in FLOATS:
        return NotImplemented
    source = _source_for(x)
    return x * source.chance(1 - p) * (1 / (1 - p)), source.chance(1 - p, again=True)


Formula = Callable[..., Any]
"""Gives `NotImplemented`, having drawn nothing, for a call that is left to ATen."""


def _filling(draw: Formula, write: Formula, x: torch.Tensor, *args: Any, **options: Any) -> Any:
    if options.pop("generator", None) is not None or x.is_complex() or x.layout != torch.strided:
        return NotImplemented
    values = draw(x, *args)
    return values if values is NotImplemented else write(x, values)


def _making(make: Formula, draw: Formula, model: Any, **options: Any) -> Any:
    return _filling(draw, aten.copy.default, make(model, **options))


def _of_own_values(x: torch.Tensor, **options: Any) -> Any:
    return _filling(_bernoulli, aten.copy.default, x.new_empty(x.shape), x, **options)


def _with_chance(x: torch.Tensor, p: float | torch.Tensor, **options: Any) -> Any:
    return _filling(_bernoulli, aten.copy.default, torch.empty_like(x), p, **options)


DRAWS: dict[OpOverload, Formula] = {
    aten.rand.default: partial(_making, aten.empty.memory_format, _uniform),
    aten.randn.default: partial(_making, aten.empty.memory_format, _normal),
    aten.rand_like.default: partial(_making, aten.empty_like.default, _uniform),
    aten.randn_like.default: partial(_making, aten.empty_like.default, _normal),
    aten.uniform.default: partial(_filling, _uniform, aten.copy.default),
    aten.normal_functional.default: partial(_filling, _normal, aten.copy.default),
    aten.bernoulli.default: _of_own_values,
    aten.bernoulli.p: _with_chance,
    aten.bernoulli.Tensor: _with_chance,
    aten.native_dropout.default: _dropout,
}
DRAWS_IN_PLACE: dict[OpOverload, Formula] = {
    aten.uniform_.default: partial(_filling, _uniform, aten.copy_.default),
    aten.normal_.default: partial(_filling, _normal, aten.copy_.default),
    aten.bernoulli_.float: partial(_filling, _bernoulli, aten.copy_.default),
    aten.bernoulli_.Tensor: partial(_filling, _bernoulli, aten.copy_.default),
}
"""AOTAutograd turns these into the others."""
ALL_DRAWS = DRAWS | DRAWS_IN_PLACE
