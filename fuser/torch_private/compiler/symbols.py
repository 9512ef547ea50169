"""Reads torch's symbolic numbers. Nothing here adds a guard."""

from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

_SYMBOLIC = (torch.SymBool, torch.SymInt, torch.SymFloat)


def expression(number: object) -> sympy.Expr:
    return number.node.expr if isinstance(number, _SYMBOLIC) else sympy.sympify(number)


def literal(number: object) -> bool | int | float | None:
    """Its value, if that is the same in every call."""
    if not isinstance(number, _SYMBOLIC):
        return number if isinstance(number, bool | int | float) else None
    value = number.node.expr
    if isinstance(number, torch.SymBool):
        return bool(value) if value in (sympy.true, sympy.false) else None
    return number.node.pytype(value) if value.is_Number else None


def always(condition: bool | torch.SymBool) -> bool:
    """Whether it is known to hold in every call."""
    return statically_known_true(condition)


def math_function(name: str) -> Callable[..., object] | None:
    """What a graph calls for `math.<name>` of a symbolic number."""
    return getattr(torch, f"_sym_{name}", None)


def hint(number: object) -> Any:
    """Its value in the call being traced, or None if that depends on data."""
    return number.node.hint if isinstance(number, _SYMBOLIC) else number
