"""Finds the user's line."""

import os
import sys
from types import FrameType

from concretize.errors import UNKNOWN_SOURCE, Source

_OWN_FILES = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH_FILES = os.sep + "torch" + os.sep


def users_line() -> Source:
    """The innermost frame that is neither fuser's nor torch's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        file = frame.f_code.co_filename
        if not (file.startswith(_OWN_FILES) or _TORCH_FILES in file):
            return Source(file, frame.f_lineno)
        frame = frame.f_back
    return UNKNOWN_SOURCE
