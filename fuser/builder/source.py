"""Finds the user's line."""

import contextlib
import os
import sys
from functools import lru_cache
from types import FrameType

import concretize
from concretize.errors import TORCH_FILES, UNKNOWN_SOURCE, Source

_PASSED_OVER = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    os.path.dirname(concretize.__file__) + os.sep,
    TORCH_FILES,
    contextlib.__file__,  # which stands between a `with` and torch's context managers
)
_shared_source = lru_cache(maxsize=1024)(Source)
"""A loop records many ops on one line. One object for all leaves the collector less to visit."""


def users_line() -> Source:
    """The innermost frame that is neither fuser's nor torch's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        file = frame.f_code.co_filename
        if not file.startswith(_PASSED_OVER):
            return _shared_source(file, frame.f_lineno)
        frame = frame.f_back
    return UNKNOWN_SOURCE
