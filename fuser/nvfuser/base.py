"""What every op does with its operands and its results."""

import inspect
import numbers
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any, TypeVar, cast

import torch

from concretize.errors import DefinitionError
from concretize.graph.ir import DTYPES
from fuser.aten.from_data import read_item
from fuser.builder.values import Scalar, Tensor
from fuser.definition.ops import DefinitionOps, inline
from fuser.nvfuser.promotion import kind
from fuser.nvfuser.transcript import Transcript
from fuser.nvfuser.values import NUMBER_TYPES, Extent, Operand, TensorView, Val

Method = TypeVar("Method", bound=Callable[..., Any])
_PYTHON_TYPES = (bool, int, float, complex)
"""By `kind`."""


def op(method: Method, name: str | None = None) -> Method:
    """Writes each call in the transcript. A result must be a new `Val`, or a tuple of such."""
    signature, name = inspect.signature(method), name or method.__name__

    @wraps(method)
    def recorded(self: "BaseOps", *args: object, **kwargs: object) -> object:
        self.recorder.check_open()
        try:
            given = signature.bind(self, *args, **kwargs).arguments
        except TypeError as error:
            raise self.refuse(f"{name}: {error}") from None
        positional, named = list[object](), dict[str, object]()
        for key, value in list(given.items())[1:]:
            parameter = signature.parameters[key]
            if parameter.annotation is TensorView:
                self.tensor(value, f"{name}: `{key}`")
            if parameter.annotation is bool and isinstance(value, torch.dtype):
                raise self.refuse(f"{name}: `{key}` must be True or False, but is {value!r}")
            is_operand = parameter.annotation is TensorView and not named
            if parameter.kind is parameter.VAR_POSITIONAL:
                positional += value
            elif is_operand or parameter.kind is parameter.POSITIONAL_ONLY:
                positional.append(value)
            elif value is not parameter.default:
                named[key] = value
        result = method(self, *args, **kwargs)
        results = result if isinstance(result, tuple) else (result,)
        self.transcript.add(results, f"ops.{name}", positional, named)
        return result

    recorded.__name__ = name
    return cast(Method, recorded)


class BaseOps:
    def __init__(self, core: DefinitionOps, transcript: Transcript) -> None:
        self.core, self.recorder, self.transcript = core, core.recorder, transcript

    def refuse(self, message: str) -> DefinitionError:
        return self.recorder.refuse(message)

    def method(self, name: str, dtype: torch.dtype) -> Callable[..., Any]:
        """The op of `fd.ops` with this name. The builder's own take no complex numbers."""
        if dtype.is_complex and hasattr(torch, name):
            return partial(inline, self.core, name, getattr(torch, name))
        own: Callable[..., Any] = getattr(self.core, name)
        return own

    def as_value(self, tensor: Tensor) -> TensorView:
        return TensorView(self, tensor)

    def val(self, given: object) -> Val:
        """A Python number becomes a constant."""
        if isinstance(given, Val):
            if given.ops is not self:
                raise self.refuse("this value belongs to another fusion")
            return given
        kinds = (bool, numbers.Integral, numbers.Real, numbers.Complex)
        for wanted, plain in zip(kinds, _PYTHON_TYPES):
            if isinstance(given, wanted):
                return Val(self, plain(given), NUMBER_TYPES[plain])
        name = f"{type(given).__module__}.{type(given).__name__}"
        raise self.refuse(f"expected a value of this fusion or a number, but got {name}")

    def tensor(self, given: object, what: str) -> Tensor:
        if not isinstance(given, TensorView):
            raise self.refuse(f"{what} must be a tensor of this fusion, not {type(given).__name__}")
        held: Tensor = self.val(given).held
        return held

    def checked_type(self, dtype: object) -> torch.dtype:
        if not isinstance(dtype, torch.dtype):
            raise self.refuse(f"`dtype` must be a member of `DataType`, but is {dtype!r}")
        return dtype

    def retyped(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """Kernels have no type of eight bits that is a float, so torch converts those."""
        if x.dtype is dtype or {x.dtype, dtype} <= DTYPES:
            return self.core.cast(x, dtype)
        converted: Tensor = self.core.to(x, dtype)
        return converted

    def converted(self, given: Operand, dtype: torch.dtype) -> Any:
        """What it holds, in `dtype`. A number only changes its kind."""
        held = self.val(given).held
        if isinstance(held, Tensor):
            return self.retyped(held, dtype)
        if isinstance(held, Scalar):
            real = dtype.to_real() if dtype.is_complex else dtype
            return held if kind(held.dtype) == kind(real) else self.core.cast(held, real)
        try:
            return _PYTHON_TYPES[kind(dtype)](held if dtype.is_complex else held.real)
        except (OverflowError, ValueError):
            raise self.refuse(f"{held} cannot be converted to {dtype}") from None

    def as_tensor(self, given: Operand, dtype: torch.dtype) -> Tensor:
        """A scalar gets rank 0, and overflows as a cast does."""
        held = self.converted(given, dtype)
        if isinstance(held, complex):
            parts = (self.core.full([], part, torch.float64) for part in (held.real, held.imag))
            held = self.core.complex(*parts)
        elif not isinstance(held, Tensor):
            held = self.core.full([], held, self.recorder.node(held).dtype)
        return self.retyped(held, dtype)

    def number(self, given: Operand, dtype: torch.dtype | None = None) -> Any:
        """A scalar as the host has it."""
        value = self.val(given)
        if value.is_tensor():
            raise self.refuse("expected a scalar, but got a tensor")
        held = self.converted(value, dtype or value.type)
        return read_item(self.core, held) if isinstance(held, Tensor) else held

    def extents(self, given: Sequence[Extent], what: str) -> list[Any]:
        """nvFuser truncates a float scalar that is used as a size."""
        listed = [self] if isinstance(given, Val) else self.recorder.listed(given, what)
        if not all(isinstance(x, Val | numbers.Integral) for x in listed):
            raise self.refuse(f"`{what}` must be a list of ints and scalars")
        return [self.number(x, torch.int64) for x in given]
