"""Keeps Python's cycle collector from making a linear pass quadratic."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """A pass allocates many tuples that stay alive, and each full collection would visit them all
    and every object of torch's too. Reference counts still free everything but cycles."""
    if not gc.isenabled():  # by the user, or by another thread that will enable it again
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
