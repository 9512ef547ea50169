"""The shapes of ops' results, given their operands'. The walk uses these once it has decided each
branch, and `OpenShapes` with the branches left in."""

from collections.abc import Callable, Container, Iterable, Sequence
from typing import NamedTuple

from concretize.symbolic.poly import ONE, ZERO, Poly, Shape
from concretize.symbolic.symbols import Symbols


def squeezed(shape: Sequence[Poly], axes: Container[int]) -> Shape:
    return tuple(extent for axis, extent in enumerate(shape) if axis not in axes)


def unsqueezed(shape: Sequence[Poly], axes: Sequence[int]) -> Shape:
    """`axes` are positions in the result."""
    kept = iter(shape)
    return tuple(ONE if axis in axes else next(kept) for axis in range(len(shape) + len(axes)))


def permuted(shape: Shape, order: Iterable[int]) -> Shape:
    return tuple(shape[axis] for axis in order)


def reduced(shape: Shape, axes: Sequence[int], keepdim: bool) -> Shape:
    kept = squeezed(shape, axes)
    return unsqueezed(kept, axes) if keepdim else kept


def joined(shapes: Sequence[Shape], axis: int, symbols: Symbols) -> Shape:
    total = ZERO
    for shape in shapes:
        total = symbols.compact(total + shape[axis])
    return (*shapes[0][:axis], total, *shapes[0][axis + 1 :])


def broadcast(shapes: Sequence[Shape], wider: Callable[[int, Poly, Poly], Poly]) -> Shape:
    """`wider` picks from two extents of an axis, of which either may be 1."""
    rank = max(map(len, shapes), default=0)
    result = [ONE] * rank
    for shape in shapes:
        for axis, extent in enumerate(shape, rank - len(shape)):
            if result[axis] == ONE:
                result[axis] = extent
            elif extent not in (result[axis], ONE):
                result[axis] = wider(axis, result[axis], extent)
    return tuple(result)


def multiplied(a: Shape, b: Shape, batch: Shape) -> Shape:
    """Of a matmul. A vector has no rows, or no columns."""
    return (*batch, *a[-2:-1], *b[1:][-1:])


class Indexed(NamedTuple):
    shape: Shape
    before: list[int]
    after: list[int]
    """The axes of `x` that come before and after those of the indices."""


def indexed(shape: Shape, axes: Sequence[int], index_shape: Shape) -> Indexed:
    """Of `x[indices]`. Their axes take the place of adjacent `axes`, and otherwise come first."""
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    place = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    before, after = kept[:place], kept[place:]
    return Indexed((*permuted(shape, before), *index_shape, *permuted(shape, after)), before, after)


def unshared_counts(old: Shape, given: Iterable[Poly], symbols: Symbols) -> tuple[Poly, Poly]:
    """The products of a reshape's old extents and of its given ones, less the factors that they
    share. A size of -1 is the first over the second."""
    unmatched, others = list(old), []
    for size in given:
        unmatched.remove(size) if size in unmatched else others.append(size)
    return symbols.product(unmatched), symbols.product(others)


def slice_length(n: Poly, a: Poly | None, b: Poly | None, step: Poly, symbols: Symbols) -> Poly:
    """A symbol of its own, whatever branches the bounds take. `step` is not 0."""
    if symbols.facts.nonnegative(step):
        first, last = ZERO, n
    else:  # past the end that it stands for, whichever way the step points
        last = step * (n + 1)
        first = -last
    start, stop = first if a is None else a, last if b is None else b
    if (start, stop, step) == (ZERO, n, ONE):
        return n
    return symbols.apply_to_integers("slice_length", start, stop, step, n)
