"""Kernels, cached by their code, so that plans and fusions share them."""

import os
import threading
from collections import OrderedDict
from collections.abc import Iterable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from functools import cached_property
from typing import Any, NamedTuple

from codegen.kernel.ir import Kernel
from codegen.lower.lower import Launch
from codegen.target import CompiledKernel, Description, Target, Variant
from concretize.errors import CompileError, Source, located
from fuser.diagnostics import kernel_hooks

MAX_KERNELS = 2048


class Request(NamedTuple):
    """The first three fields are a kernel's identity."""

    target: Target
    kernel: Kernel
    variant: Variant
    about: Description
    source: Source

    @staticmethod
    def of(target: Target, launch: Launch, variant: Variant = ()) -> "Request":
        return Request(target, launch.bound.kernel, variant, launch.about, launch.source)


class Built:
    """A compiled kernel. Its native code lives as long as this does, or a plan that uses it."""

    def __init__(self, kernel: Kernel, compiled: CompiledKernel) -> None:
        self.kernel, self.compiled = kernel, compiled

    @cached_property
    def loaded(self) -> Any:
        return self.compiled.target.load(self.kernel, self.compiled)


def _compile(request: Request) -> Built:
    target, kernel, variant, about, source = request
    try:
        return Built(kernel, target.compile(kernel, variant, about))
    except Exception as error:
        message = (
            f"cannot compile `{about.name}` for {target.name}: {type(error).__name__}: {error}"
        )
        raise CompileError(located(message, source, "The segment is:", *about.header)) from error


def _compile_all(requests: list[Request]) -> list[Built]:
    """The first failure cancels what has not started."""
    workers = min(len(requests), os.cpu_count() or 1)
    if workers <= 1:
        return [_compile(request) for request in requests]
    with ThreadPoolExecutor(workers, "fuser-compile") as pool:
        futures = [pool.submit(_compile, request) for request in requests]
        try:
            for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                future.result()
        finally:
            pool.shutdown(cancel_futures=True)
        return [future.result() for future in futures]


class KernelCache:
    def __init__(self, lock: threading.RLock) -> None:
        self.compiled = 0
        self._lock = lock
        self._built: OrderedDict[tuple[Any, ...], Built] = OrderedDict()

    def get(self, requests: Iterable[Request]) -> list[Built]:
        """Each distinct kernel once, in order. Nothing is cached unless all of them compile."""
        wanted: dict[tuple[Any, ...], Request] = {}
        for request in requests:
            wanted.setdefault(request[:3], request)
        with self._lock:
            missing = [identity for identity in wanted if identity not in self._built]
            to_build = [wanted[identity] for identity in missing]
            with kernel_hooks.building(to_build, len(wanted)):
                self._built.update(zip(missing, _compile_all(to_build)))
            self.compiled += len(missing)
            found = [self._built[identity] for identity in wanted]
            for identity in wanted:
                self._built.move_to_end(identity)
            while len(self._built) > MAX_KERNELS:
                kernel_hooks.evicted(self._built.popitem(last=False)[1].compiled.name)
        return found

    def clear(self) -> None:
        self.compiled = 0
        self._built.clear()


class Variants(dict[Variant, Any]):
    """One kernel's loaded variants, as a host function looks them up."""

    def __init__(self, cache: KernelCache, request: Request) -> None:
        self._cache, self._request = cache, request

    def __missing__(self, variant: Variant) -> Any:
        request = self._request._replace(variant=tuple(map(int, variant)))
        with kernel_hooks.new_variant(request, request.variant, self):
            (built,) = self._cache.get([request])
            return self.setdefault(variant, built.loaded)
