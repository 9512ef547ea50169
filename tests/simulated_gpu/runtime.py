"""The parts of `torch.cuda` that plans and tests use, and a target for the simulated devices."""

import ctypes
import warnings
from functools import cache

import torch

import codegen.triton
from fuser.service.targets import target_named
from fuser.torch_private import host


class SimulatedTarget:
    """Runs the kernels of `inner`, and fails where a GPU would follow a foreign pointer."""

    def __init__(self, library, index, inner, also_compiled_for=None):
        self._library, self._index = library, index
        self._inner, self._other = inner, also_compiled_for

    def __getattr__(self, name):
        return getattr(self._inner, name)

    def compile(self, kernel, variant, about):
        if self._other:
            assert self._other.compile(kernel, variant, about).binary
        return self._inner.compile(kernel, variant, about)

    def _check(self, *pointers):
        assert self._library.current_device() == self._index
        assert {self._library.device_at(ctypes.c_void_p(p)) for p in pointers} == {self._index}

    def prologue(self, device_index):
        lines, names = self._inner.prologue(device_index)
        return lines, names | {f"check{self._index}": self._check}

    def launch(self, kernel, loaded, arguments):
        # Without their offsets, which may lead outside a buffer where a mask makes up for it.
        bases = ", ".join(pointer.partition(" ")[0] for pointer in arguments.pointers)
        return f"(check{self._index}({bases}) or {self._inner.launch(kernel, loaded, arguments)})"


def install(library, kernels):
    with warnings.catch_warnings(action="ignore"):  # a CUDA build's own kernels are replaced
        library.install()

    @cache
    def target(index):
        inner = target_named("cpu") if kernels == "cpu" else codegen.triton.interpreter_target()
        other = target_named("cuda:sm_90") if kernels == "sm_90" else None
        return SimulatedTarget(library, index, inner, other)

    codegen.triton.device_target = lambda device, autotune=False: target(device.index)
    host._FAST._empty_strided_cuda = lambda shape, strides, dtype: torch.empty_strided(
        shape, strides, dtype=dtype, device="cuda"
    )
    cuda = torch.cuda
    cuda._lazy_init = lambda: None
    cuda.synchronize = lambda device=None: None
    cuda.current_device = lambda: library.current_device()
    cuda.device_count = lambda: 2
    cuda._exchange_device = host.enter_device = lambda index: library.exchange_device(index)
    cuda._maybe_exchange_device = host.leave_device = lambda index: library.exchange_device(index)
    cuda.set_sync_debug_mode = lambda mode: library.refuse_to_wait(mode == "error")
    cuda.default_generators = (torch.default_generator,) * 2  # which the CPU's kernels draw from
    cuda.random._lazy_init = lambda: None
    cuda.random._lazy_call = lambda function, **options: function()
    cuda.random.current_device = lambda: library.current_device()
    cuda.random.is_initialized = lambda: True
    cuda.is_bf16_supported = lambda including_emulation=True: True
    cuda.amp.common.amp_definitely_not_available = lambda: False
    # A build for the CPU cannot make a bare storage on a GPU.
    torch.UntypedStorage.clone = lambda storage: (
        torch.empty(0, dtype=torch.uint8, device=storage.device)
        .set_(storage)
        .clone()
        .untyped_storage()
    )
