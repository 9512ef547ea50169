"""The settings of torch that change what a function computes."""

from collections.abc import Callable
from typing import Any

import torch

from fuser.tracing import private

Setting = tuple[Callable[[], Any], Any]
"""How to read it, and what it was."""


def _autocast_types() -> tuple[torch.dtype | None, ...]:
    return tuple(
        torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        for device in ("cpu", "cuda")
    )


def settings(attributes: set[str]) -> dict[str, Setting]:
    """A costly reader is listed only while a cheap one says that it may matter."""
    readers: dict[str, Callable[[], Any]] = {
        "default dtype": torch.get_default_dtype,
        "autocast": private.autocast_active,
        "number of torch function modes": private.function_modes,
    }
    if private.autocast_active():
        readers["autocast dtypes"] = _autocast_types
    if private.function_modes():
        readers["default device"] = torch.get_default_device
    for name in ("is_grad_enabled", "is_inference_mode_enabled"):
        if name in attributes:
            readers[f"torch.{name}()"] = getattr(torch, name)
    return {name: (read, read()) for name, read in readers.items()}
