"""What a call to ATen will return.

The graph needs the sizes of its results. A few rules give them symbolically. For any other op, each
call finds them on meta tensors, and passes them to the fusion as extra inputs. Where that
cannot be done, since data decides the sizes, the fusion takes them from the results themselves.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch

from concretize.graph.calls import LibraryCall, find_op
from fuser.aten import library
from fuser.aten.attention import guessed_order
from fuser.aten.complexes import PAIRED, VIEWS_OF_PAIRS
from fuser.aten.corrections import SHAPE_RULES
from fuser.builder.recorder import Recorder
from fuser.builder.values import GraphValue, Tensor
from fuser.torch_private import pytree
from fuser.torch_private.schemas import OpOverload, name_of, schema_of
from fuser.tracing.layouts import (
    CHANNELS_LAST,
    REMEMBERED_SHAPES,
    Layouts,
    channels_last,
    has_channels_inside,
)
from fuser.tracing.sizes import Shape, Sizes
from fuser.tracing.terms import Term

_LIKE_FIRST_OPERAND = (
    *("sort", "cumprod", "cummax", "cummin", "logcumsumexp", "native_dropout", "bernoulli"),
    *("rand_like", "randn_like", "randint_like", "masked_scatter", "scatter_reduce"),
)
_KEEP_TYPE = ("scaled_dot_product_attention", "convolution", "bernoulli_")
_OTHER_VIEW = {t: t.to_real() for t in PAIRED} | {t.to_real(): t for t in PAIRED}
_UNIQUE = ("_unique", "_unique2", "unique_dim", "unique_consecutive")
_SHAPED_BY_SIZE = ("rand", "randn", "randint")


class Expected(NamedTuple):
    example: Any
    """A pair like that of `LibraryCall.invoke`. Its tensors have the right types and layouts."""
    shapes: list[Any]
    """For each leaf of the example, a tensor's shape or a number's term. None if only the
    call itself can tell."""
    channels_last: bool = False
    """Whether the op should get its first operand in that format."""


def order_of(like: torch.Tensor) -> tuple[int, ...]:
    """The axes of an example as they lie in memory, outermost first."""
    if all(size > 1 for size in like.shape):  # otherwise the strides do not tell
        return tuple(sorted(range(like.ndim), key=like.stride().__getitem__, reverse=True))
    return channels_last(like.ndim) if _is_channels_last(like) else tuple(range(like.ndim))


def _meta_invocation(
    op: OpOverload,
    args: Sequence[object],
    kwargs: Mapping[str, object],
    first_is_channels_last: bool,
) -> library.Invocation:
    names = schema_of(op).names
    named = dict(zip(names, args), **kwargs)
    if "device" in names:
        named["device"] = torch.device("meta")
    if "generator" in named:
        named["generator"] = None

    def prepare(name: str, x: Tensor) -> tuple[str, ...]:
        return ("channels_last",) if first_is_channels_last and name == names[0] else ()

    positional = [named.pop(name) for name in names[: len(args)]]
    return library.invocation(op, positional, named, prepare=prepare)


def _on_meta(call: LibraryCall, dtypes: Sequence[torch.dtype | None], *operands: Any) -> Any:
    """It takes a shape for each operand that has a dtype."""
    tensors = [
        given if dtype is None else torch.empty(given, dtype=dtype, device="meta")
        for dtype, given in zip(dtypes, operands)
    ]
    op: Any = find_op(call.name)
    return call.invoke(tensors, SHAPE_RULES.get(op, op))


def _dtypes(invoked: library.Invocation) -> tuple[torch.dtype | None, ...]:
    return tuple(x.dtype if isinstance(x, Tensor) else None for x in invoked.operands)


def _measure(
    call: LibraryCall, dtypes: Sequence[torch.dtype | None], *operands: object
) -> tuple[object, ...]:
    leaves = pytree.tree_leaves(_on_meta(call, dtypes, *operands))
    shapes = (x.shape if isinstance(x, torch.Tensor) else x for x in leaves)
    return (*shapes, tuple(getattr(x, "ndim", None) for x in leaves))


class Measure:
    """Gives the shape of each result of a call, or the result if it is no tensor. Last come their
    ranks. It holds nothing of the trace."""

    def __init__(self, call: LibraryCall, dtypes: Sequence[torch.dtype | None]) -> None:
        self.call, self.dtypes = call, dtypes
        self._answer = lru_cache(REMEMBERED_SHAPES, typed=True)(partial(_measure, call, dtypes))

    def __call__(self, *operands: object) -> tuple[object, ...]:
        return self._answer(*operands)


def _is_channels_last(x: Any) -> bool:
    return getattr(x, "ndim", None) in CHANNELS_LAST and has_channels_inside(x.stride())


class CallResults:
    def __init__(self, recorder: Recorder, sizes: Sizes, layouts: Layouts) -> None:
        self._recorder, self._layouts = recorder, layouts
        self._sizes, self._terms = sizes, sizes.terms
        self._in_channels_last: set[tuple[int, ...]] = set()
        """The image and the weight of each such convolution. A backward trace knows no layouts."""

    def of(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, object]) -> Expected:
        shape, name = self._by_rule(op, args, kwargs), name_of(op)
        schema = schema_of(op)
        has_data = torch.Tag.dynamic_output_shape in op.tags or self._has_data(args, kwargs)
        if op in VIEWS_OF_PAIRS and shape is not None and args[0].dtype in _OTHER_VIEW:
            like = torch.empty([2] * len(shape), dtype=_OTHER_VIEW[args[0].dtype], device="meta")
            if args[0].ndim + like.ndim and like.is_complex() == (op is VIEWS_OF_PAIRS[1]):
                return Expected((like, []), [shape])
        if name == "convolution_backward" and not has_data:
            return self._convolution_gradients(args[1], args[2], args[3], args[-1])
        if has_data and name in ("rand_like", "randn_like") and shape is not None:
            like = torch.empty([2] * len(shape), dtype=args[0].dtype, device="meta")
            return Expected((op(like, dtype=kwargs.get("dtype")), []), [shape])
        is_in_place = schema.written == schema.returned == ("self",)
        if shape is None or not (name in _KEEP_TYPE or (has_data and is_in_place)):
            if has_data:
                return self._from_fakes(op, args, kwargs, shape)
            return self._from_meta(op, args, kwargs, shape)
        # These need no meta kernel, which would import Dynamo.
        order = self._order_by_rule(name, args, len(shape))
        like = torch.empty_permuted([2] * len(shape), [*order], dtype=args[0].dtype)
        return Expected((like, [like] if schema.written else []), [shape, shape])

    def _convolution_gradients(
        self, x: Tensor, weight: Tensor, bias: Sequence[object] | None, wanted: Sequence[bool]
    ) -> Expected:
        is_last = self._unaliased(x, weight) in self._in_channels_last
        order = [*(channels_last(x.ndim) if is_last else range(x.ndim))]
        image = torch.empty_permuted([2] * x.ndim, order, dtype=x.dtype)
        examples = image, image, torch.empty(2, dtype=x.dtype)
        shapes = self._sizes.of(x), self._sizes.of(weight), tuple(map(self._term, bias or ()))
        results = [like if is_wanted else None for like, is_wanted in zip(examples, wanted)]
        return Expected((tuple(results), []), list(shapes))

    def _unaliased(self, *tensors: Tensor) -> tuple[int, ...]:
        """Their nodes. Autograd gives a saved tensor back as an alias."""
        nodes, found = self._recorder.nodes, []
        for position in (x.position for x in tensors):
            while nodes[position].op == "slice" and len(nodes[position].args) == 1:
                (position,) = nodes[position].args
            found.append(position)
        return tuple(found)

    def _has_data(self, *arguments: object) -> bool:
        """Whether a size or a number among them is from data."""
        values = [x for x in pytree.tree_leaves(arguments) if isinstance(x, GraphValue)]
        return any(map(self._terms.is_from_data, pytree.tree_leaves(list(map(self._term, values)))))

    def _from_fakes(
        self, op: OpOverload, args: Sequence[object], kwargs: dict[str, object], rule: Shape | None
    ) -> Expected:
        """Only the types and ranks of the results are used."""
        from fuser.torch_private.compiler.unbacked import unknown_sizes

        invoked = _meta_invocation(op, args, kwargs, False)
        with unknown_sizes() as unknown:

            def number(term: Term) -> object:
                is_size = term.is_int() and self._terms.is_from_data(term)
                return unknown(term) if is_size else term.value

            given = pytree.tree_map(number, list(map(self._term, invoked.operands)))
            example = self._example(op, invoked, given)
        leaves, structure = pytree.tree_flatten(example)
        if not all(x is None or isinstance(x, torch.Tensor) for x in leaves):
            raise self._recorder.refuse(f"jit cannot trace {op} with sizes that depend on data")
        plain = [
            x if x is None else torch.empty([2] * x.ndim, dtype=x.dtype, device="meta")
            for x in leaves
        ]
        if name_of(op) in _UNIQUE:  # torch 2.11 gives the positions and counts the operand's type
            plain[1:] = [x if x is None else x.long() for x in plain[1:]]
        fits = rule is not None and all(x is not None and x.ndim == len(rule) for x in plain)
        return Expected(
            pytree.tree_unflatten(plain, structure), [rule if fits else None] * len(plain)
        )

    def _example(self, op: OpOverload, invoked: library.Invocation, given: Iterable[object]) -> Any:
        try:
            return _on_meta(invoked.call, _dtypes(invoked), *given)
        except (RuntimeError, NotImplementedError) as error:
            cause = str(error).partition("\n")[0].rstrip(".")
            message = f"jit cannot find the sizes of the results of {op}: {cause}"
            raise self._recorder.refuse(message) from error

    def _from_meta(
        self, op: OpOverload, args: Sequence[object], kwargs: dict[str, object], rule: Shape | None
    ) -> Expected:
        terms, first = self._terms, args[0] if args else None
        in_format = isinstance(first, Tensor) and self._layouts.is_channels_last(first)
        invoked = _meta_invocation(op, args, kwargs, in_format)
        found = [self._term(operand) for operand in invoked.operands]
        described = [terms.packed(x) if isinstance(x, tuple) else x for x in found]
        example = self._example(op, invoked, (term.value for term in described))
        leaves = pytree.tree_leaves(example)
        if in_format and not any(map(_is_channels_last, leaves)):  # the op may not know the format
            in_format, invoked = False, _meta_invocation(op, args, kwargs, False)
        expected = None if rule is None else tuple(size.value for size in rule)
        if all(isinstance(x, torch.Tensor) and x.shape == expected for x in leaves):
            return Expected(example, [rule] * len(leaves), in_format)
        measured = terms.python(
            Measure(invoked.call, _dtypes(invoked)), described, f"{name_of(op)}(...)"
        )
        *results, ranks = (terms.item(measured, i, False) for i in range(len(measured.value)))
        shapes = [
            result if rank is None else [terms.item(result, axis) for axis in range(rank)]
            for result, rank in zip(results, terms.decide(ranks))
        ]
        return Expected(example, shapes, in_format)

    def _by_rule(
        self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, object]
    ) -> Shape | None:
        """The shape of every result, where one simple rule gives it."""
        schema, name, sizes = schema_of(op), name_of(op), self._sizes
        shapes: list[Shape] = [
            sizes.of(x) for x in (*args, *kwargs.values()) if isinstance(x, Tensor)
        ]
        if name in _LIKE_FIRST_OPERAND or schema.written == schema.returned == ("self",):
            return shapes[0]
        if name == "_segment_reduce_backward":
            return shapes[2]
        if name == "view_as_real_copy":
            return (*shapes[0], self._term(2))
        if name == "view_as_complex_copy":
            return shapes[0][:-1]
        if name == "topk" and shapes[0]:
            axis = self._recorder.axis(args[2] if len(args) > 2 else -1, len(shapes[0]))
            return (*shapes[0][:axis], self._term(args[1]), *shapes[0][axis + 1 :])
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
            return guessed_order(args[0])
        if name == "convolution" and any(map(self._layouts.is_channels_last, args[:2])):
            self._in_channels_last.add(self._unaliased(*args[:2]))
            return channels_last(rank)
        return range(rank)

    def _term(self, number: object) -> Any:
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
