"""Holds Ctrl-C back until the next op. Torch calls into a trace from C++ that aborts the process
if Python raises, or swallows the exception, and it even imports a large package from there."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any


class Interrupts:
    def __init__(self) -> None:
        self._handler: Callable[[int, FrameType | None], Any] | None = None
        self._pending = False

    def _hold(self, number: int, frame: FrameType | None) -> None:
        if self._pending:  # pressed twice, so the function may never reach another op
            self.deliver()
        else:
            self._pending = True

    def deliver(self) -> None:
        if self._pending and self._handler:
            self._pending = False
            self._handler(signal.SIGINT, None)

    @contextmanager
    def held(self) -> Iterator[None]:
        handler = signal.getsignal(signal.SIGINT)
        is_main = threading.current_thread() is threading.main_thread()
        if self._handler or not (is_main and callable(handler)):
            yield
            return
        self._handler = handler
        signal.signal(signal.SIGINT, self._hold)
        try:
            yield
        finally:
            if signal.getsignal(signal.SIGINT) == self._hold:
                signal.signal(signal.SIGINT, handler)
            try:
                self.deliver()
            finally:
                self._handler = None
