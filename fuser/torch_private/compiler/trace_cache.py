"""Keeps programs in AOTAutogradCache, so that another process need not trace them again."""

import io
import logging
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, Protocol
from unittest.mock import patch

import torch
from torch._functorch import config as autograd_config
from torch._functorch._aot_autograd import autograd_cache
from torch._functorch._aot_autograd.autograd_cache import BypassAOTAutogradCache
from torch._functorch.aot_autograd import SerializableAOTDispatchCompiler  # type: ignore[attr-defined]
from torch._guards import TracingContext
from torch._inductor.codecache import sha256_hash
from torch._inductor.output_code import OutputCode
from torch._ops import OpOverload
from torch.fx import GraphModule
from torch.fx.experimental import _config as shape_config

from concretize.graph.calls import find_op
from fuser.torch_private.compiler.assumptions import Assumptions, Unsavable

log = logging.getLogger("fuser.backend")

_LINKED: ContextVar[list["Compiled"] | None] = ContextVar("linked", default=None)
_LOOKUP: ContextVar["_Lookup | None"] = ContextVar("lookup", default=None)
_FOLDER = "_get_tmp_dir_for_key"
_WRITE_GUARDS, _TEST_GUARDS = "generate_guards_expression", "evaluate_guards"
_ATTENTION_KERNELS = ("flash", "mem_efficient", "math", "cudnn")
_SETTINGS = {"bundled_autograd_cache": True, "force_non_lazy_backward_lowering": True}
"""A backward pass that is built lazily would be built after these settings have ended."""


class Linkable(Protocol):
    def link(self) -> Callable[[list[Any]], Any]: ...


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        if isinstance(value, OpOverload):
            return find_op, (str(value),)
        return NotImplemented


class Compiled(OutputCode):
    """A program, in the form that AOTAutograd runs and saves."""

    def __init__(
        self,
        program: Linkable,
        backward: bool,
        bare: bool,
        written: frozenset[int] | None,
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
        self.run: Any = None
        self.post_compile()

    def __call__(self, inputs: object) -> object:
        return self.run(inputs)

    def prepare_for_serialization(self) -> None:
        """This is called on a copy."""
        lookup = _LOOKUP.get()
        if refusal := lookup.refusal if lookup else "it was finished after its compile":
            log.info("A trace is not saved, since %s.", refusal)
            raise BypassAOTAutogradCache(refusal)
        buffer = io.BytesIO()
        try:
            with torch.utils._python_dispatch._disable_current_modes():
                _Pickler(buffer).dump(self.program)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise BypassAOTAutogradCache(f"a constant cannot be saved: {error}") from error
        self.program, self.run = buffer.getvalue(), None

    def post_compile(self, *unused: object, **also_unused: object) -> None:
        if isinstance(self.program, bytes):
            with torch.utils._python_dispatch._disable_current_modes():
                self.program = pickle.loads(self.program)
        assert not isinstance(self.program, bytes)
        self.run = self.program.link()
        if self.backward:  # it may be called from code that Dynamo is watching
            self.run = torch.compiler.disable(self.run)
        if (linked := _LINKED.get()) is not None:
            linked.append(self)

    def set_triton_bundle(self, triton_bundle: object) -> None:
        """Kernels have a cache of their own."""


def cacheable(compiler: Callable[..., Compiled]) -> Any:
    return SerializableAOTDispatchCompiler(Compiled, compiler)


def can_cache(module: GraphModule) -> bool:
    """Whether the graph's own text says all that tracing it depends on. It does not if it has
    subgraphs, constants, hooks, annotations or ops that are defined outside torch. A nested input
    cannot be pickled into a key."""
    needed: list[tuple[object, str]] = [(autograd_config, name) for name in _SETTINGS]
    needed += [(autograd_cache, "AOTAutogradCacheDetails")]
    cache = autograd_cache.AOTAutogradCache
    needed += [(cache, name) for name in (_FOLDER, _WRITE_GUARDS, _TEST_GUARDS)]
    if not all(hasattr(owner, name) for owner, name in needed):
        log.info("This torch's AOTAutogradCache holds only Inductor's code.")
        return False
    fake_mode = getattr(TracingContext.try_get(), "fake_mode", None)
    if getattr(fake_mode, "shape_env", None) is None or any(True for _ in module.children()):
        return False
    for node in module.graph.nodes:
        op = getattr(node.target, "_qualified_op_name", None) or getattr(node.target, "_name", "")
        if node.op in ("get_attr", "call_module") or node.meta.get("custom"):
            return False
        if node.op == "placeholder" and getattr(node.meta.get("example_value"), "is_nested", False):
            return False
        if op and not op.startswith(("aten::", "prims::")):
            return False
    return True


def _described(x: object) -> object:
    """An input, with what torch's own digest of a tensor leaves out."""
    if isinstance(x, torch.SymInt):  # torch 2.14 would hash its value too
        return "int", str(x)
    if not isinstance(x, torch.Tensor) or x.layout is not torch.strided or x.is_nested:
        return x
    number = getattr(x, "item_memo", None)  # the symbol of a float that is passed in a tensor
    symbol = None if number is None else str(number.node._expr)
    return x, str(x.storage_offset()), x.is_leaf, x._is_view(), symbol


def _modes() -> dict[str, object]:
    """The settings of torch that can change what an op is traced into."""
    cuda, devices = torch.backends.cuda, torch._C._autocast_supported_devices()
    return {
        "settings": [_settings(part).save_config() for part in (autograd_config, shape_config)],
        "modes": (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        "autocast": [torch.is_autocast_enabled(d) and torch.get_autocast_dtype(d) for d in devices],
        "defaults": (torch.get_default_dtype(), torch.get_default_device()),
        "deterministic": torch.get_deterministic_debug_mode(),
        "libraries": (torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled),
        "attention": [getattr(cuda, f"{name}_sdp_enabled")() for name in _ATTENTION_KERNELS],
        "attention_order": torch._C._get_sdp_priority_order(),
        "attention_in_half": cuda.fp16_bf16_reduction_math_sdp_allowed(),
        "gpu": torch.cuda.is_initialized()
        and (torch.cuda.current_device(), torch.cuda.get_device_name()),
    }


class _Lookup:
    """One graph's key and guards. They replace torch's, whose guards cover only int inputs, and
    whose key hashes all of Inductor and Triton, which takes longer than tracing a small graph."""

    def __init__(self, tag: str, context: Any) -> None:
        self._tag, self._context = tag, context
        self._assumptions: Assumptions
        self._guards_on_memory = len(context.guards_context.aotautograd_guards)
        self.refusal: str | None = "its guards were not recorded"
        """Why the trace must not be saved."""

    def key_details(
        self, module: GraphModule, inputs: Any, config: object, *unused: object
    ) -> SimpleNamespace:
        env = self._context.fake_mode.shape_env
        self._assumptions = Assumptions(env)
        return SimpleNamespace(
            tags=(self._tag, torch.compiler.config.cache_key_tag),
            versions=(str(torch.__version__), torch.version.git_version, sys.version),
            module=module,
            inputs=[_described(x) for x in inputs],
            known=(self._assumptions.known(), repr(env.settings)),
            config=config,
            **_modes(),
        )

    def write_guards(self, *unused: Any) -> str:
        if len(self._context.guards_context.aotautograd_guards) > self._guards_on_memory:
            self.refusal = "it has guards on shared memory"
            return ""
        try:
            learnt, self.refusal = self._assumptions.learnt(), None
        except Unsavable as reason:
            learnt, self.refusal = "", str(reason)
        return learnt

    def test_guards(self, learnt: str, *unused: object) -> bool:
        return self._assumptions.adopt(learnt)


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


def _settings(module: ModuleType) -> Any:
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
            lookup, cache = _Lookup(tag, TracingContext.get()), autograd_cache.AOTAutogradCache
            stack.callback(_LOOKUP.reset, _LOOKUP.set(lookup))
            for owner, name, ours in (
                (autograd_cache, "AOTAutogradCacheDetails", lookup.key_details),
                (cache, _WRITE_GUARDS, lookup.write_guards),
                (cache, _TEST_GUARDS, lookup.test_guards),
                (cache, _FOLDER, partial(_checked_folder, getattr(cache, _FOLDER))),
            ):
                stack.enter_context(patch.object(owner, name, ours))
            stack.enter_context(_settings(autograd_config).patch(_SETTINGS))
        yield linked
