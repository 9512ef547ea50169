"""The ops of `fd.ops` that read or replace part of a tensor. Each gives a new value; an input
changes only through `add_output(..., alias_input=...)`."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

from concretize.errors import OutOfRangeError, located
from fuser.builder.movement import Bound, MovementOps
from fuser.builder.values import Index, Integer, Number, Tensor


def _also_index_first(
    method: Callable[[Any, Tensor, int, Tensor], Tensor],
) -> Callable[..., Tensor]:
    """Takes nvFuser's `(x, index, dim)` as well as torch's `(x, dim, index)`."""

    @wraps(method)
    def either(self: Any, x: Tensor, *rest: Any, **named: Any) -> Tensor:
        if rest and isinstance(rest[0], Tensor):
            named["index"], rest = rest[0], rest[1:]
        return method(self, x, *rest, **named)

    return either


def along_axis(
    ops: MovementOps, op: str, dim: int, operands: Sequence[Tensor], *attrs: object
) -> Tensor:
    """Eager lets a tensor of rank 0 stand for a vector in the ops that index along an axis."""
    ranked = [x if ops.recorder.rank(x) else ops.unsqueeze(x, 0) for x in operands]
    axis = ops.recorder.axis(dim, ranked[0].ndim)
    result = ops.recorder.tensor(op, ranked, (axis,) if op == "index" else axis, *attrs)
    model = operands[-1 if op == "gather" else 0]
    return result if model.ndim else ops.set(ops.squeeze(result, 0))


class IndexingOps(MovementOps):
    def _indices(self, indices: Sequence[Tensor | None]) -> tuple[list[Tensor], tuple[int, ...]]:
        present = {
            a: i for a, i in enumerate(self.recorder.listed(indices, "indices")) if i is not None
        }
        return list(present.values()), tuple(present)

    def index(self, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
        """`x[indices]`, with None for an axis that is kept. Negative indices wrap."""
        tensors, axes = self._indices(indices)
        return self.recorder.tensor("index", [x, *tensors], axes, True)

    @_also_index_first
    def index_select(self, x: Tensor, dim: int, index: Tensor) -> Tensor:
        if self.recorder.rank(index) > 1:
            raise self.recorder.refuse("index_select: the index must be a vector")
        return along_axis(self, "index", dim, [x, index], False)

    def embedding(self, input: Tensor, weight: Tensor) -> Tensor:
        if self.recorder.rank(weight) != 2:
            raise self.recorder.refuse("embedding: the weight must be a matrix")
        return self.recorder.tensor("index", [weight, input], (0,), False)

    @_also_index_first
    def gather(self, x: Tensor, dim: int, index: Tensor) -> Tensor:
        return along_axis(self, "gather", dim, [x, index])

    def index_put(
        self,
        x: Tensor,
        indices: Sequence[Tensor | None],
        values: Tensor | Number,
        accumulate: bool = False,
    ) -> Tensor:
        tensors, axes = self._indices(indices)
        operands = [x, self.recorder.as_tensor(values, x), *tensors]
        return self.recorder.tensor("index_put", operands, axes, True, bool(accumulate))

    def scatter(self, x: Tensor, dim: int, index: Tensor, src: Tensor | Number) -> Tensor:
        if not isinstance(src, Tensor):
            src = self.full(self.shape(index), src, self.recorder.node(x).dtype)
        return along_axis(self, "scatter", dim, [x, src, index], False)

    def scatter_add(self, x: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
        """Half types are summed in float32, as in eager."""
        dtype = self.recorder.node(x).dtype
        if self.recorder.node(src).dtype is dtype:
            x, src = self.recorder.widened(x), self.recorder.widened(src)
        return self.cast(along_axis(self, "scatter", dim, [x, src, index], True), dtype)

    def slice_scatter(
        self,
        x: Tensor,
        src: Tensor | Number,
        dim: int = 0,
        start: Bound = None,
        end: Bound = None,
        step: Bound = 1,
    ) -> Tensor:
        """`x` with `src` assigned to a slice. As in an assignment, `src` broadcasts."""
        values = self.cast(self.recorder.as_tensor(src, x), self.recorder.node(x).dtype)
        axes = (self.recorder.axis(dim, self.recorder.rank(x)),)
        return self.recorder.tensor("slice_scatter", [x, values, start, end, step], axes)

    def select_scatter(self, x: Tensor, src: Tensor | Number, dim: int, index: Integer) -> Tensor:
        axis = self.recorder.axis(dim, self.recorder.rank(x))
        row = self.select(x, axis, index)  # checks the index
        values = self.unsqueeze(self.expand(self.recorder.as_tensor(src, x), self.shape(row)), axis)
        start = index % self.size(x, axis) if not isinstance(index, int) or index < 0 else index
        return self.slice_scatter(x, values, axis, start, start + 1)

    def _subscript(self, x: Tensor, index: Index | tuple[Index, ...]) -> Tensor:
        """`x[index]`, by eager's rules."""
        items = list(index) if isinstance(index, tuple) else [index]
        consumed = sum(item is not None and item is not Ellipsis for item in items)
        if consumed > x.ndim or sum(item is Ellipsis for item in items) > 1:
            message = f"too many indices for a tensor of rank {x.ndim}."
            raise OutOfRangeError(located(message, self.recorder.line()))
        original, spare = x, x.ndim - consumed
        slices: dict[int, slice] = {}
        tensors: dict[int, Tensor] = {}
        axis = 0
        for item in items:
            if item is Ellipsis:
                axis += spare
            elif item is None:
                x, axis = self.unsqueeze(x, axis), axis + 1
            elif isinstance(item, slice):
                if any(bound is not None for bound in (item.start, item.stop, item.step)):
                    slices[axis] = item
                axis += 1
            elif isinstance(item, Tensor) and not item.ndim:  # as an int, it goes first
                x = self.recorder.tensor("index", [x, item], (axis,), True)
            elif isinstance(item, Tensor):
                tensors[axis], axis = item, axis + 1
            elif isinstance(item, bool):
                raise self.recorder.refuse("a bool cannot be an index")
            else:
                x = self.select(x, axis, item)
        if slices or (x is original and not tensors):
            bounds = [bound for s in slices.values() for bound in (s.start, s.stop, s.step)]
            x = self.recorder.tensor("slice", [x, *bounds], tuple(slices))
        return (
            self.recorder.tensor("index", [x, *tensors.values()], tuple(tensors), True)
            if tensors
            else x
        )
