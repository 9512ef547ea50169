"""Who is building what. A thread waits only for the very plan or kernel that it needs."""

import os
import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

LOCK = threading.RLock()
"""Guards the service's tables and counts. It is never held while anything is built."""

_ended = threading.Condition(LOCK)
_holders: dict[Hashable, int] = {}


@contextmanager
def turn(job: Hashable) -> Iterator[None]:
    """One thread at a time works on `job`. The next must look whether it is done already.

    A plan's turn may wait for a kernel's, and never the reverse, so no threads wait in a circle.
    """
    thread = threading.get_ident()
    with _ended:
        _ended.wait_for(lambda: _holders.get(job, thread) == thread)
        outermost = job not in _holders
        _holders[job] = thread
    try:
        yield
    finally:
        with _ended:
            if outermost:
                del _holders[job]
                _ended.notify_all()


def _before_fork() -> None:
    """A child must not inherit a compiler's locks while another thread holds them."""
    LOCK.acquire()
    _ended.wait_for(lambda: set(_holders.values()) <= {threading.get_ident()})


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=LOCK.release, after_in_child=LOCK.release
    )
