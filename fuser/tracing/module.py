"""What `jit` gives for a module or a bound method. Both copy and pickle as their owner does."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

_OF_WRAPPER = ("definition", "_traces")

Jit = Callable[[Any], object]
"""`jit` itself, which makes a wrapper again around a copy."""


class JitCallable(functools.partial[Any]):
    """A function would not do, since a copy of a model would share it, and so run the original."""

    __wrapped__: Callable[..., object]
    jit_again: Jit

    def __reduce__(self) -> tuple[object, ...]:
        return self.jit_again, (self.__wrapped__,)


class JitModule:
    """The first base of a subclass of the module's own class.

    An instance shares the module's `__dict__`. So the two have the same parameters, children,
    hooks and mode, and every method of the class works on either. Only a call differs.
    """

    __slots__ = ()
    __wrapped__: Any
    _jit_again: Jit
    _jit_call: Callable[..., object]
    _jit_forward: Callable[..., object]

    def __init_subclass__(cls) -> None:
        """Keeps the subclass out of any registry that the module's class has."""

    def __new__(cls, *args: object, **kwargs: object) -> Any:
        return cls.__bases__[1](*args, **kwargs)  # for a method that calls `type(self)(...)`

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self._jit_call(*args, **kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """The module's, which a parametrization may replace."""
        return type(self.__wrapped__)

    def __getattr__(self, name: str) -> object:
        if name in _OF_WRAPPER and not hasattr(self.__wrapped__, name):
            return getattr(self._jit_call, name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.__wrapped__, name, value)

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        return self._jit_again, (self.__wrapped__,)

    def __copy__(self) -> object:
        return self._jit_again(copy.copy(self.__wrapped__))

    def __deepcopy__(self, memo: dict[int, object]) -> object:
        original = copy.deepcopy(self.__wrapped__, memo)
        return memo[id(self)] if id(self) in memo else self._jit_again(original)


@functools.lru_cache(256)
def _subclass(kind: Any) -> Any:
    def forward(self: JitModule, *args: object, **kwargs: object) -> object:
        return self._jit_forward(*args, **kwargs)

    if inspect.isfunction(original := inspect.getattr_static(kind, "forward")):
        functools.update_wrapper(forward, original)
    members = {name: getattr(kind, name) for name in ("__module__", "__qualname__", "__doc__")}
    slots = ("__wrapped__", "_jit_again", "_jit_call", "_jit_forward")
    members |= {"__slots__": slots, "forward": forward}
    return type(kind)(kind.__name__, (JitModule, kind), members)


def jit_module(module: torch.nn.Module, wrap: Callable[[Any], object], jit: Jit) -> object:
    """`wrap` compiles a callable."""
    kind: Any = type(module)
    jitted = object.__new__(_subclass(kind))
    object.__setattr__(jitted, "__dict__", vars(module))
    object.__setattr__(jitted, "__wrapped__", module)
    object.__setattr__(jitted, "_jit_again", jit)
    object.__setattr__(jitted, "_jit_call", wrap(module))
    object.__setattr__(jitted, "_jit_forward", wrap(module.forward))
    return jitted
