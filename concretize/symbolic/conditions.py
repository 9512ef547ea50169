"""Conditions on a call's integers: an `and` of `or`s of comparisons with zero."""

from collections.abc import Callable, Container
from typing import NamedTuple

from concretize.symbolic.operations import COMPARISONS
from concretize.symbolic.poly import Poly

_OPS = {">=": "ge", "==": "eq", "!=": "ne"}
_MIRRORED = {"ge": "le", "gt": "lt"}


class Test(NamedTuple):
    """`poly <relation> 0`, where the relation is `>=`, `==` or `!=`."""

    poly: Poly
    relation: str

    def holds(self, value: int) -> bool:
        return value >= 0 if self.relation == ">=" else (value == 0) == (self.relation == "==")

    def negated(self) -> "Test":
        if self.relation == ">=":
            return Test(-self.poly - 1, ">=")
        return Test(self.poly, "!=" if self.relation == "==" else "==")

    def sides(self) -> tuple[Poly, str, Poly]:
        """As a comparison with each term on its positive side: `a < n`, not `n - a - 1 >= 0`."""
        variable, constant = self.poly.split_constant()
        left = Poly(tuple([term for term in variable.terms if term[1] > 0]))
        right = Poly(tuple([(monomial, -k) for monomial, k in variable.terms if k < 0]))
        op = _OPS[self.relation]
        if op == "ge" and constant == -1:
            op, constant = "gt", 0
        if left.terms:
            return left, op, right - constant
        return right, _MIRRORED.get(op, op), Poly.of(constant)

    def format(self, text: Callable[[Poly], str], flags: Container[int] = ()) -> str:
        """Python. `flags` are the symbols that are bools."""
        if self.poly.as_symbol in flags and self.relation != ">=":
            return "not " * (self.relation == "==") + text(self.poly)
        left, op, right = self.sides()
        return f"{text(left)} {COMPARISONS[op]} {text(right)}"


Clause = tuple[Test, ...]
"""Holds if any of its tests does."""
Condition = tuple[Clause, ...]
"""Holds if all of its clauses do."""


def ge(a: Poly, b: Poly | int) -> Clause:
    return (Test(a - b, ">="),)


def gt(a: Poly, b: Poly | int) -> Clause:
    return ge(a, b + 1)


def le(a: Poly, b: Poly | int) -> Clause:
    return ge(Poly.of(b), a)


def lt(a: Poly, b: Poly | int) -> Clause:
    return le(a, b - 1)


def eq(a: Poly, b: Poly | int) -> Clause:
    return (Test(a - b, "=="),)


def ne(a: Poly, b: Poly | int) -> Clause:
    return (Test(a - b, "!="),)


_BY_NAME = {"ge": ge, "gt": gt, "le": le, "lt": lt, "eq": eq, "ne": ne}


def compared(op: str, a: Poly, b: Poly) -> Test:
    """`op` is one of `COMPARISONS`."""
    return _BY_NAME[op](a, b)[0]


def either(*clauses: Clause) -> Clause:
    return tuple(test for clause in clauses for test in clause)


def format_clause(clause: Clause, text: Callable[[Poly], str], flags: Container[int] = ()) -> str:
    return " or ".join(test.format(text, flags) for test in clause)


def format_condition(
    condition: Condition, text: Callable[[Poly], str], flags: Container[int] = ()
) -> str:
    texts = [format_clause(clause, text, flags) for clause in condition]
    alone = len(condition) == 1
    return " and ".join(t if alone or len(c) == 1 else f"({t})" for c, t in zip(condition, texts))
