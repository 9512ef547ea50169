"""Keeps programs in AOTAutogradCache, so that another process need not trace them again."""

import io
import logging
import operator
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from types import FunctionType, SimpleNamespace
from typing import Any, Protocol
from unittest.mock import patch

import torch
from torch._functorch import config as autograd_config
from torch._functorch._aot_autograd import autograd_cache
from torch._functorch._aot_autograd.autograd_cache import BypassAOTAutogradCache
from torch._functorch.aot_autograd import SerializableAOTDispatchCompiler  # type: ignore[attr-defined]
from torch._inductor.codecache import sha256_hash
from torch._inductor.output_code import OutputCode
from torch._ops import OpOverload
from torch.fx import GraphModule

log = logging.getLogger("fuser.backend")

_LINKED: ContextVar[list["Compiled"] | None] = ContextVar("linked", default=None)
_FOLDER = "_get_tmp_dir_for_key"
_ATTENTION_KERNELS = ("flash", "mem_efficient", "math", "cudnn")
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

    def __init__(
        self,
        program: Linkable,
        backward: bool,
        bare: bool,
        written: frozenset[int] | None,
        savable: bool,
    ) -> None:
        super().__init__()
        self._boxed_call = True  # on the instance, since wrappers copy its attributes
        self._time_taken_ns = 0
        self.program: Linkable | bytes = program
        self.backward = backward
        self.bare = bare
        """Whether it may be called without AOTAutograd's wrappers."""
        self.written = written
        """The numbers of the inputs that it writes, or None if some have been merged."""
        self.savable = savable
        self.run: Any = None
        self.post_compile()

    def __call__(self, inputs: Any) -> Any:
        return self.run(inputs)

    def prepare_for_serialization(self) -> None:
        """This is called on a copy."""
        if not self.savable:
            raise BypassAOTAutogradCache("the trace holds for only some values of a float")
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


def can_cache(module: GraphModule) -> bool:
    """Whether the graph's own text says all that tracing it depends on. It does not if it has
    subgraphs, constants, hooks, annotations or ops that are defined outside torch."""
    needed: list[tuple[object, str]] = [(autograd_config, name) for name in _SETTINGS]
    needed += [(autograd_cache, "AOTAutogradCacheDetails")]
    needed += [(autograd_cache.AOTAutogradCache, _FOLDER)]
    if not all(hasattr(owner, name) for owner, name in needed):
        log.info("This torch's AOTAutogradCache holds only Inductor's code.")
        return False
    if any(True for _ in module.children()):
        return False
    for node in module.graph.nodes:
        op = getattr(node.target, "_qualified_op_name", None) or getattr(node.target, "_name", "")
        if node.op in ("get_attr", "call_module") or node.meta.get("custom"):
            return False
        if op and not op.startswith(("aten::", "prims::")):
            return False
    return True


def _key_details(tag: str, module: GraphModule, inputs: Any, config: Any, *unused: Any) -> Any:
    """What the cache hashes. The stock details import and hash all of Inductor and Triton, which
    takes longer than tracing a small graph does."""
    cuda, devices = torch.backends.cuda, ("cpu", "cuda")
    return SimpleNamespace(
        tags=(tag, torch.compiler.config.cache_key_tag),
        versions=(str(torch.__version__), torch.version.git_version, sys.version),
        module=module,
        # Guards say which values a trace serves. torch 2.14 would hash an int's value too.
        inputs=[("int", str(x)) if isinstance(x, torch.SymInt) else x for x in inputs],
        config=config,
        settings=_settings(autograd_config).save_config(),
        modes=(torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        autocast=[torch.is_autocast_enabled(d) and torch.get_autocast_dtype(d) for d in devices],
        defaults=(torch.get_default_dtype(), torch.get_default_device()),
        deterministic=torch.are_deterministic_algorithms_enabled(),
        libraries=(torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled),
        attention=[getattr(cuda, f"{name}_sdp_enabled")() for name in _ATTENTION_KERNELS],
        gpu=torch.cuda.is_initialized()
        and (torch.cuda.current_device(), torch.cuda.get_device_name()),
    )


def _checked_folder(folder_of: Callable[..., str], key: str) -> str:
    """A key's folder, without its damaged entries. torch names each entry by its checksum, but
    unpickles it unchecked."""
    folder = folder_of(key)
    try:
        for entry in Path(folder).glob("[!.]*"):  # the hidden files are being written
            if entry.name != sha256_hash(entry.read_bytes()):
                log.info("The saved trace %s is damaged, and will be traced again.", entry)
                entry.unlink(missing_ok=True)
    except OSError as error:
        raise BypassAOTAutogradCache(f"the saved traces cannot be checked: {error}") from error
    return folder


def _settings(module: Any) -> Any:
    """torch's config modules gain their methods at run time."""
    return module


@contextmanager
def trace_cache(tag: str | None) -> Iterator[list[Compiled]]:
    """Gives the list of the programs that are built or loaded meanwhile. Dynamo's lock keeps
    other compiles from seeing the patches."""
    linked: list[Compiled] = []
    with ExitStack() as stack:
        stack.callback(_LINKED.reset, _LINKED.set(linked))
        if tag is not None:
            details = partial(_key_details, tag)
            stack.enter_context(patch.object(autograd_cache, "AOTAutogradCacheDetails", details))
            cache = autograd_cache.AOTAutogradCache
            folder = partial(_checked_folder, getattr(cache, _FOLDER))
            stack.enter_context(patch.object(cache, _FOLDER, folder))
            stack.enter_context(_settings(autograd_config).patch(_SETTINGS))
        yield linked
