"""Rules that SymPy holds as `Piecewise` expressions, and their use on polynomials.

A rule is written over a few parameters. SymPy works on those alone, once for each branch, and
its answers become templates into which each op puts its own polynomials.
"""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import sympy

from concretize.symbolic.conditions import Clause, Test, eq, ge, gt, le, lt
from concretize.symbolic.poly import Poly
from concretize.symbolic.symbols import Symbols

_RELATIONS = {"==": eq, ">=": ge, ">": gt, "<=": le, "<": lt}

Expression: TypeAlias = sympy.Basic


class Parameters:
    def __init__(self, names: str) -> None:
        self.symbols: tuple[Expression, ...] = sympy.symbols(names, integer=True, seq=True)

    def template(self, expression: Expression) -> Poly:
        """A polynomial whose symbols are the parameters' positions."""
        terms = sympy.Poly(expression, *self.symbols).terms()
        return Poly.collect(
            {
                tuple(s for s, power in enumerate(powers) for _ in range(power)): int(factor)
                for powers, factor in terms
            }
        )

    def clause(self, test: Expression) -> Clause:
        """Of a comparison, or of several that are joined by `or`."""
        options = test.args if isinstance(test, sympy.Or) else (test,)
        return tuple(
            _RELATIONS[option.rel_op](self.template(option.lhs), self.template(option.rhs))[0]
            for option in options
        )


class Rule:
    """Named branches, of which exactly one holds. Each is a value, then its tests."""

    def __init__(self, over: Parameters, branches: Mapping[str, Sequence[Expression]]) -> None:
        self.conditions = {name: sympy.And(*tests) for name, (_, *tests) in branches.items()}
        pieces = [(value, self.conditions[name]) for name, (value, *_) in branches.items()]
        self.expression: Expression = sympy.Piecewise(*pieces, evaluate=False)
        self._over = over
        self._values: dict[str, Poly] = {}
        self._clauses = {
            name: [over.clause(test) for test in tests] for name, (_, *tests) in branches.items()
        }

    def decided(self, branch: str) -> Expression:
        """The expression, where that branch is known to hold."""
        truth = {test: sympy.S(name == branch) for name, test in self.conditions.items()}
        return self.expression.xreplace(truth)

    def value(self, branch: str, arguments: Sequence[Poly]) -> Poly:
        if branch not in self._values:
            self._values[branch] = self._over.template(self.decided(branch))
        return self._values[branch].filled(arguments)

    def undecided(self, arguments: Sequence[Poly], symbols: Symbols) -> Poly:
        """The `Piecewise` itself, for the host to compute, less the branches that cannot hold."""
        tests = {name: symbols.truth(self.clauses(name, arguments)) for name in self._clauses}
        *others, last = (name for name, test in tests.items() if test.constant != 0)
        result = self.value(last, arguments)
        for name in reversed(others):
            value = self.value(name, arguments)
            result = symbols.apply_to_integers("where", tests[name], value, result)
        return result

    def choose(self, values: Sequence[int]) -> str:
        """The branch that these values of the parameters take."""
        for name, clauses in self._clauses.items():
            for clause in clauses:
                for test in clause:
                    if test.holds(test.poly.at(values)):
                        break
                else:
                    break
            else:
                return name
        raise AssertionError(f"no branch of {self.expression} holds for {values}")

    def clauses(self, branch: str, arguments: Sequence[Poly]) -> list[Clause]:
        return [
            tuple([Test(poly.filled(arguments), relation) for poly, relation in clause])
            for clause in self._clauses[branch]
        ]
