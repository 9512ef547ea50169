"""The settings of torch that change what a function computes."""

import re
import types
from collections.abc import Callable
from typing import Any

import torch

from fuser.torch_private import modes

Setting = tuple[Callable[[], Any], Any]
"""How to read it, and what it was."""

_READER = re.compile(r"_?(is|are|get)_\w+|\w+_enabled")


def _autocast_types() -> tuple[torch.dtype | None, ...]:
    return tuple(
        torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        for device in ("cpu", "cuda")
    )


def settings() -> dict[str, Setting]:
    """Those that any op may heed. A costly reader is listed only while a cheap one says that it
    may matter."""
    readers: dict[str, Callable[[], Any]] = {
        "default dtype": torch.get_default_dtype,
        "autocast": modes.autocast_active,
        "number of torch function modes": modes.function_modes,
    }
    if modes.autocast_active():
        readers["autocast dtypes"] = _autocast_types
    if modes.function_modes():
        readers["default device"] = torch.get_default_device
    return {name: (read, read()) for name, read in readers.items()}


def is_reader(function: Any) -> bool:
    """Whether it is one of torch's, named as `torch.is_grad_enabled` is."""
    if type(function) not in (types.FunctionType, types.BuiltinFunctionType):
        return False
    is_torchs = str(function.__module__).partition(".")[0] == "torch"
    return is_torchs and _READER.fullmatch(function.__name__) is not None


def asks_if_compiling(function: Any) -> bool:
    """Whether it is `torch.compiler.is_compiling`, or one of its older names."""
    is_named = type(function) is types.FunctionType and function.__name__ == "is_compiling"
    return is_named and is_reader(function)
