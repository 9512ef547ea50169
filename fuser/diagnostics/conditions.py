"""A plan's conditions as Python over the user's names, written as a person would write them."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from concretize.graph.ir import Graph
from concretize.graph.scalars import NAMESPACE, SCALAR_OPS
from concretize.symbolic.conditions import Clause, Condition, Test
from concretize.symbolic.poly import Poly
from concretize.symbolic.symbols import FLAGS, Symbols
from fuser.diagnostics.events import Reuse

_LONGEST_INLINE = 60
_IS_CALL = re.compile(r"[\w.]+\(.*\)")
_GLOBAL = re.compile(r"(?<![\w.])[a-z]+(?=[(.])")
"""A built-in function or a module, in a scalar op's template."""


class _Bound(NamedTuple):
    """`text < symbol` or `symbol <= text`, and so on."""

    symbol: int
    is_lower: bool
    relation: str
    text: str


class Writer:
    def __init__(self, graph: Graph, symbols: Symbols) -> None:
        self._graph, self._symbols = graph, symbols
        self._names: dict[int, str] = {}
        self._taken = {re.split(r"\W", spec.name)[0] for spec in graph.inputs}
        self.where: dict[str, str] = {}
        """The expressions that were too long to repeat, in the order in which to compute them."""

    def _format(self, poly: Poly) -> str:
        return poly.format(self._names.__getitem__)

    def _atom(self, poly: Poly) -> str:
        text = self._format(poly)
        return text if poly.as_symbol is not None or text.isdigit() else f"({text})"

    def _global(self, found: re.Match[str]) -> str:
        """Python that reaches it even if an argument has its name, as `len` or `max` may."""
        name = found[0]
        if name not in self._taken:
            return name
        return f"__import__({name!r})" if name in NAMESPACE else f"__import__('builtins').{name}"

    def _applied(self, op: str, args: Sequence[Poly]) -> str:
        template = _GLOBAL.sub(self._global, SCALAR_OPS[op].template)
        if _IS_CALL.fullmatch(SCALAR_OPS[op].template):
            return template.format(*map(self._format, args))
        return f"({template.format(*map(self._atom, args))})"

    def _define(self, symbol: int) -> str:
        op, args, attr = self._symbols.definitions[symbol]
        if op == "overlap":
            return f"overlapping({', '.join(self._graph.inputs[n].name for n in attr[0])})"
        if not args:
            return self._symbols.names[symbol]
        text = self._atom(args[0]) if op == "alias" else self._applied(op, args)
        if len(text) <= _LONGEST_INLINE:
            return text
        self.where[f"_e{symbol}"] = text
        return f"_e{symbol}"

    def _name_symbols(self, polys: list[Poly]) -> None:
        for symbol in self._symbols.needed(polys):
            if symbol not in self._names:
                self._names[symbol] = self._define(symbol)

    def atom(self, poly: Poly) -> str:
        """Safe to use as an operand."""
        self._name_symbols([poly])
        return self._atom(poly)

    def _solve(self, poly: Poly) -> tuple[int, int, Poly] | None:
        """`poly` as `sign * (symbol - rest)`. A bound reads better than a size as the subject."""
        uses = list(poly.symbols())
        alone = [
            (self._symbols.definitions[m[0]].op not in ("size", "stride"), m[0], factor)
            for m, factor in poly.terms
            if len(m) == 1 and abs(factor) == 1 and uses.count(m[0]) == 1
        ]
        if not alone:
            return None
        _, symbol, sign = max(alone)
        return symbol, sign, Poly.symbol(symbol) - poly * sign

    def _bound(self, test: Test) -> _Bound | None:
        solved = self._solve(test.poly) if test.relation == ">=" else None
        if solved is None:
            return None
        symbol, sign, rest = solved
        strict = rest.split_constant()[1] * sign > 0
        text = self._format(rest - sign if strict else rest)
        return _Bound(symbol, sign > 0, "<" if strict else "<=", text)

    def _test(self, test: Test) -> str:
        if bound := self._bound(test):
            relation = bound.relation.replace("<", ">") if bound.is_lower else bound.relation
            return f"{self._names[bound.symbol]} {relation} {bound.text}"
        solved = self._solve(test.poly)
        if solved is None:
            return test.format(self._format)
        symbol, _, rest = solved
        if self._symbols.definitions[symbol].op in FLAGS:
            return "not " * (test.relation == "==") + self._names[symbol]
        return f"{self._names[symbol]} {test.relation} {self._format(rest)}"

    def _clause(self, clause: Clause) -> str:
        text = " or ".join(map(self._test, clause))
        return text if len(clause) == 1 else f"({text})"

    def clauses(self, condition: Condition) -> list[str]:
        """In order, with a lower bound and the upper bound that follows it as one chain."""
        self._name_symbols([test.poly for clause in condition for test in clause])
        texts: list[str] = []
        lower: _Bound | None = None
        for clause in condition:
            bound = self._bound(clause[0]) if len(clause) == 1 else None
            if lower and bound and bound.symbol == lower.symbol and not bound.is_lower:
                texts[-1] = f"{lower.text} {lower.relation} {self._clause(clause)}"
            else:
                texts.append(self._clause(clause))
            lower = bound if bound and bound.is_lower else None
        return texts

    def text(self, condition: Condition) -> str:
        clauses = self.clauses(condition)
        is_choice = len(condition) == 1 and len(condition[0]) > 1
        return clauses[0][1:-1] if is_choice else " and ".join(clauses)

    def reuse(self, guard: Condition) -> Reuse:
        """A later, tighter limit on a size or a number takes the place of the first."""
        clauses: dict[object, Clause] = {}
        for clause in guard:
            (poly, relation), *others = clause
            core = poly.split_constant()[0]
            symbol = (core if relation == ">=" or core.as_symbol is not None else -core).as_symbol
            is_given = symbol is not None and not self._symbols.definitions[symbol].args
            clauses[symbol if is_given and relation != "!=" and not others else clause] = clause
        return Reuse(clauses=self.clauses(tuple(clauses.values())), where=self.where)
