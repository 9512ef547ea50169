"""Polynomials as SymPy expressions, for users. The symbols are named as they print."""

from collections.abc import Callable, Sequence

import sympy

from concretize.symbolic.poly import Poly
from concretize.symbolic.symbols import Symbols

_MAX_NESTING = 12
"""SymPy recurses, and slows down with depth. A deeper value stays the symbol that it prints as."""

_FORMS: dict[str, Callable[..., sympy.Expr]] = {
    "alias": lambda value: value,
    "floor_divide": lambda dividend, divisor: sympy.floor(dividend / divisor),
    "remainder": sympy.Mod,
    "minimum": sympy.Min,
    "maximum": sympy.Max,
    "abs": sympy.Abs,
}


def as_expressions(symbols: Symbols, polys: Sequence[Poly]) -> list[sympy.Expr]:
    known: dict[int, sympy.Expr] = {}
    depths: dict[int, int] = {}

    def convert(poly: Poly) -> sympy.Expr:
        return sympy.Add(*(sympy.Mul(k, *map(known.get, monomial)) for monomial, k in poly.terms))

    for symbol in symbols.needed(polys):
        op, args, _ = symbols.definitions[symbol]
        depth = 1 + max((depths[s] for arg in args for s in arg.symbols()), default=0)
        if op in _FORMS and depth <= _MAX_NESTING:
            known[symbol], depths[symbol] = _FORMS[op](*map(convert, args)), depth
        else:
            known[symbol], depths[symbol] = sympy.Symbol(symbols.names[symbol]), 0
    return [convert(poly) for poly in polys]
