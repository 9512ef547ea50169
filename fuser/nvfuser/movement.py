"""nvFuser's ops that make, view, resize and index tensors."""

from collections.abc import Sequence
from functools import reduce

import torch

from fuser.builder.values import Tensor
from fuser.nvfuser.base import BaseOps, op
from fuser.nvfuser.values import Extent, Operand, TensorView, Val

Extents = Sequence[Extent]


class MovementOps(BaseOps):
    @op
    def size(self, arg: TensorView, dim: int) -> Val:
        return Val(self, self.core.size(arg.held, dim), torch.int64)

    def shape(self, arg: TensorView) -> list[Val]:
        return [self.size(arg, axis) for axis in range(self.tensor(arg, "shape: `arg`").ndim)]

    @op
    def full(self, shape: Extents, fill_value: Operand, dtype: torch.dtype) -> TensorView:
        if isinstance(fill_value, TensorView):
            raise self.refuse("full: `fill_value` must be a scalar")
        element = self.as_tensor(fill_value, self.checked_type(dtype))
        return self.as_value(self._dense(self.core.expand(element, self.extents(shape, "shape"))))

    def _dense(self, x: Tensor) -> Tensor:
        return self.core.stride_order(x, range(x.ndim)[::-1])

    @op
    def iota(
        self,
        length: Extent,
        start: Operand | None = None,
        step: Operand | None = None,
        dtype: torch.dtype = torch.int64,
    ) -> TensorView:
        first, gap = (None if x is None else self.number(x) for x in (start, step))
        return self.as_value(
            self.core.iota(self.number(length), first, gap, self.checked_type(dtype))
        )

    @op
    def reshape(self, arg: TensorView, new_shape: Extents) -> TensorView:
        return self.as_value(self.core.reshape(arg.held, self.extents(new_shape, "new_shape")))

    @op
    def permute(self, arg: TensorView, dims: Sequence[int]) -> TensorView:
        return self.as_value(self.core.permute(arg.held, dims))

    @op
    def expand(self, arg: TensorView, shape: Extents) -> TensorView:
        return self.as_value(self.core.expand(arg.held, self.extents(shape, "shape")))

    @op
    def broadcast(self, arg: TensorView, is_broadcast_dim: Sequence[bool]) -> TensorView:
        return self.as_value(self.core.broadcast(arg.held, is_broadcast_dim))

    def broadcast_in_dim(
        self, arg: TensorView, shape: Extents, broadcast_dims: Sequence[int]
    ) -> TensorView:
        """The axes of `arg` keep their order, whatever that of `broadcast_dims`."""
        rank = len(self.extents(shape, "shape"))
        listed = self.recorder.listed(broadcast_dims, "broadcast_dims")
        kept = {self.recorder.axis(dim, rank) for dim in listed}
        if not len(kept) == len(listed) == self.tensor(arg, "broadcast_in_dim: `arg`").ndim:
            raise self.refuse("`broadcast_dims` must have a different entry for each axis")
        if len(kept) < rank:
            arg = self.broadcast(arg, [axis not in kept for axis in range(rank)])
        return self.expand(arg, shape)

    @op
    def squeeze(
        self, arg: TensorView, dims: Sequence[int], squeeze_expanded: bool = False
    ) -> TensorView:
        return self.as_value(self.core.squeeze(arg.held, dims, squeeze_expanded))

    @op
    def stride_order(self, arg: TensorView, stride_order: Sequence[int]) -> TensorView:
        if not self.recorder.listed(stride_order, "stride_order"):
            return self.as_value(self.core.set(arg.held))
        places = [self.recorder.axis(place, arg.ndim) for place in stride_order]
        return self.as_value(self.core.stride_order(arg.held, places))

    @op
    def slice(
        self,
        arg: TensorView,
        start_indices: Extents,
        end_indices: Extents,
        strides: Extents | None = None,
        manual_normalization: bool = False,
    ) -> TensorView:
        starts = self.extents(start_indices, "start_indices")
        stops = self.extents(end_indices, "end_indices")
        steps = None if strides is None else self.extents(strides, "strides")
        return self.as_value(self.core.slice(arg.held, starts, stops, steps))

    @op
    def pad(self, arg: TensorView, pad_widths: Extents, value: Operand | None = None) -> TensorView:
        fill = None if value is None else self.number(value, arg.type)
        return self.as_value(self.core.pad(arg.held, self.extents(pad_widths, "pad_widths"), fill))

    @op
    def cat(
        self, tensors: Sequence[TensorView], dim: int = 0, manual_padding: bool = False
    ) -> TensorView:
        """With `manual_padding`, each tensor is already padded with zeros to the whole result."""
        parts = [self.tensor(x, "cat: each item") for x in self.recorder.listed(tensors, "tensors")]
        if not (manual_padding and parts):
            return self.as_value(self.core.cat(parts, dim))
        if any(part.node.op != "pad" for part in parts):
            raise self.refuse("cat: with `manual_padding`, each tensor must be a result of `pad`")
        return self.as_value(reduce(self.core.add, parts))

    @op
    def triu(self, arg: TensorView, diagonal: int = 0) -> TensorView:
        return self.as_value(self.core.triu(arg.held, self.number(diagonal)))

    @op
    def select(self, arg: TensorView, index: Extent, dim: int) -> TensorView:
        if not isinstance(index, TensorView):
            return self.as_value(self.core.select(arg.held, dim, self.number(index)))
        if index.ndim:
            raise self.refuse("select: `index` must be a scalar, or a tensor of rank 0")
        before = [None] * self.recorder.axis(dim, arg.ndim)
        return self.as_value(self.core.index(arg.held, [*before, self.val(index).held]))

    @op
    def index_select(self, arg: TensorView, index: TensorView, dim: int) -> TensorView:
        """The index may already be broadcast to the rank of `arg`."""
        positions, axis = index.held, self.recorder.axis(dim, arg.ndim)
        if 1 < index.ndim == arg.ndim:
            positions = self.core.squeeze(positions, [a for a in range(arg.ndim) if a != axis])
        return self.as_value(self.core.index_select(arg.held, axis, positions))

    @op
    def gather(self, arg: TensorView, index: TensorView, dim: int) -> TensorView:
        return self.as_value(self.core.gather(arg.held, dim, index.held))

    @op
    def take_along_axis(self, arg: TensorView, index: TensorView, dim: int) -> TensorView:
        """Unlike in `gather`, the other axes of `arg` and `index` broadcast against each other."""
        core, axis = self.core, self.recorder.axis(dim, arg.ndim)
        if index.ndim != arg.ndim:
            raise self.refuse("take_along_axis: `index` must have the rank of `arg`")
        sizes = [core.where(n == 1, m, n) for n, m in zip(arg.held.shape, index.held.shape)]
        x, positions = (
            core.expand(x.held, [*sizes[:axis], -1, *sizes[axis + 1 :]]) for x in (arg, index)
        )
        return self.as_value(core.gather(x, axis, positions))

    @op
    def scatter(self, arg: TensorView, index: TensorView, src: Operand, dim: int) -> TensorView:
        values = self.val(src).held if isinstance(src, TensorView) else self.number(src, arg.type)
        return self.as_value(self.core.scatter(arg.held, dim, index.held, values))
