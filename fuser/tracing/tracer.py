"""Records each ATen op that a function runs into a graph."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks

from concretize.errors import DefinitionError, TraceError
from concretize.symbolic.expr import read
from concretize.walk.inputs import PLAIN_TENSORS
from fuser.aten import LOWERINGS, Unsupported
from fuser.aten.creation import copied
from fuser.aten.devices import follows_first
from fuser.aten.library import is_random
from fuser.aten.matrices import is_library_call
from fuser.aten.normalization import takes_moments
from fuser.builder.ops import Ops
from fuser.builder.values import Scalar, Tensor
from fuser.service.plans import resolved
from fuser.torch_private import modes, pytree, schemas
from fuser.torch_private.schemas import OpOverload
from fuser.torch_private.sym_nodes import wants_plain_numbers
from fuser.tracing.aliases import REPEATING, as_view, laid_out
from fuser.tracing.calls import Calls
from fuser.tracing.generators import Generators
from fuser.tracing.interrupts import Interrupts
from fuser.tracing.layouts import Layouts
from fuser.tracing.numbers import SYMBOLIC, argument, decided, number
from fuser.tracing.places import Family, Memory, Place, View, ViewCall, view_steps
from fuser.tracing.queries import QUERIES, NeedsSizes, are_own_strides
from fuser.tracing.sizes import Sizes
from fuser.tracing.state import Link, State
from fuser.tracing.tensor import FunctionMode, Traced, mapped, refusal, with_gradient_of
from fuser.tracing.terms import Terms

aten = torch.ops.aten
Arguments = Sequence[Any]
Keywords = dict[str, Any]

_BY_STRIDES = ("as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter", "set_")


class Tracer:
    def __init__(self, name: str, state: State, device: torch.device, autograd: bool) -> None:
        self.name, self.ops = name, Ops()
        self.recorder = self.ops.recorder
        self.terms = Terms()
        self.sizes = Sizes(self.ops, self.terms)
        self.layouts = Layouts(self.ops, self.sizes)
        self.memory = Memory(self.ops, self.layouts.may_overlap)
        self.device, self.autograd = resolved(device), autograd
        self.calls = Calls(self.ops, self.sizes, self.layouts, self.device)
        self.generators, self.interrupts = Generators(self), Interrupts()
        self.enables_grad = False
        """Whether the function turns gradients on, whatever its caller's mode."""
        self.lacks_derivative = False
        """Whether the backward pass has met an op for which torch has no formula."""
        self.decides_views = False
        """Whether to ask at once if a `reshape` or `contiguous` copies, which costs a guard."""
        self.misjudged_view = False
        """Whether autograd took a copy for a view, or the reverse, and a write would show it."""
        self.false_views: set[Family] = set()
        """The copies that the running torch function has made, and autograd takes for views."""
        self.inputs: dict[Link, Traced] = {}
        self.leaves: dict[Link, Traced] = {}
        """For each input that requires grad, the leaf that its gradient is taken at."""
        self.histories: dict[Link, Any] = {}
        """Each input's first `grad_fn`. A write that has a gradient replaces it."""
        self.may_call_whole = False
        """Whether the composite op that is being taken apart could run through ATen instead."""
        self._within: OpOverload | None = None
        """The outermost op that is being taken apart."""
        self._workspaces: set[Place] = set()
        """Tensors such as the noise of `rrelu`, which autograd saves before the op fills them."""
        self._state: State | None = state
        self._mode = modes.dispatch_mode(self.dispatch)

    @contextmanager
    def active(self) -> Iterator[None]:
        # These hooks also shut out the caller's, such as those of checkpointing.
        saving = saved_tensors_hooks(self._save, self._restore)
        with self.interrupts.held(), self.generators.followed():
            with modes.tracing_state(self.autograd), saving, self._mode, FunctionMode(self):
                yield

    def _save(self, x: Any) -> Any:
        return (x.place, self.value(x), x.device) if isinstance(x, Traced) else x

    def _restore(self, saved: Any) -> Any:
        if not isinstance(saved, tuple):
            return saved
        place, value, device = saved
        return self._fresh(self.memory.read(place) if place in self._workspaces else value, device)

    def close(self) -> None:
        """Lets go of the user's objects."""
        self._state = None
        self.inputs, self.leaves, self.histories = {}, {}, {}

    def add_input(self, link: Link) -> Any:
        with self.interrupts.held():
            return self._add_tensor(link) if link.kind == "tensor" else self._add_number(link)

    def _add_number(self, link: Link) -> Any:
        term, stand_in = argument(self.terms, link.variable, link.value, link.name)
        self.sizes.define_scalar(term)
        return stand_in

    def _add_tensor(self, link: Link) -> Traced:
        real, terms = link.value, self.terms
        with modes.without_torch_function():
            if type(real) not in PLAIN_TENSORS or real.layout is not torch.strided:
                raise refusal(f"jit takes only plain, strided tensors: not `{link.name}`")
            device = self.device if real.is_meta else real.device
            value = self.define_tensor(link.name, real.ndim, real.dtype, device)
            variable, name = link.variable, link.name
            shape = terms.per_axis("size", variable, real.shape, f"{name}.shape")
            strides = terms.per_axis("stride", variable, real.stride(), f"{name}.stride()")
            contiguous = terms.leaf(
                read("contiguous", variable), real.is_contiguous(), f"{name}.is_contiguous()"
            )
            self.layouts.inputs[value.position] = (shape, strides, contiguous)
            self.sizes.declare(value, tuple(terms.item(shape, axis) for axis in range(real.ndim)))
            place = Place(value, Family(value.position))
            place.family.origin, place.family.given = place, value
            traced = self.wrap(place, device)
            traced.requires_grad_(real.requires_grad)
            if self.autograd and real.requires_grad:
                self.leaves[link] = traced
                with torch.enable_grad():  # no leaf, so that it may be written in place
                    traced = with_gradient_of(traced, lambda: self.wrap(place, device))
            self.histories[link] = traced.grad_fn
        self.inputs[link] = traced
        return traced

    def define_tensor(
        self, name: str, rank: int, dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        with self.recorder.on(self.calls.in_graph(device)):
            return self.recorder.tensor_input(name, dtype, [-1] * rank)

    def lifted(self, items: Any) -> Any:
        """`items`, with an input of the trace for each real tensor."""
        return mapped(self._lifted, items)

    def _lifted(self, item: Any) -> Any:
        if not isinstance(item, torch.Tensor):
            return number(item.node) if type(item) in SYMBOLIC else item
        if self._state is None or getattr(item, "tracer", self) is not self:
            raise refusal("this tensor was left behind by a trace, and has no data")
        if isinstance(item, Traced):
            return item
        link = self._state.source_of(item)
        if link is None:
            raise refusal(
                "jit cannot tell where this tensor comes from, so it could not fetch it again in "
                "the next call. Pass it as an argument"
            )
        return self.inputs[link] if link in self.inputs else self._add_tensor(link)

    def wrap(self, place: Place, device: torch.device) -> Traced:
        sizes = self.sizes.of(place.value)
        traced = Traced.make([number(size) for size in sizes], place.value.dtype, device)
        traced.tracer, traced.place, traced.sizes = self, place, sizes
        return traced

    def value(self, item: Any) -> Any:
        """What stands for `item` in the graph, at this point of the function."""
        if isinstance(item, Traced):
            return self.memory.read(item.place)
        return self.sizes.operand(item.node) if isinstance(item, SYMBOLIC) else item

    def contiguous(self, x: Traced, form: torch.memory_format) -> Traced:
        (order, _) = copied(self.ops, self.value(x), form).node.attrs

        def view(value: Tensor) -> Tensor:
            return self.recorder.tensor("set", [value], order, False)

        return self._viewed(x, view, view(self.value(x)), seems_view=False)

    def dispatch(self, op: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
        try:
            return self._dispatch(op, args, kwargs)
        except DefinitionError as error:
            raise TraceError(*error.args) from error.__cause__

    def _dispatch(self, op: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
        if op in QUERIES:
            return QUERIES[op](self._lifted(args[0]), *args[1:], **kwargs)
        if op.namespace == "profiler":  # a range of `record_function`, which holds no tensor
            return op(*args, **kwargs)
        if op is aten.lift_fresh.default and not isinstance(args[0], Traced):
            return self._fresh(self.calls.constant(args[0]), args[0].device)
        args, kwargs = self.lifted(args), self.lifted(kwargs)
        if schemas.name_of(op) in _BY_STRIDES:
            if self.may_call_whole:
                raise NeedsSizes
            raise refusal(f"jit cannot trace {op}, which addresses memory directly")
        if op is aten.broadcast_tensors.default:  # torch's own would guard on sizes of 1
            shape = [number(size) for size in self.sizes.broadcast([x.sizes for x in args[0]])]
            return [self._dispatch(aten.expand.default, (x, shape), {}) for x in args[0]]
        op, args = self._stand_in(op, args)
        schema = schemas.schema_of(op)
        if op not in LOWERINGS and op is not aten.scaled_dot_product_attention.default:
            result = self._decompose(op, args, kwargs)
            if result is not NotImplemented:
                return result
        if schema.written:
            return self._mutate(op, args, kwargs)
        operands, options = mapped(self.value, args), mapped(self.value, kwargs)
        if _is_pick(op, args):
            return self._pick(args[0], operands[1])
        if schema.views:
            return self._view(op, args[0], operands, options)
        if takes_moments(op, self._within, lambda: self.layouts.is_known_dense(operands[0])):
            options["of_norm"] = True
        device = self._device(op, args, kwargs)
        return self._fresh(self._compute(op, operands, options, device), device)

    def _stand_in(self, op: OpOverload, args: Arguments) -> tuple[OpOverload, Arguments]:
        """A call that does the same, in a form that can be traced."""
        if op is aten.native_batch_norm.default and args[5] and args[3] is not None:
            return aten._native_batch_norm_legit.default, args  # whose schema admits that it writes
        if op is aten.new_empty_strided.default and are_own_strides(args[1], args[2], self.terms):
            return aten.new_empty.default, args[:2]
        if op is aten.view.dtype and args[0].dtype is args[1]:
            return aten.detach.default, args[:1]
        if op is aten.linalg_vector_norm.default and len(args) > 1:
            return op, (args[0], decided(args[1]), *args[2:])
        return op, args

    def _decompose(self, op: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
        """Traces the ops that torch defines `op` by, or else gives `NotImplemented`."""
        schema, before = schemas.schema_of(op), self.may_call_whole
        formula = None if schema.composite or schema.views else _formula(op)
        if not (formula or schema.composite):
            return NotImplemented
        self.may_call_whole = before or not schema.views
        within, self._within = self._within, self._within or op
        try:
            with self._mode:
                if formula is None:
                    return schemas.run_composite(op, args, kwargs)
                # Formulas test the exact types of their scalars.
                named = dict(zip(schema.names, args), **kwargs)
                named |= {name: decided(named[name]) for name in schema.scalars if name in named}
                positional = [named.pop(name) for name in schema.names[: len(args)]]
                return mapped(partial(self._own, args), formula(*positional, **named))
        except (NeedsSizes, RuntimeError) as error:
            needs_sizes = isinstance(error, NeedsSizes) or wants_plain_numbers(error)
            if schema.views or not needs_sizes:
                raise
            return NotImplemented
        finally:
            self.may_call_whole, self._within = before, within

    def _own(self, args: Arguments, result: Any) -> Any:
        """A formula may give a view of an operand, where its op gives a copy."""
        operands = [x for x in pytree.tree_leaves(args) if isinstance(x, Traced)]
        shared = isinstance(result, Traced) and any(
            x.place.family is result.place.family for x in operands
        )
        return self._fresh(self.ops.set(self.value(result)), result.device) if shared else result

    def _compute(
        self, op: OpOverload, operands: Arguments, options: Keywords, device: torch.device
    ) -> Any:
        try:
            return self.calls.lower(op, operands, options, self._decide, device)
        except Unsupported as reason:
            if op is aten.view_copy.dtype:
                return self._retyped(operands[0], operands[1], device)
            if not schemas.schema_of(op).views:
                returned = self.calls.add(op, operands, options, device).returned
                return laid_out(self.ops, op, returned, operands, options)
            copying = schemas.counterpart(op, f"{schemas.name_of(op)}_copy")
            if copying is None:
                raise refusal(f"jit cannot trace the view {op}: {reason}") from None
        return as_view(self.ops, op, self._compute(copying, operands, options, device), operands)

    def _retyped(self, x: Tensor, dtype: torch.dtype, device: torch.device) -> Any:
        """ATen demands that strides suit the new size even where they reach no element. Ours need
        not be eager's there, so it is given a vector."""
        ops, op = self.ops, aten.view_copy.dtype
        if not x.ndim or dtype.itemsize <= x.dtype.itemsize:
            return self.calls.add(op, (x, dtype), {}, device).returned
        *rows, width = x.shape
        share = dtype.itemsize // x.dtype.itemsize
        self.recorder.require(width % share == 0, f"the last size must be a multiple of {share}")
        flat = self.calls.add(op, (ops.reshape(x, [-1]), dtype), {}, device).returned
        return ops.reshape(flat, [*rows, width // share])

    def _decide(self, scalar: Scalar) -> Any:
        return self.terms.decide(self.sizes.of(scalar))

    def _device(self, op: OpOverload, args: Arguments, kwargs: Keywords) -> torch.device:
        """Of the op's results."""
        if kwargs.get("device"):
            return resolved(kwargs["device"])
        leaves = pytree.tree_leaves((args, kwargs))
        devices = [x.device for x in leaves if isinstance(x, Traced)]
        if not follows_first(op):
            devices.sort(key=lambda device: device.type == "cpu")
        return (*devices, torch.device("cpu"))[0]

    def _fresh(self, results: Any, device: torch.device) -> Any:
        def wrapped(result: Any) -> Any:
            if isinstance(result, Tensor):
                return self.wrap(Place(result, Family()), device)
            return number(self.sizes.of(result)) if isinstance(result, Scalar) else result

        return mapped(wrapped, results)

    def _views_have_gradients(self) -> bool:
        """A custom Function makes its views with gradients off."""
        return torch.is_grad_enabled() or not self.autograd

    def _pick(self, x: Traced, indices: list[Tensor | None]) -> Traced:
        axis, index = next((n, item) for n, item in enumerate(indices) if item is not None)
        device = x.device

        def view(value: Tensor) -> Any:
            return self._compute(aten.index.Tensor, (value, indices), {}, device)

        place = self.memory.view(x.place, view, view(self.value(x)))
        place.picked, place.unwritten = True, None
        place.source = x.place, lambda value: self.ops.select(value, axis, 0)
        if self._views_have_gradients():
            place.call = ViewCall(_select, (axis, index), {}, None)
        return self.wrap(place, device)

    def _view(self, op: OpOverload, x: Traced, operands: Arguments, options: Keywords) -> Any:
        device = x.device

        def whole(value: Tensor) -> Any:
            return self._compute(op, (value, *operands[1:]), options, device)

        def part(position: int) -> View:
            return lambda value: whole(value)[position]

        def noted(viewed: Traced, position: int | None = None) -> Traced:
            if op is aten.detach.default or (self._views_have_gradients() and op.is_view):
                viewed.place.call = ViewCall(op, operands[1:], options, position)
            return viewed

        result = whole(operands[0])
        if not isinstance(result, Tensor):
            return [noted(self._viewed(x, part(i), item), i) for i, item in enumerate(result)]
        reshapes = any(node.op == "reshape" for node in view_steps(operands[0], result) or ())
        # Autograd turns `reshape` into `view`, whatever the real layout.
        sure = not reshapes or (op is aten.view.default and not self.autograd)
        viewed = noted(self._viewed(x, whole, result, seems_view=None if sure else True))
        if op in REPEATING:
            viewed.place.repeats = viewed.place.under_repeats = True
        elif op is aten.view.dtype:
            back, dtype = aten.view_copy.dtype, x.dtype
            viewed.place.retype_back = lambda value: self._compute(back, (value, dtype), {}, device)
        return viewed

    def _viewed(
        self, x: Traced, view: View, result: Tensor, seems_view: bool | None = None
    ) -> Traced:
        """`seems_view` is given if it may be a copy, and is what autograd takes it for."""
        parent, tracked = x.place, self.autograd and x.requires_grad

        def shares_memory() -> bool:
            base = self.memory.layout(parent)
            return self.layouts.is_view(base, result if base is seen else view(base))

        def is_view() -> bool:
            answer = shares_memory()
            if tracked and answer != seems_view:
                self.misjudged_view = True
                raise refusal(
                    "jit cannot take the gradient of a write next to a `reshape` that copies, or a "
                    "`contiguous` that does not. Write to a `clone`"
                )
            return answer

        seen = parent.value
        if self.decides_views and tracked and seems_view and not shares_memory():
            place = Place(result, Family())
            self.false_views.add(place.family)
        else:
            place = self.memory.view(parent, view, result, None if seems_view is None else is_view)
        return self.wrap(place, x.device)

    def _mutate(self, op: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
        schema, name = schemas.schema_of(op), schemas.name_of(op)
        named = dict(zip(schema.names, args), **kwargs)
        if torch.Tag.inplace_view in op.tags:
            return self._relabel(op, args, kwargs)
        written = pytree.tree_leaves([named.get(name) for name in schema.written])
        targets = [target for target in written if target is not None]
        is_out = all(name in kwargs for name in schema.written)
        pure = schemas.counterpart(op, name if is_out else name.removesuffix("_"))
        if pure and schema.written == schema.returned and (is_out or not is_random(op)):
            options = {key: item for key, item in kwargs.items() if key not in schema.written}
            results = pytree.tree_leaves(self.dispatch(pure, args, options))
            values, returned = [self.value(result) for result in results], targets
        elif not is_random(op) and (pure := schemas.counterpart(op, f"{name}_functional")):
            results, count = self.dispatch(pure, args, kwargs), len(schema.returned)
            values, returned = [self.value(result) for result in results[count:]], results[:count]
        else:
            device = targets[0].device if targets else self._device(op, args, kwargs)
            operands, options = mapped(self.value, args), mapped(self.value, kwargs)
            call = self.calls.add(op, operands, options, device, self._drawn_into(op, targets))
            fresh = self._fresh(call.returned, device)
            fresh = fresh if len(schema.returned) > 1 else [fresh]
            values = call.written
            if not any(schema.returned):
                self._workspaces.update(target.place for target in targets)
            returned = [named[key] if key else x for key, x in zip(schema.returned, fresh)]
        for target, value in zip(targets, values, strict=True):
            if not torch.can_cast(value.dtype, target.dtype):
                raise refusal(f"{name}: {value.dtype} cannot be cast to {target.dtype}")
            if self.calls.of(value) != target.device:
                found = f"{target.device} and {self.calls.of(value)}"
                raise refusal(
                    f"{name}: expected all tensors to be on the same device, but found {found}"
                )
            self.memory.write(target.place, value, fills=name in ("fill_", "zero_"))
        return tuple(returned) if len(returned) > 1 else (*returned, None)[0]

    def _drawn_into(self, op: OpOverload, targets: list[Traced]) -> list[Any]:
        """The strides of what a random op fills, on which its numbers depend. A fusion may hold a
        view or a written input as a dense copy."""
        if not is_random(op) or len(targets) != 1:
            return []
        (target,) = targets
        if target.place.source is None and target.place.family.input is None:
            return []
        strides = self.layouts.strides(self.memory.layout(target.place))
        return [self.sizes.operand(self.terms.item(strides, axis)) for axis in range(target.ndim)]

    def _relabel(self, op: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
        """An op such as `unsqueeze_`, which makes a tensor a view of what it was."""
        x = args[0]
        view = schemas.counterpart(op, schemas.name_of(op).removesuffix("_"))
        is_input = any(x is traced for traced in self.inputs.values())
        if view is None or is_input or not schemas.schema_of(view).views:
            whose = "an input" if is_input else "a tensor"
            raise refusal(f"jit cannot trace {op}, which changes the shape of {whose}")
        result = self.dispatch(view, args, kwargs)
        x.place, x.sizes, x.subscript = result.place, result.sizes, None
        return x


def _formula(op: OpOverload) -> Callable[..., Any] | None:
    """The decomposition that the `torch.compile` backend uses. Torch's own import Dynamo."""
    if not schemas.has_decomposition(op) or schemas.schema_of(op).written or is_library_call(op):
        return None
    from fuser.backend.decompositions import decompositions

    return decompositions().get(op)


def _is_pick(op: OpOverload, args: Arguments) -> bool:
    """Eager takes one index tensor of rank 0 for an int, and so gives a view."""
    if op is not aten.index.Tensor:
        return False
    indices = [index for index in args[1] if index is not None]
    return len(indices) == 1 and not indices[0].ndim and indices[0].dtype is not torch.bool


def _select(x: torch.Tensor, axis: int, index: torch.Tensor) -> torch.Tensor:
    return x.select(axis, int(index))
