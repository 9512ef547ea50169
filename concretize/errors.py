"""The errors that fuser raises. Each is also the built-in type that eager PyTorch raises."""

import linecache
import os
from typing import NamedTuple

import torch

TORCH_FILES = os.path.dirname(torch.__file__) + os.sep
"""No line under here is the user's."""


class Source(NamedTuple):
    """A line of the user's program."""

    file: str
    line: int

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    @property
    def place(self) -> str:
        return f"{self.file.replace(chr(92), '/').rpartition('/')[2]}:{self.line}"

    def __str__(self) -> str:
        return f"{self.place}  {self.text}".rstrip()

    @property
    def comment(self) -> str:
        """What generated code may say of it."""
        return str(self)


class SavedSource(Source):
    """A line that a saved fusion names. Its file is never opened, nor named in generated code."""

    __slots__ = ()

    @property
    def text(self) -> str:
        return ""

    @property
    def comment(self) -> str:
        return f"line {self.line} of a saved fusion's program"


UNKNOWN_SOURCE = Source("<unknown>", 0)


class FuserError(Exception):
    """The base of every error that fuser raises."""


class DefinitionError(FuserError, RuntimeError, TypeError, ValueError):
    """An op was given operands that it cannot take, whatever their sizes."""


class IndexTypeError(DefinitionError, IndexError):
    """A tensor that holds no integers was used as an index."""


class UnknownOpError(DefinitionError, AttributeError):
    """`fd.ops` has no op of that name."""


class TraceError(FuserError, RuntimeError):
    """`jit` cannot trace a function. It is no TypeError, which a tensor's operators would hide."""


class LimitError(FuserError, ValueError):
    """A graph is past a stated limit."""


class InputError(FuserError, TypeError, ValueError, RuntimeError):
    """A call's inputs differ from their definition in number, kind, rank, dtype or device."""


class ShapeError(FuserError, RuntimeError):
    """The sizes of this call do not suit an op."""


class ArgumentError(FuserError, ValueError, RuntimeError):
    """A scalar has a value that its op cannot take, such as a step of zero."""


class OutOfRangeError(FuserError, IndexError, RuntimeError):
    """An index or an axis is out of range."""


class DivisionError(FuserError, ZeroDivisionError, RuntimeError):
    """An integer was divided by zero."""


class CompileError(FuserError, RuntimeError):
    """A graph or a kernel could not be compiled."""


class FormatError(FuserError, ValueError):
    """A stored file is damaged, too large or of another version, or a value cannot be stored."""


class MismatchError(FuserError, AssertionError):
    """`validate` found that a fusion differs from eager."""


def located(message: str, source: Source, *details: str) -> str:
    """An error's text: what went wrong, the user's line, then one line for each detail."""
    return "\n  ".join([message, str(source), *details])
