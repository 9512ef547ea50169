"""Compiles on every core, then measures one thing at a time. GPU machines have many cores, and
their time is dear."""

import multiprocessing
import traceback
from concurrent.futures import ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool

import torch

_jobs = {}
"""A forked worker finds its job here, so jobs need not pickle."""


def _start_worker(threads):
    from torch._inductor import config

    torch.set_num_threads(threads)
    config.compile_threads = 1
    # A winner that was timed beside other processes must not be remembered.
    config.autotune_local_cache = False


def _attempt(name, measures):
    """Its figures, or why it failed."""
    torch.compiler.reset()
    try:
        measure = _jobs[name]()
        figures = measure() if measures else None
        del measure
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()
    except Exception:  # noqa: BLE001  the caller reports it
        return None, traceback.format_exc()
    return figures, None


def _pool(workers, threads):
    context = multiprocessing.get_context("fork")
    return ProcessPoolExecutor(workers, context, _start_worker, (threads,))


def run_jobs(jobs, workers):
    """A job compiles, and gives a function that measures. Yields each job's name, figures and
    failure. With several workers, this process must not have used a GPU yet.

    The workers only fill the compilers' disk caches. Each job then runs again with the machine to
    itself, so a worker that fails, as for want of memory, costs only time.
    """
    _jobs.update(jobs)
    if workers == 1:
        yield from ((name, *_attempt(name, True)) for name in jobs)
        return
    with _pool(workers, 1) as pool:
        wait([pool.submit(_attempt, name, False) for name in jobs])
    waiting = list(jobs)
    while waiting:
        with _pool(1, torch.get_num_threads()) as pool:
            failure = None
            while waiting and not failure:  # which may have spoilt the process's use of the GPU
                name = waiting.pop(0)
                try:
                    figures, failure = pool.submit(_attempt, name, True).result()
                except BrokenProcessPool:
                    figures, failure = None, "its process died\n"
                yield name, figures, failure
