"""Many threads share one fusion, and no cache grows or keeps a tensor alive."""

import gc
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest
import torch

import fuser
from codegen.cpu import native
from fuser.service import kernels, plans
from tests.eager import EAGER, assert_like_eager, define

X = torch.randn(4, 9)
BOUNDS = list(product((0, 2, -7), (6, -1, 99)))


def window(o, x, a, b):
    return o.softmax(x[:, a:b] * 2, -1)


def call_from_threads(fd, rounds):
    barrier = threading.Barrier(8)

    def work(seed):
        x = torch.randn(seed + 2, 9)
        barrier.wait()
        for bounds in (BOUNDS[seed % 2 :] + BOUNDS) * rounds:
            assert torch.allclose(fd.execute([x, *bounds])[0], window(EAGER, x, *bounds))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(work, range(8)))
    finally:
        sys.setswitchinterval(interval)


def test_threads_build_each_key_and_each_kernel_once(fresh):
    fd = define(window, X, 0, 0)
    call_from_threads(fd, rounds=20)
    assert fuser.stats().concretizations == len(BOUNDS)
    distinct = {kernel.source for bounds in BOUNDS for kernel in fd.compile([X, *bounds])}
    assert fuser.stats().kernels_compiled == len(distinct)
    assert gc.isenabled()


def test_a_slow_compile_delays_only_those_who_need_its_kernel(fresh, monkeypatch):
    begun, may_end, build = threading.Event(), threading.Event(), kernels.build

    def slow_build(request):
        if "sin" in request.about.name:
            begun.set()
            assert may_end.wait(120)
        return build(request)

    monkeypatch.setattr(kernels, "build", slow_build)
    warm, fast = define(window, X, 0, 0), fuser.jit(lambda x: x.cos())
    slow, twin = (define(lambda o, x, a: o.sin(x[:, a:]), X, 0) for _ in range(2))
    warm.execute([X, 1, 5])
    with ThreadPoolExecutor(3) as pool:
        waiting = [pool.submit(fd.execute, [X, 2]) for fd in (slow, slow, twin)]
        assert begun.wait(120)
        try:
            warm.execute([X, 1, 5])  # a hit
            warm.execute([X, -7, 5])  # a new key
            fast(X)  # a new trace and a new kernel
            assert slow.execute([X, 9])[0].shape == (4, 0)  # another key of the slow function
            assert not any(future.done() for future in waiting)
        finally:
            may_end.set()
    for future in waiting:
        torch.testing.assert_close(future.result()[0], X[:, 2:].sin())
    assert (fuser.stats().concretizations, fuser.stats().kernels_compiled) == (6, 3)


@pytest.mark.filterwarnings("ignore:.*keeps recompiling")
def test_threads_survive_each_others_evictions(fresh, monkeypatch):
    monkeypatch.setattr(plans, "MAX_PLANS", 2)
    call_from_threads(define(window, X, 0, 0), rounds=1)


def test_building_leaves_the_cycle_collector_as_it_was():
    gc.disable()
    try:
        define(window, X, 0, 0).execute([X, 1, 5])
        assert not gc.isenabled()
    finally:
        gc.enable()


def test_a_hundred_thousand_shapes_leave_memory_flat(fresh):
    fd, x = define(lambda o, x, a: x[a:] * 2, X, 0), torch.ones(400, 400)

    def sweep(rows):
        for count, columns in product(rows, range(2, 252)):
            fd.execute([x[:count, :columns], count - 2])
        gc.collect()
        return sys.getallocatedblocks(), fuser.stats()

    blocks, stats = sweep(range(3, 5))
    later_blocks, later_stats = sweep(range(3, 403)[::-1][2:])
    assert later_stats == stats
    assert later_blocks - blocks < 1000


@pytest.fixture
def native_code(monkeypatch):
    """The native libraries that are loaded from now on, for as long as each lives."""
    alive, load = weakref.WeakSet(), native.load

    def tracked(*arguments):
        function = load(*arguments)
        alive.add(function.__self__[0])  # the library that it keeps
        return function

    monkeypatch.setattr(native, "load", tracked)
    return alive


def test_eviction_frees_native_code(fresh, native_code, monkeypatch):
    monkeypatch.setattr(kernels, "MAX_KERNELS", 2)
    for constant in range(8):
        define(lambda o, x: x + constant, X).execute([X])  # noqa: B023
    gc.collect()
    assert len(native_code) == 2
    fuser.reset()
    gc.collect()
    assert not native_code


def test_old_linkers_are_dropped_and_their_kernels_keep_working(fresh, monkeypatch):
    linkers, create = [], native.llvm.create_lljit_compiler

    def tracked(**options):
        linker = create(**options)
        linkers.append(weakref.ref(linker))
        return linker

    monkeypatch.setattr(native.llvm, "create_lljit_compiler", tracked)
    fd = define(window, X, 0, 0)
    fd.execute([X, 1, 5])
    (kernel,) = fd.compile([X, 1, 5], target="cpu")
    for _ in range(3 * native.LIBRARIES_PER_LINKER):
        native.load(kernel.binary)
    gc.collect()
    assert len(linkers) >= 3
    assert [linker() is not None for linker in linkers].count(True) == 1
    assert_like_eager(fd, window, X, 1, 5)


def test_a_plan_keeps_working_after_its_kernel_is_evicted(fresh, monkeypatch):
    monkeypatch.setattr(kernels, "MAX_KERNELS", 1)
    fd = define(window, X, 0, 0)
    fd.execute([X, 1, 5])
    define(lambda o, x: -x, X).execute([X])
    gc.collect()
    assert_like_eager(fd, window, X, 1, 5)


def test_the_least_recently_used_plan_goes_first(fresh, monkeypatch):
    monkeypatch.setattr(plans, "MAX_PLANS", 3)
    fd = define(window, X, 0, 0)
    for bounds in BOUNDS[1:]:
        fd.execute([X, *BOUNDS[0]])
        fd.execute([X, *bounds])
    assert fuser.stats().concretizations == len(BOUNDS)
    fd.execute([X, *BOUNDS[1]])
    assert fuser.stats().concretizations == len(BOUNDS) + 1


def test_nothing_keeps_a_tensor_alive(fresh, device):
    x = X.clone().to(device)
    gc.disable()  # so that a cycle counts as keeping it
    try:
        with fuser.FusionDefinition() as fd:
            fd.add_output(window(fd.ops, fd.from_pytorch(x), 1, -1))
        call = fd.concretize([x])
        tensors = [weakref.ref(t) for t in (x, *fd.execute([x]), *fd.execute([x]))]
        del x
        assert call.key and not any(tensor() is not None for tensor in tensors)
    finally:
        gc.enable()
