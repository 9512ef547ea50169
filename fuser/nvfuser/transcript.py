"""The calls that made a definition, as the function that nvFuser's `repr` prints."""

import math
import numbers
from collections.abc import Iterable, Mapping
from itertools import count
from typing import Any

import torch

from fuser.definition.fusion import DataType
from fuser.nvfuser.values import Val

_TYPE_NAMES = {dtype: name for name, dtype in [*vars(DataType).items()][::-1] if name[0] != "_"}


def _float(value: float) -> str:
    """With six digits, as nvFuser prints it, unless that would change it."""
    if not math.isfinite(value):
        return f'float("{value}")'
    return short if float(short := f"{value:#.6g}") == value else repr(value)


def written(value: Any) -> str:
    if isinstance(value, Val):
        return value.name or written(value.held)
    if isinstance(value, torch.dtype):
        return f"DataType.{_TYPE_NAMES[value]}" if value in _TYPE_NAMES else str(value)
    if value is None or isinstance(value, bool | str):
        return repr(value)
    if isinstance(value, numbers.Integral):
        return str(int(value))
    if isinstance(value, numbers.Real):
        return _float(float(value))
    if isinstance(value, complex):
        return f"complex({_float(value.real)}, {_float(value.imag)})"
    return f"[{', '.join(map(written, value))}]" if isinstance(value, Iterable) else str(value)


class Transcript:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._tensors, self._scalars = count(), count()

    def add(
        self, results: Iterable[Val], call: str, args: Iterable[object], named: Mapping[str, object]
    ) -> None:
        """Also names the results."""
        given = [*map(written, args), *(f"{key}={written(x)}" for key, x in named.items())]
        names = []
        for x in results:
            x.name = f"tv{next(self._tensors)}" if x.is_tensor() else f"c{next(self._scalars)}"
            names.append(x.name)
        assigned = f"{', '.join(names)} = " if names else ""
        self._lines.append(f"    {assigned}fd.{call}({', '.join(given)})")

    def __str__(self) -> str:
        head = "def nvfuser_fusion(fd : FusionDefinition) -> None :"
        return "\n".join([head, *(self._lines or ["    pass"]), ""])
