"""The variables and globals of a host function. No name of the user's is among them."""

import torch

from concretize.graph.ir import dtype_name
from concretize.symbolic.expr import Expr
from concretize.symbolic.printing import Printer, as_tuple


def input_name(number: int) -> str:
    return f"x{number}"


def measure_name(number: int, what: str, axis: int | None = None) -> str:
    """Of an input's size, stride or address."""
    return f"x{number}_pointer" if what == "address" else f"x{number}_{what}{axis}"


def flag_name(number: int) -> str:
    return f"x{number}_is_contiguous"


_MEASURES = ("size", "stride", "address")
_LITERALS = Printer(input_name)


def bound_name(expr: Expr) -> str | None:
    """If the check of the inputs binds it to one."""
    if expr.op == "input":
        return input_name(expr.attr)
    return measure_name(expr.args[0].attr, expr.op, expr.attr) if expr.op in _MEASURES else None


class Names:
    def __init__(self) -> None:
        self.globals: dict[str, object] = {}
        self.wanted: dict[Expr, str] = {}
        """The variables that must be computed before the first step."""
        self._known: dict[Expr, str] = {}

    def number(self, expr: Expr) -> str:
        """A variable or a literal."""
        name = self._known.get(expr)
        if name is None:
            name = _LITERALS.combine(expr, []).code if expr.op == "constant" else bound_name(expr)
            if name is None:
                name = self.wanted[expr] = f"n{len(self.wanted)}"
            self._known[expr] = name
        return name

    def numbers(self, exprs: tuple[Expr, ...]) -> str:
        return as_tuple([self.number(expr) for expr in exprs])

    def bind(self, hint: str, value: object) -> str:
        """A new global."""
        name = f"{hint}_{len(self.globals)}"
        self.globals[name] = value
        return name

    def constant(self, value: torch.dtype | torch.device) -> str:
        if isinstance(value, torch.dtype):
            name = f"{dtype_name(value)}_type"
        else:
            name = f"{value.type}{'' if value.index is None else value.index}_device"
        self.globals[name] = value
        return name
