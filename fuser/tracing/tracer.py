"""Records each ATen op that a function runs into a graph."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks

from concretize.errors import DefinitionError, TraceError
from fuser.aten import LOWERINGS
from fuser.aten.complexes import COMPLEX
from fuser.aten.draws import ALL_DRAWS
from fuser.aten.foreach import for_each, is_foreach
from fuser.aten.library import is_random
from fuser.aten.matrices import is_library_call
from fuser.aten.normalization import takes_moments
from fuser.builder.ops import Ops
from fuser.builder.values import Integer
from fuser.torch_private import modes, pytree, schemas
from fuser.torch_private.schemas import OpOverload
from fuser.torch_private.sym_nodes import wants_plain_numbers
from fuser.tracing.function_mode import FunctionMode
from fuser.tracing.generators import Generators
from fuser.tracing.numbers import decided, number
from fuser.tracing.places import Family, Place
from fuser.tracing.queries import QUERIES, NeedsSizes, are_own_strides
from fuser.tracing.recording import Arguments, Keywords
from fuser.tracing.state import State
from fuser.tracing.tensor import Traced, mapped, refusal
from fuser.tracing.terms import NeedsData
from fuser.tracing.views import ViewRecording
from fuser.tracing.watch import unwatched

aten = torch.ops.aten
_ATTENTION = aten.scaled_dot_product_attention.default
_OF_TORCH = ("aten", "prim")
"""Any other op may be written in the user's Python."""
_UNINITIALIZED = (aten.empty.memory_format, aten.empty_like.default, aten.new_empty.default)
_BY_STRIDES = ("as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter", "set_")


class Tracer(ViewRecording):
    def __init__(
        self, name: str, state: State, device: torch.device, autograd: bool, ops: Ops | None = None
    ) -> None:
        super().__init__(name, state, device, autograd, ops)
        self.generators = Generators(self)
        self.fuses_random = False
        self.unwritten: set[int] = set()
        """The nodes whose zeros stand for memory that eager leaves as it finds it."""
        self.borrowed: dict[Family, object] = {}
        """The constants that `from_numpy` made, with their arrays."""
        self.outermost_ops = 0
        """How many the function itself has called."""
        self.seen_ops: set[OpOverload] = set()
        """Those, and what they were taken apart into."""
        self._depth = 0
        self._within: OpOverload | None = None
        """The outermost op that is being taken apart."""
        self._workspaces: set[Place] = set()
        """Tensors such as the noise of `rrelu`, which autograd saves before the op fills them."""
        self._restored_inputs: list[Family] = []
        self._filling = state.filling
        self.layouts.is_recomputing = lambda: modes.saving_hook() not in (None, self._save)
        self.layouts.is_in_formula = lambda: not autograd or bool(self._depth and not self.function)
        self._mode = modes.dispatch_mode(self.dispatch)

    @contextmanager
    def active(self) -> Iterator[None]:
        # These hooks also shut out the caller's, such as those of checkpointing.
        saving = saved_tensors_hooks(self._save, self._restore)
        with self.interrupts.held(), self.generators.followed():
            with modes.tracing_state(self.autograd), saving, self._mode, FunctionMode(self):
                yield

    def _save(self, x: object) -> object:
        return (x.place, self.value(x), x.device) if isinstance(x, Traced) else x

    def _restore(self, saved: object) -> Any:
        if not isinstance(saved, tuple):
            return saved
        place, value, device = saved
        x = self.fresh(self.memory.read(place) if place in self._workspaces else value, device)
        x.place.unwritten = self.memory.layout(place)
        if place.family.input is not None:
            self._restored_inputs.append(x.place.family)
        return x

    def writes_to_inputs(self) -> int:
        """How many there have been, counting those to what autograd has saved of an input."""
        families = [traced.place.family for traced in self.inputs.values()]
        return sum(family.clock for family in (*families, *self._restored_inputs))

    def dispatch(self, op: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
        if self._filling and op not in QUERIES:
            raise self._filling[0]
        self.lacks_derivative |= self.layouts.in_backward and "sparse_coo" in schemas.name_of(op)
        if not (op in QUERIES or self._within or self.layouts.in_backward):
            self.terms.count_step()
        is_free = op in QUERIES or op is aten.detach.default
        self.outermost_ops += not (is_free or self._depth or self.layouts.in_backward)
        self.seen_ops.add(op)
        self._depth += 1
        try:
            if op.namespace in _OF_TORCH:
                return unwatched(self._dispatch, op, args, kwargs)
            return self._dispatch(op, args, kwargs)
        except DefinitionError as error:
            raise TraceError(*error.args) from error.__cause__
        finally:
            self._depth -= 1

    def _dispatch(self, op: OpOverload, args: Arguments, kwargs: Keywords) -> object:
        if op in QUERIES:
            return QUERIES[op](self._lifted(args[0]), *args[1:], **kwargs)
        if op.namespace == "profiler":  # a range of `record_function`, which holds no tensor
            return op(*args, **kwargs)
        if op is aten.lift_fresh.default and not isinstance(args[0], Traced):
            return self._constant(args[0])
        if op is aten._conj.default and isinstance(args[0], complex):  # a gradient's formula
            return self._constant(torch.tensor(args[0].conjugate(), dtype=torch.complex128))
        args, kwargs = self.lifted(args), self.lifted(kwargs)
        if schemas.name_of(op) in _BY_STRIDES:
            if self.may_call_whole:
                raise NeedsSizes
            raise refusal(f"jit cannot trace {op}, which addresses memory directly")
        if is_foreach(op):
            with self._mode:
                return for_each(op, args, kwargs)
        if formula := self._own_formula(op, args):
            with self._mode:
                if (given := formula(*args, **kwargs)) is not NotImplemented:
                    return given
        if op is aten.broadcast_tensors.default:  # torch's own would guard on sizes of 1
            shape = [number(size) for size in self.sizes.broadcast([x.sizes for x in args[0]])]
            return [self._dispatch(aten.expand.default, (x, shape), {}) for x in args[0]]
        op, args = self._stand_in(op, args)
        schema = schemas.schema_of(op)
        if op not in LOWERINGS or self._is_unchecked_attention(op, args):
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
        if op is aten.group_norm.default and self.layouts.is_channels_last(operands[0]):
            options["channels_last"] = True
        device = self.device_of(op, args, kwargs)
        computed = self.compute(op, operands, options, device)
        if op in _UNINITIALIZED and computed.node.op != "result":
            self.unwritten.add(computed.position)
        return self.fresh(computed, device)

    def _own_formula(self, op: OpOverload, args: Arguments) -> Callable[..., object] | None:
        if op not in COMPLEX:
            return ALL_DRAWS.get(op) if self.fuses_random else None
        has_complex = any(isinstance(x, Traced) and x.dtype.is_complex for x in args)
        return COMPLEX[op] if has_complex or op not in LOWERINGS else None

    def _constant(self, real: torch.Tensor) -> Traced:
        traced: Traced = self.fresh(self.calls.constant(real), real.device)
        if not real.untyped_storage().resizable():
            self.borrowed[traced.place.family] = real.numpy()
        return traced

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

    def _is_unchecked_attention(self, op: OpOverload, args: Arguments) -> bool:
        """With nothing to attend to, eager neither broadcasts its operands nor checks their sizes.
        This is one guard, so that operands which agree share a trace with the empty ones."""
        if op is not _ATTENTION or any(x.ndim < 2 for x in args[:3]):
            return False
        terms, (query, key, value) = self.terms, (x.sizes for x in args[:3])
        pairs = [(query[-1], key[-1]), (key[-2], value[-2])]
        pairs += [pair for other in (key, value) for pair in zip(query[:-2], other)]
        agree = terms.constant(len(query) == len(key) == len(value))
        for pair in pairs:
            agree = terms("logical_and", agree, terms("eq", *pair))
        attends = terms("ne", terms.product([*query[:-1], *value]), 0)
        return not terms.decide(terms("logical_or", attends, agree))

    def _decompose(self, op: OpOverload, args: Arguments, kwargs: Keywords) -> object:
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
            needs_sizes = isinstance(error, NeedsSizes | NeedsData) or wants_plain_numbers(error)
            if schema.views or not needs_sizes:
                raise
            return NotImplemented
        finally:
            self.may_call_whole, self._within = before, within

    def _own(self, args: Arguments, result: Any) -> object:
        """A formula may give a view of an operand, where its op gives a copy."""
        operands = [x for x in pytree.tree_leaves(args) if isinstance(x, Traced)]
        shared = isinstance(result, Traced) and any(
            x.place.family is result.place.family for x in operands
        )
        return self.fresh(self.ops.set(self.value(result)), result.device) if shared else result

    def _mutate(self, op: OpOverload, args: Arguments, kwargs: Keywords) -> object:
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
            device = targets[0].device if targets else self.device_of(op, args, kwargs)
            operands, options = mapped(self.value, args), mapped(self.value, kwargs)
            call = self.calls.add(op, operands, options, device, self._drawn_into(op, targets))
            fresh = self.fresh(call.returned, device)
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

    def _drawn_into(self, op: OpOverload, targets: list[Traced]) -> list[Integer]:
        """The strides of what a random op fills, on which its numbers depend. A fusion may hold a
        view, a written input or a library's result in another layout than eager does."""
        if not is_random(op) or len(targets) != 1:
            return []
        (target,) = targets
        strides = self.layouts.strides(self.memory.layout(target.place))
        return [self.sizes.operand(self.terms.item(strides, axis)) for axis in range(target.ndim)]

    def _relabel(self, op: OpOverload, args: Arguments, kwargs: Keywords) -> object:
        """An op such as `unsqueeze_`, which makes a tensor a view of what it was."""
        x = args[0]
        view = schemas.counterpart(op, schemas.name_of(op).removesuffix("_"))
        is_input = self.is_input(x)
        if view is None or is_input or not schemas.schema_of(view).views:
            whose = "an input" if is_input else "a tensor"
            raise refusal(f"jit cannot trace {op}, which changes the shape of {whose}")
        result = self.dispatch(view, args, kwargs)
        x.place, x.sizes, x.subscript = result.place, result.sizes, None
        return x


def _formula(op: OpOverload) -> Callable[..., object] | None:
    """The decomposition that the `torch.compile` backend uses too. Torch's own import Dynamo."""
    if not schemas.has_decomposition(op) or schemas.schema_of(op).written or is_library_call(op):
        return None
    from fuser.aten.decompositions import decompositions

    return decompositions().get(op)


def _is_pick(op: OpOverload, args: Arguments) -> bool:
    """Eager takes one index tensor of rank 0 for an int, and so gives a view."""
    if op is not aten.index.Tensor:
        return False
    indices = [index for index in args[1] if index is not None]
    return len(indices) == 1 and not indices[0].ndim and indices[0].dtype is not torch.bool
