"""Takes branches with this call's integers, and records the conditions under which they hold."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from concretize.concrete.key import Field, Key, Kind
from concretize.errors import FuserError, ShapeError, located
from concretize.graph.ir import Graph
from concretize.symbolic.conditions import Clause, Condition, Test, eq, ge
from concretize.symbolic.poly import ZERO, Poly
from concretize.symbolic.symbols import Symbols

if TYPE_CHECKING:
    from concretize.symbolic.piecewise import Rule

Outcome = TypeVar("Outcome")
_MAX_NAMED_INPUTS = 4


class Decisions:
    """A rule may depend on a value of this call only through these methods. The guard is then
    all that the plan assumes, whatever the rule does."""

    def __init__(self, graph: Graph, inputs: Sequence[Any]) -> None:
        self.dynamic = graph
        self.inputs = inputs
        self.symbols = Symbols()
        self.resolve = self.symbols.facts.resolve
        self.value = self.symbols.value
        self.position = 0
        """The dynamic node being concretized."""
        self._fields: list[Field] = []
        self._guard: dict[Clause, None] = {}
        self._refuted: list[tuple[int, Sequence[Clause]]] = []
        self.unusable: Sequence[Poly] = ()
        """The operands of a scalar op that raised. No condition says which others would."""

    def key(self) -> Key:
        return Key(tuple(self._fields), tuple(self._guard), self.symbols)

    def holds(self, condition: Sequence[Clause]) -> bool:
        for clause in condition:
            for test in clause:
                if test.holds(self.value(test.poly)):
                    break
            else:
                if self._refuted and self._refuted[-1][0] != self.position:
                    self._refuted.clear()
                self._refuted.append((self.position, condition))
                return False
        return True

    def refuted(self) -> list[Condition]:
        """What the current op found false. Every call that meets the guard so far, and none of
        these, raises what this one has."""
        return [tuple(condition) for at, condition in self._refuted if at == self.position]

    def _undecided(self, clause: Clause) -> Clause | None:
        """The tests that the facts leave open, or None if they prove the clause."""
        tests = []
        for test in clause:
            poly = self.resolve(test.poly)
            resolved = test if poly is test.poly else Test(poly, test.relation)
            verdict = self.symbols.facts.verdict(resolved)
            if verdict:
                return None
            if verdict is None:
                tests.append(resolved)
        return tuple(tests)

    def _assume(self, condition: Sequence[Clause]) -> Condition:
        """Adds a true condition to the guard, and gives the part that was not already proved."""
        facts = self.symbols.facts
        unproved = []
        for clause in condition:
            open_tests = self._undecided(clause)
            if open_tests is not None and open_tests not in self._guard:
                unproved.append(open_tests)
                self._guard[open_tests] = None
                if len(open_tests) == 1:
                    facts.assume(open_tests[0])
            elif (
                len(clause) == 1
                and clause[0].relation == "=="
                and self.resolve(clause[0].poly).terms
            ):
                facts.assume(clause[0])  # ranges prove it, but only unifying changes the extents
        return tuple(unproved)

    def record(self, kind: Kind, axis: int | None, outcome: str, holds: Sequence[Clause]) -> None:
        """Makes a field of a true condition, unless earlier ones prove it."""
        condition = self._assume(holds)
        if condition:
            node = self.dynamic.nodes[self.position]
            field = Field(self.position, kind, axis, outcome, condition, node.op, node.source)
            self._fields.append(field)

    def choose(
        self, kind: Kind, axis: int | None, branches: Mapping[Outcome, Sequence[Clause]]
    ) -> Outcome | None:
        """Takes the one of these exclusive branches that holds, if any does."""
        for outcome, condition in branches.items():
            if self.holds(condition):
                self.record(kind, axis, str(outcome), condition)
                return outcome
        return None

    def branch(self, kind: Kind, axis: int, rule: "Rule", arguments: Sequence[Poly]) -> str:
        """Takes the branch of a rule that these arguments of its parameters meet."""
        taken = rule.choose(self.sizes(arguments))
        self.record(kind, axis, taken, rule.clauses(taken, arguments))
        return taken

    def requires(self, *condition: Clause) -> bool:
        """Whether an op's requirement holds. It is checked on each call, but is no field."""
        if not self.holds(condition):
            return False
        self._assume(condition)
        return True

    def settle(self, extent: Poly, axis: int) -> Poly:
        """An extent that a scalar gives, as the constant 0 or known to be positive."""
        branches = {"zero": [eq(extent, 0)], "positive": [ge(extent, 1)]}
        outcome = self.choose(Kind.SIZE, axis, branches)
        if outcome is None:
            raise self.error(f"a size cannot be negative, but one is {self.value(extent)}")
        return ZERO if outcome == "zero" else self.resolve(extent)

    def sizes(self, shape: Sequence[Poly]) -> list[int]:
        return [self.value(extent) for extent in shape]

    def error(self, message: str, kind: type[FuserError] = ShapeError) -> FuserError:
        """An error that names the current op's line, and the inputs nearest to it."""
        node = self.dynamic.nodes[self.position]
        return kind(located(f"{node.op}: {message}.", node.source, *self._describe_inputs()))

    def _describe_inputs(self) -> list[str]:
        numbers = {spec.node: number for number, spec in enumerate(self.dynamic.inputs)}
        nearest, seen, lines = [self.position], {self.position}, []
        for position in nearest:  # breadth first; the list grows
            if position in numbers:
                number = numbers[position]
                given = self.inputs[number]
                was = f"had shape {list(given.shape)}" if torch.is_tensor(given) else f"was {given}"
                name = self.dynamic.inputs[number].name
                lines.append(f"`{name}` is input {number}, and {was} in this call.")
                if len(lines) == _MAX_NAMED_INPUTS:
                    break
            fresh = [arg for arg in self.dynamic.nodes[position].args if arg not in seen]
            nearest += dict.fromkeys(fresh)
            seen.update(fresh)
        return lines
