"""Gets kernels that are not in memory: from the disk cache, or else from their target."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from codegen.kernel.ir import Kernel
from codegen.plan.ir import Launch
from codegen.plan.tuning import Tuned, variant_of
from codegen.target import CompiledKernel, Description, Loaded, Target, Variant
from concretize.collector import collector_paused
from concretize.errors import CompileError, Source, located
from concretize.symbolic.expr import Expr
from fuser.service.background import start
from fuser.service.turns import turn
from fuser.settings import settings

if TYPE_CHECKING:
    from fuser.storage.disk import DiskCache

_HEADER = "<header>"
"""Stands for the header on disk, since other programs share the kernel but not its lines."""

Identity = tuple[Target, Kernel, Variant]


class Request(NamedTuple):
    """A variant of a kernel, with what to call it in its source and in errors."""

    target: Target
    kernel: Kernel
    variant: Variant
    about: Description
    source: Source

    @property
    def identity(self) -> Identity:
        return self.target, self.kernel, self.variant

    @staticmethod
    def of(target: Target, launch: Launch, variant: Variant = ()) -> "Request":
        return Request(target, launch.kernel, variant, launch.about, launch.source)


def requests_for(tuned: Sequence[Tuned], inputs: Sequence[object]) -> list[Request]:
    """What each launch needs in a call with these inputs."""
    known: dict[Expr, object] = {}
    return [
        Request.of(target, launch, variant_of(facts, inputs, known))
        for launch, target, facts in tuned
    ]


class Built:
    """A compiled kernel. Its native code lives as long as this does, or a plan that uses it."""

    def __init__(self, kernel: Kernel, compiled: CompiledKernel, from_disk: bool) -> None:
        self.kernel, self.compiled, self.from_disk = kernel, compiled, from_disk
        self._loaded: Loaded | None = None

    @property
    def loaded(self) -> Loaded:
        if self._loaded is None:
            with turn(self):
                if self._loaded is None:
                    self._loaded = self.compiled.target.load(self.kernel, self.compiled)
        return self._loaded


def _compile(request: Request, header: tuple[str, ...]) -> CompiledKernel:
    target, kernel, variant, about, source = request
    try:
        return target.compile(kernel, variant, about._replace(header=header))
    except Exception as error:
        message = (
            f"cannot compile `{about.name}` for {target.name}: {type(error).__name__}: {error}"
        )
        raise CompileError(located(message, source, "The segment is:", *about.header)) from error


def _with_header(compiled: CompiledKernel, header: Sequence[str]) -> CompiledKernel:
    before, found, after = compiled.source.partition(_HEADER)
    if not found:
        return compiled
    comment = "\n" + before.rpartition("\n")[2]
    # Only printable ASCII, so that no text can end its comment.
    lines = ["".join(c if " " <= c <= "~" else "?" for c in line) for line in header]
    return replace(compiled, source=before + comment.join(lines) + after)


def _on_disk(request: Request) -> "tuple[DiskCache, str] | None":
    """The cache and the kernel's key in it, unless the cache is off."""
    chosen = settings()
    if not chosen.cache_size_mb:
        return None
    from fuser.storage.disk import disk_cache
    from fuser.storage.entries import key_of

    return disk_cache(chosen), key_of(*request.identity)


def is_stored(request: Request) -> bool:
    place = _on_disk(request)
    return place is not None and place[0].read(place[1]) is not None


def build(request: Request) -> Built:
    header, place = request.about.header, _on_disk(request)
    if place is None:
        return Built(request.kernel, _compile(request, header), False)
    disk, key = place
    compiled, hit = disk.fetch(key, request.target, lambda: _compile(request, (_HEADER,)))
    return Built(request.kernel, _with_header(compiled, header), hit)


@collector_paused()  # in Python 3.11, a collection inside one thread's `ast.parse` fails another's
def build_all(
    requests: Sequence[Request], build: Callable[[Request], Built], advance: Callable[[], object]
) -> list[Built]:
    """Calls `advance` as each is done. The first failure cancels what has not started."""
    workers = min(len(requests), os.cpu_count() or 1)
    if workers <= 1:
        done = []
        for request in requests:
            done.append(build(request))
            advance()
        return done
    _on_disk(requests[0])  # so that the threads do not each open the cache
    with ThreadPoolExecutor(workers, "fuser-compile") as pool:
        futures = [start(pool, partial(build, request)) for request in requests]
        try:
            for future in as_completed(futures):
                future.result()
                advance()
        finally:
            pool.shutdown(cancel_futures=True)
        return [future.result() for future in futures]
