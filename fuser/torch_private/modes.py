"""The dispatcher's state, and a mode that sees every op."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch._ops import OpOverload
from torch.autograd import grad_mode
from torch.utils._python_dispatch import TorchDispatchMode

_C: Any = torch._C

function_modes: Callable[[], int] = _C._len_torch_function_stack
function_mode_at: Callable[[int], Any] = _C._get_function_stack_at
dispatch_modes: Callable[[], int] = _C._len_torch_dispatch_stack
transforms_active: Callable[[], bool] = _C._are_functorch_transforms_active
autocast_active: Callable[[], bool] = _C._is_any_autocast_enabled
without_autocast: Callable[[], Any] = _C._DisableAutocast
without_torch_function: Callable[[], Any] = _C.DisableTorchFunction
forward_ad: Any = torch.autograd.forward_ad
FORWARD_AD_LEVEL = "_current_level"
"""This attribute of `forward_ad` is negative unless forward-mode derivatives are being taken."""


def saving_hook() -> object:
    """The innermost `saved_tensors_hooks`'s function that packs."""
    hooks = _C._autograd._top_saved_tensors_default_hooks(True)
    return hooks and hooks[0]


def gradients_in_modes(outputs: Sequence[Any], inputs: Sequence[Any], given: Sequence[Any]) -> Any:
    """`torch.autograd.grad` with unused inputs allowed. That one would leave the function modes,
    so they would miss a custom `backward` and what a checkpoint runs again."""
    run: Any = torch.autograd.graph._engine_run_backward
    return run((*outputs,), (*given,), False, False, (*inputs,), True, accumulate_grad=False)


class DispatchMode(TorchDispatchMode):
    def __init__(
        self, handler: Callable[[OpOverload, Sequence[object], dict[str, object]], object]
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._handler = handler

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or else torch imports Dynamo, to hide the handler from it

    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        with without_torch_function():
            return self._handler(func, args, kwargs or {})


class _HiddenDispatchMode(DispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return True

    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        with without_torch_function():
            return self._handler(func, args, kwargs or {})


def dynamo_is_loaded() -> bool:
    """If not, nothing has been through `torch.compile`."""
    return "torch._dynamo" in sys.modules


def dispatch_mode(handler: Callable[..., object]) -> DispatchMode:
    """If the function calls one that is compiled, Dynamo must not compile the handler."""
    return (_HiddenDispatchMode if dynamo_is_loaded() else DispatchMode)(handler)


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

    def __init__(self, whole: object, name: str, read: Callable[[], object]) -> None:
        self._whole, self._name, self._read = whole, name, read

    def __getattr__(self, name: str) -> object:
        return self._read() if name == self._name else getattr(self._whole, name)


@contextmanager
def default_generators_wrapped(wrap: Callable[[torch.Generator], object]) -> Iterator[None]:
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


def autograd_node() -> str | None:
    """The name of the node whose backward formula this thread is in."""
    node = _C._current_autograd_node()
    return None if node is None else node.name()
