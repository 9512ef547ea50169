"""Keeps programs in AOTAutogradCache, so that another process need not trace them again."""

import io
import logging
import operator
import pickle
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import reduce
from types import FunctionType
from typing import Any, Protocol

import torch
from torch._functorch import config as autograd_config
from torch._functorch._aot_autograd.autograd_cache import BypassAOTAutogradCache
from torch._functorch.aot_autograd import SerializableAOTDispatchCompiler  # type: ignore[attr-defined]
from torch._inductor.output_code import OutputCode
from torch._ops import OpOverload
from torch.fx.experimental import symbolic_shapes

log = logging.getLogger("fuser.backend")

_LINKED: ContextVar[list["Compiled"] | None] = ContextVar("linked", default=None)
_SETTINGS = {"bundled_autograd_cache": True, "force_non_lazy_backward_lowering": True}
"""A backward pass that is built lazily would be built after these settings have ended."""


class Linkable(Protocol):
    def link(self) -> Callable[[list[Any]], Any]: ...


def _find_op(name: str) -> Any:
    return operator.attrgetter(name)(torch.ops)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, OpOverload):
            return _find_op, (str(value),)
        if isinstance(value, FunctionType) and (snippet := getattr(value, "snippet", None)):
            return type(snippet).define, (snippet,)
        return NotImplemented


class Compiled(OutputCode):
    """A program, in the form that AOTAutograd runs and saves."""

    def __init__(self, program: Linkable, backward: bool, bare: bool) -> None:
        super().__init__()
        self._boxed_call = True  # on the instance, since wrappers copy its attributes
        self._time_taken_ns = 0
        self.program: Linkable | bytes = program
        self.backward = backward
        self.bare = bare
        """Whether it may be called without AOTAutograd's wrappers."""
        self.run: Any = None
        self.post_compile()

    def __call__(self, inputs: Any) -> Any:
        return self.run(inputs)

    def prepare_for_serialization(self) -> None:
        """This is called on a copy."""
        buffer = io.BytesIO()
        try:
            with torch.utils._python_dispatch._disable_current_modes():
                _Pickler(buffer).dump(self.program)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise BypassAOTAutogradCache(f"a constant cannot be saved: {error}") from error
        self.program, self.run = buffer.getvalue(), None

    def post_compile(self, *unused: Any, **also_unused: Any) -> None:
        if isinstance(self.program, bytes):
            with torch.utils._python_dispatch._disable_current_modes():
                self.program = pickle.loads(self.program)
        assert not isinstance(self.program, bytes)
        self.run = self.program.link()
        if self.backward:  # it may be called from code that Dynamo is watching
            self.run = torch.compiler.disable(self.run)
        if (linked := _LINKED.get()) is not None:
            linked.append(self)

    def set_triton_bundle(self, triton_bundle: Any) -> None:
        """Kernels have a cache of their own."""


def cacheable(compiler: Callable[..., Compiled]) -> Any:
    return SerializableAOTDispatchCompiler(Compiled, compiler)


@contextmanager
def _guards_without_branches() -> Iterator[None]:
    """A hit evaluates the entry's guards on symbolic ints. With Python's own `min` and `max`, that
    would add a guard for each branch of each slice."""
    names: dict[str, Any] = symbolic_shapes.SYMPY_INTERP
    before = dict(names)
    names["min"] = lambda *numbers: reduce(torch.sym_min, numbers)
    names["max"] = lambda *numbers: reduce(torch.sym_max, numbers)
    try:
        yield
    finally:
        del names["min"], names["max"]
        names.update(before)


@contextmanager
def trace_cache(tag: str | None) -> Iterator[list[Compiled]]:
    """Gives the list of the programs that are built or loaded meanwhile."""
    linked: list[Compiled] = []
    with ExitStack() as stack:
        stack.callback(_LINKED.reset, _LINKED.set(linked))
        settings: Any = autograd_config
        compiler_settings: Any = torch.compiler.config
        if not all(hasattr(settings, name) for name in _SETTINGS):
            log.info("This torch's AOTAutogradCache holds only Inductor's code.")
            stack.enter_context(settings.patch(enable_autograd_cache=False))
        elif tag is not None:
            both = f"{compiler_settings.cache_key_tag} fuser {tag}"
            stack.enter_context(compiler_settings.patch(cache_key_tag=both))
            stack.enter_context(settings.patch(_SETTINGS))
            stack.enter_context(_guards_without_branches())
        yield linked
