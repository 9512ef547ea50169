"""Numbers that the host can work out from a call's arguments, before any plan is chosen.

A term knows its value in the call being traced. Using that value adds a guard.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from concretize.errors import Source
from concretize.graph.scalars import SCALAR_OPS
from fuser.builder.source import users_line
from fuser.tracing.private import SymbolicNode, untraced

_LONGEST_TEXT = 160
_KEEP_SIGN = ("add", "mul", "floor_divide", "remainder", "minimum")
_OF_EQUALS = {"eq": True, "le": True, "ge": True, "ne": False, "lt": False, "gt": False, "sub": 0}
_IDENTITIES = {"add": 0, "sub": 0, "mul": 1, "floor_divide": 1}


class Term(SymbolicNode):
    """Terms are shared: two that are built alike are one object."""

    table: "Terms"

    def __init__(
        self, table: "Terms", op: str, operands: "tuple[Term, ...]", value: Any, text: str
    ) -> None:
        self.table, self.op, self.operands, self.value = table, op, operands, value
        self.number = next(table.numbers)
        self.text = text if len(text) < _LONGEST_TEXT else "..."
        """In the user's names, for messages."""
        self.payload: Any = None
        """A leaf's code, or the function that a "python" term applies."""
        self.natural = op == "constant" and type(value) is int and value >= 0
        """Whether it is an int that no call can make negative."""

    def __add__(self, other: "Term | int") -> "Term":
        return self.table("add", self, other)

    def __sub__(self, other: "Term | int") -> "Term":
        return self.table("sub", self, other)

    def __mul__(self, other: "Term | int") -> "Term":
        return self.table("mul", self, other)

    def __floordiv__(self, other: "Term | int") -> "Term":
        return self.table("floor_divide", self, other)

    def equals(self, number: int) -> bool:
        """Whether it is this number in every call."""
        return self.op == "constant" and type(self.value) is int and self.value == number


class Guard(NamedTuple):
    term: Term
    source: Source


class Terms:
    """The terms of one trace, and its guards."""

    def __init__(self) -> None:
        self.numbers = itertools.count()
        self.guards: dict[Term, Guard] = {}
        self._known: dict[Any, Term] = {}

    def constant(self, value: Any) -> Term:
        text = repr(value)
        if text not in self._known:
            self._known[text] = Term(self, "constant", (), value, text)
        return self._known[text]

    def leaf(self, code: str, value: Any, text: str) -> Term:
        """`code` reads it from the variables of the generated entry."""
        term = Term(self, "leaf", (), value, text)
        term.payload = code
        return term

    def item(self, sequence: Term, position: int, natural: bool = True) -> Term:
        key = ("item", sequence, position)
        if key not in self._known:
            operands = (sequence, self.constant(position))
            text = f"{sequence.text}[{position}]"
            self._known[key] = Term(self, "item", operands, sequence.value[position], text)
            self._known[key].natural = natural
        return self._known[key]

    def python(self, function: Callable[..., Any], operands: Sequence[Any], text: str) -> Term:
        """A pure function of terms, for what the scalar ops cannot say."""
        terms = self._terms(operands)
        with untraced():
            term = Term(self, "python", terms, function(*(term.value for term in terms)), text)
        term.payload = function
        return term

    def packed(self, terms: Sequence[Term]) -> Term:
        return self.python(lambda *values: values, terms, f"({', '.join(t.text for t in terms)})")

    def _terms(self, operands: Iterable[Any]) -> tuple[Term, ...]:
        return tuple(x if isinstance(x, Term) else self.constant(x) for x in operands)

    def __call__(self, op: str, *operands: Any) -> Term:
        """A row of the table of scalar ops."""
        terms = self._terms(operands)
        key = (op, *terms)
        if key not in self._known:
            self._known[key] = self._simplified(op, terms) or self._new(op, terms)
        return self._known[key]

    def _new(self, op: str, terms: tuple[Term, ...]) -> Term:
        row = SCALAR_OPS[op]
        value = row.evaluate(*(term.value for term in terms))
        if all(term.op == "constant" for term in terms):
            return self.constant(value)
        texts = (f"({term.text})" if term.op in SCALAR_OPS else term.text for term in terms)
        made = Term(self, op, terms, value, row.template.format(*texts))
        signs = [term.natural for term in terms]
        made.natural = made.is_int() and (
            (op in _KEEP_SIGN and all(signs)) or (op == "maximum" and any(signs))
        )
        return made

    def _simplified(self, op: str, terms: tuple[Term, ...]) -> Term | None:
        """Spares the guards that torch's own checks would add, and that cannot fail."""
        if op == "where" and (terms[0].op == "constant" or terms[1] is terms[2]):
            return terms[1] if terms[0].value else terms[2]
        if len(terms) != 2:
            return None
        a, b = terms
        if op in ("logical_and", "logical_or") and a.is_bool() and b.is_bool():
            for fixed, other in ((a, b), (b, a)):
                if fixed.op == "constant":
                    return other if fixed.value == (op == "logical_and") else fixed
        if not (a.is_int() and b.is_int()):
            return None
        if a is b and op in _OF_EQUALS:
            return self.constant(_OF_EQUALS[op])
        if op in _IDENTITIES and b.equals(_IDENTITIES[op]):
            return a
        if op in ("add", "mul") and a.equals(_IDENTITIES[op]):
            return b
        below = b.op == "constant" and (b.value < 0 or (b.value == 0 and op in ("ge", "lt")))
        if a.natural and below and SCALAR_OPS[op].kind == "b" and op in _OF_EQUALS:
            return self.constant(op in ("ge", "gt", "ne"))
        return None

    def product(self, terms: Iterable[Term]) -> Term:
        result = self.constant(1)
        for term in terms:
            result *= term
        return result

    def dense_strides(self, shape: Sequence[Term]) -> list[Term]:
        return [self.product(shape[axis + 1 :]) for axis in range(len(shape))]

    def decide(self, term: Term) -> Any:
        """Its value. The trace then serves only the calls in which it has this value."""
        if term.op != "constant" and term not in self.guards:
            self.guards[term] = Guard(term, users_line())
        return term.value


def needed_for(term: Term, have: Callable[[Term], bool]) -> list[Term]:
    """`term` and what it is computed from, operands first, short of those that we `have`."""
    found: set[Term] = set()
    waiting = [term]
    while waiting:
        current = waiting.pop()
        if current not in found and not have(current):
            found.add(current)
            waiting += current.operands
    return sorted(found, key=lambda item: item.number)
