"""All that tracing needs of torch's private API."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, NamedTuple, Self

import torch
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch.autograd import grad_mode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["OpOverload", "pytree"]

_C: Any = torch._C
_COMPOSITE = _C.DispatchKey.CompositeImplicitAutograd

function_modes: Callable[[], int] = _C._len_torch_function_stack
function_mode_at: Callable[[int], Any] = _C._get_function_stack_at
dispatch_modes: Callable[[], int] = _C._len_torch_dispatch_stack
transforms_active: Callable[[], bool] = _C._are_functorch_transforms_active
autocast_active: Callable[[], bool] = _C._is_any_autocast_enabled
without_autocast: Callable[[], Any] = _C._DisableAutocast
without_torch_function: Callable[[], Any] = _C.DisableTorchFunction
forward_ad: Any = torch.autograd.forward_ad
"""Its `_current_level` is negative unless forward-mode derivatives are being taken."""

HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
"""The attributes in which a module keeps its hooks."""
GLOBAL_HOOKS = {
    f"torch.nn.modules.module._global{name}": getattr(torch.nn.modules.module, f"_global{name}")
    for name in HOOKS
}
"""Those that run for every module."""


class Wrapper(torch.Tensor):
    """A tensor with no data. C++ asks `__torch_dispatch__` for its sizes and strides."""

    __torch_function__ = _C._disabled_torch_function_impl

    @classmethod
    def make(cls, sizes: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Self:
        wrapper: Self = torch.Tensor._make_wrapper_subclass(
            cls,
            sizes,
            strides=[1] * len(sizes),
            dtype=dtype,
            device=device,
            dispatch_sizes_strides_policy="sizes",
            storage_size=0,
        )
        # Or else a composite op that reads its operand's data would follow a null pointer.
        _C._set_throw_on_mutable_data_ptr(wrapper)
        return wrapper


class DispatchMode(TorchDispatchMode):
    def __init__(self, handler: Callable[[OpOverload, Sequence[Any], dict[str, Any]], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._handler = handler

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or else torch imports Dynamo, to hide the handler from it

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_torch_function():
            return self._handler(func, args, kwargs or {})


class _HiddenDispatchMode(DispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_torch_function():
            return self._handler(func, args, kwargs or {})


def dispatch_mode(handler: Callable[..., Any]) -> DispatchMode:
    """If the function calls one that is compiled, Dynamo must not compile the handler."""
    return (_HiddenDispatchMode if "torch._dynamo" in sys.modules else DispatchMode)(handler)


@contextmanager
def tracing_state(autograd: bool) -> Iterator[None]:
    """Without autograd, a composite op such as `linear` reaches a dispatch mode whole."""
    with ExitStack() as stack:
        if autograd:
            # Else the gradient of a write through a view is taken with `as_strided`.
            stack.enter_context(grad_mode._force_original_view_tracking(True))
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(torch.autograd.set_detect_anomaly(False))
        else:
            stack.enter_context(_C._AutoDispatchBelowADInplaceOrView())
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        yield


@contextmanager
def untraced() -> Iterator[None]:
    with without_torch_function(), _C._DisableTorchDispatch():
        yield


class _Except:
    """An object, but for one attribute."""

    def __init__(self, whole: Any, name: str, read: Callable[[], Any]) -> None:
        self._whole, self._name, self._read = whole, name, read

    def __getattr__(self, name: str) -> Any:
        return self._read() if name == self._name else getattr(self._whole, name)


@contextmanager
def default_generators_wrapped(wrap: Callable[[torch.Generator], Any]) -> Iterator[None]:
    """For the functions of `torch.random` and `torch.cuda.random`, which reach them through their
    own globals. All other code still sees the generators themselves."""
    of_cpu, of_gpus = vars(torch.random), vars(torch.cuda.random)
    gpus = torch.cuda
    cuda = _Except(gpus, "default_generators", lambda: [*map(wrap, gpus.default_generators)])
    before = of_cpu["default_generator"], of_gpus["torch"]
    of_cpu["default_generator"] = wrap(before[0])
    of_gpus["torch"] = _Except(torch, "cuda", lambda: cuda)
    try:
        yield
    finally:
        of_cpu["default_generator"], of_gpus["torch"] = before


def wants_plain_numbers(error: RuntimeError) -> bool:
    """Whether a kernel or a binding that was not written for symbolic ints has met one."""
    return any(text in str(error) for text in ("only concrete integers", "found type 'Int'"))


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


class Schema(NamedTuple):
    names: tuple[str, ...]
    scalars: tuple[str, ...]
    """The arguments that take any kind of number."""
    written: tuple[str, ...]
    """The arguments that the op changes."""
    returned: tuple[str | None, ...]
    """For each result, the written argument that it is."""
    views: bool
    """Whether the results may view the first argument."""
    composite: bool
    """Whether C++ defines it by other ops."""


@cache
def schema_of(op: OpOverload) -> Schema:
    arguments, returns = op._schema.arguments, op._schema.returns
    written = {a.name: a.alias_info for a in arguments if a.alias_info and a.alias_info.is_write}
    by_alias = {frozenset(alias.before_set): name for name, alias in written.items()}
    aliases = [frozenset(r.alias_info.before_set if r.alias_info else ()) for r in returns]
    return Schema(
        tuple(argument.name for argument in arguments),
        tuple(argument.name for argument in arguments if "number" in str(argument.type)),
        tuple(written),
        tuple(by_alias.get(alias) if alias else None for alias in aliases),
        not written and any(result.alias_info for result in returns),
        _C._dispatch_has_kernel(op.name())
        and _C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE),
    )


def name_of(op: OpOverload) -> str:
    """`add_` for `aten.add_.Tensor`."""
    return op._schema.name.partition("::")[2]


@cache
def counterpart(op: OpOverload, name: str) -> OpOverload | None:
    """The overload of `aten.<name>` that takes what `op` takes, `out=` aside, and is pure."""

    def types(overload: OpOverload) -> list[str]:
        return [str(a.type) for a in overload._schema.arguments if not a.is_out]

    packet = getattr(torch.ops.aten, name, None) if op.namespace == "aten" else None
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return next((o for o in overloads if types(o) == types(op) and not o._schema.is_mutable), None)


def has_decomposition(op: OpOverload) -> bool:
    return op in decomposition_table


def run_composite(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return op._op_dk(_COMPOSITE, *args, **kwargs)


def _operation(op: str) -> Callable[..., Any]:
    return lambda self, *others: self.table(op, self, *others)


class SymbolicNode:
    """What C++ asks of the `node` of a `torch.SymInt`, in terms of a `Term` and its table."""

    table: Any
    value: Any
    fixed: bool
    shape_env = expr = None

    add, sub, mul, mod = map(_operation, ("add", "sub", "mul", "remainder"))
    truediv = float_truediv = int_truediv = _operation("div")
    floordiv = int_floordiv = _operation("floor_divide")
    pow = float_pow = _operation("pow")
    eq, ne, gt, lt, le, ge = map(_operation, ("eq", "ne", "gt", "lt", "le", "ge"))
    sym_min, sym_max, sym_ite = map(_operation, ("minimum", "maximum", "where"))
    sym_and, sym_or, sym_not = map(_operation, ("logical_and", "logical_or", "logical_not"))
    and_, or_ = sym_and, sym_or
    ceil, floor, neg, sym_float = map(_operation, ("ceil", "floor", "neg", "float"))

    def clone(self) -> Self:
        return self

    def wrap_int(self, number: Any) -> Any:
        return self.table.constant(number)

    wrap_float = wrap_bool = wrap_int

    def is_int(self) -> bool:
        return type(self.value) is int

    def is_float(self) -> bool:
        return type(self.value) is float

    def is_bool(self) -> bool:
        return type(self.value) is bool

    def is_nested_int(self) -> bool:
        return False

    def is_constant(self) -> bool:
        return self.fixed

    def is_symbolic(self) -> bool:
        return not self.is_constant()

    def has_hint(self) -> bool:
        return True

    def maybe_as_int(self) -> Any:
        return self.value if self.is_constant() else None

    def guard_int(self, *place: Any) -> Any:
        return self.table.decide(self)

    guard_float = guard_bool = guard_size_oblivious = expect_true = int_ = bool_ = guard_int

    def statically_known_true(self, *place: Any) -> bool:
        return self.is_constant() and bool(self.value)

    # With these two, C++ asks whether it may leave a path that suits all sizes. Staying on that
    # path needs no guard.
    def guard_or_false(self, *place: Any) -> bool:
        return bool(self.value and self.table.decide(self))

    def guard_or_true(self, *place: Any) -> bool:
        return bool(self.value or self.table.decide(self))

    def _graph_repr(self) -> Any:
        return repr(self.value)

    str = _graph_repr


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`apply` without its Python wrapper, which only serves functorch's transforms."""
    base: Any = super(torch.autograd.Function, function)
    apply: Callable[..., Any] = base.apply
    return apply
