"""Stops AOTAutograd where it would trace something other than what eager computes."""

import operator
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch._ops import OpOverload
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx import Graph
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true
from torch.utils._pytree import tree_leaves

from fuser.torch_private.compiler.optional import find, replaced
from fuser.torch_private.compiler.writes import keeping_order

aten = torch.ops.aten

_WRITES = "a write through `unfold` or `expand` may be wrong"
_LAYOUTS = "a written input that requires a gradient may be taken for dense"
_REPEATING_VIEWS = {"unfold_ViewMeta": "unfold", "expand_ViewMeta": "expand"}
"""Functionalization undoes these as autograd does: it sums repeats, and zeroes what they skip."""
_DRAW_BY_LAYOUT = (aten.normal_, aten.bernoulli_)
"""Their functional forms draw into a tensor with other strides, and so get other numbers."""
_BACKWARD_FAILURES = {
    "modified by an inplace operation": "it overwrites what one output's gradient needs",
    "derivative for": "torch has no derivative for one of its ops",
    "outs_to_grad length": "it writes inputs that overlap, and returns a view of an input",
}
"""By words of torch's error. The backward pass of every output is traced at once, where eager runs
only what the loss needs."""


class Untraceable(Exception):
    """Its first argument says what only eager does right."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason  # FX adds the graph to the message


def _written(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    schema = op._schema.arguments
    given = dict(zip((argument.name for argument in schema), args), **kwargs)
    names = [a.name for a in schema if a.alias_info is not None and a.alias_info.is_write]
    return [x for x in tree_leaves([given.get(n) for n in names]) if type(x) is FunctionalTensor]


def _repeats_nothing(x: torch.Tensor, sizes: Sequence[Any]) -> bool:
    pairs = zip(sizes, x.shape)
    same = (
        statically_known_true(new == old) or (type(new), new) == (int, -1) for new, old in pairs
    )
    return len(sizes) == x.ndim and all(same)


def _is_expanded(x: Any) -> bool:
    if not isinstance(x, torch.Tensor) or x.layout is not torch.strided or x.is_nested:
        return False
    axes = zip(x.shape, x.stride())
    return any(statically_known_true(step == 0) and guard_or_false(n > 1) for n, step in axes)


def _fills_storage(x: Any) -> bool:
    size = x.numel() * x.element_size()
    return x.is_contiguous() and guard_or_false(size == x.elem.untyped_storage().nbytes())


class _Addressed:
    """A write gives a storage's tensor a dense copy as its new value, so `as_strided` then finds
    other elements, unless it is taken of a tensor that is the whole storage."""

    def __init__(self) -> None:
        self._written: set[torch.UntypedStorage] = set()
        self._by_strides: set[torch.UntypedStorage] = set()

    def note(self, x: Any, writes: bool) -> None:
        storage = x.elem.untyped_storage()
        (self._written if writes else self._by_strides).add(storage)
        if storage in self._written and storage in self._by_strides:
            raise Untraceable("it writes a tensor, and addresses a view of it by strides")


def _checking_writes(stock: Callable[..., Any]) -> Callable[..., object]:
    views_of = find("torch._C:_functionalization.get_view_meta_sequence", _WRITES)
    addressed = _Addressed()

    def dispatch(
        mode: Any, op: OpOverload, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        if op is aten.expand.default and _repeats_nothing(*args[:2]):
            return stock(mode, aten.alias.default, types, args[:1], {})
        if op is aten.copy_.default and _is_expanded(args[0]):  # as the write to an input ends
            raise Untraceable("it writes an expanded tensor")
        if getattr(op, "overloadpacket", None) in _DRAW_BY_LAYOUT and not args[0].is_contiguous():
            raise Untraceable(f"it calls `{op.overloadpacket.__name__}` on a strided tensor")
        in_forward = torch._C._current_graph_task_id() < 0  # autograd's own uses are sound
        by_strides = op is aten.as_strided.default and type(args[0]) is FunctionalTensor
        if by_strides and in_forward and (views_of(args[0].elem) or not _fills_storage(args[0])):
            addressed.note(args[0], writes=False)
        if isinstance(op, OpOverload) and op._schema.is_mutable:
            targets = _written(op, args, kwargs or {})
            for target in targets:
                addressed.note(target, writes=True)
                for view in views_of(target.elem):
                    if name := _REPEATING_VIEWS.get(type(view).__name__):
                        raise Untraceable(f"it writes through `{name}`")
            if in_forward and torch.Tag.inplace_view not in op.tags:
                with keeping_order(targets):
                    return stock(mode, op, types, args, kwargs)
        return stock(mode, op, types, args, kwargs)

    return stock if views_of is None else dispatch


def _checking_layout(stock: Callable[..., Any]) -> Callable[..., object]:
    """A written input that requires a gradient is traced as its clone. If that has other strides,
    `reshape` and `contiguous` may give views where eager's give copies."""

    def stand_in(position: int, x: Any, metadata: Any) -> object:
        copy = stock(position, x, metadata)
        if copy is not x and x.layout is torch.strided and not x.is_nested:
            axes = zip(x.shape, x.stride(), copy.stride())
            if any(guard_or_false(old != new) and guard_or_false(n > 1) for n, old, new in axes):
                raise Untraceable("it writes an input that requires a gradient and is not dense")
        return copy

    return stand_in


def check_shared_memory(metadata: Any, inputs: Sequence[Any], written: Set[int] | None) -> None:
    """`written` is None where one input stands for several that overlap. The wrappers then take a
    returned view of the wrong tensor. And they cannot copy into an expanded one."""
    if written is not None:
        return
    if metadata is not None and any(info.base_idx is not None for info in metadata.output_info):
        raise Untraceable("it writes inputs that overlap, and returns a view")
    if any(map(_is_expanded, inputs)):
        raise Untraceable("it writes inputs that overlap, and one is expanded")


def check_returned_views(metadata: Any, graph: Graph) -> None:
    """The wrappers take a returned view again from its base, and so lose a gradient that a write
    has given it since it was detached. They do not take a part from `split` again at all."""
    if metadata is None:
        return
    returned: Any = graph.output_node().args[0]
    results = returned[len(metadata.tokens) :]
    count = metadata.num_mutated_inp_runtime_indices
    copies = graph.find_nodes(op="call_function", target=aten.copy_.default)
    stale = {*results[:count], *copies, *(copy.args[1] for copy in copies)}
    stale.update(graph.find_nodes(op="placeholder") if count else ())
    for info, result in zip(metadata.output_info, results[count:]):
        if not info.requires_grad:
            continue
        views = getattr(info.view_meta_sequence, "sequence", ())
        if any(type(view).__name__ == "detach_ViewMeta" for view in views):
            raise Untraceable("it returns a detached view that has a gradient of its own")
        if info.output_type.name == "non_alias" and _is_part_of(result, stale):
            raise Untraceable("it writes an input, and returns a part from `split` with a gradient")


def _is_part_of(node: Any, bases: Set[Any]) -> bool:
    """Whether it views one of them. Newer releases take a part from `split` as a plain slice."""
    while node.target is operator.getitem or getattr(node.target, "is_view", False):
        node, is_view = node.args[0], node.target is not operator.getitem
        if is_view and node in bases:
            return True
    return False


@contextmanager
def refusing_wrong_traces() -> Iterator[None]:
    """Raises `Untraceable` out of AOTAutograd."""
    mode = "torch._subclasses.functional_tensor:FunctionalTensorMode.__torch_dispatch__"
    clone = "torch._functorch._aot_autograd.graph_capture_wrappers:maybe_to_fresh_input"
    with ExitStack() as stack:
        for name, make, loss in (
            (mode, _checking_writes, _WRITES),
            (clone, _checking_layout, _LAYOUTS),
        ):
            stack.enter_context(replaced(name, make, loss))
        try:
            yield
        except (RuntimeError, AssertionError) as error:
            for words, reason in _BACKWARD_FAILURES.items():
                if words in str(error):
                    raise Untraceable(reason) from error
            raise
