"""The graph that a trace builds, its inputs, and the traced tensors that stand for its values."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch

from concretize.graph.ir import DTYPES, dtype_name
from concretize.symbolic.expr import read
from concretize.walk.inputs import PLAIN_TENSORS
from fuser.aten import Unsupported
from fuser.aten.devices import follows_first
from fuser.aten.from_data import read_item
from fuser.builder.ops import Ops
from fuser.builder.values import Scalar, Tensor
from fuser.service.plans import resolved
from fuser.torch_private import modes, pytree, schemas
from fuser.torch_private.schemas import OpOverload
from fuser.tracing.aliases import as_view, laid_out
from fuser.tracing.calls import Calls
from fuser.tracing.from_data import answer
from fuser.tracing.interrupts import Interrupts
from fuser.tracing.layouts import Layouts
from fuser.tracing.numbers import SYMBOLIC, argument, number
from fuser.tracing.places import Family, Memory, Place
from fuser.tracing.sizes import Sizes
from fuser.tracing.state import Link, State
from fuser.tracing.tensor import Traced, mapped, refusal, with_gradient_of
from fuser.tracing.terms import Terms

aten = torch.ops.aten
Arguments = Sequence[Any]
Keywords = dict[str, Any]

NO_TRANSFORMS = "jit cannot trace a transform of `torch.func`. Apply it outside the function"


class Recording(ABC):
    """The base of `Tracer`."""

    def __init__(
        self, name: str, state: State, device: torch.device, autograd: bool, ops: Ops | None = None
    ) -> None:
        self.name, self.ops = name, ops or Ops()
        self.recorder = self.ops.recorder
        self.terms = Terms()
        self.sizes = Sizes(self.ops, self.terms)
        self.layouts = Layouts(self.ops, self.sizes)
        self.memory = Memory(self.ops, self.layouts.may_overlap)
        self.device, self.autograd = resolved(device), autograd
        self.calls = Calls(self.ops, self.sizes, self.layouts, self.device)
        self.interrupts = Interrupts()
        self.enables_grad = False
        """Whether the function turns gradients on, whatever its caller's mode."""
        self.lacks_derivative = False
        """Whether the backward pass has met an op with no formula, or with a sparse gradient."""
        self.touches_lasting = False
        """Whether the function reads or changes what `lasting.py` describes."""
        self.names = state.names
        self.decides_views = False
        """Whether to ask at once if a `reshape` or `contiguous` copies, which costs a guard."""
        self.fixes_weights = False
        self.fixed_shapes: dict[Link, torch.Size] = {}
        """Of the parameters, if those are fixed."""
        self.misjudged_view = False
        """Whether autograd took a copy for a view, or the reverse, and a write would show it."""
        self.false_views: set[Family] = set()
        """The copies that the running torch function has made, and autograd takes for views."""
        self.inputs: dict[Link, Traced] = {}
        self.leaves: dict[Link, Traced] = {}
        """For each input that requires grad, the leaf that its gradient is taken at."""
        self.histories: dict[Link, torch.autograd.graph.Node | None] = {}
        """Each input's first `grad_fn`. A write that has a gradient replaces it."""
        self.may_call_whole = False
        """Whether the composite op that is being taken apart could run through ATen instead."""
        self.function = ""
        """The name of the torch function that is running."""
        self.terms.branch = lambda test: answer(test, self.function)
        self._gradients: dict[Link, Link] = {}
        self._pairs: dict[int, Tensor] = {}
        """By node, the reals that a complex tensor was made from."""
        self._state: State | None = state

    @abstractmethod
    def dispatch(self, op: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
        """Records an ATen op of traced values, and gives its results."""

    @abstractmethod
    def contiguous(self, x: Traced, form: torch.memory_format) -> Traced: ...

    def close(self) -> None:
        """Lets go of the user's objects."""
        self._state = None
        self.inputs, self.leaves, self.histories = {}, {}, {}

    def is_input(self, x: object) -> bool:
        return any(x is traced for traced in self.inputs.values())

    def gradient_of(self, x: Traced) -> torch.Tensor | None:
        """The `grad` of an input, which each call fetches as it does any other attribute."""
        assert self._state is not None
        link = next(link for link, traced in self.inputs.items() if traced is x)
        if link not in self._gradients:
            with modes.without_torch_function():
                code, name, grad = f"{link.variable}.grad", f"{link.name}.grad", link.value.grad
                self._gradients[link] = self._state.add(link, code, name, grad)
        found: torch.Tensor | None = self._gradients[link].value
        return found

    def add_input(self, link: Link) -> object:
        with self.interrupts.held():
            return self._add_tensor(link) if link.kind == "tensor" else self._add_number(link)

    def _add_number(self, link: Link) -> object:
        term, stand_in = argument(self.terms, link.variable, link.value, link.name)
        self.sizes.define_scalar(term)
        return stand_in

    def add_attribute(self, link: Link) -> object:
        """A number, which becomes an input of the graph only if an op takes it."""
        return argument(self.terms, link.variable, link.value, link.name)[1]

    def _add_tensor(self, link: Link) -> Traced:
        real, terms = link.value, self.terms
        with modes.without_torch_function():
            if type(real) not in PLAIN_TENSORS or real.layout is not torch.strided:
                raise refusal(f"jit takes only plain, strided tensors: not `{link.name}`")
            device = self.device if real.is_meta else real.device
            variable, name = link.variable, link.name
            if self.fixes_weights and type(real) is torch.nn.Parameter and not link.is_argument:
                sizes, self.fixed_shapes[link] = list(real.shape), real.shape
                shape = terms.packed(list(map(terms.constant, sizes)))
            else:
                sizes = [-1] * real.ndim
                shape = terms.per_axis("size", variable, real.shape, f"{name}.shape")
            value = self.define_tensor(name, sizes, real.dtype, device)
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
        self, name: str, sizes: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        with self.recorder.on(self.calls.in_graph(device)):
            return self.recorder.tensor_input(name, dtype, list(sizes))

    def lifted(self, items: object) -> Any:
        """`items`, with an input of the trace for each real tensor."""
        return mapped(self._lifted, items)

    def _lifted(self, item: Any) -> object:
        if not isinstance(item, torch.Tensor):
            return number(item.node) if type(item) in SYMBOLIC else item
        if self._state is None or getattr(item, "tracer", self) is not self:
            raise refusal("this tensor was left behind by a trace, and has no data")
        if isinstance(item, Traced):
            return item
        link = self._state.source_of(item)
        if link is None:
            if modes.transforms_active():
                raise refusal(NO_TRANSFORMS)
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

    def value(self, item: object) -> Any:
        """What stands for `item` in the graph, at this point of the function."""
        if isinstance(item, Traced):
            return self.memory.read(item.place)
        return self.sizes.operand(item.node) if isinstance(item, SYMBOLIC) else item

    def fresh(self, results: object, device: torch.device) -> Any:
        def wrapped(result: object) -> object:
            if isinstance(result, Tensor):
                return self.wrap(Place(result, Family()), device)
            return number(self.sizes.of(result)) if isinstance(result, Scalar) else result

        return mapped(wrapped, results)

    def items(self, x: Traced, count: int) -> list[Any]:
        """Its elements, of which there must be so many, as numbers from data."""
        if x.dtype not in DTYPES:
            raise refusal(f"jit cannot read a number from a tensor of {dtype_name(x.dtype)}")
        value = self.value(x)
        return [number(self.sizes.of(read_item(self.ops, value, n, count))) for n in range(count)]

    def device_of(self, op: OpOverload, args: Arguments, kwargs: Keywords) -> torch.device:
        """Of the op's results."""
        if kwargs.get("device"):
            return resolved(kwargs["device"])
        leaves = pytree.tree_leaves((args, kwargs))
        devices = [x.device for x in leaves if isinstance(x, Traced)]
        if not follows_first(op):
            devices.sort(key=lambda device: device.type == "cpu")
        return (*devices, torch.device("cpu"))[0]

    def compute(
        self, op: OpOverload, operands: Arguments, options: Keywords, device: torch.device
    ) -> Any:
        try:
            return self.calls.lower(op, operands, options, self._decide, device)
        except Unsupported as reason:
            if op is aten.view_copy.dtype:
                return self._retyped(operands[0], operands[1], device)
            if op is aten.view_as_real_copy.default and operands[0].position in self._pairs:
                return self.ops.set(self._pairs[operands[0].position])
            if not schemas.schema_of(op).views:
                returned = self.calls.add(op, operands, options, device).returned
                if op is aten.view_as_complex_copy.default:
                    self.recorder.require(operands[0].size(-1) == 2, "the last size must be 2")
                    self._pairs[returned.position] = operands[0]
                return laid_out(self.ops, op, returned, operands, options)
            copying = schemas.counterpart(op, f"{schemas.name_of(op)}_copy")
            if copying is None:
                raise refusal(f"jit cannot trace the view {op}: {reason}") from None
        return as_view(self.ops, op, self.compute(copying, operands, options, device), operands)

    def _retyped(self, x: Tensor, dtype: torch.dtype, device: torch.device) -> object:
        """ATen demands that strides suit the new size even where they reach no element. Ours need
        not be eager's there, so it is given a vector."""
        ops, op = self.ops, aten.view_copy.dtype
        if not x.ndim or dtype.itemsize <= x.dtype.itemsize or not {dtype, x.dtype} <= DTYPES:
            return self.calls.add(op, (x, dtype), {}, device).returned
        *rows, width = x.shape
        share = dtype.itemsize // x.dtype.itemsize
        self.recorder.require(width % share == 0, f"the last size must be a multiple of {share}")
        flat = self.calls.add(op, (ops.reshape(x, [-1]), dtype), {}, device).returned
        return ops.reshape(flat, [*rows, width // share])

    def _decide(self, scalar: Scalar) -> Any:
        return self.terms.decide(self.sizes.of(scalar))
