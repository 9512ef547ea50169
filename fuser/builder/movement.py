"""The ops of `fd.ops` that make, view and resize tensors."""

from collections.abc import Sequence
from typing import overload

import torch

from concretize.graph.ir import kind_of
from fuser.builder.recorder import Dims, Recorder
from fuser.builder.values import Integer, Number, Scalar, Tensor

Bound = Integer | None
_CONVERSIONS = {"i": "trunc", "f": "float"}


class MovementOps:
    def __init__(self) -> None:
        self.recorder = Recorder(self)

    def size(self, x: Tensor, dim: int) -> Scalar:
        return self.recorder.scalar("size", [x], self.recorder.axis(dim, self.recorder.rank(x)))

    def shape(self, x: Tensor) -> list[Scalar]:
        return [self.size(x, axis) for axis in range(self.recorder.rank(x))]

    def full(
        self, shape: Sequence[Integer], fill_value: Number, dtype: torch.dtype | None = None
    ) -> Tensor:
        dtype = dtype or self.recorder.type_for(fill_value)
        return self.recorder.tensor(
            "full", [fill_value, *self.recorder.listed(shape, "shape")], dtype
        )

    def iota(
        self,
        length: Integer,
        start: Number | None = 0,
        step: Number | None = 1,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        """`start`, `start + step` and so on, `length` times."""
        start, step = 0 if start is None else start, 1 if step is None else step
        return self.recorder.tensor(
            "iota", [length, start, step], dtype or self.recorder.type_for(0, start, step)
        )

    @overload
    def cast(self, x: Tensor, dtype: torch.dtype) -> Tensor: ...

    @overload
    def cast(self, x: Number, dtype: torch.dtype) -> Scalar: ...

    def cast(self, x: Tensor | Number, dtype: torch.dtype) -> Tensor | Scalar:
        """As `Tensor.to`: a tensor that has the type already is returned as it is."""
        if not isinstance(dtype, torch.dtype):
            raise self.recorder.refuse(f"`dtype` must be a dtype, but is {dtype!r}")
        node = self.recorder.node(x)
        if isinstance(x, Tensor):
            return x if node.dtype is dtype else self.recorder.tensor("cast", [x], dtype)
        if dtype is torch.bool:
            return self.recorder.scalar("scalar", [x, 0], "ne")
        return self.recorder.scalar("scalar", [x], _CONVERSIONS[kind_of(dtype)])

    def set(self, x: Tensor) -> Tensor:
        """A copy, as `clone` makes."""
        return self.recorder.tensor("set", [x], None, True)

    def contiguous(self, x: Tensor) -> Tensor:
        return self.recorder.tensor("set", [x], tuple(range(self.recorder.rank(x))), False)

    def _bounds(
        self,
        x: Tensor,
        starts: Sequence[Bound],
        stops: Sequence[Bound],
        steps: Sequence[Bound] | None,
    ) -> list[Bound]:
        rank = self.recorder.rank(x)
        columns = {"start_indices": starts, "end_indices": stops}
        columns["strides"] = [1] * rank if steps is None else steps
        for name, column in columns.items():
            if len(self.recorder.listed(column, name)) != rank:
                raise self.recorder.refuse(
                    f"`{name}` has {len(column)} entries, but the rank is {rank}"
                )
        return [bound for bounds in zip(*columns.values()) for bound in bounds]

    def slice(
        self,
        x: Tensor,
        start_indices: Sequence[Bound],
        end_indices: Sequence[Bound],
        strides: Sequence[Bound] | None = None,
        manual_normalization: bool = False,
    ) -> Tensor:
        """Python's slicing of each axis. A negative step copies; anything else is a view.

        `manual_normalization` is nvFuser's promise that the bounds are in range, and is not needed.
        """
        bounds = self._bounds(x, start_indices, end_indices, strides)
        return self.recorder.tensor("slice", [x, *bounds], tuple(range(self.recorder.rank(x))))

    def select(self, x: Tensor, dim: int, index: Integer) -> Tensor:
        return self.recorder.tensor(
            "select", [x, index], self.recorder.axis(dim, self.recorder.rank(x))
        )

    def flip(self, x: Tensor, dims: Dims) -> Tensor:
        axes = self.recorder.axes(x, dims) if dims or dims == 0 else ()
        return (
            self.recorder.tensor("slice", [x, *[None, None, -1] * len(axes)], axes)
            if axes
            else self.set(x)
        )

    def reshape(self, x: Tensor, new_shape: Sequence[Integer]) -> Tensor:
        return self.recorder.tensor("reshape", [x, *self.recorder.listed(new_shape, "new_shape")])

    def pad(self, x: Tensor, pad_widths: Sequence[Integer], value: Number | None = 0) -> Tensor:
        """The widths are in `F.pad`'s order, last axis first. A negative one crops."""
        fill = 0 if value is None else value
        return self.recorder.tensor(
            "pad", [x, fill, *self.recorder.listed(pad_widths, "pad_widths")]
        )

    def cat(self, tensors: Sequence[Tensor], dim: int = 0, manual_padding: bool = False) -> Tensor:
        if manual_padding:
            raise self.recorder.refuse("cat: nvFuser's `manual_padding` is not supported")
        operands = self.recorder.listed(tensors, "tensors")
        rank = max((self.recorder.rank(x) for x in operands), default=1)
        return self.recorder.tensor("cat", operands, self.recorder.axis(dim, rank))

    def stack(self, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
        return self.cat(
            [self.unsqueeze(x, dim) for x in self.recorder.listed(tensors, "tensors")], dim
        )

    def permute(self, x: Tensor, dims: Sequence[int]) -> Tensor:
        order = tuple(
            self.recorder.axis(dim, self.recorder.rank(x))
            for dim in self.recorder.listed(dims, "dims")
        )
        return self.recorder.tensor("permute", [x], order)

    def transpose(self, x: Tensor, dim0: int, dim1: int) -> Tensor:
        order = list(range(self.recorder.rank(x)))
        a, b = (self.recorder.axis(dim, max(len(order), 1)) for dim in (dim0, dim1))
        if order:
            order[a], order[b] = b, a
        return self.permute(x, order)

    def expand(self, x: Tensor, shape: Sequence[Integer]) -> Tensor:
        return self.recorder.tensor("expand", [x, *self.recorder.listed(shape, "shape")])

    def broadcast_in_dim(
        self, x: Tensor, shape: Sequence[Integer], broadcast_dims: Sequence[int]
    ) -> Tensor:
        """Axis `i` of `x` becomes axis `broadcast_dims[i]` of a tensor of this shape."""
        sizes = self.recorder.listed(shape, "shape")
        kept = [
            self.recorder.axis(dim, len(sizes))
            for dim in self.recorder.listed(broadcast_dims, "broadcast_dims")
        ]
        if len(kept) != self.recorder.rank(x) or any(a >= b for a, b in zip(kept, kept[1:])):
            raise self.recorder.refuse("`broadcast_dims` must ascend, with one entry for each axis")
        added = tuple(axis for axis in range(len(sizes)) if axis not in kept)
        return self.expand(self.recorder.tensor("unsqueeze", [x], added) if added else x, sizes)

    def broadcast(self, x: Tensor, is_broadcast_dim: Sequence[bool]) -> Tensor:
        """Adds an axis of size 1 at each position that is true."""
        flags = self.recorder.listed(is_broadcast_dim, "is_broadcast_dim")
        added = tuple(axis for axis, flag in enumerate(flags) if flag)
        if len(flags) - len(added) != self.recorder.rank(x):
            raise self.recorder.refuse("`is_broadcast_dim` must have one false entry for each axis")
        return self.recorder.tensor("unsqueeze", [x], added) if added else x

    def squeeze(
        self, x: Tensor, dims: int | Sequence[int], squeeze_expanded: bool = False
    ) -> Tensor:
        """Drops these axes. Ranks are fixed, so each must have size 1 in every call, unless
        `squeeze_expanded` says that its elements are all the same."""
        axes = self.recorder.axes(x, dims) if dims or dims == 0 else ()
        if squeeze_expanded:
            x = self.recorder.tensor("slice", [x, *[None, 1, None] * len(axes)], axes)
        return self.recorder.tensor("squeeze", [x], axes)

    def stride_order(self, x: Tensor, stride_order: Sequence[int]) -> Tensor:
        """A copy in which axis `i` has the `stride_order[i]`-th smallest stride."""
        places = self.recorder.listed(stride_order, "stride_order")
        if sorted(places) != list(range(self.recorder.rank(x))):
            raise self.recorder.refuse("`stride_order` must list each axis once")
        return self.recorder.tensor(
            "set", [x], tuple(map(places.index, sorted(places)[::-1])), True
        )

    def unsqueeze(self, x: Tensor, dim: int) -> Tensor:
        return self.recorder.tensor(
            "unsqueeze", [x], (self.recorder.axis(dim, self.recorder.rank(x) + 1),)
        )
