"""Conditions on a call's integers: an `and` of `or`s of comparisons with zero."""

from collections.abc import Callable, Container
from typing import NamedTuple

from concretize.symbolic.poly import Poly


class Test(NamedTuple):
    """`poly <relation> 0`, where the relation is `>=`, `==` or `!=`."""

    poly: Poly
    relation: str

    def holds(self, value: int) -> bool:
        return value >= 0 if self.relation == ">=" else (value == 0) == (self.relation == "==")

    def format(self, text: Callable[[Poly], str], flags: Container[int] = ()) -> str:
        """Python, with each term on its positive side: `a < n`, not `n - a - 1 >= 0`.

        `flags` are the symbols that are bools.
        """
        if self.poly.as_symbol in flags and self.relation != ">=":
            return "not " * (self.relation == "==") + text(self.poly)
        variable, constant = self.poly.split_constant()
        left = Poly(tuple([term for term in variable.terms if term[1] > 0]))
        right = Poly(tuple([(monomial, -k) for monomial, k in variable.terms if k < 0]))
        relation = self.relation
        if relation == ">=" and constant == -1:
            relation, constant = ">", 0
        if left.terms:
            return f"{text(left)} {relation} {text(right - constant)}"
        return f"{text(right)} {relation.replace('>', '<')} {constant}"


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
