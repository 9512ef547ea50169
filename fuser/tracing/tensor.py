"""The tensors that a traced function sees, and the Python calls that never reach ATen."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch.overrides import TorchFunctionMode

from concretize.errors import OutOfRangeError, TraceError, located
from concretize.graph.ir import dtype_name
from fuser.builder.source import users_line
from fuser.torch_private import modes, pytree
from fuser.torch_private.sym_nodes import wants_plain_numbers
from fuser.torch_private.tensors import Wrapper
from fuser.tracing import powers, subscripts
from fuser.tracing.numbers import SYMBOLIC, decided, number, numpy_type
from fuser.tracing.places import Place
from fuser.tracing.sizes import Shape

if TYPE_CHECKING:
    from fuser.tracing.tracer import Tracer

_NEED_DATA = (
    *("item", "tolist", "numpy", "data_ptr", "untyped_storage", "storage_offset", "backward"),
    *("__bool__", "__int__", "__float__", "__index__", "__complex__", "__array__", "__contains__"),
)
_READ_DATA = ("tensor_split", "ctc_loss", "_pad_packed_sequence", "_pack_padded_sequence")
"""Composite ops whose C++ reads an operand's memory directly, where it would find none."""
_CONVERSIONS = ("to", "cpu", "cuda", "float", "double", "half", "bfloat16", "int", "long", "bool")


def refusal(message: str) -> TraceError:
    return TraceError(located(message + ".", users_line()))


def mapped(function: Callable[[Any], Any], items: Any) -> Any:
    """Applies `function` through the containers that torch's functions take."""
    if type(items) in (list, tuple, torch.Size):
        results = [mapped(function, item) for item in items]
        return results if isinstance(items, list) else tuple(results)
    if type(items) is dict:
        return {key: mapped(function, item) for key, item in items.items()}
    return function(items)


class Traced(Wrapper):
    """Answers questions about sizes and layout symbolically, or with a guard."""

    tracer: "Tracer"
    place: Place
    sizes: Shape
    subscript: tuple[Any, Any]
    """The tensor and the index that gave this view."""

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        leaves = pytree.tree_leaves((args, kwargs))
        tracer = next(leaf for leaf in leaves if isinstance(leaf, Traced)).tracer
        with modes.without_torch_function():
            return tracer.dispatch(func, args, kwargs or {})

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return torch.Size(map(number, self.sizes))

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return len(self.sizes)

    def dim(self) -> int:
        return len(self.sizes)

    def _pick(self, numbers: Sequence[Any], dim: Any) -> Any:
        if dim is not None and not -len(numbers) <= decided(dim) < len(numbers):
            message = f"axis {dim} is out of range for a tensor of rank {len(numbers)}."
            raise OutOfRangeError(located(message, users_line()))
        return numbers if dim is None else numbers[dim]

    def size(self, dim: Any = None) -> Any:
        return self._pick(self.shape, dim)

    def numel(self) -> Any:
        return number(self.tracer.terms.product(self.sizes))

    nelement = numel

    def stride(self, dim: Any = None) -> Any:
        tracer = self.tracer
        strides = tracer.layouts.strides(tracer.memory.layout(self.place))
        return self._pick([number(tracer.terms.item(strides, a)) for a in range(self.ndim)], dim)

    def is_contiguous(self, memory_format: Any = torch.contiguous_format) -> bool:
        tracer = self.tracer
        return tracer.layouts.is_contiguous(tracer.memory.layout(self.place), memory_format)

    def contiguous(self, memory_format: Any = torch.contiguous_format) -> Any:
        if self.tracer.decides_views and self.is_contiguous(memory_format):
            return self
        if self.requires_grad and torch.is_grad_enabled():
            return with_gradient_of(self, lambda: self.tracer.contiguous(self, memory_format))
        return self.tracer.contiguous(self, memory_format)

    def ravel(self) -> Any:
        """C++ takes every traced tensor for contiguous, and so would never copy."""
        return self.contiguous().view(-1)

    def __len__(self) -> int:
        if not self.sizes:
            raise refusal("a tensor of rank 0 has no length")
        return int(self.size(0))

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self)))

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Traced({dtype_name(self.dtype)}, rank {self.ndim})"

    def __format__(self, specification: str) -> str:
        return repr(self)

    __getitem__ = subscripts.get_item
    __setitem__ = subscripts.set_item


def _needs_data(name: str) -> Callable[..., NoReturn]:
    def method(self: Traced, *args: Any, **kwargs: Any) -> NoReturn:
        raise refusal(
            f"jit cannot trace `{name}`: a tensor has no data while its function is traced. "
            "Use `torch.where` for a branch, or do this outside the function"
        )

    return method


for _name in _NEED_DATA:
    setattr(Traced, _name, _needs_data(_name))


def with_gradient_of(x: Traced, make: Callable[[], Traced]) -> Traced:
    """Gives `make()`, which holds the values of `x`, the gradient of a copy of `x`."""
    result: Traced = _Identity.apply(x, make)  # type: ignore[no-untyped-call]
    return result


class _Identity(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Traced, make: Callable[[], Traced]) -> Traced:
        return make()

    @staticmethod
    def backward(ctx: Any, grad: Traced) -> tuple[Traced, None]:
        return grad, None


def _has_symbols(data: Any) -> bool:
    if isinstance(data, list | tuple):
        return any(map(_has_symbols, data))
    return isinstance(data, (*SYMBOLIC, Traced))


def _from_symbols(
    data: Any, dtype: torch.dtype | None = None, device: Any = None, requires_grad: bool = False
) -> torch.Tensor:
    """`torch.tensor`, which would otherwise guard on every number in `data`."""
    if requires_grad:
        return _from_symbols(data, dtype, device).requires_grad_()
    if isinstance(data, list | tuple):
        return torch.stack([_from_symbols(item, dtype, device) for item in data])
    if isinstance(data, torch.Tensor):
        return data.detach().to(device or data.device, dtype or data.dtype, copy=True)
    if dtype is None and numpy_type(data):
        dtype = getattr(torch, data.dtype.name)
    if isinstance(data, float) and (dtype := dtype or torch.get_default_dtype()).is_floating_point:
        return torch.full((), data, dtype=torch.float64, device=device).to(dtype)  # may overflow
    return torch.full((), data, dtype=dtype, device=device)


def _in_format(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A conversion that names a format and changes nothing else copies an image only if that has
    another format, which C++ cannot see. Gives None for any other conversion."""
    x, form = args[0], kwargs.get("memory_format")
    if form in (None, torch.preserve_format) or not isinstance(x, Traced) or x.ndim < 4:
        return None
    if func(*args, **kwargs | {"memory_format": torch.preserve_format}) is not x:
        return None
    layouts, model = x.tracer.layouts, x.tracer.memory.layout(x.place)
    stays = form == torch.contiguous_format and not layouts.is_channels_last(model)
    return x if stays else x.contiguous(form)


class FunctionMode(TorchFunctionMode):
    """Swaps the real tensors that a function closes over for inputs of the trace, before even
    their sizes are read."""

    def __init__(self, tracer: "Tracer") -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._tracer.interrupts.deliver()
        given, name = args, getattr(func, "__name__", "")
        args, kwargs = self._tracer.lifted(args), self._tracer.lifted(kwargs or {})
        first = args[0] if args else None
        if name in ("__get__", "__set__") and isinstance(first, Traced):
            attribute = getattr(func.__self__, "__name__", "")
            outside = first.place.family.input is not None
            # Autograd clears the hooks of a view whose base has been written.
            sets = name == "__set__" and not (attribute == "_backward_hooks" and args[1] is None)
            if outside and (attribute == "grad" or sets):
                raise refusal(f"jit cannot trace this use of `.{attribute}` of an input")
            if name == "__get__" and attribute in vars(Traced):
                return getattr(first, attribute)
        elif isinstance(first, Traced) and name in vars(Traced):
            return getattr(first, name)(*args[1:], **kwargs)
        if name == "_set_grad_enabled" and first:
            self._tracer.enables_grad = True
        if (
            name in powers.NAMES
            and (power := powers.differentiable_power(name, args, kwargs)) is not None
        ):
            return given[0] if given and power is first else power
        if name in _READ_DATA and any(isinstance(x, Traced) for x in (*args[1:], *kwargs.values())):
            raise refusal(f"jit cannot trace `{name}` with sizes that are held in a tensor")
        if name in _CONVERSIONS and (same := _in_format(func, args, kwargs)) is not None:
            return given[0] if same is first else same
        copies = func is torch.tensor or (func is torch.as_tensor and not isinstance(first, Traced))
        if copies and _has_symbols(first):
            return _from_symbols(*args, **kwargs)
        try:
            result = func(*args, **kwargs)
        except RuntimeError as error:
            if not wants_plain_numbers(error):
                raise
            result = func(*mapped(decided, args), **mapped(decided, kwargs))
        if self._tracer.false_views:
            result = mapped(self._cut_loose, result)
            self._tracer.false_views.clear()
        # So that `self.total += x` leaves the real tensor in `self`.
        return given[0] if args and result is first else result

    def _cut_loose(self, item: Any) -> Any:
        """Tells autograd that what it took for a view is a copy."""
        tracer = self._tracer
        if not (isinstance(item, Traced) and item.place.family in tracer.false_views):
            return item
        return with_gradient_of(item, lambda: tracer.wrap(item.place, item.device))
