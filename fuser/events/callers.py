"""The user's line that made the call in progress."""

import contextlib
import os
import sys
from types import FrameType

from concretize.errors import TORCH_FILES, UNKNOWN_SOURCE, Source

_OWN_FILES = (os.path.dirname(os.path.dirname(__file__)) + os.sep, "<fuser", contextlib.__file__)


def call_site() -> Source:
    """The user's innermost line that is outside every compiled function."""
    found: Source | None = None
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if code.co_filename.startswith(TORCH_FILES):
            found = None if code.co_name == "compile_wrapper" else found
        elif found is None and not code.co_filename.startswith(_OWN_FILES):
            found = Source(code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return found or UNKNOWN_SOURCE
