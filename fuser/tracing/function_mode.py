"""Sees each call of a torch function before C++ does, and answers those that never reach ATen."""

import inspect
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch.overrides import TorchFunctionMode

from concretize.graph.ir import INTEGERS
from fuser.torch_private.names import BACKWARD_HOOKS, SET_GRAD_ENABLED
from fuser.torch_private.sym_nodes import wants_plain_numbers
from fuser.tracing import lasting, powers
from fuser.tracing.from_data import REWRITTEN
from fuser.tracing.numbers import SYMBOLIC, decided, numpy_type
from fuser.tracing.recording import Recording
from fuser.tracing.tensor import Traced, mapped, refusal, with_gradient_of
from fuser.tracing.terms import NeedsData
from fuser.tracing.watch import unwatched

_READ_DATA = ("tensor_split", "ctc_loss", "_pad_packed_sequence", "_pack_padded_sequence")
"""Composite ops whose C++ reads an operand's memory directly, where it would find none."""
_MATMULS = ("matmul", "__matmul__", "linalg_matmul")
_CONVERSIONS = ("to", "cpu", "cuda", "float", "double", "half", "bfloat16", "int", "long", "bool")


def _has_symbols(data: object) -> bool:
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


def _in_format(func: Any, args: Sequence[object], kwargs: dict[str, object]) -> object:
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


def _holds_an_int(x: object) -> bool:
    return isinstance(x, Traced) and not x.ndim and x.dtype in INTEGERS


def _as_int(x: Any) -> object:
    return x.item() if _holds_an_int(x) else x


def _with_numbers(func: Any, args: Any, kwargs: Any) -> object:
    """Where C++ is given a tensor for an int, it asks for its value before it does anything else.
    The call is then made again, with the number read."""
    try:
        return func(*args, **kwargs)
    except NeedsData:
        if inspect.isfunction(func) or not any(map(_holds_an_int, (*args[1:], *kwargs.values()))):
            raise
    return func(*args[:1], *map(_as_int, args[1:]), **mapped(_as_int, kwargs))


def _ends_contiguous(name: str, operands: Sequence[object]) -> bool:
    """Whether eager's C++ calls `contiguous` in this op, which does nothing to a traced tensor."""
    x = operands[0] if operands else None
    if not isinstance(x, Traced):
        return False
    if name == "group_norm":
        return not x.tracer.layouts.is_channels_last(x.tracer.memory.layout(x.place))
    return name in _MATMULS and x.ndim == 2 and getattr(operands[1], "ndim", 0) > 2


class FunctionMode(TorchFunctionMode):
    """Swaps the real tensors that a function closes over for inputs of the trace, before even
    their sizes are read."""

    def __init__(self, tracer: Recording) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        self._tracer.interrupts.deliver()
        given, name = args, getattr(func, "__name__", "")
        args, kwargs = unwatched(self._tracer.lifted, (args, kwargs or {}))
        first = args[0] if args else None
        if name in ("__get__", "__set__") and isinstance(first, Traced):
            attribute = getattr(func.__self__, "__name__", "")
            outside = first.place.family.input is not None
            # Autograd clears the hooks of a view whose base has been written.
            sets = name == "__set__" and not (attribute == BACKWARD_HOOKS and args[1] is None)
            if attribute == "grad" and not sets and self._tracer.is_input(first):
                return self._tracer.gradient_of(first)
            if outside and (attribute == "grad" or sets):
                raise refusal(f"jit cannot trace this use of `.{attribute}` of an input")
            if lasting.reads_history(attribute, self._tracer.names):
                self._tracer.touches_lasting |= self._tracer.is_input(first)
            if name == "__get__" and attribute in vars(Traced):
                return getattr(first, attribute)
        elif isinstance(first, Traced) and name in vars(Traced):
            return getattr(first, name)(*args[1:], **kwargs)
        elif isinstance(first, Traced) and lasting.marks(name, first, args, kwargs):
            if self._tracer.is_input(first):
                self._tracer.touches_lasting = True
                if lasting.needs_real_leaf(name, first):
                    return given[0]
        elif name == "retain_grad":
            self._tracer.touches_lasting = True
        if name == SET_GRAD_ENABLED and first:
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
        is_plain_call = name in REWRITTEN and "out" not in kwargs
        if is_plain_call and (rewritten := REWRITTEN[name](*args, **kwargs)) is not None:
            return given[0] if args and rewritten is first else rewritten
        self._tracer.function = name
        try:
            result = _with_numbers(func, args, kwargs)
        except RuntimeError as error:
            if not wants_plain_numbers(error):
                raise
            result = func(*mapped(decided, args), **mapped(decided, kwargs))
        finally:
            self._tracer.function = ""
        if "out" not in kwargs and _ends_contiguous(name, [*args, *kwargs.values()]):
            result = cast("Traced", result).contiguous()
        if self._tracer.false_views:
            result = mapped(self._cut_loose, result)
            self._tracer.false_views.clear()
        # So that `self.total += x` leaves the real tensor in `self`.
        return given[0] if args and result is first else result

    def _cut_loose(self, item: object) -> object:
        """Tells autograd that what it took for a view is a copy."""
        tracer = self._tracer
        if not (isinstance(item, Traced) and item.place.family in tracer.false_views):
            return item
        return with_gradient_of(item, lambda: tracer.wrap(item.place, item.device))
