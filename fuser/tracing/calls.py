"""Ops with no lowering stay inside the fusion, as calls to ATen.

The graph needs the sizes of their results. A few rules give them symbolically. For any other op,
each call finds them on meta tensors, and passes them to the fusion as extra inputs.
"""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import torch

from concretize.graph.calls import PythonCall
from concretize.graph.ir import OPAQUE, Device
from concretize.graph.ops import OPS
from concretize.symbolic.overlap import overlaps_itself
from fuser.aten.corrections import SHAPE_RULES
from fuser.aten.devices import Devices, opaque_results
from fuser.aten.matrices import is_library_call
from fuser.builder.ops import Ops
from fuser.builder.values import GraphValue, Tensor
from fuser.service.service import SERVICE
from fuser.tracing import private
from fuser.tracing.layouts import (
    CHANNELS_LAST,
    REMEMBERED_SHAPES,
    Layouts,
    channels_last,
    has_channels_inside,
)
from fuser.tracing.private import OpOverload, pytree
from fuser.tracing.sizes import Shape, Sizes

_LIKE_FIRST_OPERAND = (
    *("sort", "cumprod", "cummax", "cummin", "logcumsumexp", "native_dropout", "bernoulli"),
    *("rand_like", "randn_like", "randint_like", "masked_scatter", "scatter_reduce"),
)
_KEEP_TYPE = ("scaled_dot_product_attention", "convolution", "bernoulli_")
_SHAPED_BY_SIZE = ("rand", "randn", "randint")


def is_random(op: OpOverload) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


class Results(NamedTuple):
    returned: Any
    """As the op returns them, with values of the graph for its tensors and symbolic sizes."""
    written: list[Tensor]
    """The new value of each tensor that the op changes."""


class _Invocation:
    """An op with its fixed arguments. It holds nothing of the trace."""

    def __init__(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        leaves, self._structure = pytree.tree_flatten((tuple(args), kwargs))
        self._op, self._schema = op, private.schema_of(op)
        self._slots = [slot for slot, leaf in enumerate(leaves) if isinstance(leaf, GraphValue)]
        self._leaves = [None if isinstance(leaf, GraphValue) else leaf for leaf in leaves]
        self.first_format = torch.contiguous_format
        """How the first operand is laid out for the op."""
        self._takes_strides = is_library_call(op) or is_random(op)
        self._is_attention = "attention" in op.name() and not self._schema.composite

    def _laid_out(self, x: Any, form: torch.memory_format) -> Any:
        """A composite op takes a traced tensor for contiguous, and so leaves out the copy that
        its kernel counts on. The order of random numbers follows the real layout."""
        if not isinstance(x, torch.Tensor):
            return x
        gapped = self._is_attention and x.ndim == 4 and x.stride(3) > 1
        as_given = self._takes_strides and not (gapped or x.is_meta)
        return x if as_given else x.contiguous(memory_format=form)

    def _cloned(self, strides: Sequence[int], x: torch.Tensor) -> torch.Tensor:
        """A random kernel draws in another way for a tensor with gaps."""
        strides = strides or x.stride()
        if not is_random(self._op) or overlaps_itself(x.shape, strides):
            return x.clone()
        return x.new_empty_strided(x.shape, strides).copy_(x)

    def run(self, operands: Sequence[Any], meta: bool = False) -> tuple[Any, list[torch.Tensor]]:
        """What the op returns, and what it writes. It is given copies to write to. Any operands
        past the op's own are the strides of that copy."""
        leaves = list(self._leaves)
        for slot, operand in zip(self._slots, operands):
            form = torch.contiguous_format if slot else self.first_format
            leaves[slot] = self._laid_out(operand, form)
        positional, keywords = pytree.tree_unflatten(leaves, self._structure)
        named = dict(zip(self._schema.names, positional), **keywords)
        if meta and "device" in self._schema.names:
            named["device"] = torch.device("meta")
        if meta and "generator" in named:
            named["generator"] = None
        if self._is_attention and not meta and named.get("attn_bias") is not None:
            named["attn_bias"] = _aligned(named["attn_bias"], self._op)
        written, cloned = [], partial(self._cloned, operands[len(self._slots) :])
        for name in self._schema.written:
            named[name] = pytree.tree_map_only(torch.Tensor, cloned, named.get(name))
            written += [x for x in pytree.tree_leaves(named[name]) if x is not None]
        arguments = [named.pop(name) for name in self._schema.names[: len(positional)]]
        op = SHAPE_RULES.get(self._op, self._op) if meta else self._op
        return op(*arguments, **named), written

    def __call__(self, *operands: Any) -> list[Any]:
        return pytree.tree_leaves(self.run(operands))


def _aligned(bias: torch.Tensor, op: OpOverload) -> torch.Tensor:
    """The memory-efficient kernel needs rows that start on multiples of 8. Torch pads a mask that
    lacks them, but cannot see the strides of a traced one."""
    rows = zip(bias.shape[:-1], bias.stride())
    fits = bias.stride(-1) == 1 and not any(size > 1 and stride % 8 for size, stride in rows)
    if fits or "efficient" not in op.name():
        return bias
    distinct = bias[tuple(slice(None if stride else 1) for stride in bias.stride()[:-1])]
    *leading, length = distinct.shape
    padded = bias.new_zeros(*leading, -(-length // 8) * 8)
    return padded[..., :length].copy_(distinct).expand(bias.shape)


def _on_meta(invocation: _Invocation, dtypes: Sequence[torch.dtype | None]) -> Callable[..., Any]:
    def run(*operands: Any) -> Any:
        tensors = [
            given if dtype is None else torch.empty(given, dtype=dtype, device="meta")
            for dtype, given in zip(dtypes, operands)
        ]
        return invocation.run(tensors, meta=True)

    return run


def _measurer(run: Callable[..., Any]) -> Callable[..., Any]:
    @lru_cache(REMEMBERED_SHAPES, typed=True)
    def measure(*operands: Any) -> tuple[Any, ...]:
        """Each result's shape, or itself if it is no tensor. Last come their ranks."""
        leaves = pytree.tree_leaves(run(*operands))
        shapes = (x.shape if isinstance(x, torch.Tensor) else x for x in leaves)
        return (*shapes, tuple(getattr(x, "ndim", None) for x in leaves))

    return measure


def _is_channels_last(x: Any) -> bool:
    return getattr(x, "ndim", None) in CHANNELS_LAST and has_channels_inside(x.stride())


def _guessed_order(query: Tensor) -> Sequence[int]:
    """Attention lays its result out as its query. A wrong guess costs a copy."""
    nodes, node = query.owner.nodes, query.node
    while OPS[node.op].family in ("pointwise", "cast", "slice"):
        operands = [nodes[arg] for arg in node.args if nodes[arg].rank == node.rank]
        if not operands:
            break
        node = operands[0]
    axes = range(query.ndim)
    return [node.attrs[0].index(axis) for axis in axes] if node.op == "permute" else axes


class Calls(Devices):
    def __init__(self, ops: Ops, sizes: Sizes, layouts: Layouts, device: torch.device) -> None:
        super().__init__(ops, device)
        self._sizes, self._terms, self._layouts = sizes, sizes.terms, layouts
        self._constants: dict[int, torch.Tensor] = {}
        self.seeds: set[int] = set()
        """The default generator's seed at each random op."""

    def constant(self, tensor: torch.Tensor) -> Tensor:
        """A tensor that the function makes from Python data."""
        if not tensor.ndim and not tensor.is_complex():
            with self._ops.recorder.on(self.in_graph(tensor.device)):
                return self._ops.full([], tensor.item(), tensor.dtype)
        return self._kept(tensor.clone(), tensor.device)

    def _kept(self, tensor: torch.Tensor, device: torch.device) -> Tensor:
        placed = cache(lambda: tensor.to(device))
        call = self._ops.recorder.scalar(
            "call", [], PythonCall("constant", lambda: [placed().clone()])
        )
        with private.untraced():
            value = self._result(call, 0, tensor, tensor.shape, self.in_graph(device))
        self._constants[value.position] = tensor
        return value

    def moved(self, x: Tensor, device: torch.device, non_blocking: bool = False) -> Tensor:
        """A constant is sent once, since each copy would wait for the GPU."""
        nodes, position = self._ops.recorder.nodes, x.position
        while nodes[position].op == "slice" and len(nodes[position].args) == 1:  # an alias
            (position,) = nodes[position].args
        if position in self._constants and self.of(x) != device:
            return self._kept(self._constants[position], device)
        return super().moved(x, device, non_blocking)

    def _result(
        self,
        call: GraphValue,
        position: int,
        like: torch.Tensor,
        sizes: Sequence[Any],
        device: Device,
    ) -> Tensor:
        order = tuple(range(like.ndim))
        if all(size > 1 for size in like.shape):  # otherwise the strides do not tell
            order = tuple(sorted(order, key=like.stride().__getitem__, reverse=True))
        elif _is_channels_last(like):
            order = channels_last(like.ndim)
        with self._ops.recorder.on(device):
            return self._ops.recorder.tensor("result", [call, *sizes], position, like.dtype, order)

    def add(
        self,
        op: OpOverload,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        device: torch.device,
        strides: Sequence[Any] = (),
    ) -> Results:
        """`strides`, if given, are those that the tensor which the op writes has in eager."""
        ops, name = self._ops, private.name_of(op)
        if {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(op.tags):
            raise ops.recorder.refuse(
                f"jit cannot trace {op}: what it gives to Python, or the shape of its result, "
                "depends on a tensor's data. Use `torch.where`, or compute it outside the function"
            )
        operands = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, GraphValue)]
        named = {"device": device} if kwargs.get("device") else {}  # "cuda" may mean another later
        invocation = _Invocation(op, args, kwargs | named)
        shape = self._by_rule(op, args, kwargs)
        if shape is not None and name in _KEEP_TYPE:  # torch's meta kernels import Dynamo
            order = self._order_by_rule(name, args, len(shape))
            like = torch.empty_permuted([2] * len(shape), [*order], dtype=args[0].dtype)
            example: Any = (like, [like] if private.schema_of(op).written else [])
            shapes: list[Any] = [shape, shape]
        else:
            if args and isinstance(args[0], Tensor) and self._layouts.is_channels_last(args[0]):
                invocation.first_format = CHANNELS_LAST[args[0].ndim]
            example, shapes = self._from_meta(op, invocation, operands, shape)
        leaves, structure = pytree.tree_flatten(example)
        if is_random(op):
            self.seeds.add(torch.initial_seed())
        pure = not is_random(op) and any(leaf is not None for leaf in leaves)
        call = ops.recorder.scalar(
            "call", [*operands, *strides], PythonCall(str(op), invocation, pure)
        )
        for position, (leaf, shape) in enumerate(zip(leaves, shapes)):
            if isinstance(leaf, torch.Tensor):
                sizes = [self._sizes.operand(size) for size in shape]
                placed = OPAQUE if position in opaque_results(op) else self.in_graph(device)
                leaves[position] = self._result(call, position, leaf, sizes, placed)
            elif leaf is not None:
                leaves[position] = self._sizes.operand(shape)
        if not is_library_call(op):
            SERVICE.count_fallbacks(1)
        return Results(*pytree.tree_unflatten(leaves, structure))

    def _from_meta(
        self,
        op: OpOverload,
        invocation: _Invocation,
        operands: list[GraphValue],
        rule: Shape | None,
    ) -> tuple[Any, list[Any]]:
        """An example of the results, and the shape of each."""
        terms = self._terms
        found = [self._sizes.of(operand) for operand in operands]
        described = [terms.packed(x) if isinstance(x, tuple) else x for x in found]
        run = _on_meta(invocation, [x.dtype if isinstance(x, Tensor) else None for x in operands])
        try:
            example = run(*(term.value for term in described))
        except (RuntimeError, NotImplementedError) as error:
            cause = str(error).partition("\n")[0].rstrip(".")
            message = f"jit cannot find the sizes of the results of {op}: {cause}"
            raise self._ops.recorder.refuse(message) from error
        leaves = pytree.tree_leaves(example)
        if not any(map(_is_channels_last, leaves)):  # then the op may not know the format
            invocation.first_format = torch.contiguous_format
        expected = None if rule is None else tuple(size.value for size in rule)
        if all(isinstance(x, torch.Tensor) and x.shape == expected for x in leaves):
            return example, [rule] * len(leaves)
        measured = terms.python(_measurer(run), described, f"{private.name_of(op)}(...)")
        *results, ranks = (terms.item(measured, i, False) for i in range(len(measured.value)))
        return example, [
            result if rank is None else [terms.item(result, axis) for axis in range(rank)]
            for result, rank in zip(results, terms.decide(ranks))
        ]

    def _by_rule(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Shape | None:
        """The shape of every result, where one simple rule gives it."""
        schema, name, sizes = private.schema_of(op), private.name_of(op), self._sizes
        shapes: list[Shape] = [
            sizes.of(x) for x in (*args, *kwargs.values()) if isinstance(x, Tensor)
        ]
        if name in _LIKE_FIRST_OPERAND or schema.written == schema.returned == ("self",):
            return shapes[0]
        if name in _SHAPED_BY_SIZE:
            return tuple(map(self._term, args[schema.names.index("size")]))
        if torch.Tag.pointwise in op.tags:
            return sizes.broadcast(shapes)
        if name == "scaled_dot_product_attention" and min(map(len, shapes[:3])) >= 2:
            query, key, value = shapes[:3]
            return (*sizes.broadcast([query[:-2], key[:-2], value[:-2]]), query[-2], value[-1])
        if name == "convolution" and len(shapes[0]) == len(shapes[1]) > 2:
            return self._convolved(shapes[0], shapes[1], *args[3:])
        return None

    def _order_by_rule(self, name: str, args: Sequence[Any], rank: int) -> Sequence[int]:
        if "attention" in name and args[0].ndim == rank == 4:
            return _guessed_order(args[0])
        if name == "convolution" and any(map(self._layouts.is_channels_last, args[:2])):
            return channels_last(rank)
        return range(rank)

    def _term(self, number: Any) -> Any:
        return (
            self._sizes.of(number)
            if isinstance(number, GraphValue)
            else self._terms.constant(number)
        )

    def _convolved(self, x: Shape, weight: Shape, *options: Any) -> Shape:
        strides, paddings, dilations, transposed, extras, groups = options
        shape = [x[0], weight[1] * self._term(groups) if transposed else weight[0]]
        for axis, (size, kernel) in enumerate(zip(x[2:], weight[2:])):
            lists = (strides, paddings, dilations, extras or [0])
            stride, padding, dilation, extra = (self._term(i[axis % len(i)]) for i in lists)
            reach = (kernel - 1) * dilation + 1 - padding * 2
            grown = (size - 1) * stride + reach + extra
            shape.append(grown if transposed else (size - reach) // stride + 1)
        return tuple(shape)
