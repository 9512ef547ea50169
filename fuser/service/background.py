"""The thread that compiles variants while their general kernels serve the calls."""

import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor


def _log_failure(job: Future[None]) -> None:
    if error := job.exception():
        logging.getLogger("fuser").error("a general kernel stays in use: %s", error)


class Background:
    def __init__(self) -> None:
        self._start()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=lambda: self.compiling.acquire(),
                after_in_parent=lambda: self.compiling.release(),
                after_in_child=self._start,
            )

    def _start(self) -> None:
        self.compiling = threading.Lock()
        """A job holds this while it compiles, so that no fork copies the compiler's locks held.
        It must not take the service's lock meanwhile."""
        self._pool = ThreadPoolExecutor(1, "fuser-background")

    def submit(self, job: Callable[[], None]) -> None:
        self._pool.submit(job).add_done_callback(_log_failure)

    def wait(self) -> None:
        """Until every job so far is done."""
        self._pool.submit(int).result()
