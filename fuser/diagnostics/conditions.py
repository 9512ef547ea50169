"""A plan's conditions as Python over the user's names, written as a person would write them."""

import re
from typing import NamedTuple

from concretize.graph.ir import Graph
from concretize.symbolic.conditions import Clause, Condition, Test
from concretize.symbolic.expr import Expr, parts
from concretize.symbolic.operations import GLOBALS, NAMESPACE, TENSOR_READS, Binding
from concretize.symbolic.poly import Poly
from concretize.symbolic.printing import Printer, Text
from concretize.symbolic.symbols import Symbols
from fuser.diagnostics.events import Reuse

_LONGEST_INLINE = 80


def _past_an_argument(name: str) -> str:
    """Python that reaches a global even though an argument has its name, as `len` or `max` may."""
    return f"__import__({name!r})" if name in NAMESPACE else f"__import__('builtins').{name}"


class _UsersPrinter(Printer):
    def __init__(self, graph: Graph) -> None:
        self._inputs = [spec.name for spec in graph.inputs]
        taken = {re.split(r"\W", name)[0] for name in self._inputs}
        names = {name: _past_an_argument(name) if name in taken else name for name in GLOBALS}
        super().__init__(self._inputs.__getitem__, names=names)
        self.where: dict[str, str] = {}

    def text(self, expr: Expr) -> str:
        for part in parts([expr], self.known):
            if part.op == "overlap":  # whose spans would say nothing to a user
                tensors = (self._inputs[start.args[0].attr] for start in part.args[0].args)
                self.bind(part, f"overlapping({', '.join(tensors)})")
        return super().text(expr)

    def combine(self, part: Expr, operands: list[Text]) -> Text:
        text = super().combine(part, operands)
        is_plain = part.op == "input" or part.op in TENSOR_READS or part.is_test
        if is_plain or len(text.code) <= _LONGEST_INLINE:
            return text
        name = f"_e{len(self.where)}"
        self.where[name] = text.code
        return Text(name)


class _Bound(NamedTuple):
    """`text < symbol` or `symbol <= text`, and so on."""

    symbol: int
    is_lower: bool
    relation: str
    text: str


class ConditionWriter:
    def __init__(self, graph: Graph, symbols: Symbols) -> None:
        self._symbols, self._printer = symbols, _UsersPrinter(graph)
        self.where = self._printer.where
        """The expressions that were too long to repeat, in the order in which to compute them."""

    def expression(self, expr: Expr, within: Binding = Binding.NOT) -> str:
        """By default, it can be joined to others with `and`."""
        self._printer.text(expr)
        return self._printer.known[expr].within(within)

    def _side(self, poly: Poly) -> str:
        """Of a comparison."""
        return self.expression(self._symbols.expr(poly), Binding.BIT_OR)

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
        text = self._side(rest - sign if strict else rest)
        return _Bound(symbol, sign > 0, "<" if strict else "<=", text)

    def _test(self, test: Test) -> str:
        if bound := self._bound(test):
            relation = bound.relation.replace("<", ">") if bound.is_lower else bound.relation
            return f"{self._side(Poly.symbol(bound.symbol))} {relation} {bound.text}"
        solved = self._solve(test.poly)
        if solved is None or self._symbols.expr(Poly.symbol(solved[0])).is_test:
            return self.expression(self._symbols.test(test))
        symbol, _, rest = solved
        return f"{self._side(Poly.symbol(symbol))} {test.relation} {self._side(rest)}"

    def _clause(self, clause: Clause) -> str:
        text = " or ".join(map(self._test, clause))
        return text if len(clause) == 1 else f"({text})"

    def clauses(self, condition: Condition) -> list[str]:
        """In order, with a lower bound and the upper bound that follows it as one chain."""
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
