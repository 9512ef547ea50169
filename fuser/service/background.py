"""The thread that compiles variants while their general kernels serve the calls."""

import logging
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import TypeVar

T = TypeVar("T")


def start(pool: ThreadPoolExecutor, job: Callable[[], T]) -> Future[T]:
    """Python's pools take no work once the main thread has ended, though a server's threads may
    go on long after. The job then runs here."""
    with suppress(RuntimeError):
        return pool.submit(job)
    done = Future[T]()
    done.set_result(job())
    return done


def _log_failure(job: Callable[[], None]) -> None:
    try:
        job()
    except Exception as error:  # noqa: BLE001  no call waits for it, so there is nobody to raise to
        logging.getLogger("fuser").error("a general kernel stays in use: %s", error)


class Background:
    def __init__(self) -> None:
        self._start()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._start)

    def _start(self) -> None:
        self._pool = ThreadPoolExecutor(1, "fuser-background")

    def submit(self, job: Callable[[], None]) -> None:
        start(self._pool, partial(_log_failure, job))

    def wait(self) -> None:
        """Until every job so far is done."""
        self._pool.submit(int).result()
