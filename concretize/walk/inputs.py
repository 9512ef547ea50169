"""Checks a call's inputs, and turns them into symbols."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch

from concretize.concrete.attributes import Given
from concretize.concrete.key import Kind
from concretize.concrete.layout import Layout, Order, complete_order, dense, row_major
from concretize.errors import InputError, located
from concretize.graph.ir import OPAQUE, Graph, dtype_name
from concretize.symbolic.conditions import Clause, eq, ge, gt, ne
from concretize.symbolic.overlap import address_space, overlapping
from concretize.symbolic.poly import ONE, ZERO, Poly, Shape
from concretize.symbolic.symbols import Definition
from concretize.walk.state import Number, Tensor, Walk

PLAIN_TENSORS = frozenset((torch.Tensor, torch.nn.Parameter))
_SCALARS = {
    torch.bool: ("a bool", (bool,)),
    torch.int64: ("an int", (int,)),
    torch.float64: ("a float", (float, int)),
}


def _plain(given: object, dtype: torch.dtype | None) -> object:
    if isinstance(given, torch.Tensor):
        own_dispatch = type(given).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        if type(given) not in PLAIN_TENSORS and not own_dispatch:
            given = given.as_subclass(torch.Tensor)
        return given.resolve_neg() if given.is_neg() else given
    if isinstance(given, numbers.Integral) and dtype is not torch.bool:
        return int(given)
    return float(given) if isinstance(given, numbers.Real) and not isinstance(given, int) else given


def plain_inputs(graph: Graph, inputs: Sequence[Any]) -> list[object]:
    """Spreads vectors, and replaces NumPy numbers and tensor subclasses with the plain kinds."""
    if not isinstance(inputs, list | tuple):
        raise InputError(f"`inputs` must be a list or a tuple, but is {type(inputs).__name__}.")
    flat = [x for given in inputs for x in (given if isinstance(given, list | tuple) else [given])]
    if len(flat) != len(graph.inputs):
        listed = [
            f"input {number} is `{spec.name}`: {graph.nodes[spec.node].source}"
            for number, spec in enumerate(graph.inputs)
            if number >= min(len(flat), len(graph.inputs) - 1) - 2
        ]
        message = f"expected {len(graph.inputs)} inputs, but got {len(flat)}."
        raise InputError("\n  ".join([message, *listed[:6]]))
    plain = [_plain(x, graph.nodes[spec.node].dtype) for x, spec in zip(flat, graph.inputs)]
    for write in graph.writes:
        if isinstance(flat[write.input], torch.Tensor) and flat[write.input].is_neg():
            raise _wrong(graph, write.input, "is written in place, but is a negated view")
    return plain


def _wrong(graph: Graph, number: int, problem: str) -> InputError:
    spec = graph.inputs[number]
    return InputError(
        located(f"input {number} (`{spec.name}`) {problem}.", graph.nodes[spec.node].source)
    )


def _tensor_problem(given: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> str | None:
    if type(given) not in PLAIN_TENSORS:
        return f"must be a plain tensor, but is {type(given).__name__}"
    if given.layout is not torch.strided or given.is_nested:
        return "must be a strided tensor, but is sparse or nested"
    if given.dtype is not dtype:
        return f"must have dtype {dtype_name(dtype)}, but has {dtype_name(given.dtype)}"
    if given.ndim != len(shape):
        return f"must have rank {len(shape)}, but has rank {given.ndim}: {list(given.shape)}"
    if any(size not in (-1, actual) for size, actual in zip(shape, given.shape)):
        return f"must have shape {list(shape)}, but has {list(given.shape)}"
    try:
        given.untyped_storage()
    except NotImplementedError:
        return "has no memory of its own, as inside vmap"
    if given.numel() and not given.is_meta and not given.data_ptr():
        return "has elements but no memory"
    return None


def check_inputs(graph: Graph, inputs: Sequence[Any]) -> torch.device | None:
    """Gives the fusion's own device, if any tensor is on it."""
    first: int | None = None
    stand_ins = all(x.is_meta for x in inputs if isinstance(x, torch.Tensor))
    for number, (spec, given) in enumerate(zip(graph.inputs, inputs)):
        dtype = graph.nodes[spec.node].dtype
        if spec.shape is None:
            wanted, types = _SCALARS[dtype]
            if type(given) not in types:
                raise _wrong(graph, number, f"must be {wanted}, but is {type(given).__name__}")
            continue
        problem = _tensor_problem(given, dtype, spec.shape)
        device = graph.nodes[spec.node].device
        if not problem and device is None:
            first = number if first is None else first
            if given.device != inputs[first].device:
                other = f"input {first} (`{graph.inputs[first].name}`)"
                problem = f"is on device {given.device}, but {other} is on {inputs[first].device}"
        elif not problem and not stand_ins and device not in (OPAQUE, given.device):
            problem = f"must be on device {device}, but is on {given.device}"
        if problem:
            raise _wrong(graph, number, problem)
    for write in graph.writes:
        given = inputs[write.input]
        if given.requires_grad and torch.is_grad_enabled():
            raise _wrong(graph, write.input, "is written in place, but requires grad")
        if given.is_inference() and not torch.is_inference_mode_enabled():
            problem = "is an inference tensor, and is written in place outside inference mode"
            raise _wrong(graph, write.input, problem)
        if given.numel() and any(n > 1 and not s for n, s in zip(given.shape, given.stride())):
            raise _wrong(graph, write.input, "is written in place, but its elements share memory")
    return None if first is None else inputs[first].device


def bind_scalar(walk: Walk, number: int) -> Number:
    spec = walk.dynamic.inputs[number]
    dtype, given = walk.dynamic.nodes[spec.node].dtype, walk.inputs[number]
    value = float(given) if dtype is torch.float64 else given
    return Number(walk.symbols.define(Definition("scalar", (), number), value, spec.name), dtype)


def _measure(walk: Walk, what: str, number: int, axis: int, value: int) -> Poly:
    name = f"{walk.dynamic.inputs[number].name}.{what}({axis})"
    symbol = walk.symbols.define(Definition(what, (), (number, axis)), value, name)
    walk.symbols.facts.narrow(symbol, 0, 2**63 - 1)
    return symbol


def _decide_empty_axes(walk: Walk, given: torch.Tensor, sizes: Sequence[Poly]) -> Shape:
    """An empty tensor is contiguous, and overlaps nothing that is written."""
    if walk.leaves_open(Kind.EMPTY) and given.is_contiguous() and not walk.dynamic.writes:
        return tuple(walk.open_extent(Kind.EMPTY, axis, n) for axis, n in enumerate(sizes))
    empty = [axis for axis, actual in enumerate(given.shape) if not actual]
    condition = [eq(n, 0) if axis in empty else ge(n, 1) for axis, n in enumerate(sizes)]
    walk.record(Kind.EMPTY, None, f"empty on axes {empty}" if empty else "not empty", condition)
    return walk.resolved(sizes)


def bind_tensor(walk: Walk, number: int) -> Tensor:
    spec, given = walk.dynamic.inputs[number], walk.inputs[number]
    sizes = [
        _measure(walk, "size", number, axis, actual) if size < 0 else Poly.of(size)
        for axis, (size, actual) in enumerate(zip(spec.shape or (), given.shape))
    ]
    shape = _decide_empty_axes(walk, given, sizes)
    order = row_major(len(shape))
    strides = dense(shape, order, walk.symbols).strides
    if ZERO not in shape and any(extent != ONE for extent in shape):
        name = f"{spec.name}.is_contiguous()"
        flag = walk.symbols.define(
            Definition("contiguous", (), number), given.is_contiguous(), name
        )
        if given.is_contiguous():
            walk.record(Kind.LAYOUT, None, "contiguous", [ne(flag, 0)])
        else:
            order, strides = _decide_strides(walk, number, shape, eq(flag, 0))
    tensor = walk.fresh("input", (), given.dtype, shape, order, Given(number), strides)
    return tensor._replace(layout=Layout(walk.resolved(strides)))


def _decide_strides(walk: Walk, number: int, shape: Shape, strided: Clause) -> tuple[Order, Shape]:
    """Decides which axes are broadcast, how the others are ordered, and where they leave gaps."""
    given = walk.inputs[number]
    actual = given.stride()
    strides = [_measure(walk, "stride", number, axis, step) for axis, step in enumerate(actual)]
    units = [axis for axis, size in enumerate(given.shape) if size == 1]
    spread = [axis for axis, step in enumerate(actual) if not step and axis not in units]
    moving = [axis for axis in range(len(shape)) if axis not in units and axis not in spread]
    moving.sort(key=lambda axis: -actual[axis])
    condition = [strided, *(eq(n, 1) if a in units else ge(n, 2) for a, n in enumerate(shape))]
    condition += [eq(strides[axis], 0) for axis in spread]
    gaps = []
    packed, inner = ONE, None
    for axis in reversed(moving):
        stride = strides[axis]
        if walk.holds([eq(stride, packed)]):
            condition.append(eq(stride, packed))
        else:
            gaps.append(axis)
            outside = (
                ge(stride, 1)
                if inner is None
                else (ge if axis < inner else gt)(stride, strides[inner])
            )
            condition += [ne(stride, packed), outside, ge(stride, 1)]
        packed, inner = stride * shape[axis], axis
    notes = {"in order": moving, "gaps on": gaps[::-1], "broadcast on": spread, "size 1 on": units}
    outcome = ", ".join(f"{what} {axes}" for what, axes in notes.items() if axes)
    walk.record(Kind.LAYOUT, None, f"strided, {outcome}", condition)
    known = tuple(ONE if axis in units else stride for axis, stride in enumerate(strides))
    return complete_order(moving, len(shape)), known


def decide_overlap(walk: Walk, tensors: dict[int, Tensor]) -> frozenset[int]:
    """Which of these inputs, by number, share memory with one that is written."""
    numbers = tuple(number for number, tensor in tensors.items() if not tensor.is_empty)
    targets = {write.input for write in walk.dynamic.writes}
    written = sum(1 << position for position, number in enumerate(numbers) if number in targets)
    if not written or len(numbers) < 2:
        return frozenset()
    spans, starts = [], []
    for number in numbers:
        tensor, given = walk.current(tensors[number]), walk.inputs[number]
        reaches = (stride * (n - 1) for n, stride in zip(tensor.shape, walk.layout(tensor).strides))
        spans.append((sum(reaches, ZERO) + 1) * tensor.dtype.itemsize)
        starts.append(address_space(given) + given.data_ptr())
    found = overlapping(starts, walk.sizes(spans), written)
    definition = Definition("overlap", tuple(spans), (numbers, written))
    symbol = walk.symbols.define(definition, found, "overlapping inputs")
    shared = [number for position, number in enumerate(numbers) if found >> position & 1]
    names = " and ".join(walk.dynamic.inputs[number].name for number in shared)
    walk.position = walk.dynamic.inputs[min(targets)].node
    walk.record(Kind.OVERLAP, None, f"{names} overlap" if shared else "none", [eq(symbol, found)])
    return frozenset(shared)
