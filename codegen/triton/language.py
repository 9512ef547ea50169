"""`triton.language` and `libdevice`, bound to Triton's interpreter without changing Triton.

Triton's own way to interpret is to patch its modules for the length of a launch, which would break
a compilation, or a user's kernel, in another thread. Every built-in takes the semantics to use as
an argument, though, so these wrappers pass it and patch nothing.
"""

from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime.interpreter import TensorHandle

from codegen.triton.builder import Array, Builder
from codegen.triton.primitives import LIBDEVICE


def _with_its_sign(tensor: tl.tensor) -> tl.tensor:
    """Triton's IR types have no sign, so its builder makes an int8 when asked for a uint8."""
    if tensor.dtype.is_uint8() and tensor.handle.data.dtype == np.int8:
        tensor.handle = TensorHandle(tensor.handle.data.view(np.uint8), tl.uint8)
    return tensor


class _Semantic(TritonSemantic):  # type: ignore[misc]
    def broadcast_impl_value(self, left: tl.tensor, right: tl.tensor) -> tuple[tl.tensor, ...]:
        """Skips the usual case, which otherwise takes a third of the time."""
        both_blocks_or_not = left.type.is_block() == right.type.is_block()
        if both_blocks_or_not and left.handle.data.shape == right.handle.data.shape:
            return left, right
        return tuple(super().broadcast_impl_value(left, right))

    def cast(
        self, tensor: tl.tensor, type: tl.dtype, *rounding: object, **options: object
    ) -> tl.tensor:
        return _with_its_sign(super().cast(tensor, type, *rounding, **options))

    def scalar_constant(self, value: int | float, dtype: tl.dtype) -> tl.tensor:
        return _with_its_sign(super().scalar_constant(value, dtype))


BUILDER = Builder()
_SEMANTIC = _Semantic(BUILDER)


class Tile:
    """A Triton tensor whose operators are interpreted."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: tl.tensor) -> None:
        self.tensor = tensor

    @staticmethod
    def of(data: Array, dtype: tl.dtype, shape: Sequence[int] = ()) -> "Tile":
        type = tl.block_type(dtype, list(shape)) if len(shape) else dtype
        return Tile(tl.tensor(TensorHandle(data, dtype), type))

    @property
    def data(self) -> Array:
        data: Array = self.tensor.handle.data
        return data

    def holding(self, data: Array) -> "Tile":
        """A tile of the same element type, and the shape of `data`."""
        return Tile.of(data, self.tensor.dtype, data.shape)

    def __bool__(self) -> bool:
        return bool(self.data.item())


def _bind(builtin: Callable[..., tl.tensor]) -> Callable[..., Tile | tuple[Tile, ...]]:
    def call(*args: object, **keywords: object) -> Tile | tuple[Tile, ...]:
        result = builtin(
            *[a.tensor if type(a) is Tile else a for a in args],
            **{name: a.tensor if type(a) is Tile else a for name, a in keywords.items()},
            _semantic=_SEMANTIC,
        )
        return tuple(map(Tile, result)) if type(result) is tuple else Tile(result)

    return call


_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "and", "or", "xor")
_OTHERS = ("lshift", "rshift", "eq", "ne", "lt", "le", "gt", "ge", "neg", "invert", "getitem")
for _name in (*_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC), *_OTHERS):
    setattr(Tile, f"__{_name}__", _bind(getattr(tl.tensor, f"__{_name}__")))
Tile.to = _bind(tl.tensor.to)  # type: ignore[attr-defined]

Combine = Callable[[Tile, Tile], Tile]


def _reduce(tile: Tile, axis: int | None, combine: Combine, keep_dims: bool = False) -> Tile:
    """As a tree, like a GPU. Triton's interpreter would call `combine` for each element."""
    assert keep_dims == (axis is not None)
    if axis is None:
        tile = tile.holding(tile.data.reshape(-1))
    while tile.data.shape[axis or 0] > 1:
        tile = combine(*map(tile.holding, np.split(tile.data, 2, axis or 0)))
    return tile if keep_dims else Tile.of(tile.data, tile.tensor.dtype)


def _associative_scan(tile: Tile, axis: int, combine: Combine) -> Tile:
    data = np.array(tile.data)
    for level in range(data.shape[axis].bit_length() - 1):
        distance = 1 << level
        combined = combine(tile.holding(np.roll(data, distance, axis)), tile.holding(data))
        later = (*[slice(None)] * axis, slice(distance, None))
        data[later] = combined.data[later]
    return tile.holding(data)


def _multiple_of(pointers: Tile, divisors: list[int]) -> Tile:
    """A promise that a GPU would take on trust, and fault on."""
    if pointers.data.item(0) % divisors[-1]:
        raise AssertionError("a peeled row is not aligned as promised")
    return pointers


def _range(*bounds: Tile | int) -> Iterator[Tile]:
    wide = any(isinstance(b, Tile) and b.tensor.dtype.is_int64() for b in bounds)
    for value in range(*(b.data.item() if isinstance(b, Tile) else b for b in bounds)):
        data = np.array([value], np.int64 if wide else np.int32)
        yield Tile.of(data, tl.int64 if wide else tl.int32)


# `power` would take a square root for an exponent of 0.5, which C does not.
_NUMPY_NAMES = {"pow": "float_power", "round": "rint"} | {
    f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")
}


def _math(name: str) -> Callable[..., Tile]:
    # NumPy where it has the function: torch would wake its threads for every tile.
    function = getattr(np, _NUMPY_NAMES.get(name, name), None) or (
        lambda x: getattr(torch, name)(torch.from_numpy(x)).numpy()
    )

    def call(*tiles: Tile) -> Tile:
        dtype = tiles[0].tensor.dtype
        assert dtype.is_fp32() or dtype.is_fp64()
        assert all(tile.tensor.dtype == dtype for tile in tiles)
        # In float64, so that a result does not depend on which lane computed it.
        data = function(*(t.data.astype(np.float64) for t in tiles)).astype(tiles[0].data.dtype)
        return Tile.of(data, dtype, data.shape if any(t.tensor.shape for t in tiles) else ())

    return call


_BUILTINS = (
    *("program_id", "arange", "full", "broadcast", "broadcast_to", "reshape", "where"),
    *("load", "store", "atomic_add", "atomic_xor", "atomic_cas", "device_assert", "debug_barrier"),
    *("abs", "maximum", "minimum", "div_rn", "exp", "sqrt", "sqrt_rn", "dot"),
)
_TYPES = (
    *("int1", "uint8", "int8", "int16", "int32", "int64"),
    *("float16", "bfloat16", "float32", "float64", "pointer_type", "constexpr", "PropagateNan"),
)

TL = SimpleNamespace(
    **{name: _bind(getattr(tl, name)) for name in _BUILTINS},
    **{name: getattr(tl, name) for name in _TYPES},
    reduce=_reduce,
    associative_scan=_associative_scan,
    range=_range,
    multiple_of=_multiple_of,
)
MATH = SimpleNamespace(**{spelling: _math(name) for name, spelling in LIBDEVICE.items()})
