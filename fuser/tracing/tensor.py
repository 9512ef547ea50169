"""The tensors that a traced function sees."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, Protocol

import torch

from concretize.errors import OutOfRangeError, TraceError, located
from concretize.graph.ir import dtype_name
from fuser.builder.source import users_line
from fuser.torch_private import modes, pytree
from fuser.torch_private.schemas import OpOverload
from fuser.torch_private.tensors import Wrapper
from fuser.tracing import subscripts
from fuser.tracing.layouts import Layouts
from fuser.tracing.numbers import decided, number
from fuser.tracing.places import Memory, Place
from fuser.tracing.sizes import Shape
from fuser.tracing.terms import NeedsData, Terms

_NEED_DATA = (
    *("numpy", "data_ptr", "untyped_storage", "storage_offset", "backward"),
    *("__bool__", "__int__", "__float__", "__index__", "__complex__", "__array__", "__contains__"),
)


def refusal(message: str) -> TraceError:
    return TraceError(located(message + ".", users_line()))


def mapped(function: Callable[[object], object], items: Any) -> Any:
    """Applies `function` through the containers that torch's functions take."""
    if type(items) in (list, tuple, torch.Size):
        results = [mapped(function, item) for item in items]
        return results if isinstance(items, list) else tuple(results)
    if type(items) is dict:
        return {key: mapped(function, item) for key, item in items.items()}
    return function(items)


class Owner(Protocol):
    """What a traced tensor needs of the tracer that made it."""

    terms: Terms
    layouts: Layouts
    memory: Memory
    decides_views: bool
    may_call_whole: bool

    def dispatch(
        self, op: OpOverload, args: Sequence[object], kwargs: dict[str, object]
    ) -> object: ...

    def contiguous(self, x: "Traced", form: torch.memory_format) -> "Traced": ...

    def items(self, x: "Traced", count: int) -> list[Any]: ...


class Traced(Wrapper):
    """Answers questions about sizes and layout symbolically, or with a guard."""

    tracer: Owner
    place: Place
    sizes: Shape
    subscript: tuple[torch.Tensor, object] | None
    """The tensor and the index that gave this view."""

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: OpOverload, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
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

    def _pick(self, numbers: Sequence[object], dim: int | None) -> Any:
        if dim is not None and not -len(numbers) <= decided(dim) < len(numbers):
            message = f"axis {dim} is out of range for a tensor of rank {len(numbers)}."
            raise OutOfRangeError(located(message, users_line()))
        return numbers if dim is None else numbers[dim]

    def size(self, dim: int | None = None) -> Any:
        return self._pick(self.shape, dim)

    def numel(self) -> int:
        count: int = number(self.tracer.terms.product(self.sizes))
        return count

    nelement = numel

    def stride(self, dim: int | None = None) -> Any:
        tracer = self.tracer
        strides = tracer.layouts.strides(tracer.memory.layout(self.place))
        return self._pick([number(tracer.terms.item(strides, a)) for a in range(self.ndim)], dim)

    def is_contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> bool:
        tracer = self.tracer
        return tracer.layouts.is_contiguous(tracer.memory.layout(self.place), memory_format)

    def contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> "Traced":
        if self.tracer.decides_views and self.is_contiguous(memory_format):
            return self
        if self.requires_grad and torch.is_grad_enabled():
            return with_gradient_of(self, lambda: self.tracer.contiguous(self, memory_format))
        return self.tracer.contiguous(self, memory_format)

    def ravel(self) -> torch.Tensor:
        """C++ takes every traced tensor for contiguous, and so would never copy."""
        return self.contiguous().view(-1)

    def item(self) -> Any:
        return self.tracer.items(self, 1)[0]

    def tolist(self) -> Any:
        shape = list(map(self.tracer.terms.decide, self.sizes))
        rows = self.tracer.items(self, math.prod(shape))
        for axis in reversed(range(self.ndim)):
            starts = (row * shape[axis] for row in range(math.prod(shape[:axis])))
            rows = [rows[start : start + shape[axis]] for start in starts]
        return rows[0]

    def __len__(self) -> int:
        if not self.sizes:
            raise refusal("a tensor of rank 0 has no length")
        return int(self.size(0))

    def __iter__(self) -> Iterator[torch.Tensor]:
        return (self[row] for row in range(len(self)))

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"Traced({dtype_name(self.dtype)}, rank {self.ndim})"

    def __format__(self, specification: str) -> str:
        return repr(self)

    __getitem__ = subscripts.get_item
    __setitem__ = subscripts.set_item


def _needs_data(name: str) -> Callable[..., NoReturn]:
    def method(self: Traced, *args: object, **kwargs: object) -> NoReturn:
        message = (
            f"jit cannot trace `{name}`: a tensor has no data while its function is traced. "
            "Use `torch.where` for a branch, or do this outside the function."
        )
        raise NeedsData(located(message, users_line()))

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
