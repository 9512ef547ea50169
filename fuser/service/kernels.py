"""Kernels, cached by their code, so that plans and fusions share them."""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence

from codegen.target import CompiledKernel, Loaded, Variant
from fuser.events.bus import emit
from fuser.events.misses import Miss, count_kernels, stage
from fuser.events.needs import NewVariant, WarmKernels
from fuser.events.notices import DiskHit, KernelBuilt, KernelEvicted
from fuser.events.records import PlanRecord
from fuser.service.background import Background
from fuser.service.building import Built, Identity, Request, build, build_all, is_stored
from fuser.service.turns import LOCK, turn
from fuser.settings import settings

MAX_KERNELS = 2048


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
        return self._pinned.get(request.identity) or self._built.get(request.identity)

    def holds(self, request: Request) -> bool:
        return self._find(request) is not None

    def _build_once(self, request: Request) -> Built:
        identity = request.identity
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
            self._built[request.identity] = built
            self._finished.pop(request.identity, None)
            self.disk_hits += built.from_disk
            self.compiled += not built.from_disk
        emit(KernelBuilt(built.compiled))

    def get(self, requests: Iterable[Request], advance: Callable[[], object] = int) -> list[Built]:
        """Each distinct kernel once, in order. Nothing is cached unless all of them compile."""
        wanted: dict[Identity, Request] = {}
        for request in requests:
            wanted.setdefault(request.identity, request)
        found = {i: built for i, request in wanted.items() if (built := self._find(request))}
        missing = [request for identity, request in wanted.items() if identity not in found]
        with stage("compile"):
            for request, built in zip(missing, build_all(missing, self._build_once, advance)):
                found[request.identity] = built
                self._add(request, built)
        from_disk = [request for request in missing if found[request.identity].from_disk]
        count_kernels(len(missing) - len(from_disk), len(from_disk), len(wanted) - len(missing))
        for request in from_disk:
            emit(DiskHit(request.about.name))
        with LOCK:
            for identity in wanted:
                if identity in self._built:
                    self._built.move_to_end(identity)
            excess = range(len(self._built) - MAX_KERNELS)
            evicted = [self._built.popitem(last=False)[1] for _ in excess]
        for built in evicted:
            emit(KernelEvicted(built.compiled.name))
        return [found[identity] for identity in wanted]

    def pin(self, wanted: Mapping[Identity, Request], advance: Callable[[], object]) -> None:
        """Builds and loads these kernels, and keeps them until `clear`."""
        with Miss("warm_up") as miss:
            if not all(map(self.holds, wanted.values())):
                miss.confirm(WarmKernels())
            for identity, built in zip(wanted, self.get(wanted.values(), advance)):
                _ = built.loaded
                with LOCK:
                    self._pinned[identity] = built
                    self._built.pop(identity, None)

    def adopt(self, request: Request, read: Callable[[], CompiledKernel | None]) -> Built | None:
        """The kernel from memory, or else from `read`. Nothing is compiled."""
        with turn(request.identity):
            built = self._find(request)
            if built is None and (compiled := read()):
                self._add(request, built := Built(request.kernel, compiled, from_disk=True))
            return built

    def pinned(self, request: Request) -> Built | None:
        return self._pinned.get(request.identity)

    def serving(self, request: Request) -> Request:
        """What a call runs: the general variant, if its own is to be compiled in the background."""
        if not settings().background_compile or self._find(request) or is_stored(request):
            return request
        return request._replace(variant=request.target.general(request.kernel))

    def get_later(self, request: Request, deliver: Callable[[Loaded], None]) -> None:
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


class Variants(dict[Variant, Loaded]):
    """One kernel's loaded variants, as a host function looks them up."""

    def __init__(self, cache: KernelCache, request: Request, record: PlanRecord) -> None:
        self._cache, self._request, self._record = cache, request, record

    def load(self, variant: Variant, inputs: Sequence[object]) -> Loaded:
        """Adds a variant that a call with these inputs did not find here."""
        cache, record = self._cache, self._record
        request = self._request._replace(variant=tuple(map(int, variant)))
        if warmed := cache.pinned(request):
            return self.setdefault(variant, warmed.loaded)
        with Miss(record.function) as miss:
            miss.confirm(NewVariant(record, inputs, *request.identity, cache.holds(request)))
            serving = cache.serving(request)
            (built,) = cache.get([serving])
            loaded = self.setdefault(variant, built.loaded)
            if serving.variant != request.variant:
                cache.get_later(request, lambda better: self.update({variant: better}))
                count_kernels(compiled=1)
            record.add_call(inputs)
            return loaded
