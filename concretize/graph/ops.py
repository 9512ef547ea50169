"""The op table: each op's operands and attributes, and the type and rank that it gives.

A rule raises `Invalid` for operands that no input sizes could make right. Axes in attributes are
already non-negative. "Sizes" and "bounds" are integer scalar operands; a bound may be `None`.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from concretize.errors import DefinitionError, IndexTypeError
from concretize.graph import attributes
from concretize.graph.calls import Call
from concretize.graph.ir import (
    DTYPES,
    HALVES,
    OPAQUE,
    Device,
    Graph,
    Node,
    device_name,
    dtype_name,
    kind_of,
)
from concretize.graph.pointwise import POINTWISE, Promotion
from concretize.symbolic.operations import SCALAR_OPS

Typed = tuple[torch.dtype, int | None]
Rule = Callable[..., Typed]
"""Takes the op's name and operands, then its attributes."""
Operands = Sequence[Node]

NUMBER_TYPES = {"b": torch.bool, "i": torch.int64, "f": torch.float64}
_KIND_NAMES = {"b": "bool", "i": "integer", "f": "floating-point"}


class Invalid(Exception):
    """The builder adds the op's name and the user's line."""

    error = DefinitionError


class _InvalidIndex(Invalid):
    error = IndexTypeError


class Op(NamedTuple):
    family: str
    """Ops of one family share a rule in each later stage."""
    infer: Rule
    attributes: Callable[..., tuple[object, ...]]
    """The named tuple whose fields are the rule's last parameters."""


OPS: dict[str, Op] = {}


def _op(
    family: str, named: Callable[..., tuple[object, ...]], *names: str
) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        OPS.update(dict.fromkeys(names or (family,), Op(family, rule, named)))
        return rule

    return register


def _need(condition: object, message: str) -> None:
    if not condition:
        raise Invalid(message)


def _rank(node: Node, kinds: str = "bif") -> int:
    if node.rank is None:
        raise Invalid("expected a tensor, but got a scalar")
    if node.dtype not in DTYPES or kind_of(node.dtype) not in kinds:
        wanted = " or ".join(_KIND_NAMES[kind] for kind in kinds)
        raise Invalid(f"expected a {wanted} tensor, but got {dtype_name(node.dtype)}")
    return node.rank


def _is_none(node: Node) -> bool:
    return node.op == "constant" and node.attrs.value is None


def _number(node: Node) -> None:
    _need(node.rank is None and node.op != "call", "expected a scalar, but got a tensor")
    _need(not _is_none(node), "expected a number, but got None")


def _integers(nodes: Operands, what: str, optional: bool = False) -> int:
    for node in nodes:
        if not (optional and _is_none(node)):
            _number(node)
            _need(node.dtype is not torch.float64, f"{what} must be integers, but one is a float")
    return len(nodes)


def _axes(axes: Iterable[int], rank: int) -> None:
    listed = list(axes)
    if not all(type(axis) is int and 0 <= axis < rank for axis in listed):
        raise Invalid(f"axes {listed} do not suit a tensor of rank {rank}")
    _need(len(set(listed)) == len(listed), "an axis is named twice")


def _order(order: tuple[int, ...], rank: int) -> None:
    _axes(order, rank)
    _need(len(order) == rank, f"expected {rank} axes, but got {len(order)}")


def _dtype(dtype: torch.dtype) -> torch.dtype:
    _need(dtype in DTYPES, f"{dtype} is not supported")
    return dtype


def _same_type(a: Node, b: Node) -> None:
    _need(a.dtype is b.dtype, f"{dtype_name(a.dtype)} and {dtype_name(b.dtype)} must be one type")


@_op("input", attributes.Declared)
def _input(name: str, args: Operands, dtype: torch.dtype, rank: int | None) -> Typed:
    _need(isinstance(dtype, torch.dtype) and not args, f"{dtype!r} is not a dtype")
    return (NUMBER_TYPES[kind_of(_dtype(dtype))], None) if rank is None else (dtype, rank)


@_op("constant", attributes.Constant)
def _constant(name: str, args: Operands, value: bool | int | float | None) -> Typed:
    kinds = {bool: "b", int: "i", float: "f", type(None): "i"}
    _need(type(value) in kinds and not args, f"{value!r} is not a bool, an int or a float")
    return NUMBER_TYPES[kinds[type(value)]], None


@_op("size", attributes.OnAxis)
def _size(name: str, args: Operands, axis: int) -> Typed:
    (x,) = args
    _axes([axis], x.rank or 0)
    return torch.int64, None


@_op("scalar", attributes.Arithmetic)
def _scalar(name: str, args: Operands, function: str) -> Typed:
    _need(function in SCALAR_OPS, f"{function} needs a tensor, but got only scalars")
    row = SCALAR_OPS[function]
    _need(len(args) == row.arity, f"{function} takes {row.arity} operands")
    for arg in args:
        _number(arg)
    if function.startswith("bitwise"):
        _integers(args, "the operands")
    floats = any(arg.dtype is torch.float64 for arg in args)
    return NUMBER_TYPES[row.kind or ("f" if floats else "i")], None


@_op("require", attributes.Requirement)
def _require(name: str, args: Operands, message: str) -> Typed:
    """(condition): the call fails with `message` unless the scalar is true."""
    (condition,) = args
    _integers([condition], "conditions")
    return torch.bool, None


@_op("pointwise", attributes.OfType, *POINTWISE)
def _pointwise(name: str, args: Operands, dtype: torch.dtype) -> Typed:
    """`dtype` is the type to which the operands are converted."""
    row = POINTWISE[name]
    _need(len(args) == row.arity, f"expected {row.arity} operands, but got {len(args)}")
    for arg in args:
        if arg.rank is None:
            _number(arg)
    ranks = [_rank(arg) for arg in args if arg.rank is not None]
    _need(kind_of(_dtype(dtype)) in row.accepts, f"it does not take {dtype_name(dtype)} operands")
    if name == "where":
        _need(args[0].dtype is torch.bool, "the condition must be bool")
    if name == "threefry":
        _need(dtype is torch.int32, "it takes int32")
    if name == "sub":
        _need(all(arg.dtype is not torch.bool for arg in args), "it does not take bool operands")
    return torch.bool if row.promotion is Promotion.TO_BOOL else dtype, max(ranks, default=0)


@_op("cast", attributes.OfType)
def _cast(name: str, args: Operands, dtype: torch.dtype) -> Typed:
    (x,) = args
    return _dtype(dtype), _rank(x)


@_op("set", attributes.Arrangement)
def _set(name: str, args: Operands, order: tuple[int, ...] | None, always: bool) -> Typed:
    """A copy whose axes lie in memory in `order`, outermost first, or else as the operand's do.
    Unless `always`, an operand that is already dense in that order is not copied."""
    (x,) = args
    if order is not None:
        _order(order, _rank(x))
    return x.dtype, _rank(x)


@_op("blank", attributes.Nothing)
def _blank(name: str, args: Operands) -> Typed:
    """A tensor that lies as a copy of its operand would, and holds anything."""
    (x,) = args
    return x.dtype, _rank(x)


@_op("full", attributes.OfType)
def _full(name: str, args: Operands, dtype: torch.dtype) -> Typed:
    """(value, *sizes)"""
    _number(args[0])
    return _dtype(dtype), _integers(args[1:], "sizes")


@_op("iota", attributes.OfType)
def _iota(name: str, args: Operands, dtype: torch.dtype) -> Typed:
    length, start, step = args
    _integers([length], "lengths")
    _number(start)
    _number(step)
    _need(dtype is not torch.bool, "it cannot count in bool")
    return _dtype(dtype), 1


def _bounds(x: Node, bounds: Operands, axes: tuple[int, ...]) -> None:
    _axes(axes, _rank(x))
    count = _integers(bounds, "bounds", optional=True)
    _need(count == 3 * len(axes), "each axis needs a start, a stop and a step")


@_op("slice", attributes.OnAxes)
def _slice(name: str, args: Operands, axes: tuple[int, ...]) -> Typed:
    """(x, start, stop, step, start, ...), with three bounds for each of `axes`."""
    _bounds(args[0], args[1:], axes)
    return args[0].dtype, args[0].rank


@_op("select", attributes.OnAxis)
def _select(name: str, args: Operands, axis: int) -> Typed:
    x, position = args
    _axes([axis], _rank(x))
    _integers([position], "indices")
    return x.dtype, _rank(x) - 1


@_op("reshape", attributes.Nothing)
def _reshape(name: str, args: Operands) -> Typed:
    """(x, *sizes)"""
    _rank(args[0])
    return args[0].dtype, _integers(args[1:], "sizes")


@_op("expand", attributes.Nothing)
def _expand(name: str, args: Operands) -> Typed:
    """(x, *sizes)"""
    rank = _integers(args[1:], "sizes")
    _need(rank >= _rank(args[0]), f"{rank} sizes are too few for rank {args[0].rank}")
    return args[0].dtype, rank


@_op("permute", attributes.Permutation)
def _permute(name: str, args: Operands, order: tuple[int, ...]) -> Typed:
    (x,) = args
    _order(order, _rank(x))
    return x.dtype, x.rank


@_op("squeeze", attributes.OnAxes)
def _squeeze(name: str, args: Operands, axes: tuple[int, ...]) -> Typed:
    (x,) = args
    _axes(axes, _rank(x))
    return x.dtype, _rank(x) - len(axes)


@_op("unsqueeze", attributes.OnAxes)
def _unsqueeze(name: str, args: Operands, axes: tuple[int, ...]) -> Typed:
    """`axes` are positions in the result."""
    (x,) = args
    _axes(axes, _rank(x) + len(axes))
    return x.dtype, _rank(x) + len(axes)


@_op("pad", attributes.Nothing)
def _pad(name: str, args: Operands) -> Typed:
    """(x, value, *widths), with the widths in `F.pad`'s order."""
    x, value, *widths = args
    _number(value)
    _need(_integers(widths, "widths") % 2 == 0, "widths come in pairs")
    _need(len(widths) <= 2 * _rank(x), f"{len(widths)} widths are too many for rank {x.rank}")
    return x.dtype, x.rank


@_op("window", attributes.Windowed)
def _window(name: str, args: Operands, axis: int, edge: str, repeats: int) -> Typed:
    """(x, fill, length, start, step, taps, dilation[, shifts]): `length` windows along `axis`.

    Tap `t` of window `i` is at `start + shifts[i] + i * step // repeats + t * dilation`, where a
    negative shift counts as 0. The taps lie along a new last axis, unless `taps` is None, which
    means one. Beyond the axis, a "constant" `edge` gives `fill`; "reflect", "replicate" and
    "circular" are as in `F.pad`; and "inside" requires that no tap is there.
    """
    x, fill, length, start, step, taps, dilation, *shifts = args
    _axes([axis], _rank(x))
    _number(fill)
    _integers([length, start, step, dilation], "a window's numbers")
    _integers([taps], "taps", optional=True)
    bounded = () if shifts else ("inside", "reflect", "circular")
    _need(edge in ("constant", "replicate", *bounded), f"the edge cannot be {edge!r}")
    _need(repeats == 1 or (repeats > 1 and edge == "inside"), "it repeats only inside the axis")
    _need([_positions(shift) for shift in shifts] in ([], [1]), "the shifts must be one vector")
    return x.dtype, _rank(x) + (not _is_none(taps))


@_op("cat", attributes.OnAxis)
def _cat(name: str, args: Operands, axis: int) -> Typed:
    """As in eager, an operand of rank 1 may join those of a higher rank if it is empty."""
    _need(args, "it needs at least one tensor")
    rank = max(_rank(arg) for arg in args)
    _need(all(arg.rank in (rank, 1) for arg in args), "the tensors must have one rank")
    _axes([axis], rank)
    dtype = args[0].dtype
    for arg in args:
        dtype = torch.promote_types(dtype, arg.dtype)
    return dtype, rank


def _widened(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype.is_floating_point else torch.int64


def _truth(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype is torch.uint8 else torch.bool


class ReductionRule(NamedTuple):
    accepts: str
    result: Callable[[torch.dtype], torch.dtype]
    of_nothing: bool | int | float | None
    """The result over no elements, or None where that is an error."""


REDUCTIONS = {
    "sum": ReductionRule("bif", _widened, 0),
    "prod": ReductionRule("bif", _widened, 1),
    "amax": ReductionRule("bif", lambda dtype: dtype, None),
    "amin": ReductionRule("bif", lambda dtype: dtype, None),
    "mean": ReductionRule("f", lambda dtype: dtype, float("nan")),
    "var": ReductionRule("f", lambda dtype: dtype, float("nan")),
    "std": ReductionRule("f", lambda dtype: dtype, float("nan")),
    "argmax": ReductionRule("if", lambda dtype: torch.int64, None),
    "argmin": ReductionRule("if", lambda dtype: torch.int64, None),
    "any": ReductionRule("bif", _truth, False),
    "all": ReductionRule("bif", _truth, True),
}


@_op("reduction", attributes.Reduced, *REDUCTIONS)
def _reduction(name: str, args: Operands, axes: tuple[int, ...], keepdim: bool) -> Typed:
    """(x), or for `var` and `std` (x, correction). `argmax` counts in row-major order."""
    row = REDUCTIONS[name]
    _need(len(args) == 1 + (name in ("var", "std")), "wrong number of operands")
    for correction in args[1:]:
        _number(correction)
    rank = _rank(args[0], row.accepts)
    _axes(axes, rank)
    return row.result(args[0].dtype), rank if keepdim else rank - len(axes)


SCANS = {"cumsum": "sum", "cumprod": "prod", "cummax": "amax", "cummin": "amin"}
SCANS["logcumsumexp"] = "logsumexp"
"""Each with the reduction that it runs. `cummax` and `cummin` give the values alone."""


@_op("along", attributes.OnAxes, "softmax", "log_softmax", *SCANS)
def _along(name: str, args: Operands, axes: tuple[int, ...]) -> Typed:
    (x,) = args
    rule = REDUCTIONS.get(SCANS.get(name, ""), REDUCTIONS["mean"])
    _axes(axes, _rank(x, rule.accepts))
    _need(name not in SCANS or len(axes) <= 1, "it takes one axis")
    return rule.result(x.dtype), x.rank


@_op("matmul", attributes.Nothing)
def _matmul(name: str, args: Operands) -> Typed:
    """(a, b), or (a, b, bias) for two matrices."""
    a, b, *bias = args
    left, right = _rank(a, "if"), _rank(b, "if")
    _need(left and right, "both operands need at least one axis")
    for other in args[1:]:
        _same_type(a, other)
    for term in bias:
        _need(left == right == 2 and _rank(term) <= 2 and len(bias) == 1, "a bias needs matrices")
    return a.dtype, max(left, right, 2) - (left == 1) - (right == 1)


def _positions(index: Node) -> int:
    if index.dtype not in (torch.int64, torch.int32):
        raise _InvalidIndex("an index tensor must be int64 or int32")
    return _rank(index)


def _indexed_rank(x: Node, indices: Operands, axes: tuple[int, ...]) -> int:
    _axes(axes, _rank(x))
    _need(axes and list(axes) == sorted(axes), "the indexed axes must ascend")
    _need(len(indices) == len(axes), "each indexed axis needs one index tensor")
    return _rank(x) - len(axes) + max(_positions(index) for index in indices)


@_op("index", attributes.Index)
def _index(name: str, args: Operands, axes: tuple[int, ...], wraps: bool) -> Typed:
    """(x, *indices): `x[indices]`, or where negative indices do not wrap, `index_select`."""
    return args[0].dtype, _indexed_rank(args[0], args[1:], axes)


@_op("index_put", attributes.IndexPut)
def _index_put(
    name: str, args: Operands, axes: tuple[int, ...], wraps: bool, accumulate: bool
) -> Typed:
    """(x, values, *indices)"""
    x, values, *indices = args
    _indexed_rank(x, indices, axes)
    _rank(values)
    _same_type(x, values)
    return x.dtype, x.rank


@_op("gather", attributes.OnAxis)
def _gather(name: str, args: Operands, axis: int) -> Typed:
    x, index = args
    _axes([axis], _rank(x))
    _need(_positions(index) == x.rank, "the index must have the tensor's rank")
    return x.dtype, x.rank


@_op("scatter", attributes.Scatter)
def _scatter(name: str, args: Operands, axis: int, accumulate: bool) -> Typed:
    x, values, index = args
    _need(_rank(values) == x.rank, "the values must have the tensor's rank")
    _same_type(x, values)
    return _gather(name, [x, index], axis)


@_op("scatter", attributes.ScatterReduce, "scatter_reduce")
def _scatter_reduce(name: str, args: Operands, axis: int, kind: str) -> Typed:
    """(x, values, index)"""
    _need(kind in ("prod", "amax", "amin"), f"it cannot take the {kind!r}")
    _need(args[0].dtype.itemsize >= 4, "it does not compute in narrow types")
    return _scatter(name, args, axis, True)


@_op("slice_scatter", attributes.OnAxes)
def _slice_scatter(name: str, args: Operands, axes: tuple[int, ...]) -> Typed:
    """(x, values, start, stop, step, ...). The values broadcast to the slice."""
    x, values, *bounds = args
    _bounds(x, bounds, axes)
    _rank(values)
    _same_type(x, values)
    return x.dtype, x.rank


@_op("ragged_reduce", attributes.Ragged)
def _ragged_reduce(name: str, args: Operands, kind: str) -> Typed:
    """(x, starts, stops): reduces each range of the axis of `x` that is the last of `starts`."""
    x, starts, stops = args
    _need(kind in ("sum", "prod", "amax", "amin"), f"{kind!r} is no reduction")
    _need(1 <= _positions(starts) == _positions(stops) <= _rank(x, "f"), "the ranks do not fit")
    _need(x.dtype not in HALVES, "it does not compute in half types")
    return x.dtype, x.rank


@_op("ragged_number", attributes.Nothing)
def _ragged_number(name: str, args: Operands) -> Typed:
    """(starts, stops, size): for each position, the number of its range. The ranges cover all."""
    starts, stops, size = args
    _need(_positions(starts) == _positions(stops) == _integers([size], "sizes"), "expected vectors")
    return torch.int64, 1


@_op("compact", attributes.Nothing)
def _compact(name: str, args: Operands) -> Typed:
    """(mask, count): the positions at which a vector is true, of which there are `count`."""
    mask, count = args
    _need(_rank(mask, "b") == _integers([count], "counts"), "expected a vector")
    return torch.int64, 1


@_op("aliased", attributes.Aliased)
def _aliased(name: str, args: Operands, axes: tuple[int, ...], also: int | None) -> Typed:
    """(values, x, *steps, *starts): `values`, which a front end knows to lie in `x`'s memory.

    Axis `i` runs along `axes[i]` of `x`, by `steps[i]`, and the last runs along `also` too.
    `starts` is its first element's index in `x`. Without those numbers, it lies where `x` does.
    """
    values, x, *numbers = args
    _need(values.rank == len(axes) and x.rank is not None, "each axis needs one to run along")
    for axis in (*axes, *(() if also is None else (also,))):
        _axes([axis], x.rank or 0)
    _need(axes or also is None, "there is no last axis")
    _need(_integers(numbers, "steps") in (0, len(axes) + (x.rank or 0)), "a step is missing")
    _need(x.rank or values.dtype.itemsize == x.dtype.itemsize, "rank 0 cannot change its size")
    return values.dtype, values.rank


@_op("transfer", attributes.Transfer)
def _transfer(name: str, args: Operands, non_blocking: bool) -> Typed:
    """A copy on another device. A CPU tensor of rank 0 travels as a kernel's argument."""
    (x,) = args
    _need(x.rank is not None, "expected a tensor, but got a scalar")
    return x.dtype, x.rank


@_op("call", attributes.Called)
def _call(name: str, args: Operands, call: Call) -> Typed:
    _need(isinstance(call, Call), "expected a Call")
    return torch.bool, None


@_op("result", attributes.Result)
def _result(
    name: str, args: Operands, position: int, dtype: torch.dtype, order: tuple[int, ...]
) -> Typed:
    """(call, *sizes): a tensor that a call returns. It is copied unless dense in `order`."""
    _need(args[0].op == "call", "expected a call")
    _order(order, _integers(args[1:], "sizes"))
    return dtype, len(order)


@_op("unsized", attributes.Unsized)
def _unsized(name: str, args: Operands, position: int, dtype: torch.dtype, rank: int) -> Typed:
    """(call): a tensor that a call returns, whose sizes are known only once that has run."""
    (call,) = args
    _need(call.op == "call" and position >= 0 and rank >= 0, "expected a call")
    return dtype, rank


@_op("item", attributes.Item)
def _item(name: str, args: Operands, position: int, elements: int) -> Typed:
    """(x): one of its `elements`, counted in row-major order, as a number. See `parts.py`."""
    (x,) = args
    _need(0 <= position < elements and (_rank(x) or elements == 1), "there is no such element")
    return NUMBER_TYPES[kind_of(x.dtype)], None


def infer(name: str, args: Operands, attrs: tuple[object, ...]) -> Typed:
    _need(name in OPS, "there is no such op")
    return OPS[name].infer(name, args, *attrs)


PLACED = frozenset(("input", "full", "iota", "transfer", "result", "unsized"))
"""The ops that are told their device. Any other tensor lies where its operands do."""


def infer_device(name: str, args: Operands, placed: Device) -> Device:
    """Of an op that gives a tensor."""
    found = list(dict.fromkeys(arg.device for arg in args if arg.rank is not None))
    _need(OPAQUE not in found, "only a library call can read this tensor")
    if name in PLACED:
        _need(placed is not OPAQUE or name in ("input", "result"), "its device must be known")
        return placed
    if len(found) > 1:
        listed = " and ".join(map(device_name, found))
        raise Invalid(f"its tensors must be on one device, but are on {listed}")
    return found[0] if found else placed


def with_named_attributes(graph: Graph) -> Graph:
    """Format 1 pickled a node's attributes as a plain tuple."""
    nodes = tuple(n._replace(attrs=OPS[n.op].attributes(*n.attrs)) for n in graph.nodes)
    return replace(graph, nodes=nodes)
