"""Kernels, cached by their code, so that plans and fusions share them."""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from codegen.target import Variant
from fuser.diagnostics import kernel_hooks
from fuser.service.background import Background
from fuser.service.building import Built, Request, build, build_all, is_stored
from fuser.service.turns import LOCK, turn
from fuser.settings import settings

MAX_KERNELS = 2048

Identity = tuple[Any, ...]


class KernelCache:
    def __init__(self) -> None:
        self.compiled = self.disk_hits = 0
        self.background = Background()
        self._finished = weakref.WeakValueDictionary[Identity, Built]()
        """Built for a plan that still waits for its other kernels."""
        self._built: OrderedDict[Identity, Built] = OrderedDict()
        self._pinned: dict[Identity, Built] = {}
        """What was warmed up, and so is never evicted."""

    def _find(self, request: Request) -> Built | None:
        return self._pinned.get(request[:3]) or self._built.get(request[:3])

    def holds(self, request: Request) -> bool:
        return self._find(request) is not None

    def _build_once(self, request: Request) -> Built:
        identity: Identity = request[:3]
        with turn(identity):
            built = self._finished.get(identity) or self._find(request)
            if built is None:
                built = self._finished[identity] = build(request)
            return built

    def _add(self, request: Request, built: Built) -> None:
        """Of the threads that waited for one kernel, the first counts it."""
        with LOCK:
            if self._find(request):
                return
            self._built[request[:3]] = built
            self._finished.pop(request[:3], None)
            self.disk_hits += built.from_disk
            self.compiled += not built.from_disk
        kernel_hooks.built(built.compiled)

    def get(self, requests: Iterable[Request], advance: Callable[[], object] = int) -> list[Built]:
        """Each distinct kernel once, in order. Nothing is cached unless all of them compile."""
        wanted: dict[Identity, Request] = {}
        for request in requests:
            wanted.setdefault(request[:3], request)
        found = {i: built for i, request in wanted.items() if (built := self._find(request))}
        missing = [request for identity, request in wanted.items() if identity not in found]
        with kernel_hooks.building(missing, len(wanted)) as from_disk:
            for request, built in zip(missing, build_all(missing, self._build_once, advance)):
                found[request[:3]] = built
                self._add(request, built)
                if built.from_disk:
                    from_disk.append(request)
        with LOCK:
            for identity in wanted:
                if identity in self._built:
                    self._built.move_to_end(identity)
            excess = range(len(self._built) - MAX_KERNELS)
            evicted = [self._built.popitem(last=False)[1] for _ in excess]
        for built in evicted:
            kernel_hooks.evicted(built.compiled.name)
        return [found[identity] for identity in wanted]

    def pin(self, wanted: Mapping[Identity, Request], advance: Callable[[], object]) -> None:
        """Builds and loads these kernels, and keeps them until `clear`."""
        with kernel_hooks.warming(not all(map(self.holds, wanted.values()))):
            for identity, built in zip(wanted, self.get(wanted.values(), advance)):
                _ = built.loaded
                with LOCK:
                    self._pinned[identity] = built
                    self._built.pop(identity, None)

    def pinned(self, request: Request) -> Built | None:
        return self._pinned.get(request[:3])

    def serving(self, request: Request) -> Request:
        """What a call runs: the general variant, if its own is to be compiled in the background."""
        if not settings().background_compile or self._find(request) or is_stored(request):
            return request
        return request._replace(variant=request.target.general(request.kernel))

    def get_later(self, request: Request, deliver: Callable[[Any], None]) -> None:
        """Gives the loaded kernel to `deliver`, in another thread. No call waits for it."""

        def job() -> None:
            built = self._build_once(request)
            loaded = built.loaded
            self._add(request, built)
            deliver(loaded)

        self.background.submit(job)

    def clear(self) -> None:
        self.compiled = self.disk_hits = 0
        self._built.clear()
        self._pinned.clear()


class Variants(dict[Variant, Any]):
    """One kernel's loaded variants, as a host function looks them up."""

    def __init__(self, cache: KernelCache, request: Request) -> None:
        self._cache, self._request = cache, request

    def __missing__(self, variant: Variant) -> Any:
        request = self._request._replace(variant=tuple(map(int, variant)))
        if warmed := self._cache.pinned(request):
            return self.setdefault(variant, warmed.loaded)
        with kernel_hooks.new_variant(request):
            serving = self._cache.serving(request)
            (built,) = self._cache.get([serving])
            if serving.variant == request.variant:
                return self.setdefault(variant, built.loaded)
            with kernel_hooks.building([request], 1):
                general = self.setdefault(variant, built.loaded)
                self._cache.get_later(request, lambda loaded: self.update({variant: loaded}))
            return general
