"""How nvFuser describes a tensor's memory. fuser reads each call's real strides, so it only prints
these."""

from collections.abc import Sequence

from concretize.errors import ArgumentError


def compute_tensor_descriptor(
    sizes: Sequence[int], strides: Sequence[int]
) -> tuple[list[bool | None], list[int]]:
    """The `contiguity` and `stride_order` of `define_tensor`.

    The first lists the axes as they lie in memory, outermost first. It says whether each follows
    the next without a gap, and has None for one that is broadcast.
    """
    if len(sizes) != len(strides):
        raise ArgumentError(f"there are {len(sizes)} sizes, but {len(strides)} strides.")
    axes = range(len(sizes))
    by_stride = iter(sorted((a for a in axes if strides[a]), key=lambda a: -strides[a]))
    inner_first = [next(by_stride) if strides[axis] else axis for axis in axes][::-1]
    flags, packed = list[bool | None](), 1
    for axis in inner_first:
        if sizes[axis] == 1 or not strides[axis]:
            flags.append(None)
        else:
            flags.append(strides[axis] == packed)
            packed = strides[axis] * sizes[axis]
    return flags[::-1], [inner_first.index(axis) for axis in axes]
