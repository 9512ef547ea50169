"""Reads the SymPy expressions of torch's tracing as `Expr`s."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce

import sympy

from concretize.symbolic.expr import Expr, apply, constant

_CHAINS = {
    **{"Add": "add", "Mul": "mul", "Min": "minimum", "Max": "maximum"},
    **{"And": "logical_and", "Or": "logical_or"},
}
_OPS = {
    **{"Equality": "eq", "Unequality": "ne", "Not": "logical_not", "Abs": "abs"},
    **{"StrictLessThan": "lt", "LessThan": "le", "StrictGreaterThan": "gt", "GreaterThan": "ge"},
    **dict.fromkeys(("FloorDiv", "CleanDiv"), "floor_divide"),
    **dict.fromkeys(("Mod", "PythonMod"), "remainder"),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), "div"),
    **{"FloorToInt": "floor", "CeilToInt": "ceil", "TruncToInt": "trunc", "ToFloat": "float"},
    "Where": "where",
}
"""Both tables go by the names of SymPy's classes, and of those that torch adds."""
_MAX_POWER = 8


class UnknownSymbol(Exception):
    """Nothing at hand gives its value, as when that comes from a tensor's data."""


def number_of(value: sympy.Basic) -> bool | int | float:
    if value is sympy.true or value is sympy.false:
        return bool(value)
    return int(value) if value.is_Integer else float(value)


@dataclass(frozen=True)
class _Substitution:
    """Evaluates through SymPy what no scalar op can say."""

    expression: sympy.Basic
    symbols: tuple[sympy.Symbol, ...]

    def __call__(self, *values: object) -> bool | int | float:
        replacements = dict(zip(self.symbols, map(sympy.sympify, values)))
        return number_of(self.expression.xreplace(replacements))

    def __str__(self) -> str:
        return str(self.expression)


def _chain(op: str, *operands: Expr) -> Expr:
    return reduce(partial(apply, op), operands) if operands else constant(1)


def _rule(part: sympy.Basic) -> tuple[Callable[..., Expr], tuple[sympy.Basic, ...]]:
    """What makes its `Expr`, and the parts whose `Expr`s that takes."""
    kind = type(part).__name__
    if kind in _CHAINS:
        return partial(_chain, _CHAINS[kind]), part.args
    if kind in _OPS:
        return partial(apply, _OPS[kind]), part.args
    if kind == "SliceLength":
        return (lambda start, stop, n: apply("slice_length", start, stop, 1, n)), part.args
    if kind in ("Pow", "PowByNatural") and part.args[1] in range(_MAX_POWER + 1):
        return partial(_chain, "mul"), part.args[:1] * int(part.args[1])
    function = _Substitution(part, tuple(sorted(part.free_symbols, key=str)))
    return (lambda *symbols: Expr("python", symbols, function)), function.symbols


def read_sympy(root: sympy.Basic, known: Callable[[sympy.Basic], Expr | None]) -> Expr:
    """`known` gives the `Expr` of each symbol, and may give that of any larger part."""
    read: dict[sympy.Basic, Expr] = {}
    pending = [root]
    while pending:
        part = pending.pop()
        if part in read:
            continue
        if part.is_Number or part is sympy.true or part is sympy.false:
            read[part] = constant(number_of(part))
        elif (found := known(part)) is not None:
            read[part] = found
        elif part.is_Symbol:
            raise UnknownSymbol(part)
        else:
            make, operands = _rule(part)
            if missing := [operand for operand in operands if operand not in read]:
                pending += [part, *missing]
            else:
                read[part] = make(*(read[operand] for operand in operands))
    return read[root]
