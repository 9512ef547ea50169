"""Compiles on every core, then measures one thing at a time. GPU machines have many cores, and
their time is dear."""

import multiprocessing
import os
import traceback

import torch


def _work(jobs, taken, prepared, alone, results):
    torch.set_num_threads(1)
    ready = []
    while True:
        with taken.get_lock():
            number, taken.value = taken.value, taken.value + 1
        if number >= len(jobs):
            break
        ready.append((number, *_attempt(jobs[number])))
    prepared.wait()
    for number, measure, failure in ready:
        with alone:
            results.put((number, *((None, failure) if failure else _attempt(measure))))


def _attempt(step):
    """Its result, or why it failed. One failure must not cost the others' figures."""
    try:
        return step(), None
    except Exception:  # noqa: BLE001  the caller reports it
        return None, traceback.format_exc()
    finally:
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()


def run_jobs(jobs, workers):
    """A job compiles, and gives a function that measures. Gives the figures and the failures, each
    by the job's name. With several workers, this process must not have used a GPU yet."""
    names, steps = list(jobs), list(jobs.values())
    if workers == 1:
        outcomes = [_attempt(lambda job=job: job()()) for job in steps]
    else:
        outcomes = _in_processes(steps, min(workers, len(steps)))
    figures = {name: value for name, (value, failure) in zip(names, outcomes) if not failure}
    return figures, {name: failure for name, (_, failure) in zip(names, outcomes) if failure}


def _in_processes(jobs, workers):
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    shared = jobs, context.Value("i", 0), context.Barrier(workers), context.Lock(), results
    processes = [context.Process(target=_work, args=shared) for _ in range(workers)]
    for process in processes:
        process.start()
    outcomes = {}
    while len(outcomes) < len(jobs):
        if not results.empty():
            number, *outcomes[number] = results.get()
        elif any(process.exitcode for process in processes):
            break  # the others would wait for it for ever
        else:
            processes[0].join(0.05)
    for process in processes:
        process.kill()
    return [outcomes.get(number, (None, "a worker process died")) for number in range(len(jobs))]
